"""Faults that the random scenarios have found, each cut down to the few steps that show it."""

import time

import pytest
from world import eventually


def test_follow_up_jobs_wait_for_a_long_call_and_do_not_poll(world, cluster, slurm):
    with world.new_process() as driver:
        cluster.map(time.sleep, [400], unattended=True, retries=1).submitted()
        driver.kill()
    world.until_queue_is_empty()
    assert sum("follow-up" in call for call in slurm.calls("sbatch")) <= 4


def test_an_unattended_run_finishes_although_another_job_takes_the_room_that_was_made(world, cluster, slurm):
    with world.new_process() as driver:
        first = cluster.map(time.sleep, [20], unattended=True).submitted()
        cluster.map(str, first, unattended=True).submitted()
        driver.kill()
    world.sleep(60)
    slurm.submit_limits = {"main": 2}

    def take_the_room(argv, real):
        answer = real()
        slurm.wrap("scancel", None)
        slurm.add_foreign_jobs(seconds=100)
        return answer

    slurm.wrap("scancel", take_the_room)
    world.until_queue_is_empty()
    assert [run.state for run in cluster.runs()] == ["finished"] * 2


@pytest.mark.parametrize("workers", [None, 1])
def test_a_run_may_get_the_same_job_id_twice(world, cluster, slurm, stage, workers):
    with world.script():
        cluster.map(stage.hold, [1], name="twice", workers=workers, retries=1).submitted()
    eventually(lambda: stage.runs(0))
    slurm.lose_state()
    stage.open()
    run = cluster.attach("twice")
    assert run.result() == [1]
    assert [job.wait().id for job in run.jobs] == ["101_0", "101_0"]
