"""Single orders of events that must end in a certain way, and that a random search would seldom come upon."""

import pytest
from simulation import World

from slurmfun._core.run.outcomes import Returned
from slurmfun._format.settings import Policy


def finish(world, jobs=None):
    for job in jobs or list(world.jobs.values()):
        while not job.status.over:
            world.advance(job)


def catch_up(process):
    process.hear_from_slurm()
    process.tick()


@pytest.mark.parametrize("workers", [None, 1])
@pytest.mark.parametrize("seen", ["before the loss", "after the loss", "only by another process", "in no squeue"])
def test_a_result_that_a_requeued_job_stores_again_replaces_the_lost_one(tmp_path, workers, seen):
    world = World(str(tmp_path), 2, Policy(workers=workers, chunksize=workers and 2))
    driver, other = world.new_process(), world.new_process()
    driver.tick()
    job = world.jobs["1_0"]
    finish(world)
    catch_up(driver)
    world.damage_last_value(job)
    world.requeue(job)
    finish(world)
    assert sorted(world.executions.values()) == [1, 2]

    if seen == "before the loss":
        catch_up(driver)
    driver.fetch_results()
    if seen == "after the loss":
        driver.hear_from_slurm()
    if seen == "only by another process":
        other.inspect()
    for process in (driver, other, world.new_process()):
        process.tick()
        outcomes = [process.state.calls.outcomes[index] for index in range(2)]
        assert [type(outcome) for outcome in outcomes] == [Returned] * 2
        assert process.unreadable_results() == []
