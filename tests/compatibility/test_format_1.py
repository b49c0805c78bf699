"""Runs that were stored in format 1 must open, whole, in every release. Never make the fixtures again.

"study" mapped over `range(6)` and "abcdef" with one retry. Call 1 raised, 2 was killed each time, 3 was
killed once, and 4 was cancelled. Then 1 and 2 were resubmitted with `workers=1`, and failed again.
"numbers" mapped `1 / (x - 258)` over `range(260)` with `workers=1`.

Commit 484044d made the others, from a script in /tmp/fixtures/lab, on a cluster of scripts/test-cluster, with
`python="python3"` and `mem="200M"`. The archive in .packages is not kept, and git keeps no empty directories.

"sweep" mapped over `range(4)` with `max_running=2`, and `per_call` gave call 0 100M and so an array of its own. That
call was killed, which left its share of the cap to the other array (Throttled), and `scontrol requeue` brought it back
(Revived). Call 3 raised a KeyError, and its resubmission to the partition "nowhere" was refused (Withdrawn).
"spare" mapped over "abc" with `workers=2` and `hold=True`. One worker was released, and the other never (Dismissed).
"pool" is an executor's, with `keep=True`: `invert(4)`, `shift(Point(1, 2), by=10)`, `invert(0)`, which raised, and
`map(abs, [-1, -2], chunksize=2)`.
"train" is `submit(train, 3, rate=0.5)` with `checkpoint="10s"` and `time="5m"`. It raised `Continue` twice.
"ranks" mapped over `range(2)` with `launch="srun"` on two nodes. In call 1, rank 1 raised after a second.
"halfway" mapped over `range(6)` with `max_running=2` and `fs_timeout="2s"`, and `per_call` made three batches: calls 0
to 2, call 3, and calls 4 and 5. The driver saw call 0 end and left, so the last batch was never submitted. Then call 1
stored its result, and the cluster was destroyed while 2 and 3 ran.
"whole" and "partly" mapped `Point(x, 6 // x)` over `[1, 2]` and `[3, 0]`, over SSH to 127.0.0.1 with the default work
directory. format-1-mirrors is the driver's ~/.slurmfun/.mirrors, and format-1 has the cluster's side of "partly".
"""

import json
import pickle
import re
import shutil
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from ssh_support import Proxy

import slurmfun
from slurmfun import State

RUNS, MIRRORS = (Path(__file__).with_name(name) for name in ("format-1", "format-1-mirrors"))

needs_their_python = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the stored results hold classes whose bytecode only Python 3.11 can run"
)


def copy(originals, directory):
    """Git keeps no modes, and a run that others could write to is refused."""
    for original in originals:
        shutil.copytree(original, directory / original.name, symlinks=True).chmod(0o700)
    return directory


@pytest.fixture
def stored(tmp_path):
    return copy(RUNS.iterdir(), tmp_path / "runs")


@pytest.fixture
def attach(stored, without_slurm):
    return slurmfun.Cluster(workdir=stored).attach


@pytest.fixture
def mirrors(home):
    [place] = MIRRORS.iterdir()
    return copy(place.iterdir(), home / ".slurmfun/.mirrors" / place.name)


@pytest.fixture
def closed_door():
    """A loopback port that counts connections, and hangs up on each."""
    door = Proxy(None)
    door.open = False
    yield door
    door.stop()


@pytest.fixture
def new_slurm(own_slurm):
    """A cluster that has never heard of the stored jobs, and does not reuse their ids."""
    return own_slurm("FirstJobId=1000000", accounting=False)


def attempts(run):
    return [[job.id for job in call.attempts] for call in run.calls]


def seconds(run):
    return [None if call.elapsed is None else call.elapsed.total_seconds() for call in run.calls]


def about(*figures):
    return pytest.approx(list(figures), abs=2e-6)


def columns(run, *names):
    return [tuple(row[name] for name in names) for row in run.stats().rows()]


@needs_their_python
def test_it_opens_whole(stored, without_slurm):
    run = slurmfun.Cluster(workdir=stored).attach("study")
    reading, raised, killed, retried, cancelled, plain = run.result(return_exceptions=True)
    assert (type(reading).__name__, reading.value, retried, plain) == ("Reading", 0, 30, 50)
    assert (reading.unit.symbol, repr(reading.drift), reading.span.high) == ("m", "Drift('3 m')", 2)
    assert (type(raised), str(raised)) == (ValueError, "bad sample b")
    assert 'study.py", line 35' in str(raised.__cause__)
    assert (type(killed), type(cancelled)) == (slurmfun.CrashError, slurmfun.JobCancelledError)
    assert ("SIGKILL" in str(killed), killed.log_tail) == (True, "measuring c\n")
    assert [len(call.attempts) for call in run.calls] == [1, 2, 3, 2, 1, 1]
    assert (run.state, run.calls[5].arguments(), run.calls[5].job.log()) == (State.failed, (5, "f"), "measuring f\n")
    assert run.calls[5].run_here() == 50
    rows = run.stats().rows()
    assert {row["mem"] for row in rows} == {200 << 20}
    assert (rows[0]["slurm_state"], rows[0]["max_rss"] > 0, rows[2]["cause"]) == ("COMPLETED", True, "crash")


def test_a_run_of_numbers_opens_whole(stored, without_slurm):
    run = slurmfun.Cluster(workdir=stored).attach("numbers")
    *before, failure, last = run.result(return_exceptions=True)
    assert (before, type(failure), last) == ([1 / (x - 258) for x in range(258)], ZeroDivisionError, 1)
    assert [call.arguments() for call in run.failed] == [(258,)]


@needs_their_python
def test_it_can_be_resubmitted(stored, new_slurm, tmp_path):
    run = slurmfun.Cluster(workdir=stored).attach("study")
    run.resubmit(fn=lambda x, label: label, python=[sys.executable], chdir=tmp_path)
    assert run.result()[1:] == ["b", "c", 30, "e", 50]
    run = slurmfun.Cluster(workdir=stored).attach("numbers")
    assert run.resubmit(fn=str, python=[sys.executable], chdir=tmp_path).result()[258] == "258"


def test_the_ledgers_hold_every_kind_of_event():
    def kinds(name):
        entries = [json.loads(path.read_text()) for path in RUNS.glob(f"{name}-*/ledger/*.json")]
        return {event["event"] for entry in entries for event in entry["events"]}

    usual = {"Edition", "Requested", "Opened", "Submitted", "Accepted", "Ended"}
    assert kinds("sweep") == usual | {"Throttled", "Revived", "Withdrawn", "Failed"}
    assert kinds("spare") == usual | {"Dismissed"}


def test_a_run_that_was_throttled_revived_and_refused_opens_whole(attach):
    run = attach("sweep")
    *values, refused = run.result(return_exceptions=True)
    assert (values, type(refused)) == ([0, 10, 20], slurmfun.SubmitError)
    assert "invalid partition specified: nowhere" in str(refused)
    assert (run.state, [call.state for call in run.calls]) == (State.failed, [*[State.finished] * 3, State.failed])
    assert attempts(run) == [["6_0"], ["10_0"], ["10_1"], ["10_2"]]
    assert seconds(run) == about(0.000014, 14.541797, 11.533197, None)
    assert [call.arguments() for call in run.calls] == [(0,), (1,), (2,), (3,)]
    assert (run.jobs[0].log(), run.jobs[3].log(tail=1)) == ("sweeping 0\nsweeping 0\n", "KeyError: 3\n")
    assert columns(run, "call", "state", "slurm_state", "cause", "mem", "exit_code", "signal") == [
        (0, "finished", "COMPLETED", None, 100 << 20, 0, None),
        (1, "finished", "COMPLETED", None, 200 << 20, 0, None),
        (2, "finished", "COMPLETED", None, 200 << 20, 0, None),
        (3, "failed", "FAILED", None, 200 << 20, 81, None),
    ]


def test_a_run_with_a_dismissed_worker_opens_whole(attach):
    run = attach("spare")
    assert (run.state, run.result(), attempts(run)) == (State.finished, ["A", "B", "C"], [["1_1"]] * 3)
    assert seconds(run) == about(0.000023, 0.000006, 0.000005)
    assert [call.arguments() for call in run.calls] == [("a",), ("b",), ("c",)]
    assert [(job.state, job.log()) for job in run.jobs] == [(State.cancelled, ""), (State.finished, "a\nb\nc\n")]
    assert columns(run, "job", "call", "calls_run", "slurm_state", "cause", "nodes", "max_rss") == [
        ("1_0", None, 0, "CANCELLED", None, None, None),
        ("1_1", None, 3, "COMPLETED", None, "n1", 14647296),
    ]


@needs_their_python
def test_an_executors_run_opens_whole(attach):
    run = attach("pool")
    with pytest.raises(slurmfun.SerializationError, match="only a job can load its calls"):
        run.calls[0].run_here()
    inverse, point, raised, chunk = run.result(return_exceptions=True)
    assert (inverse, repr(point), type(raised), chunk) == (0.25, "Point(x=11, y=12)", ZeroDivisionError, [1, 2])
    assert 'make.py", line 74, in invert' in str(raised.__cause__)
    assert (run.state, [call.index for call in run.failed]) == (State.failed, [2])
    assert attempts(run) == [["7_0"], ["7_1"], ["7_2"], ["7_3"]]
    assert seconds(run) == about(0.000144, 0.000246, 0.000099, 0.000030)
    assert (run.jobs[0].log(), run.jobs[2].log(tail=1)) == ("inverting 4\n", "ZeroDivisionError: division by zero\n")
    function, arguments = run.calls[2].arguments()  # The number of a shared function, and a pickle.
    assert (function, pickle.loads(arguments)) == (0, ((0,), {}))
    assert columns(run, "call", "exit_code") == [(0, 0), (1, 0), (2, 81), (3, 0)]


def test_a_checkpointed_call_opens_whole(attach):
    run = attach("train")
    [call] = run.calls
    assert (run.state, call.result(), call.by_rank()) == (State.finished, (1.5, 3), [(1.5, 3)])
    assert (attempts(run), seconds(run)) == ([["3_0"]], about(0.254916))
    assert (call.arguments(), call.arguments().kwargs) == ((3,), {"rate": 0.5})
    assert re.findall(r"epoch (.)", call.job.log()) == ["1", "2", "3"]
    [row] = run.stats().rows()
    expected = {
        "run": "train",
        "job": "3_0",
        "call": 0,
        "calls_run": 1,
        "state": "finished",
        "slurm_state": "COMPLETED",
        "cause": None,
        "nodes": "n2",
        "submitted": datetime(2026, 12, 26, 8, 59, 43, tzinfo=UTC),
        "started": datetime(2026, 12, 26, 8, 59, 54, tzinfo=UTC),
        "ended": datetime(2026, 12, 26, 8, 59, 54, tzinfo=UTC),
        "queue_wait": 11,
        "elapsed": pytest.approx(0.276004),
        "time_limit": 300,
        "cpus": 1,
        "cpu_time": pytest.approx(0.074),
        "cpus_used": None,
        "mem": 200 << 20,
        "max_rss": 15323136,
        "max_vmsize": 19247104,
        "disk_read": 2316165,
        "disk_write": 184,
        "exit_code": 0,
        "signal": None,
    }
    assert {name: row[name] for name in expected} == expected


def test_calls_with_several_ranks_open_whole(attach):
    run = attach("ranks")
    good, bad = run.calls
    assert (good.result(), good.by_rank()) == ((0, 0, "n1"), [(0, 0, "n1"), (0, 1, "n2")])
    assert repr(bad.exception()) == "OSError(5, 'rank 1 lost its disk')"
    with pytest.raises(OSError, match="rank 1 lost its disk"):  # Although rank 0 has stored a value.
        bad.by_rank()
    assert (run.state, good.state, bad.state) == (State.failed, State.finished, State.failed)
    assert (attempts(run), seconds(run)) == ([["2_0"], ["2_1"]], about(0.000032, 1.000086))
    assert (good.arguments(), bad.arguments(), good.job.log()) == ((0,), (1,), "leading 0\n")
    assert columns(run, "nodes", "cpus", "exit_code") == [("n[1-2]", 2, 0), ("n[1-2]", 2, 81)]


@needs_their_python
def test_a_refused_call_an_executors_and_one_with_ranks_can_be_resubmitted(stored, new_slurm, tmp_path):
    sweep, pool, ranks = map(slurmfun.Cluster(workdir=stored).attach, ["sweep", "pool", "ranks"])
    here = {"python": [sys.executable], "chdir": tmp_path}
    sweep.resubmit(fn=lambda x: -x, partition="main", **here)
    pool.resubmit(fn=lambda function, arguments: pickle.loads(arguments), **here)
    ranks.resubmit(fn=lambda x: (x, slurmfun.current().rank, slurmfun.current().attempt), **here)
    assert sweep.result() == [0, 10, 20, -3]
    assert pool.result()[::2] == [0.25, ((0,), {})]
    assert [call.by_rank() for call in ranks.calls] == [[(0, 0, "n1"), (0, 1, "n2")], [(1, 0, 2), (1, 1, 2)]]
    assert [[len(ids) for ids in attempts(run)] for run in (sweep, pool, ranks)] == [[1, 1, 1, 2], [1, 1, 2, 1], [1, 2]]


def test_an_unfinished_run_opens_whole_and_can_be_completed(new_slurm, tmp_path):
    cluster = slurmfun.Cluster(workdir=copy(RUNS.glob("halfway-*"), tmp_path / "runs"))
    [seen] = cluster.runs()
    states = [call.state for call in seen.calls]
    assert (seen.done(), states[:2], states[4:]) == (False, [State.finished] * 2, [State.queued] * 2)
    assert attempts(seen) == [["8_0"], ["8_1"], ["8_2"], ["9_0"], [], []]

    run = cluster.attach("halfway")
    first, second, *errors = run.result(return_exceptions=True)
    assert (first, second) == (0, 1)
    # The last two have gone out now, to a directory and an archive that are not there.
    assert [type(error) for error in errors] == [slurmfun.CrashError] * 2 + [slurmfun.SetupError] * 2
    assert [("no longer knows" in str(error), error.log_tail) for error in errors[:2]] == [
        (True, "starting 2\n"),
        (True, "starting 3\n"),
    ]
    assert [each is not None for each in seconds(run)] == [True] * 2 + [False] * 4
    assert [call.arguments() for call in run.calls] == [(x,) for x in range(6)]
    assert columns(run, "call", "state")[:2] == [(0, "finished"), (1, "finished")]

    run.resubmit(fn=lambda x: -x, python=[sys.executable], chdir=tmp_path)
    assert run.result() == [0, 1, -2, -3, -4, -5]
    assert [len(ids) for ids in attempts(run)] == [1, 1, 2, 2, 2, 2]
    assert [new_slurm.show(call.job.id)["MinMemoryNode"] for call in run.calls[2:]] == ["100M", "200M", "300M", "300M"]


@needs_their_python
def test_a_finished_mirror_opens_with_no_connection(mirrors, closed_door, without_slurm):
    run = slurmfun.Cluster("127.0.0.1", ssh={"port": closed_door.port}).attach("whole-20261226-085931-0eca55")
    assert (run.state, repr(run.result())) == (State.finished, "[Point(x=1, y=6), Point(x=2, y=3)]")
    assert (run.path, attempts(run)) == (mirrors / run.id, [["17_0"], ["17_1"]])
    assert [job.log() for job in run.jobs] == ["locating 1\n", "locating 2\n"]
    assert columns(run, "call", "slurm_state", "mem") == [(0, "COMPLETED", 200 << 20), (1, "COMPLETED", 200 << 20)]
    assert closed_door.connections == 0


@needs_their_python
def test_a_mirror_with_a_failure_stands_in_for_a_cluster_that_is_out_of_reach(mirrors, closed_door, caplog):
    run = slurmfun.Cluster("127.0.0.1", ssh={"port": closed_door.port}).attach("partly")
    assert (closed_door.connections > 0, "from its mirror" in caplog.text) == (True, True)
    point, raised = run.result(return_exceptions=True)
    assert (run.state, repr(point), type(raised)) == (State.failed, "Point(x=3, y=2)", ZeroDivisionError)
    assert (attempts(run), seconds(run)) == ([["19_0"], ["19_1"]], about(0.000026, 0.000030))
    assert run.jobs[1].log().startswith("locating 0\nTraceback")
    assert columns(run, "exit_code", "max_rss") == [(0, 14692352), (81, 14786560)]


@needs_their_python
def test_a_mirrored_run_can_be_resubmitted_over_ssh_and_its_mirror_goes_on(mirrors, new_slurm, closed_door):
    copy(RUNS.glob("partly-*"), new_slurm.directory / "home/.slurmfun")
    with slurmfun.Cluster("127.0.0.1", ssh=new_slurm.ssh | {"username": new_slurm.facts["ssh_user"]}) as cluster:
        run = cluster.attach("partly")
        assert (run.path, [call.arguments() for call in run.failed]) == (mirrors / run.id, [(0,)])
        assert repr(run.resubmit(fn=str).result()) == "[Point(x=3, y=2), '0']"
        run.stats()
    offline = slurmfun.Cluster("127.0.0.1", ssh={"port": closed_door.port}).attach(run.id)
    assert (repr(offline.result()), closed_door.connections) == ("[Point(x=3, y=2), '0']", 0)


def hide_journals(stored, tmp_path, name):
    """Also shortens the run's `fs_timeout`, which is what the wait for them lasts."""
    [root] = stored.glob(f"{name}-*")
    for entry in root.glob("ledger/*.json"):
        entry.write_text(entry.read_text().replace('"fs_timeout": 120', '"fs_timeout": 5'))
    return (root / "journals").rename(tmp_path / "hidden"), root / "journals"


@pytest.mark.parametrize("name", ["study", "numbers"])
def test_a_journal_that_is_late_is_waited_for(stored, own_slurm, tmp_path, wrap, name):
    own_slurm("FirstJobId=1000000", accounting=False)
    wrap("sbatch")
    hidden, journals = hide_journals(stored, tmp_path, name)
    run = slurmfun.Cluster(workdir=stored).attach(name)
    assert not run.calls[-1].done()
    hidden.rename(journals)
    assert (run.calls[-1].result(), wrap.calls("sbatch")) == ({"study": 50, "numbers": 1}[name], [])


def test_a_journal_that_is_lost_fails_its_call(stored, own_slurm, tmp_path):
    own_slurm("FirstJobId=1000000", accounting=False)
    hide_journals(stored, tmp_path, "study")
    run = slurmfun.Cluster(workdir=stored).attach("study")
    with pytest.raises(slurmfun.CrashError, match="journal with its result is missing"):
        run.calls[5].result()
    assert (
        run.resubmit([5], fn=lambda x, label: label, python=[sys.executable], chdir=tmp_path).calls[5].result() == "f"
    )
