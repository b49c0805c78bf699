"""The model does what its opening comment says. These tests are also examples of its use."""

import asyncio
import errno
import os
import time

import pytest
from world import NeverEnds, eventually, this_job

import slurmfun


def test_a_wait_that_cannot_end_fails_and_shows_the_queue(cluster, stage):
    with pytest.raises(NeverEnds, match=r"never ends(.|\n)*job 101_0 \(hold\) RUNNING"):
        cluster.map(stage.hold, [1]).result()


def test_a_call_takes_virtual_time_and_meets_its_time_limit(world, cluster):
    began = world.now
    quick, slow = cluster.map(time.sleep, [200, 400], time="5m").result(return_exceptions=True)
    assert (quick, type(slow)) == (None, slurmfun.TimeLimitError)
    assert 300 < world.now - began < 400


def test_a_late_journal_is_waited_for(world, cluster, slurm, stage):
    slurm.journal_delay, began = 60, world.now
    assert cluster.map(stage.count, [1], retries=1).result() == [1]
    assert (world.now - began > 60, stage.counts(1)) == (True, [1])


def test_a_call_continues_from_its_checkpoint(cluster):
    def train(_):
        while not slurmfun.current().stopping and slurmfun.current().attempt == 1:
            time.sleep(1)
        if slurmfun.current().stopping:
            raise slurmfun.Continue
        return this_job().restarts

    assert cluster.map(train, [0], time="2m", checkpoint="30s").result() == [1]


def test_limits_shape_the_arrays(cluster, slurm):
    slurm.max_array_size, slurm.submit_limits = 3, {"short": 4}
    run = cluster.map(abs, range(9), partition="short")
    assert run.result() == list(range(9))
    assert max(int(job.id.partition("_")[2]) for job in run.jobs) == 2


def test_a_lost_reply_and_outages_cost_no_second_job(world, cluster, slurm, stage, caplog):
    slurm.lose_sbatch_replies()
    run = cluster.map(stage.hold, [1]).submitted()
    slurm.go_down(100)
    world.sleep(100)
    world.process.cut_link(100)
    stage.open()
    assert (run.result(), len(slurm.calls("sbatch"))) == ([1], 1)
    assert ("Slurm is not answering" in caplog.text, "lost the connection" in caplog.text) == (True, True)


def test_the_disk_can_refuse(world, cluster):
    def refuse(process, request, arguments):
        if request == "write":
            raise OSError(errno.ENOSPC, "No space left on device")

    world.before_disk.append(refuse)
    with pytest.raises(slurmfun.SubmitError, match="No space left"):
        cluster.map(abs, [1]).result()


def test_each_process_has_its_own_variables_and_its_own_last_words(world, cluster):
    with world.script(COLOUR="red") as script:
        cluster.map(os.getenv, ["COLOUR"], name="left", begin="now+60")
    assert ("is still running" in script.said, os.getenv("COLOUR")) == (True, None)
    assert cluster.attach("left").result() == ["red"]


@pytest.mark.parametrize("request_number", range(1, 30, 2))
def test_a_driver_may_be_killed_at_any_request(world, cluster, stage, request_number):
    with world.new_process() as driver:
        driver.kill_at_request(request_number)
        cluster.map(stage.hold, [1], name="work", if_exists="attach").result()
    stage.open()
    assert cluster.map(stage.hold, [1], name="work", if_exists="attach").result() == [1]
    assert (driver.is_alive, stage.counts(1)) == (False, [1])


def test_follow_up_jobs_finish_a_pipeline_whose_driver_was_killed(world, cluster, slurm):
    with world.new_process() as driver:
        cluster.map(str, cluster.map(time.sleep, [20], unattended=True), name="last", unattended=True).submitted()
        driver.kill()
    assert len(slurm.follow_ups()) == 1
    world.until_queue_is_empty()
    assert [run.state for run in cluster.runs()] == ["finished"] * 2


def test_a_warm_worker_moves_from_run_to_run_and_serves_a_restarted_service(world, cluster, slurm):
    world.fill_executors_runs_after(2)
    options, answers = {"workers": 1, "idle": "10m", "name": "service", "if_exists": "attach"}, []
    for _ in range(2):
        with world.new_process() as service:
            executor = cluster.executor(**options)
            answers += [executor.submit(lambda: os.getpid()).result() for _ in range(3)]
            world.sleep(5)
            service.kill()
    assert (len(answers), len(set(answers)), len(slurm.calls("sbatch"))) == (6, 1, 1)
    assert len({attempt.run for attempt in world.attempts}) > 2


def test_coroutines_run_in_calls_and_in_the_test(world, cluster):
    async def double(x):
        await asyncio.sleep(30)
        return 2 * x

    async def main():
        async with cluster.executor() as executor:
            return await asyncio.gather(cluster.map(double, [1]), executor.submit(double, 2))

    assert world.run_async(main()) == [[2], 4]


def test_reports_are_seen_while_the_call_runs(cluster, stage):
    run = cluster.map(lambda x: slurmfun.current().report(epoch=x) or stage.wait(), [3])
    assert eventually(lambda: run.calls[0].progress) == {"epoch": 3}


def test_ids_repeat_once_the_controller_has_lost_its_state(cluster, slurm):
    [job] = cluster.map(abs, [1]).wait().jobs
    slurm.lose_state()
    assert job.id == f"{slurm.add_foreign_jobs(2)}_0"
