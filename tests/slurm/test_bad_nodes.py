"""Nodes that kill jobs, and functions that do."""

import os
import re
import traceback

import pytest
import work
from support import eventually, locally, on_login_node, on_slurm

import slurmfun

AVOIDED = r"keep dying on node (\w+)"


def node(*_):
    return os.environ["SLURMD_NODENAME"]


def dies_on_n1(_):
    return work.die() if node() == "n1" else node()


@on_slurm
def test_every_error_names_its_node(cluster, stage):
    there = cluster.options(nodelist="n2")
    cancelled = there.submit(stage.hold, 0)
    calls = [there.submit(work.die), there.options(setup="false").submit(abs, 0), there.submit(os._exit, 3), cancelled]
    eventually(lambda: cancelled.state == "running")
    cancelled.cancel()
    errors = [call.exception() for call in calls]
    assert [(" on n2" in str(error), error.job.nodes) for error in errors] == [(True, "n2")] * 4
    assert " on n2." in "".join(traceback.format_exception(there.submit(os.stat, "absent").exception()))


def test_a_node_that_keeps_killing_jobs_is_avoided_with_one_warning(own_slurm, caplog):
    slurm, cluster = own_slurm(), slurmfun.Cluster(poll_interval=1)
    for options in ({}, {"workers": 2}):
        for calls in (1, 5):
            caplog.clear()
            run = cluster.map(dies_on_n1, range(calls), retries=2, **options)
            assert (run.result(), re.findall(AVOIDED, caplog.text)) == (["n2"] * calls, ["n1"])
            eventually(lambda: not slurm("squeue", "--noheader"))


def test_waiting_jobs_and_resubmissions_avoid_it_too_until_the_function_changes(own_slurm):
    slurm = own_slurm()
    run = slurmfun.map(dies_on_n1, range(5), hold=True, poll_interval=1).submitted()
    slurm("scontrol", "release", ",".join(job.id for job in run.jobs[:3]))
    eventually(lambda: slurm.show(run.jobs[4].id)["ExcNodeList"] == "n1")
    slurm("scontrol", "release", ",".join(job.id for job in run.jobs[3:]))
    assert [str(each) == "n2" for each in run.result(return_exceptions=True)] == [False] * 3 + [True] * 2
    assert run.resubmit([0]).calls[0].result() == "n2"
    eventually(lambda: not slurm("squeue", "--noheader"))
    assert run.resubmit([1], fn=node).calls[1].result() == "n1"


def test_no_exclusion_keeps_a_job_from_running_or_goes_against_the_user(own_slurm, caplog):
    slurm, cluster = own_slurm(), slurmfun.Cluster(poll_interval=1, retries=2)

    def all_crash(**options):
        errors = cluster.map(dies_on_n1, range(3), **options).result(return_exceptions=True)
        return [(type(error), error.job.nodes) for error in errors] == [(slurmfun.CrashError, "n1")] * 3

    assert [all_crash(nodelist="n1"), all_crash(constraint="fast"), all_crash(exclude="n2")] == [True] * 3
    slurm("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=repair")
    assert (all_crash(), re.findall(AVOIDED, caplog.text)) == (True, [])


@on_login_node
def test_a_function_that_always_crashes_ends_although_every_node_looks_bad(cluster):
    run = cluster.map(lambda x: work.die(), range(4), retries=3)
    assert ({type(error) for error in run.result(return_exceptions=True)}, len(run.jobs)) == ({slurmfun.CrashError}, 16)


@locally
@pytest.mark.parametrize("how", ["crash", "exception"])
def test_workers_are_replaced_only_while_calls_keep_ending(cluster, monkeypatch, how):
    def end():
        import signal

        if how == "exception":
            signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
        work.die(signal.SIGTERM)

    monkeypatch.setattr("slurmfun._core.run.shared_workers._MOST_DEATHS_IN_A_ROW", 4)
    hopeless = cluster.map(lambda x: end() if x else "scored", range(1000), workers=1)
    first, *rest = hopeless.result(return_exceptions=True)
    assert (first, len(hopeless.failed), len(hopeless.jobs) <= 6) == ("scored", 999, True)
    assert "4 workers died in a row" in str(rest[-1])
    patchy = cluster.map(lambda x: end() if x % 3 else x, range(10), workers=1, chunksize=10)
    assert patchy.result(return_exceptions=True)[::3] == [0, 3, 6, 9]


def test_an_exclusion_is_lifted_when_the_other_nodes_go_down(own_slurm, monkeypatch):
    monkeypatch.setattr("slurmfun._core.run.decide._REVIEW_EXCLUSION_AFTER", 2)
    slurm = own_slurm()
    slurm("sbatch", "--nodelist=n2", "--exclusive", "--output=/dev/null", "--wrap=sleep 600")
    run = slurmfun.map(
        lambda x: node() if slurmfun.current().attempt > 2 else work.die(), [0], retries=2, poll_interval=1
    )
    eventually(lambda: len(run.jobs) == 3 and slurm.show(run.jobs[2].id)["ExcNodeList"] == "n1")
    slurm("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=repair")
    assert run.result() == ["n1"]
