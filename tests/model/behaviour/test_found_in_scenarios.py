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
    assert [job.wait().id for job in run.jobs] == ["101_0", "101_0", *(["102_0"] if workers else [])]


@pytest.mark.parametrize("retries", [0, 1])
def test_a_new_worker_with_the_id_of_a_lost_one_is_replaced(world, cluster, slurm, stage, retries):
    with cluster.executor(workers=2, retries=retries) as executor:
        first = executor.submit(stage.hold, 0)
        eventually(lambda: stage.runs(0))
        world.sleep(10)
        slurm.lose_state()
        others = [executor.submit(stage.hold, number) for number in (1, 2)]
        world.sleep(300)
        stage.open()
        assert (first.exception() is None, [each.result() for each in others]) == (bool(retries), [1, 2])
    assert stage.counts(3) == [1 + retries, 1, 1]


def test_a_listing_from_before_a_suspension_does_not_show_whose_a_job_is(world, cluster, slurm, stage):
    def answer_after_a_long_time(argv, real):
        answer = real()
        slurm.wrap("squeue", None)
        slurm.lose_state()
        slurm.add_foreign_jobs(1, partition="other")
        time.sleep(20)
        return answer

    run = cluster.map(stage.hold, [1]).submitted()
    world.sleep(100)
    slurm.wrap("squeue", answer_after_a_long_time)
    run.cancel()
    world.sleep(60)
    assert (slurm.trespasses, len(slurm.live())) == ([], 1)


def test_a_follow_up_job_that_is_cancelled_just_before_the_script_leaves_is_replaced(world, cluster, slurm):
    with world.script():
        cluster.map(str, cluster.map(time.sleep, [300], unattended=True), unattended=True).submitted()
        world.sleep(100)
        slurm("scancel", "101")
    world.until_queue_is_empty()
    assert [run.done() for run in cluster.runs()] == [True, True]
