"""Ways in which sites differ from a tidy cluster: their commands and their accounting."""

import re
import sys
import traceback
from types import SimpleNamespace
from unittest import mock

import pytest
import work
from world import eventually, hog, this_job

import slurmfun
from slurmfun import Continue, current

FAILED = "sbatch: error: Batch job submission failed:"


@pytest.mark.parametrize(
    ("words", "makes_a_job"),
    [
        (f"{FAILED} Protocol authentication error", False),
        ("sbatch: fatal: Unable to process configuration file", False),
        (f"{FAILED} Unexpected message received", True),
    ],
)
def test_an_error_of_sbatch_that_passes_costs_nothing(world, cluster, slurm, stage, words, makes_a_job):
    slurm.fail("sbatch", words, 1, after_running=makes_a_job)
    assert cluster.map(stage.count, [5]).result() == [5]
    world.until_queue_is_empty()
    assert stage.counts(1) == [1]


def test_an_error_of_sbatch_that_should_pass_and_does_not_is_a_refusal(cluster, slurm):
    slurm.fail("sbatch", f"{FAILED} Protocol authentication error")
    with pytest.raises(slurmfun.SubmitError, match="Protocol authentication error"):
        cluster.submit(abs, 1).result()
    assert len(slurm.calls("sbatch")) > 1


def measure():
    return dict.fromkeys(("max_rss", "needed_rss"), (this_job().peak or 20) << 20)


@pytest.mark.parametrize(
    ("first_start", "accounting"), [("continues", True), ("continues", False), ("is killed", True)]
)
def test_the_peak_of_memory_is_that_of_all_starts(cluster, slurm, stage, first_start, accounting):
    def train(_):
        if current().attempt == 1:
            stage.count(hog(310))
            raise Continue if first_start == "continues" else stage.wait()

    slurm.has_accounting = accounting
    with mock.patch("slurmfun._worker.usage.Meter", return_value=SimpleNamespace(read=measure)):
        run = cluster.map(train, [0], mem="1G", **{"checkpoint": "10s"} if first_start == "continues" else {})
        if first_start == "is killed":
            eventually(lambda: stage.runs(0))
            slurm("scontrol", "requeue", run.jobs[0].id)
        report = run.wait().stats()
    assert report.rows()[0]["max_rss"] == 310 << 20
    assert 'use mem="380M"' in str(report)


@pytest.mark.parametrize("end", [ZeroDivisionError, slurmfun.CrashError])
def test_an_error_has_only_the_last_state_of_a_progress_bar(cluster, end):
    def train():
        print("a line from Windows\r", flush=True)
        for step in range(1, 501):
            print(f"\r{step}/500", end="", file=sys.stderr)
        print(file=sys.stderr)
        return 1 / 0 if end is ZeroDivisionError else work.die()

    call = cluster.submit(train)
    story = "".join(traceback.format_exception(call.exception()))
    assert (type(call.exception()), re.findall(r"(\d+)/500", story)) == (end, ["500"])
    assert "| a line from Windows\n" in story
    assert "\r499/500" in call.job.log()
