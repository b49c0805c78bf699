"""Runs that were stored in format 1 must open, whole, in every release. Never make the fixtures again.

"study" mapped over `range(6)` and "abcdef" with one retry. Call 1 raised, 2 was killed each time, 3 was
killed once, and 4 was cancelled. Then 1 and 2 were resubmitted with `workers=1`, and failed again.
"numbers" mapped `1 / (x - 258)` over `range(260)` with `workers=1`.
"""

import shutil
import sys

import pytest
from support import ROOT

import slurmfun
from slurmfun import State


@pytest.fixture
def stored(tmp_path):
    for original in (ROOT / "tests/compatibility/format-1").iterdir():
        shutil.copytree(original, tmp_path / "runs" / original.name, symlinks=True).chmod(0o700)
    return tmp_path / "runs"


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
    rows = run.stats().rows()
    assert {row["mem"] for row in rows} == {200 << 20}
    assert (rows[0]["slurm_state"], rows[0]["max_rss"] > 0, rows[2]["cause"]) == ("COMPLETED", True, "crash")


def test_a_run_of_numbers_opens_whole(stored, without_slurm):
    run = slurmfun.Cluster(workdir=stored).attach("numbers")
    *before, failure, last = run.result(return_exceptions=True)
    assert (before, type(failure), last) == ([1 / (x - 258) for x in range(258)], ZeroDivisionError, 1)
    assert [call.arguments() for call in run.failed] == [(258,)]


def test_it_can_be_resubmitted(stored, own_slurm, tmp_path):
    own_slurm("FirstJobId=1000000", accounting=False)
    run = slurmfun.Cluster(workdir=stored).attach("study")
    run.resubmit(fn=lambda x, label: label, python=[sys.executable], chdir=tmp_path)
    assert run.result()[1:] == ["b", "c", 30, "e", 50]
    run = slurmfun.Cluster(workdir=stored).attach("numbers")
    assert run.resubmit(fn=str, python=[sys.executable], chdir=tmp_path).result()[258] == "258"
