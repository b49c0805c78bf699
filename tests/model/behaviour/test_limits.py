"""A site's limits on arrays and queued jobs, and how little Slurm is asked."""

import itertools
import re
import time

import pytest
import work
from world import Stage, eventually, hog

import slurmfun
from slurmfun import State

FAILED = "sbatch: error: Batch job submission failed:"
POLICY = f"{FAILED} Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


def arrays(run):
    return [len(list(jobs)) for _, jobs in itertools.groupby(run.jobs, lambda job: job.id.partition("_")[0])]


def most_at_once(attempts):
    edges = sorted([(each.began, 1) for each in attempts] + [(each.ended, -1) for each in attempts])
    return max(itertools.accumulate(step for _, step in edges))


def test_a_large_map_is_split(cluster, slurm):
    slurm.max_array_size = 11
    run = cluster.map(work.square, range(28))
    assert run.result() == [x * x for x in range(28)]
    assert arrays(run) == [11, 11, 6]
    packed = cluster.map(work.square, range(100), workers=14, begin="now+2")
    assert len(packed.result()) == 100
    assert arrays(packed) == [11, 3]


@pytest.mark.parametrize("cap", [2, 4], ids=["fewer than the parts", "more than the parts"])
def test_max_running_holds_across_the_parts(world, cluster, slurm, cap):
    slurm.max_array_size = 5
    cluster.map(lambda x: time.sleep(3), range(12), max_running=cap).result()
    assert most_at_once(world.attempts) == cap


@pytest.mark.parametrize(
    ("setting", "value", "parts"), [("max_array_tasks", 2, [2, 2, 1]), ("max_array_size", 0, [1] * 5)]
)
def test_a_cap_on_tasks_and_a_site_without_arrays(cluster, slurm, setting, value, parts):
    setattr(slurm, setting, value)
    run = cluster.map(work.fail_on_odd, [0, 1, 2, 4, 6])
    assert [type(item) for item in run.result(return_exceptions=True)] == [int, ValueError, int, int, int]
    assert arrays(run) == parts
    assert "odd: 1" in run.calls[1].job.log()


def test_work_is_fed_in_under_a_submit_limit_that_other_jobs_share(world, cluster, slurm, stage):
    others = slurm.add_foreign_jobs(5, qos="tight")
    with world.script() as script:
        cluster.map(stage.count, range(30), qos="tight")
    assert "30 calls not yet submitted" in script.said
    run = cluster.attach("count")
    assert (run.state, run.jobs) == (State.queued, [])
    slurm("scancel", others)
    assert run.result() == list(range(30))
    assert stage.counts(30) == [1] * 30
    assert max(arrays(run)) <= 5
    assert len(slurm.calls("sbatch")) < 35


def test_more_workers_than_the_submit_limit_do_all_the_work(cluster):
    assert cluster.map(work.square, range(100), workers=20, qos="tight").result() == [x * x for x in range(100)]


def test_runs_that_share_a_full_queue_ask_it_in_turn(world, cluster, slurm):
    others = slurm.add_foreign_jobs(5, qos="tight")
    calls = [cluster.options(qos="tight").submit(abs, -n) for n in range(10)]
    world.sleep(5)
    assert 2 <= len(slurm.calls("sbatch")) < 10
    slurm("scancel", others)
    assert [call.result() for call in calls] == list(range(10))


@pytest.mark.parametrize(
    "words",
    [f"sbatch: error: AssocMaxSubmitJobLimit\n{POLICY}", f"{FAILED} Resource temporarily unavailable"],
    ids=["an association's limit", "MaxJobCount"],
)
def test_work_is_fed_in_under_a_limit_on_all_jobs(cluster, slurm, words):
    slurm.submit_limits[""] = 3
    slurm.wrap("sbatch", lambda argv, real: (1, "", words) if (reply := real())[0] else reply)
    run = cluster.map(work.square, range(8))
    assert run.result() == [x * x for x in range(8)]
    assert max(arrays(run)) <= 3


def test_a_request_that_can_never_pass_fails_at_once(world, cluster, slurm):
    began = world.now
    with pytest.raises(slurmfun.SubmitError, match="QOSMaxSubmitJobPerUserLimit"):
        cluster.map(abs, range(9), qos="closed").result()
    slurm.fail("sbatch", f"sbatch: error: QOSMaxWallDurationPerJobLimit\n{POLICY}")
    with pytest.raises(slurmfun.SubmitError, match="QOSMaxWallDurationPerJobLimit"):
        cluster.map(abs, range(9), time="1h").submitted()
    assert world.now - began < 10


def test_a_refused_retry_fails_its_call_and_no_other(cluster, slurm, stage):
    refusal = 1, "", "sbatch: error: Batch job submission failed: Memory specification is out of favour"
    slurm.wrap("sbatch", lambda argv, real: refusal if "--mem=500M" in argv else real())
    retries = slurmfun.Retry(1, mem=5)
    run = cluster.map(lambda x: stage.hold(x) if x else hog(400), range(2), mem="100M", retries=retries)
    assert re.match(r"a retry after out of memory was refused: .*Memory spec", str(run.calls[0].exception()))
    stage.open()
    assert run.calls[1].result() == 1


def test_a_resubmission_does_not_let_a_late_refusal_undo_the_map(cluster, slurm, stage):
    end = Stage("end")

    def step(x):
        if x == 2 and stage.wait(slurmfun.current().attempt) == 1:
            raise slurmfun.Continue
        return 1 / (x and end.wait(x))

    slurm.wrap("scontrol", lambda argv, real: (1, "", "") if argv[1] == "requeue" else real())
    run = cluster.map(step, range(3), checkpoint="10s")
    run.calls[0].exception()
    run.resubmit(fn=abs).calls[0].result()
    slurm.fail("sbatch", f"{FAILED} Invalid qos specification")
    stage.open()
    assert isinstance(run.calls[2].exception(), slurmfun.SubmitError)
    end.open()
    assert run.calls[1].result() == 1


def test_a_drained_partition_refuses_a_new_map_and_only_delays_a_retry(world, cluster, slurm, stage, caplog):
    run = cluster.map(lambda x: stage.wait(stage.enter()) > 1 or work.die(), [0], retries=1)
    eventually(lambda: stage.runs(0))
    slurm.drained_partitions.add("main")
    with pytest.raises(slurmfun.SubmitError, match="inactive or drain"):
        cluster.map(abs, [1]).result()
    assert "opens again" not in caplog.text
    stage.open()
    eventually(lambda: "once the partition opens again" in caplog.text)
    world.sleep(60)
    slurm.drained_partitions.clear()
    assert (run.result(), caplog.text.count("opens again")) == ([True], 1)


def test_a_job_that_can_never_start_gets_one_warning_with_the_reason(world, cluster, slurm, caplog):
    slurm.pending_reasons["brief"] = "QOSMaxWallDurationPerJobLimit"
    run = cluster.map(abs, range(3), qos="brief", time="1h")
    eventually(lambda: "can never start as submitted: QOSMaxWallDurationPerJobLimit" in caplog.text)
    assert (run.state, run.jobs[0].reason) == (State.queued, "QOSMaxWallDurationPerJobLimit")
    asked = len(slurm.calls("squeue"))
    eventually(lambda: len(slurm.calls("squeue")) > asked + 2)
    assert caplog.text.count("can never start") == 1


def test_one_squeue_a_tick_serves_every_run(cluster, slurm):
    slurm.start_seconds = 0
    runs = [cluster.map(abs, [n], hold=True) for n in range(20)]
    for run in runs:
        run.submitted()
    before = len(slurm.calls("squeue"))
    eventually(lambda: {run.jobs[0].reason for run in runs} == {"JobHeldUser"})
    assert len(slurm.calls("squeue")) <= before + 2
    assert {"--jobs" in call for call in slurm.calls("squeue")} == {False}
    assert slurm.calls("sacct") == []


def test_1200_ended_jobs_cost_three_sacct_queries(world, cluster, slurm):
    for _ in range(2):
        slurm.add_foreign_jobs(600)
    for job in slurm.jobs():  # To run them would take too long.
        job.started, job.node, job.peak = world.clock.time(), "n1", 5
        job.stop("COMPLETED")
    jobs = cluster.wait_for_jobs([job.id for job in slurm.jobs()])
    assert len(jobs) == 1200
    assert {(job.state, job.stats.exit_code, job.stats.max_rss) for job in jobs} == {(State.finished, 0, 5 << 20)}
    assert [call.rpartition("--jobs=")[2].count(",") + 1 for call in slurm.calls("sacct")] == [500, 500, 200]
    assert len(slurm.calls("squeue")) <= 2
