"""A site's limits on arrays and queued jobs, and how little Slurm is asked."""

import asyncio
import itertools
import re
import time

import pytest
import work
from support import eventually, on_login_node, on_slurm

import slurmfun
from slurmfun import State


def arrays(run):
    return [len(list(jobs)) for _, jobs in itertools.groupby(run.jobs, lambda job: job.id.partition("_")[0])]


def most_at_once(spans):
    edges = sorted([(began, 1) for began, _ in spans] + [(ended, -1) for _, ended in spans])
    return max(itertools.accumulate(step for _, step in edges))


def test_a_large_map_is_split_and_max_running_holds_across_the_parts(own_slurm, stage):
    own_slurm("MaxArraySize=11")

    def span(together):
        """The first calls wait for each other, so that the cap is reached however slowly they start."""
        began, deadline = time.time(), time.time() + 60
        stage.enter(together)
        while stage.runs(together) < together and time.time() < deadline:
            time.sleep(0.05)
        return began, time.sleep(0.3) or time.time()

    run = slurmfun.map(work.square, range(50))
    assert run.result() == [x * x for x in range(50)]
    assert arrays(run) == [11, 11, 11, 11, 6]
    for cap in (2, 4):  # Fewer than the parts, and more.
        assert most_at_once(slurmfun.map(span, [cap] * 24, max_running=cap, poll_interval=0.5).result()) == cap
    packed = slurmfun.map(span, [1] * 100, workers=14, begin="now+2")
    assert len(packed.result()) == 100
    assert arrays(packed) == [11, 3]


@pytest.mark.parametrize(
    ("setting", "parts"),
    [("SchedulerParameters=max_array_tasks=2,batch_sched_delay=0", [2, 1]), ("MaxArraySize=0", [1, 1, 1])],
)
def test_a_cap_on_tasks_and_a_site_without_arrays(own_slurm, setting, parts):
    own_slurm(setting, accounting=False)
    run = slurmfun.map(work.fail_on_odd, [0, 1, 2])
    assert [type(item) for item in run.result(return_exceptions=True)] == [int, ValueError, int]
    assert arrays(run) == parts
    assert "odd: 1" in run.calls[1].job.log()


def test_work_is_fed_in_under_a_submit_limit_that_other_jobs_share(own_slurm, scripts, stage, wrap):
    slurm = own_slurm()
    others = slurm("sbatch", "--parsable", "--qos=tight", "--hold", "--array=0-4", "--wrap=true")
    wrap("sbatch")
    said = scripts.run(f"slurmfun.map(work.Stage({str(stage.path)!r}).count, range(60), qos='tight')").stderr
    assert "60 calls not yet submitted" in said
    run = slurmfun.attach("count")
    assert (run.state, run.jobs) == (State.queued, [])
    slurm("scancel", others)
    assert run.result() == list(range(60))
    assert stage.counts(60) == [1] * 60
    assert max(arrays(run)) <= 5
    assert len(wrap.calls("sbatch")) < 70
    assert slurmfun.map(work.square, range(100), workers=20, qos="tight").result() == [x * x for x in range(100)]


def test_runs_that_share_a_full_queue_ask_it_in_turn(own_slurm, wrap):
    slurm = own_slurm()
    others = slurm("sbatch", "--parsable", "--qos=tight", "--hold", "--array=0-4", "--wrap=true")
    wrap("sbatch")
    calls = [slurmfun.options(qos="tight").submit(abs, -n) for n in range(10)]
    eventually(lambda: len(wrap.calls("sbatch")) >= 2)
    slurm("scancel", others)
    assert len(wrap.calls("sbatch")) < 10
    assert [call.result() for call in calls] == list(range(10))


def test_work_is_fed_in_under_an_association_limit_and_max_job_count(own_slurm):
    slurm = own_slurm("MaxJobCount=12", "MinJobAge=2")
    run = slurmfun.map(work.square, range(16))
    assert run.result() == [x * x for x in range(16)]
    assert max(arrays(run)) <= 12
    slurm("sacctmgr", "--immediate", "modify", "user", slurm.facts["ssh_user"], "set", "MaxSubmitJobs=2")
    eventually(lambda: "MaxSubmitJobs=2" in slurm("scontrol", "show", "assoc_mgr"))
    run = slurmfun.map(work.square, range(4))
    assert run.result() == [0, 1, 4, 9]
    assert max(arrays(run)) <= 2


def test_a_request_that_can_never_pass_fails_at_once(own_slurm):
    own_slurm()
    with pytest.raises(slurmfun.SubmitError, match="QOSMaxWallDurationPerJobLimit"):
        slurmfun.map(abs, range(9), qos="strict", time="1h").submitted()
    with pytest.raises(slurmfun.SubmitError, match="QOSMaxSubmitJobPerUserLimit"):
        slurmfun.map(abs, range(9), qos="closed").result()


@on_login_node
def test_a_refused_retry_fails_its_call_and_no_other(cluster, stage):
    run = cluster.map(
        lambda x: stage.hold(x) if x else work.hog(400), range(2), mem="100M", retries=slurmfun.Retry(1, mem=1000)
    )
    assert re.match(r"a retry after out of memory was refused: .*Memory spec", str(run.calls[0].exception()))
    stage.open()
    assert run.calls[1].result() == 1


@on_login_node
def test_a_resubmission_does_not_let_a_late_refusal_undo_the_map(cluster, stage, wrap):
    def step(x):
        if x == 2 and stage.wait(slurmfun.current().attempt) == 1:
            raise slurmfun.Continue
        while x == 1 and not (stage.path / "end").exists():
            time.sleep(0.05)
        return 1 / x

    wrap("scontrol", '[ "$1" = requeue ] && exit 1')
    run = cluster.map(step, range(3), checkpoint="10s")
    run.calls[0].exception()
    run.resubmit(fn=abs).calls[0].result()
    wrap("sbatch", "echo 'sbatch: error: Batch job submission failed: Invalid qos specification' >&2; exit 1")
    stage.open()
    assert isinstance(run.calls[2].exception(), slurmfun.SubmitError)
    (stage.path / "end").touch()
    assert run.calls[1].result() == 1


def test_a_drained_partition_refuses_a_new_map_and_only_delays_a_retry(own_slurm, stage, caplog):
    slurm = own_slurm()
    run = slurmfun.map(lambda x: stage.wait(stage.enter()) > 1 or work.die(), [0], retries=1, poll_interval=0.5)
    eventually(lambda: stage.runs(0))
    slurm("scontrol", "update", "PartitionName=main", "State=DRAIN")
    with pytest.raises(slurmfun.SubmitError, match="inactive or drain"):
        slurmfun.map(abs, [1]).result()
    assert "opens again" not in caplog.text
    stage.open()
    eventually(lambda: "once the partition opens again" in caplog.text)
    slurm("scontrol", "update", "PartitionName=main", "State=UP")
    assert (run.result(), caplog.text.count("opens again")) == ([True], 1)


@on_slurm
def test_a_job_that_can_never_start_gets_one_warning_with_the_reason(cluster, caplog):
    run = cluster.map(abs, range(3), qos="brief", time="1h")
    eventually(lambda: "can never start as submitted: QOSMaxWallDurationPerJobLimit" in caplog.text)
    assert (run.state, run.jobs[0].reason) == (State.queued, "QOSMaxWallDurationPerJobLimit")
    assert cluster.map(abs, [1]).submitted().jobs[0].wait().state == State.finished  # Slurm has been asked again.
    assert caplog.text.count("can never start") == 1


async def test_one_squeue_a_tick_serves_every_run(slurm, wrap):
    wrap("squeue")
    wrap("sacct")
    runs = [slurmfun.map(abs, [n], hold=True) for n in range(20)]
    await asyncio.gather(*(run.submitted_async() for run in runs))
    before = len(wrap.calls("squeue"))
    eventually(lambda: {run.jobs[0].reason for run in runs} == {"JobHeldUser"})
    assert len(wrap.calls("squeue")) <= before + 2
    assert {"--jobs" in call for call in wrap.calls("squeue")} == {False}
    assert wrap.calls("sacct") == []


@pytest.mark.timeout(600)
def test_1200_ended_jobs_cost_three_sacct_queries(own_slurm, wrap):
    slurm = own_slurm()
    ids = []
    for _ in range(2):
        array = slurm("sbatch", "--parsable", "--array=0-599", "--output=/dev/null", "--wrap=true")
        ids += [f"{array}_{task}" for task in range(600)]
    rows = ("sacct", "--noheader", "--allusers", "--format=State")
    eventually(lambda: time.sleep(2) or slurm(*rows).split() == ["COMPLETED"] * 2400, 550)
    wrap("sacct")
    wrap("squeue")
    jobs = slurmfun.wait_for_jobs(ids)
    assert {(job.state, job.stats.exit_code) for job in jobs} == {(State.finished, 0)}
    assert sum(job.stats.cpu_time is not None for job in jobs) > 600
    assert [call.rpartition("--jobs=")[2].count(",") + 1 for call in wrap.calls("sacct")] == [500, 500, 200]
    # Before Slurm 22.05, each tick also has a query without this flag.
    assert sum("--states=all" in call for call in wrap.calls("squeue")) <= 2
