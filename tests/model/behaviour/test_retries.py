"""Retrying by cause, and living with Slurm's own requeues."""

import os

import pytest
import work
from world import eventually, hog

import slurmfun
from slurmfun import Retry, State

both_modes = pytest.mark.parametrize("workers", [None, 2])


@both_modes
def test_crashes_are_retried_and_exceptions_only_if_named(cluster, stage, workers):
    def flaky(kind):
        attempt = stage.enter()
        print("attempt", attempt)
        if kind == "always" or (kind == "crash" and attempt == 1):
            work.die()
        if kind in ("named", "other") and attempt == 1:
            raise KeyError(kind) if kind == "named" else ValueError(kind)
        return slurmfun.current().attempt

    run = cluster.map(flaky, ["crash", "named", "other", "always"], retries=Retry(2, on=LookupError), workers=workers)
    crashed, named, other, always = run.result(return_exceptions=True)
    assert (crashed, named, type(other), type(always)) == (2, 2, ValueError, slurmfun.CrashError)
    assert stage.counts(4) == [2, 2, 1, 3]
    attempts = [job.wait() for job in run.calls[3].attempts]
    assert [job.stats.signal for job in attempts] == [9, 9, 9]
    assert all(f"attempt {number}" in job.log() for number, job in enumerate(attempts, 1))


@pytest.mark.parametrize(
    ("options", "grown"),
    [
        ({}, ("mem", "900M")),
        ({"sbatch": "--mem-per-cpu=200", "cpus": 2, "workers": 1}, ("mem-per-cpu", "450M")),
    ],
)
def test_memory_grows_from_what_the_job_was_given_up_to_the_cap(world, cluster, slurm, options, grown):
    run = cluster.map(hog, [600], retries=Retry(3, mem=3, max_mem="900M"), **options)
    assert run.result() == [600]
    assert len(run.calls[0].attempts) == 2
    run.stats()
    with world.script():
        assert [row["cause"] for row in cluster.runs()[0].stats().rows()] == ["out of memory", None]
    assert slurm.job(run.calls[0].job).array.flags[grown[0]] == grown[1]


def test_memory_is_not_retried_without_more(cluster):
    policies = (2, Retry(2, mem=2, max_mem="100M"))
    for run in [cluster.map(hog, [400], mem="100M", retries=policy) for policy in policies]:
        assert (type(run.calls[0].exception()), len(run.jobs)) == (slurmfun.OutOfMemoryError, 1)


def test_time_grows_from_the_limit_that_slurm_gave(cluster, slurm, stage):
    run = cluster.map(lambda x: stage.enter() > 1 or stage.wait(), [0], retries=Retry(1, time=3))
    eventually(lambda: stage.runs(0))
    slurm("scontrol", "update", f"JobId={run.jobs[0].id}", "TimeLimit=1")
    assert run.result() == [True]
    assert slurm.job(run.calls[0].job).time_limit == 180


def test_a_retry_does_not_wait_at_a_gate_that_its_call_has_passed(cluster, slurm, stage):
    before = slurm.add_foreign_jobs(seconds=5)
    run = cluster.map(lambda x: stage.enter() > 1 or work.die(), [0], retries=1, dependency=f"afterok:{before}")
    assert run.result() == [True]
    assert ["--dependency" in call for call in slurm.calls("sbatch")] == [True, False]


@pytest.mark.parametrize("workers", [None, 1])
def test_a_cancellation_from_outside_is_never_retried(cluster, slurm, stage, workers):
    run = cluster.map(stage.hold, range(3), retries=3, workers=workers, max_running=1)
    eventually(lambda: stage.runs(0))
    if not workers:
        slurm("scancel", run.jobs[2].id)  # A pending task leaves no trace in squeue or sacct.
        assert "from outside" in str(run.calls[2].exception())
    slurm("scancel", run.jobs[0].id.partition("_")[0])
    assert [type(error) for error in run.result(return_exceptions=True)] == [slurmfun.JobCancelledError] * 3
    assert len(run.jobs) == (workers or 3)


@pytest.mark.parametrize("workers", [None, 1])
def test_a_requeue_and_a_retry_never_both_run_a_call(cluster, slurm, stage, workers):
    options = {"workers": 1, "chunksize": 3} if workers else {}
    run = cluster.map(lambda x: stage.hold(x) if x == 1 else stage.count(x), range(3), retries=2, **options)
    eventually(lambda: run.calls[1].state == State.running and stage.runs(1))
    job = run.calls[1].job
    slurm("scontrol", "requeue", job.id)
    eventually(lambda: job.state == State.queued)
    stage.open()
    assert run.result() == [0, 1, 2]
    assert job.wait().state == State.finished
    assert stage.counts(3) == [1, 2, 1]


def test_a_job_that_is_brought_back_to_life_is_watched_again(cluster, slurm, stage):
    def step(x):
        return stage.hold(x) if x == 2 else x if stage.enter() > 1 or x else work.die()

    run = cluster.map(step, range(3))
    assert isinstance(run.calls[0].exception(), slurmfun.CrashError)
    crashed, finished = (job.wait() for job in run.jobs[:2])
    slurm("scontrol", "requeue", f"{crashed.id},{finished.id}")
    eventually(lambda: (run.calls[0].state, finished.state) == (State.queued, State.queued))
    assert run.calls[0].result() == 0
    assert finished.wait().state == State.finished
    stage.open()
    assert run.result() == [0, 1, 2]
    assert (stage.counts(3), len(run.jobs)) == ([2, 1, 1], 3)


def test_lost_nodes_and_preemptions_are_named_and_retried(cluster, slurm, stage):
    def once(label):
        return os.environ["SLURMD_NODENAME"] if stage.enter(label) > 1 else stage.wait()

    cluster = cluster.options(requeue=False)
    runs = {
        f"{node} {retries}": cluster.map(once, [f"{node} {retries}"], nodelist=node, retries=retries)
        for node in ("n1", "n2")
        for retries in (0, 1)
    }
    requeued = cluster.map(once, ["requeued"], nodelist="n2", requeue=True)
    eventually(lambda: all(map(stage.runs, [*runs, "requeued"])))
    slurm.fail_node("n1")
    for run in (runs["n2 0"], runs["n2 1"], requeued):
        slurm.preempt(run.jobs[0])
    assert isinstance(runs["n1 0"].calls[0].exception(), slurmfun.NodeFailureError)
    assert isinstance(runs["n2 0"].calls[0].exception(), slurmfun.PreemptedError)
    slurm.restore_node("n1")
    assert (runs["n1 1"].result(), runs["n2 1"].result(), requeued.result()) == (["n1"], ["n2"], ["n2"])
    assert len(requeued.jobs) == 1
