"""Several calls at once in a job, and the limits and logs of single calls."""

import os
import signal
import time
from collections import Counter

import pytest
import work
from world import end_job, eventually, hog, this_job, with_and_without_ssh

import slurmfun
from slurmfun import Retry, State


@pytest.fixture
def node(cluster):
    return cluster.options(cpus=4, mem="1000M", slots="auto")


def running(run):
    return [call.index for call in run.calls if call.state is State.running]


def attempt():
    return slurmfun.current().attempt


@with_and_without_ssh
def test_a_job_runs_a_call_in_each_slot(node, stage):
    run = node.map(stage.hold, range(10))
    eventually(lambda: len(running(run)) == 4)
    assert (running(run), stage.counts(10)) == ([0, 1, 2, 3], [1] * 4 + [0] * 6)
    stage.open()
    assert (run.result(), len(run.jobs)) == (list(range(10)), 1)


@pytest.mark.parametrize(("slots", "count"), [(3, 3), ({"cpus": 2}, 2), ({"mem": "300M"}, 3), ({"mem": "10M"}, 4)])
def test_each_slot_runs_the_initializer_once(node, stage, slots, count):
    run = node.map(
        lambda _: time.sleep(1) or os.getpid(), range(20), slots=slots, initializer=stage.enter, initargs=["a"]
    )
    assert (len(set(run.result())), stage.runs("a")) == (count, count)


def test_no_more_jobs_are_submitted_than_the_calls_can_fill(node):
    assert len(node.map(abs, range(5), slots=4, workers=10).wait().jobs) == 2


def test_calls_behind_a_slow_one_go_to_other_slots(node, stage):
    run = node.map(lambda x: stage.hold(x) if x == 500 else x, range(2000), chunksize=2000)
    eventually(lambda: "1,999 finished" in repr(run))
    assert running(run) == [500]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"slots": 5}, "needs 5 CPUs on each node, and the job has 4"),
        ({"slots": {"cpus": 8}}, "needs 8 CPUs on each node, and the job has 4"),
        ({"slots": {"mem": "2G"}}, "needs 2G of memory on each node, and the job has 1000M"),
        ({"slots": {"gpus": 2}, "gpus": 1}, "needs 2 GPUs on each node, and the job has 1"),
        ({"slots": {"cores": 2}}, "has the key 'cores'"),
        ({"slots": {"gpus": 1.5}}, "a fraction of one GPU"),
        ({"slots": 0}, "must be a count"),
        ({"slots": True}, "must be a count"),
        ({"launch": "srun"}, "slots cannot go with launch"),
        ({"per_call": [{}]}, "cannot go with"),
        ({"time_per_call": 5}, "unit"),
        ({"timeout": "5m"}, "time_per_call="),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_queued(node, slurm, options, words):
    with pytest.raises(slurmfun.OptionError, match=words):
        node.map(abs, [1], **options)
    assert not slurm.calls("sbatch")


def test_slots_that_turn_out_not_to_fit_end_the_run_in_its_first_job(cluster):
    run = cluster.map(abs, range(9), slots=4)
    with pytest.raises(slurmfun.SetupError, match="slots=4 needs 4 CPUs on each node, and the job has 1"):
        run.result()
    assert (len(run.failed), len(run.jobs)) == (9, 1)


def test_a_crash_costs_only_its_call(node, stage):
    run = node.map(lambda x: work.die(signal.SIGSEGV) if stage.enter() and x in (3, 150) else x, range(200))
    assert [call.index for call in run.wait().failed] == [3, 150]
    error = run.calls[150].exception()
    assert (type(error), "SIGSEGV" in str(error), error.job) == (slurmfun.CrashError, True, run.jobs[0])
    assert (stage.counts(200), len(run.jobs)) == ([1] * 200, 1)


def test_a_crashed_call_is_retried_in_the_same_job(node, stage):
    run = node.map(lambda x: stage.wait(x) if x else attempt() > 1 or work.die(), range(2), retries=1)
    assert run.calls[0].result() is True
    stage.open()
    assert (run.result(), len(run.jobs)) == ([True, 1], 1)


def test_a_function_that_always_crashes_does_not_go_through_all_of_its_calls(node, world):
    run = node.map(lambda _: os._exit(3), range(100_000)).wait()
    assert (len(run.failed), len(world.attempts) < 200, len(run.jobs)) == (100_000, True, 1)


def test_a_slot_that_cannot_start_leaves_the_others_working_and_is_named(node, stage, caplog):
    run = node.map(time.sleep, [1] * 9, initializer=lambda: 1 / (stage.enter("start") - 2))
    assert run.result() == [None] * 9
    assert "stays empty, as it failed in the initializer: ZeroDivisionError" in caplog.text
    with pytest.raises(slurmfun.SetupError, match="failed in the initializer"):
        node.map(abs, range(9), initializer=lambda: 1 / 0).result()


def test_when_the_parent_is_killed_its_calls_run_again_without_a_retry(node, slurm, stage):
    run = node.map(stage.hold, range(6))
    eventually(lambda: len(running(run)) == 4)
    slurm.crash(run.jobs[0])
    eventually(lambda: stage.runs(3) == 2)
    stage.open()
    assert (run.result(), stage.counts(6)) == (list(range(6)), [2, 2, 2, 2, 1, 1])
    assert run.calls[0].attempts == run.jobs


def test_a_call_that_keeps_killing_its_parent_fails_in_the_end(node):
    run = node.map(lambda _: time.sleep(1) or this_job().process.kill() or time.sleep(1), [0])
    assert (type(run.calls[0].exception()), len(run.jobs)) == (slurmfun.CrashError, 3)


def test_a_job_that_is_killed_for_memory_blames_the_call_that_held_the_most(node, stage):
    def grow(x):
        if stage.enter() == 1:
            hog(500 if x == 2 else 100)
            time.sleep(5 if x == 0 else 60)
            hog(400)  # Call 0 is the one that takes the job over its limit.
        return x

    run = node.map(grow, range(4)).wait()
    assert ([call.index for call in run.failed], type(run.calls[2].exception())) == ([2], slurmfun.OutOfMemoryError)
    assert stage.counts(4) == [2, 2, 1, 2]


def test_a_call_that_exceeds_its_slots_memory_is_retried_with_more_and_with_fewer_beside_it(node, world):
    def need(megabytes):
        return hog(megabytes), time.sleep(10)

    options = {"slots": {"mem": "250M"}}
    run = node.map(need, [300, 10], **options)
    assert "its slot had 250M" in str(run.calls[0].exception())
    assert (run.rows()[0]["max_rss"], run.calls[1].result()[0]) == (300 << 20, 10)

    run = node.map(need, [300, 300, 10], retries=Retry(1, mem=3), **options)
    assert (run.result()[0][0], len(run.jobs)) == (300, 1)
    first, second = world.attempts[-2:]
    assert ({first.index, second.index}, first.ended <= second.began) == ({0, 1}, True)


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"slots": 2, "cpus": 2}])
def test_a_call_is_stopped_at_its_own_time_limit(cluster, options):
    run = cluster.map(time.sleep, [1, 5000, 1], time_per_call="1m", **options).wait()
    error = run.calls[1].exception()
    assert (len(run.failed), type(error), "time_per_call=1m" in str(error)) == (1, slurmfun.TimeLimitError, True)
    assert 60 <= run.calls[1].elapsed.total_seconds() < 70
    assert len(run.jobs) == (1 if options else 3)
    assert "Slowest calls: 1 (1m" in str(run.stats())


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"slots": 2, "cpus": 2}])
def test_a_retry_grows_that_limit_and_a_resubmission_sets_it(cluster, options):
    retries = Retry(5, time=2, max_time="3m")
    run = cluster.map(
        lambda x: time.sleep(x) or attempt(), [100, 170, 300], time_per_call="1m", retries=retries, **options
    )
    assert run.result(return_exceptions=True)[:2] == [2, 3]
    assert "time_per_call=3m" in str(run.calls[2].exception())
    assert run.resubmit(time_per_call="6m").result()[2] == 4


def test_the_command_resubmits_with_slots_and_another_limit(world, cluster, cli):
    with world.script():
        cluster.map(time.sleep, [100] * 3, time_per_call="1m", name="slow").wait()
    cli("resubmit", "slow", "--time-per-call", "2m", "--slots", "Auto", "--cpus", 3, "--wait")
    assert [job["slots"] for job in cli.json("stats", "slow")] == [None, None, None, 3]


def test_the_jobs_time_limit_blames_only_a_call_that_had_all_of_it(node):
    run = node.map(time.sleep, [500, *[40] * 6], time="1m").wait()
    assert ([call.index for call in run.failed], type(run.calls[0].exception())) == ([0], slurmfun.TimeLimitError)
    assert len(run.calls[6].attempts) == 2


@pytest.mark.parametrize("options", [{"slots": 1}, {"workers": 1}])
def test_a_call_after_one_that_was_stopped_has_not_had_all_of_the_jobs_time(cluster, options):
    run = cluster.map(time.sleep, [500, 40], time="1m", time_per_call="45s", **options).wait()
    assert [call.index for call in run.failed] == [0]


def test_storing_a_result_cannot_hang_for_ever(node):
    class Slow:
        def __init__(self, seconds):
            self.seconds = seconds

        def __reduce__(self):
            time.sleep(self.seconds)
            return int, (self.seconds,)

    slow, hung = node.map(Slow, [100, 5000], time_per_call="10s").result(return_exceptions=True)
    assert (slow, type(hung)) == (100, slurmfun.TimeLimitError)


def test_a_lost_node_fails_its_running_calls_and_no_others(node):
    run = node.map(lambda x: end_job("NODE_FAIL") if x == 3 else time.sleep(5), range(8), requeue=False).wait()
    assert {call.index: type(call.exception()) for call in run.failed} == dict.fromkeys(
        range(4), slurmfun.NodeFailureError
    )


def test_cancelling_a_running_call_spares_its_job(node, stage):
    run = node.map(stage.hold, range(5))
    eventually(lambda: len(running(run)) == 4)
    run.calls[1].cancel()
    eventually(lambda: running(run) == [0, 2, 3, 4])
    run.resubmit([1])
    stage.open()
    assert (run.result(), stage.counts(5)) == (list(range(5)), [1, 2, 1, 1, 1])
    assert run.jobs[0].wait().state is State.finished


def test_a_requeued_job_resumes_all_of_its_slots_without_a_driver(world, node, slurm, stage):
    with world.script():
        job = node.map(lambda x: stage.hold(x) if x % 5 == 2 else stage.count(x), range(15)).submitted().jobs[0].id
    eventually(lambda: stage.runs(14))
    world.sleep(1)
    slurm("scontrol", "requeue", job)
    eventually(lambda: stage.runs(12) == 2)
    stage.open()
    world.until_queue_is_empty()
    assert (node.attach("lambda").result(), stage.counts(15)) == (list(range(15)), [1, 1, 2, 1, 1] * 3)


@pytest.mark.parametrize("has_driver", [True, False])
def test_calls_in_slots_save_and_continue(world, node, has_driver):
    def train(epochs):
        now = slurmfun.current()
        while len(list(now.dir.iterdir())) < epochs:
            if now.stopping:
                raise slurmfun.Continue
            time.sleep(10)
            (now.dir / str(len(list(now.dir.iterdir())))).touch()
        return now.attempt

    with world.script():
        run = node.map(train, [30, 30, 30, 30, 1], time="5m", checkpoint="1m", name="train")
        run.wait() if has_driver else run.submitted()
    world.until_queue_is_empty()
    assert (node.attach("train").result()[:4], len(node.attach("train").jobs)) == ([2] * 4, 1)
    assert Counter(each.index for each in world.attempts) == {0: 2, 1: 2, 2: 2, 3: 2, 4: 1}


def test_a_call_in_a_slot_may_continue_only_so_often(node, world):
    def again(_):
        raise slurmfun.Continue

    with pytest.raises(slurmfun.TimeLimitError, match="max_continues=3"):
        node.map(again, [0], checkpoint="1m", max_continues=3).result()
    assert len(world.attempts) == 4


def test_an_executors_slots_move_to_its_next_run_while_one_is_in_a_long_call(world, node, slurm, stage):
    world.fill_executors_runs_after(2)
    with node.executor() as executor:
        long = executor.submit(stage.wait, "long")
        assert [executor.submit(work.square, x).result() for x in range(12)] == [x * x for x in range(12)]
        stage.open()
        assert long.result() == "long"
    assert (len(slurm.calls("sbatch")), len({each.run for each in world.attempts}) > 3) == (1, True)


def test_an_executors_retry_with_a_larger_job_does_not_wait_for_its_busy_slots(node, stage):
    def need(x):
        return this_job().array.mem if this_job().array.mem > 1000 else hog(2000)

    with node.executor(retries=Retry(1, mem=2)) as executor:
        held, large = executor.submit(stage.wait), executor.submit(need, 0)
        assert large.result() == 2000
        stage.open()
        held.result()


def test_slots_go_with_pipelines_the_cache_and_follow_up_jobs(world, node):
    node = node.options(cache="v1", unattended=True, retries=1)
    with world.script():
        first = node.map(lambda x: work.die() if x == 5 and attempt() == 1 else x, range(9), name="first")
        node.map(work.square, first, name="second")
    world.until_queue_is_empty()
    assert node.runs()[1].done()
    assert node.attach("second").result() == [x * x for x in range(9)]
    assert node.map(work.square, [1, 2]).result() == [1, 4]
    assert [call.cached for call in node.map(work.square, [2, 3]).wait().calls] == [True, False]


@with_and_without_ssh
@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"slots": 3, "cpus": 3}])
def test_each_call_has_its_own_log(cluster, options):
    def talk(x):
        print(f"[call 1] {x}", "long" * 400, end="\r")
        time.sleep(1)
        print(f"end\nof {x}")

    run = cluster.map(talk, range(12), initializer=print, initargs=["started"] if options else [], **options).wait()
    assert run.calls[1].log().lstrip("\n") == f"[call 1] 1 {'long' * 400}\rend\nof 1\n"
    assert (run.calls[11].log(tail=1), run.calls[11].log(tail=0)) == ("of 11\n", "")


def test_the_command_gives_one_calls_output_from_all_of_its_jobs(cluster, cli):
    def talk(x):
        print(f"call {x}, attempt {attempt()}")
        return x != 1 or attempt() > 1 or work.die()

    run = cluster.map(talk, range(3), workers=1, retries=1).wait()
    assert [line for line in cli("logs", run.id, 1).splitlines() if "==>" not in line] == [
        "call 1, attempt 1",
        "call 1, attempt 2",
    ]
    assert cli("logs", run.id, 2, "--tail", 1) == "call 2, attempt 1\n"


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"slots": 2, "cpus": 2}])
def test_a_running_or_killed_call_has_its_time(world, cluster, slurm, cli, options):
    run = cluster.map(time.sleep, [0, 0, 5000], chunksize=3 if options else None, requeue=False, **options)
    eventually(lambda: running(run) == [2])
    world.sleep(100)
    assert 100 <= run.calls[2].elapsed.total_seconds() < 102
    assert 100 <= cli.json("calls", run.id)[2]["elapsed"] < 105
    slurm.end(run.calls[2].job, "NODE_FAIL")
    world.sleep(100)
    assert (run.wait().calls[2].state, 99 <= run.calls[2].elapsed.total_seconds() < 105) == (State.failed, True)


def test_the_report_says_how_busy_the_slots_were(node):
    report = node.map(time.sleep, [100, 100, 0, 0]).wait().stats()
    [job] = report.rows()
    assert (job["slots"], round(job["slots_busy"], 1)) == (4, 0.5)
    assert "the slots were busy 50% of the time" in str(report)
    assert "use cpus=" not in str(report)
    assert [axes.get_xlabel() for axes in report.plot().axes][-1] == "slots, on average"


def test_a_map_that_waits_inside_an_allocation_says_so(world, cluster, slurm):
    slurm.nodes.update(n1=0, n2=0)
    with world.script(SLURM_JOB_ID="77") as script:
        cluster.map(abs, [1])
        world.sleep(30)
    assert "allocation 77, which this process is in, is not being used" in script.said


def test_there_is_no_allocation_outside_one(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(slurmfun.OptionError, match="salloc"):
        slurmfun.Cluster.allocation()
