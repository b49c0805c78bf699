"""Retries after the endings that only the real Slurm can show. The decisions are tested in `tests/model/behaviour`."""

import os

import work
from support import eventually, on_login_node, on_slurm

import slurmfun
from slurmfun import Retry


def test_a_crash_is_retried_and_each_attempt_keeps_its_signal_and_its_log(cluster, stage):
    run = cluster.map(lambda x: print("attempt", stage.enter()) or stage.runs(0) > 1 or work.die(), [0], retries=1)
    assert run.result() == [True]
    first, second = (job.wait() for job in run.calls[0].attempts)
    assert (first.stats.signal, "attempt 1" in first.log(), "attempt 2" in second.log()) == (9, True, True)


@on_slurm
def test_memory_grows_from_the_default_that_slurm_gave(place):
    run = place.cluster.map(work.hog, [600], retries=Retry(3, mem=3, max_mem="900M"))
    assert run.result() == [600]
    assert [row["cause"] for row in run.stats().rows()] == ["out of memory", None]
    assert place.slurm.show(run.calls[0].job.id)["MinMemoryNode"] == "900M"


@on_login_node
def test_a_task_that_is_cancelled_before_it_starts_is_missed_although_it_leaves_no_trace(place):
    run = place.cluster.map(abs, range(2), retries=3, hold=True).submitted()
    place.slurm("scancel", run.jobs[1].id)
    assert "from outside" in str(run.calls[1].exception())


def test_lost_nodes_and_preemptions_are_named_and_retried(own_slurm, stage):
    slurm = own_slurm()

    def once(label):
        return os.environ["SLURMD_NODENAME"] if stage.enter(label) > 1 else stage.wait()

    cluster = slurmfun.Cluster(requeue=False, poll_interval=1)
    runs = {
        f"{node} {retries}": cluster.map(once, [f"{node} {retries}"], nodelist=node, retries=retries)
        for node in ("n1", "n2")
        for retries in (0, 1)
    }
    requeued = cluster.map(once, ["requeued"], nodelist="n2", requeue=True)
    eventually(lambda: all(map(stage.runs, [*runs, "requeued"])))
    slurm("scontrol", "update", "NodeName=n1", "State=DOWN", "Reason=test")
    slurm("sbatch", "--partition=urgent", "--nodelist=n2", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert isinstance(runs["n1 0"].calls[0].exception(), slurmfun.NodeFailureError)
    assert isinstance(runs["n2 0"].calls[0].exception(), slurmfun.PreemptedError)
    slurm.daemon("stop", "slurmd-n1")
    slurm.daemon("start", "slurmd-n1")
    assert (runs["n1 1"].result(), runs["n2 1"].result(), requeued.result()) == (["n1"], ["n2"], ["n2"])
    assert len(requeued.jobs) == 1
