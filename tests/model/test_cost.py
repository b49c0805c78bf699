"""What a step costs depends on what is active. It is counted in lines of Python, so that no clock is involved."""

import gc
import sys

import pytest
from simulation import RESOURCES, World

from slurmfun._core.run import decide
from slurmfun._core.run.dispatch import Circumstances
from slurmfun._core.run.requests import AddCalls
from slurmfun._format.settings import Policy


def lines_run_by(work):
    lines = []

    def trace(frame, event, argument):
        lines.append(event)
        return trace

    gc.disable()  # The finalizers of other tests' garbage would be counted too.
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
        gc.enable()
    return len(lines)


@pytest.mark.parametrize("workers", [None, 2])
def test_deciding_costs_the_same_after_a_long_history(tmp_path, workers):
    def cost_after(batches):
        (root := tmp_path / str(batches)).mkdir()
        world = World(str(root), 1, Policy(workers=workers, max_running=3), grows=True)
        process = world.new_process()
        for index in range(1, batches + 1):
            process.tick()
            for job in world.jobs.values():
                while not job.status.over:
                    world.advance(job)
            process.hear_from_slurm()
            process.tick()
            process.serve(AddCalls(range(index, index + 1), RESOURCES, change=lambda settings: settings))
        process.tick()
        assert (len(process.state.batches), len(process.state.jobs.live)) == (batches + 1, 1)
        return lines_run_by(lambda: decide.decide(process.state, Circumstances(0)))

    assert cost_after(100) == cost_after(2) > 0
