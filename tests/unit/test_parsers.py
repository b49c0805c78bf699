"""The parsers, on what Slurm 22.05 and 26.05 really printed (in recorded/), and on forms from their source."""

import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

from slurmfun._core.run.diagnosis import diagnose
from slurmfun._format.events import Cause
from slurmfun._format.status import UNKNOWN, JobStatus, Refusal
from slurmfun._jobs.scheduler import Listing, RefusedError, UnavailableError
from slurmfun._jobs.slurm import estimates, parsers, replies
from slurmfun._site.link import Output


@pytest.fixture(params=["22.05", "26.05"])
def recorded(request):
    """Finds a command's output by part of its text. Times become epoch seconds, as slurmfun asks for them."""
    text = (Path(__file__).parent / f"recorded/{request.param}.txt").read_text()
    text = re.sub(
        r"(?<!\[)\d{4}-\d\d-\d\dT[\d:]{8}", lambda m: f"{datetime.fromisoformat(m[0] + 'Z').timestamp():.0f}", text
    )

    def find(words):
        block = next(block for block in text.split("\n$ ") if words in block.partition("\n")[0])
        out, err = ("\n".join(re.findall(rf"^{stream}\| (.*)", block, re.MULTILINE)) for stream in ("out", "err"))
        return Output(int(re.search(r"^exit (\d+)", block, re.MULTILINE)[1]), out, err)

    return find


def accounts(output):
    """The recorded rows in the columns that slurmfun asks for."""
    header, *rows = (line.split("|") for line in output.out.splitlines())
    tables = (dict(zip(header, row, strict=True)) for row in rows)
    tables = (row | {"AllocTRES": f"cpu={row['AllocCPUS']},mem={row['ReqMem']}"} for row in tables)
    text = "\n".join(
        parsers.SEPARATOR.join(row.get(name, "") for name in parsers.ACCOUNT_FORMAT.split(",")) for row in tables
    )
    return [(id, status) for listing in parsers.parse_account(text).values() for id, status in listing.jobs.items()]


def test_every_way_to_end_in_sacct(recorded):
    rows = accounts(recorded("sacct -P --noconvert"))
    three, _, killed, memory, cancelled, wide, timed_out, task, _, *never_ran = (status for _, status in rows)
    assert (three.state, three.exit_code, three.signal, three.usage.get("max_rss")) == ("FAILED", 3, None, None)
    assert (killed.exit_code, killed.signal, cancelled.state) == (None, 9, "CANCELLED")
    assert (timed_out.state, timed_out.time_limit, memory.mem, wide.nodes, wide.cpus) == (
        "TIMEOUT",
        60,
        100,
        "n[1-2]",
        4,
    )
    assert wide.usage["max_rss"] in (11120640, 11665408)  # The larger of its two steps.
    assert (task.usage["disk_write"], task.usage["elapsed"]) == (50 << 20, 5)
    assert task.usage["cpu_time"] in (0.675, 0.73)
    assert [id.partition("_")[2] for id, _ in rows[9:]] == ["0", "1", "2", "8", "9", "10", "11"]
    assert {(status.state, status.started, status.exit_code) for status in never_ran} == {("CANCELLED", None, None)}


def test_sizes_with_units_in_sacct(recorded):
    (_, memory), *_ = accounts(recorded("sacct -P -j"))
    assert memory.usage["max_rss"] in (217756 << 10, 194428 << 10)


def test_a_job_whose_step_has_not_ended_has_no_record_yet():
    def row(id, state):
        return parsers.SEPARATOR.join([id, "7", state, "0:125", *["1"] * 5, *[""] * 6, "n1", "", "name", "/"])

    assert parsers.parse_account(f"{row('7', 'FAILED')}\n{row('7.0', 'RUNNING')}")["7"].jobs == {}
    assert (
        parsers.parse_account(f"{row('7', 'FAILED')}\n{row('7.0', 'OUT_OF_MEMORY')}")["7"].jobs["7"].step_out_of_memory
    )


@pytest.mark.parametrize(
    ("code", "exit_code", "signal"),
    [("768", 3, None), ("9", None, 9), ("139", None, 11), ("3:0", 3, None), ("0:9", None, 9)],
)
def test_squeue_rows_old_and_new(code, exit_code, signal):
    fields = [
        "5",
        "2",
        "8",
        "FAILED",
        "1",
        code,
        "10",
        "20",
        "30",
        "N/A",
        "1-00:00:00",
        "cpu=4,mem=1.50G,node=2",
        "n[1-2]",
    ]
    row = parsers.SEPARATOR.join(
        [*fields, "RaisedSignal:9(Killed)", "a|b\nc", "/x.sh", "%x-%4a.out", "/%j.err", "/here", "me", ""]
    )
    [listing] = parsers.parse_queue(f"12 May|13\n{row}\n14 nodes down\n").values()
    status = listing.jobs["5_2"]
    assert (status.exit_code, status.signal, status.restarts, status.time_limit) == (exit_code, signal, 1, 86400)
    assert (status.mem, status.cpus, status.over, listing.script) == (768, 4, True, "/x.sh")
    assert parsers.expand_log_pattern(listing, "5_2") == "/here/a|b\nc-0002.out"
    assert parsers.expand_log_pattern(listing, "5_2", errors=True) == "/8.err"


@pytest.mark.parametrize("state", ["COMPLETING", "REQUEUED", "SPECIAL_EXIT", "EXPEDITING", "?", "NEW_IN_2030"])
def test_flags_and_unknown_states_are_not_an_end(state):
    assert not JobStatus(state).over


def test_a_default_log_is_beside_the_job():
    assert parsers.expand_log_pattern(Listing(cwd="/here", jobs={"5_2": JobStatus()}), "5_2") == "/here/slurm-5_2.out"


def test_recorded_refusals(recorded):
    def kind(words):
        with pytest.raises(RefusedError) as raised:
            replies.read_sbatch(output := recorded(f"--parsable -o /dev/null {words}"))
        assert str(raised.value) == output.err
        return raised.value.kind

    final = ["-p nope", "-C gpu", "-p short", "--mem=1T", "--mem=1.5G", "-N 3", "-A nope", "--share", "--mem=1G --mem"]
    assert {kind(words) for words in final} == {Refusal.FINAL}
    assert (kind("-a 0-1001"), kind("-q tight"), kind("--gres")) == (Refusal.TOO_LARGE, Refusal.FULL, Refusal.STRANGE)


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("Unable to contact slurm controller (connect failure)", None),
        ("Rate limit exceeded, please retry later", None),
        ("Protocol authentication error", None),
        ("Unable to contact slurm controller (shutdown failure)", None),
        ("There is a problem talking to the database: Connection refused.", None),
        ("Unexpected message received", Refusal.LOST),
        ("MaxJobCount limit reached", Refusal.FULL),
        ("Unable to contact slurm controller (receive failure)", Refusal.LOST),
        ("Zero Bytes were transmitted or received", Refusal.LOST),
        ("Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)", Refusal.FINAL),
    ],
)
def test_what_a_failed_sbatch_means(words, kind):
    with pytest.raises(RefusedError if kind else UnavailableError) as raised:
        replies.read_sbatch(
            Output(1, "", f"MaxSubmitJobs is 9 today\nsbatch: error: Batch job submission failed: {words}")
        )
    assert getattr(raised.value, "kind", None) == kind


def test_recorded_estimates(recorded):
    idle, preempting = (
        estimates.parse_estimate(recorded(f"--test-only {flag}").err, {}) for flag in ("-N 2", "-p urgent")
    )
    assert (idle.cpus, idle.nodes, idle.partition, idle.preempts) == (2, "n[1-2]", "main", ())
    assert idle.start.astimezone(UTC).strftime("%H:%M:%S") in ("12:18:15", "12:11:55")
    assert preempting.preempts in (("9",), ("7",))


def test_the_log_tells_the_cause_when_slurm_no_longer_does(recorded):
    logs = {"oom": Cause.OUT_OF_MEMORY, "cancel": Cause.CANCELLED_OUTSIDE, "timeout": Cause.TIME_LIMIT}
    assert {name: diagnose(JobStatus(UNKNOWN), recorded(f"cat {name}.log").out)[0] for name in logs} == logs


@pytest.mark.parametrize(
    ("status", "log", "cause"),
    [
        (JobStatus("OUT_OF_MEMORY", signal=125), "", Cause.OUT_OF_MEMORY),
        (JobStatus("FAILED", exit_code=1, step_out_of_memory=True), "", Cause.OUT_OF_MEMORY),
        (
            JobStatus("FAILED", exit_code=137),
            "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0",
            Cause.OUT_OF_MEMORY,
        ),
        (
            JobStatus("FAILED", exit_code=137),
            "error: Detected 2 oom_kill events in StepId=7.batch",
            Cause.OUT_OF_MEMORY,
        ),
        (JobStatus("FAILED", exit_code=137), "RuntimeError: CUDA out of memory", Cause.CRASH),
        (JobStatus("TIMEOUT"), "error: Detected 1 oom_kill event in StepId=7.batch", Cause.OUT_OF_MEMORY),
        (JobStatus("TIMEOUT", step_out_of_memory=True), "", Cause.OUT_OF_MEMORY),
        (JobStatus("FAILED", exit_code=143, preempted=True), "", Cause.PREEMPTED),
        (JobStatus("CANCELLED", preempted=True), "", Cause.CANCELLED_OUTSIDE),
        (JobStatus("BOOT_FAIL"), None, Cause.NODE_FAILURE),
    ],
)
def test_state_steps_and_log_are_weighed_together(status, log, cause):
    assert diagnose(status, log)[0] == cause


def test_only_some_pending_reasons_deserve_a_warning():
    passing = [
        "Priority",
        "Resources",
        "BeginTime",
        "JobArrayTaskLimit",
        "QOSMaxSubmitJobPerUserLimit",
        "QOSMaxCpuPerUserLimit",
        "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions",
    ]
    never = [
        "DependencyNeverSatisfied",
        "PartitionTimeLimit",
        "AssocMaxCpuPerJobLimit",
        "QOSMinGRES",
        "Job's account not permitted to use this partition (gpu allows lab not guests)",
        "uid 5 not in group permitted",
    ]
    assert {replies.outlook(reason) for reason in passing} == {None}
    assert {replies.outlook(reason) for reason in never} == {"can never start as submitted"}
    assert "released" in replies.outlook("launch failed requeued held")
    assert "indefinitely" in replies.outlook("ReqNodeNotAvail, Reserved for maintenance")
    assert "indefinitely" in replies.outlook("Waiting for the site's own plugin")
