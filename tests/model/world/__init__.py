"""A cluster and its users' processes on a virtual clock, for tests of what slurmfun decides.

All of slurmfun is real here: the API, pickling, supervisors, the monitor, Slurm's parsers, the helper's functions, the
files, the worker, executors' threads and follow-up jobs. Slurm, the helper's process and time are stand-ins. Nothing
really waits, and a seed always takes the same course. A test in `tests/model/behaviour` gets these fixtures:

    def test_a_preempted_call_runs_again(world, cluster, slurm, stage):
        run = cluster.map(stage.hold, [1], retries=1)    # The call stays in its job until the stage is opened.
        eventually(lambda: stage.runs(0))                # Time passes only while the test waits.
        slurm.preempt(run.jobs[0])
        stage.open()
        assert (run.result(), len(slurm.calls("sbatch"))) == ([1], 1)

Time      `world.sleep`, `world.after`, `eventually`, `world.until_queue_is_empty`, and any of slurmfun's own waits.
          A wait fails with `NeverEnds` once nothing has happened for `world.clock.patience` seconds.
          `world.run_async(coroutine)` stands for `asyncio.run`, so the test itself is a plain function.
Calls     A function may use `time.sleep`, `print`, `os._exit`, `work.die`, and all of `calls.py`. It must not use
          `work.Stage`, `work.hog`, real threads or child processes. `world.attempts` lists the calls that have run.
Slurm     `slurm.py` has its settings, such as `submit_limits`, and its faults, such as `go_down`, `lose_state` and
          `wrap`. `slurm("scancel", job.id)` runs a command as the user would, and `slurm.job(id)` is its record.
Processes `with world.script() as script:` runs a block in a new process, which then leaves in good order, and
          `script.said` is what it has logged. `with world.new_process() as other:` leaves it alive, and `process.py`
          has `leave`, `kill`, `kill_at_request`, `freeze`, `cut_link` and `start`. `cluster` serves any process, but a
          handle only the one that made it. `world.process` is the test's own, and only it logs to `caplog`.
Command   `cli("status", run.id)`, `cli.json` and `cli.error` run the `slurmfun` command in a new process.
The disk  It is real, in `world.workdir`. A function in `world.before_disk` sees each request, and may raise OSError.
          `world.delay_request` makes requests slow. `slurm.journal_delay`, or that of one job, makes journals late.

These need `tests/slurm`: what a batch script does, such as `setup=`, `packages=` and srun; the modules that travel and
the classes of another script, since all processes share one interpreter; signals, fork and terminals; jobs of
several nodes, and allocations; local jobs; estimates and measurements; and SSH itself, although
`world.new_cluster("host")` does use a mirror.
"""

import pytest

from world.calls import Stage, end_job, hog, this_job
from world.clock import NeverEnds
from world.command import Command
from world.whole import World, eventually

__all__ = ["Command", "NeverEnds", "Stage", "World", "end_job", "eventually", "hog", "this_job", "with_and_without_ssh"]

# A test with this mark runs a second time with a `cluster` that acts as over SSH, and so reads from a mirror.
with_and_without_ssh = pytest.mark.parametrize("cluster", ["login node", "ssh"], indirect=True)
