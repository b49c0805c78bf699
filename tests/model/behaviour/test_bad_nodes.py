"""Nodes that kill jobs, and functions that do."""

import os
import re
import traceback

import pytest
import work
from world import eventually, this_job

import slurmfun

AVOIDED = r"keep dying on node (\w+)"


def node(*_):
    return os.environ["SLURMD_NODENAME"]


def dies_on_n1(_):
    return work.die() if node() == "n1" else node()


def excluded(slurm, job):
    return slurm.job(job).array.nodes("exclude")


def test_every_error_names_its_node(cluster, slurm, stage):
    there = cluster.options(nodelist="n2")
    cancelled = there.submit(stage.hold, 0)
    calls = [there.submit(work.die), there.submit(lambda: os._exit(3)), cancelled]
    eventually(lambda: cancelled.state == "running")
    cancelled.cancel()
    errors = [call.exception() for call in calls]
    assert " on n2." in "".join(traceback.format_exception(there.submit(os.stat, "absent").exception()))
    slurm.broken_nodes["n2"] = lambda: os._exit(1)
    errors.append(there.submit(abs, 0).exception())
    assert type(errors[-1]) is slurmfun.SetupError
    assert [(" on n2" in str(error), error.job.nodes) for error in errors] == [(True, "n2")] * 4


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("calls", [1, 5])
def test_a_node_that_keeps_killing_jobs_is_avoided_with_one_warning(cluster, caplog, calls, workers):
    run = cluster.map(dies_on_n1, range(calls), retries=2, workers=workers)
    assert (run.result(), re.findall(AVOIDED, caplog.text)) == (["n2"] * calls, ["n1"])


def test_waiting_jobs_and_resubmissions_avoid_it_too_until_the_function_changes(world, cluster, slurm):
    run = cluster.map(dies_on_n1, range(5), hold=True).submitted()
    slurm("scontrol", "release", ",".join(job.id for job in run.jobs[:3]))
    eventually(lambda: excluded(slurm, run.jobs[4]) == ["n1"])
    slurm("scontrol", "release", ",".join(job.id for job in run.jobs[3:]))
    assert [str(each) == "n2" for each in run.result(return_exceptions=True)] == [False] * 3 + [True] * 2
    assert run.resubmit([0]).calls[0].result() == "n2"
    world.until_queue_is_empty()
    assert run.resubmit([1], fn=node).calls[1].result() == "n1"


@pytest.mark.parametrize("options", [{"nodelist": "n1"}, {"constraint": "fast"}, {"exclude": "n2"}, {}], ids=str)
def test_no_exclusion_keeps_a_job_from_running_or_goes_against_the_user(cluster, slurm, caplog, options):
    if not options:
        slurm.drained_nodes.add("n2")
    errors = cluster.map(dies_on_n1, range(3), retries=2, **options).result(return_exceptions=True)
    assert [(type(error), error.job.nodes) for error in errors] == [(slurmfun.CrashError, "n1")] * 3
    assert re.findall(AVOIDED, caplog.text) == []


def test_a_function_that_always_crashes_ends_although_every_node_looks_bad(cluster):
    run = cluster.map(lambda x: work.die(), range(4), retries=3)
    assert ({type(error) for error in run.result(return_exceptions=True)}, len(run.jobs)) == ({slurmfun.CrashError}, 16)


@pytest.mark.parametrize("how", ["crash", "exception"])
def test_workers_are_replaced_only_while_calls_keep_ending(cluster, monkeypatch, how):
    def end():
        if how == "exception":  # This looks like the end of the job, so the worker leaves.
            print(f"*** STEP {this_job().raw_id}.0 ON n1 CANCELLED AT 2033-05-18T03:33:20 ***")
            raise ZeroDivisionError
        work.die(15)

    monkeypatch.setattr("slurmfun._core.run.shared_workers._MOST_DEATHS_IN_A_ROW", 4)
    cluster = cluster.options(workers=1, poll_interval=1)
    hopeless = cluster.map(lambda x: end() if x else "scored", range(1000))
    first, *rest = hopeless.result(return_exceptions=True)
    assert (first, len(hopeless.failed), len(hopeless.jobs) <= 6) == ("scored", 999, True)
    assert "4 workers died in a row" in str(rest[-1])
    patchy = cluster.map(lambda x: end() if x % 3 else x, range(10), chunksize=10)
    assert patchy.result(return_exceptions=True)[::3] == [0, 3, 6, 9]


def test_an_exclusion_is_lifted_when_the_other_nodes_go_down(cluster, slurm):
    slurm.nodes["n2"] = 0  # It is busy.
    run = cluster.map(lambda x: node() if slurmfun.current().attempt > 2 else work.die(), [0], retries=2)
    eventually(lambda: len(run.jobs) == 3 and excluded(slurm, run.jobs[2]) == ["n1"])
    slurm.drained_nodes.add("n2")
    assert run.result() == ["n1"]
