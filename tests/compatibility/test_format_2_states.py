"""Runs of format 2 must open whole and go on, in whatever state they were left. Never make the fixtures again.

Commit 1faad8b, which is release 0.2.0, made each of the folders below in format-2. It ran the script of that name in
format-2/lab, which then lay in /tmp/fixtures/lab, on Python 3.11.7. The last three used a cluster of
scripts/test-cluster with `FirstJobId=60000000`, so that no cluster of the tests knows their jobs. The archive in
.packages is not kept. Git keeps no empty folders, so empty-folders.txt lists them.

"reports" has calls that reported their progress. "training" is folded, and "retraining" reused one of its results.
"pipeline" has the stages "sow", "grow" and "harvest". Call 0 had passed the first two, call 1 had raised in the first,
and call 2 was running there when the script was killed.
"unattended" has the stages "measure" and "label". Call 0 had passed both, and call 1 was running in the first. The
script had left, and its follow-up job was queued.
"service" has two runs of one executor. Its process was killed, and the next one moved the worker to the second run.
That process was killed too, when call 0 had its result, call 1 was running and call 2 was waiting.
"mirrors" is the ~/.slurmfun/.mirrors of a driver that worked over SSH. The cluster's side is not kept.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest
from releases import FORMAT_2, package_of
from ssh_support import Proxy
from support import eventually

import slurmfun
from slurmfun import State

FIXTURES = Path(__file__).with_name("format-2")
PACKAGE = ".packages/slurmfun-3.11-50a017726f486860.zip"

needs_their_python = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the stored pickles hold bytecode that only Python 3.11 can run"
)
wherever_it_lies = pytest.mark.parametrize("is_moved", [False, True], ids=["in place", "moved"])


def copy(name, workdir, *, is_moved=True):
    """Copies a work directory, and puts back what git does not keep.

    A copy has always moved. For one that has not, the few files that name other files are made to name the copy's.
    """
    shutil.copytree(FIXTURES / name, workdir, symlinks=True)
    for folder in (FIXTURES / "empty-folders.txt").read_text().splitlines():
        if folder.startswith(f"{name}/"):
            (workdir / folder.removeprefix(f"{name}/")).mkdir(parents=True, exist_ok=True)
    for folder in (workdir, *workdir.glob("**/")):  # A run that others could write to is refused.
        folder.chmod(0o700)
    for lease in workdir.glob("*/lease"):  # A fresh checkout would make it look as if the driver were alive.
        os.utime(lease, (0, 0))
    for pattern in () if is_moved else ("*/needed-by/*", "*/follow-up", ".follow-ups/*/*"):
        for path in workdir.glob(pattern):
            path.write_text(path.read_text().replace(f"/tmp/fixtures/{name}", str(workdir)))
    return workdir


@pytest.fixture
def runnable(tmp_path, tmp_path_factory, monkeypatch):
    """Copies a work directory with what its stored calls need to run: the release's archive, and `python3`."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")

    def runnable(name, **how):
        workdir = copy(name, tmp_path / "runs", **how)
        (workdir / PACKAGE).parent.mkdir(0o700)
        shutil.copy(package_of(FORMAT_2, tmp_path_factory.getbasetemp()), workdir / PACKAGE)
        return workdir

    return runnable


@pytest.fixture
def closed_door():
    """A loopback port that counts connections, and hangs up on each."""
    door = Proxy(None)
    door.open = False
    yield door
    door.stop()


def outcomes(calls):
    return [type(error) if (error := call.exception()) else call.result() for call in calls]


def states(run):
    return [call.state.name for call in run.calls]


def attempts(run):
    return [[job.id for job in call.attempts] for call in run.calls]


# Reports


def reported(rate):
    return {"epoch": 2, "loss": 1 / (rate + 3), "phase": "testing", "best": None}


@pytest.mark.parametrize(("name", "rates"), [("training", range(9)), ("retraining", [1, 0, 12])])
def test_what_calls_have_reported_is_read_from_an_archive_a_file_and_a_reused_result(tmp_path, name, rates):
    run = slurmfun.Cluster.local(workdir=copy("reports", tmp_path / "runs")).attach(name)
    assert [call.progress for call in run.calls] == [reported(rate) for rate in rates]
    assert outcomes(run.calls) == [840 // rate if rate else ZeroDivisionError for rate in rates]
    assert [(row["rate"], row["cached"]) for row in run.rows()] == [
        (rate, (name, rate) == ("retraining", 1)) for rate in rates
    ]


@needs_their_python
def test_a_resubmitted_call_reports_beside_the_folded_reports(tmp_path):
    run = slurmfun.Cluster.local(workdir=copy("reports", tmp_path / "runs")).attach("training")
    run.resubmit(fn=lambda rate: slurmfun.current().report(phase="mended"), python=[sys.executable], chdir=tmp_path)
    assert run.result() == [None, *(840 // rate for rate in range(1, 9))]
    eventually(lambda: run.calls[0].progress.get("phase") == "mended", 20)
    assert [call.progress for call in run.calls[1:]] == [reported(rate) for rate in range(1, 9)]


# A pipeline


@needs_their_python
def test_an_unfinished_pipeline_opens_whole(tmp_path):
    runs = {run.name: run for run in slurmfun.Cluster.local(workdir=copy("pipeline", tmp_path / "runs")).runs()}
    sow, grow, harvest = runs["sow"], runs["grow"], runs["harvest"]
    assert [states(sow), states(grow), states(harvest)] == [["finished", "failed", "queued", "queued"]] * 2 + [
        ["queued"]
    ]
    assert [call.progress for call in sow.calls] == [{"sown": 0}, {"sown": 1}, {"sown": 2}, {}]
    assert f"waiting for call 2 of run {sow.id}" in repr(grow.calls[2])
    assert [call.arguments() for call in grow.calls] == [(call,) for call in sow.calls]
    assert harvest.calls[0].arguments() == ([grow.calls[index] for index in (0, 2, 3)],)
    assert repr(outcomes([sow.calls[0], grow.calls[0]])) == "[Plant(height=1), Plant(height=10)]"
    error = grow.calls[1].exception()
    assert (type(error), repr(error.__cause__)) == (slurmfun.DependencyError, "ValueError('the seed is dry')")


@needs_their_python
@wherever_it_lies
def test_an_unfinished_pipeline_is_finished_and_its_failure_is_resubmitted(runnable, is_moved):
    cluster = slurmfun.Cluster.local(workdir=runnable("pipeline", is_moved=is_moved))
    if not is_moved:  # A run knows its later stages by their full paths.
        with pytest.raises(slurmfun.SlurmfunError, match=r"grow-\S+ has not ended and needs the results"):
            cluster.attach("sow").wait().delete()
    assert cluster.attach("harvest").result() == [[(True, 10), (True, 30), (True, 40)]]
    sow, grow = cluster.attach("sow"), cluster.attach("grow")
    assert (attempts(sow)[0], attempts(grow)[0]) == (["794059535_0"], ["837554530_0"])  # Neither has run again.
    sow.resubmit()
    assert [plant.height for plant in grow.result()] == [10, 20, 30, 40]


# An unattended pipeline


@needs_their_python
@wherever_it_lies
def test_an_unattended_pipeline_whose_jobs_are_lost_is_finished(runnable, slurm, caplog, is_moved):
    workdir = runnable("unattended", is_moved=is_moved)
    [chain], cluster = workdir.glob(".follow-ups/*"), slurmfun.Cluster(workdir=workdir, poll_interval=1)
    assert {run.name: (run.calls[0].state, run.calls[1].done(), attempts(run)) for run in cluster.runs()} == {
        "measure": (State.finished, False, [["60000002_0"], ["60000002_1"]]),
        "label": (State.finished, False, [["60000004_0"], []]),
    }

    assert cluster.attach("label").result() == ["10 mm", "20 mm"]
    once, twice = cluster.attach("measure").calls
    assert [[job.log() for job in call.attempts] for call in (once, twice)] == [
        ["measuring 1\n"],
        ["measuring 2\n"] * 2,
    ]
    if not is_moved:  # Otherwise the runs name a chain that is not there.
        assert ("its follow-up job 60000001 has been lost" in caplog.text, chain.exists()) == (True, False)
    eventually(lambda: [path.read_text() for path in workdir.glob("*/follow-up")] == ["", ""])


# A service


@needs_their_python
def test_a_killed_services_runs_open_whole(tmp_path, slurm):
    first, second = slurmfun.Cluster(workdir=copy("service", tmp_path / "runs")).runs()
    assert (first.state, outcomes(first.calls)) == (State.failed, [60, ZeroDivisionError])
    assert (second.done(), [call.done() for call in second.calls]) == (False, [True, False, False])
    assert [call.arguments() for call in (*first.calls, *second.calls)] == [(1,), (0,), (3,), (4,), (5,)]
    assert attempts(first) + attempts(second)[:1] == [["60000000_0"]] * 3  # One worker has served both runs.
    assert first.jobs[0].log().startswith("loaded\nTraceback")


@needs_their_python
def test_a_restarted_service_finishes_the_calls_that_were_left(runnable, slurm):
    cluster = slurmfun.Cluster(workdir=runnable("service"), poll_interval=1)
    first, second = cluster.runs()
    with cluster.executor(name="service", if_exists="attach", workers=1) as executor:
        assert executor.submit(abs, -7).result() == 7
        eventually(second.done)  # To wait for the run itself would drive it, and that is the executor's task.
    assert second.result() == [20, 15, 12]
    assert (attempts(second)[0], second.calls[2].job.log()) == (["60000000_0"], "loaded\n")
    assert first.resubmit(fn=str).result() == [60, "0"]


# Mirrors


@pytest.fixture
def offline(home, closed_door, without_slurm):
    copy("mirrors", home / ".slurmfun/.mirrors")
    return slurmfun.Cluster("127.0.0.1", ssh={"port": closed_door.port})


@needs_their_python
def test_a_finished_mirror_opens_with_no_connection(offline, closed_door):
    whole, reusing = map(offline.attach, ["whole-20270102-101043-86d459", "reusing-20270102-101046-029b03"])
    assert repr(whole.result()) == "[Point(x=1, y=6), Point(x=2, y=3)]"
    assert repr(reusing.result()) == "[Point(x=1, y=6), Point(x=3, y=2)]"
    assert [(call.cached, call.progress) for call in reusing.calls] == [(True, {"x": 1}), (False, {"x": 3})]
    assert [(job.id, job.log()) for job in whole.jobs] == [
        ("60000005_0", "locating 1\n"),
        ("60000005_1", "locating 2\n"),
    ]
    assert [(row["slurm_state"], row["mem"]) for row in whole.stats().rows()] == [("COMPLETED", 200 << 20)] * 2
    assert closed_door.connections == 0


@needs_their_python
def test_a_mirror_with_a_failure_stands_in_for_a_cluster_that_is_out_of_reach(offline, closed_door, caplog):
    run = offline.attach("partly")
    assert (closed_door.connections > 0, "from its mirror" in caplog.text) == (True, True)
    *points, failure = outcomes(run.calls)
    assert (repr(points), failure) == ("[Point(x=2, y=3), Point(x=3, y=2)]", ZeroDivisionError)
    assert [call.progress for call in run.calls] == [{"x": 2}, {"x": 3}, {"x": 0}]
    assert run.jobs[2].log().startswith("locating 0\nTraceback")
