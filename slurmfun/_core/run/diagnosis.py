"""Why a job ended without a record. Its state, its steps, its journal and its log are weighed together."""

import re
import signal
import sys
from typing import Any

from slurmfun._format.events import Cause
from slurmfun._format.layout import (
    EXIT_BROKEN,
    EXIT_CANNOT_STORE,
    EXIT_INTERRUPTED,
    EXIT_RAISED,
    OOM_KILL_LINE,
    PREEMPTED_LINE,
)
from slurmfun._format.status import UNKNOWN, JobStatus
from slurmfun._options import format_duration, format_size

_OUT_OF_MEMORY = re.compile(
    rf"error: .*(oom[-_]kill event|[Ee]xceeded (job |virtual )?memory limit|task \d+: Out Of Memory)|{OOM_KILL_LINE}"
)
_NOTICE = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+( DUE TO [A-Z ]+?)?( DUE to SIGNAL .*?)?(,.*)? \*\*\*")
_NOTICE_STATES = {
    "": "CANCELLED",
    " DUE TO TIME LIMIT": "TIMEOUT",
    " DUE TO PREEMPTION": "PREEMPTED",
    " DUE TO NODE FAILURE": "NODE_FAIL",
}
_STACK = "Stack (most recent call first):"
_SAME_ON_MACOS = {1, 2, 3, 4, 5, 6, 8, 9, 11, 13, 14, 15, 24, 25}
CANNOT_OPEN_LOG = 53  # Slurm's own error number, cut to seven bits and shown as a signal.


def diagnose(status: JobStatus, log_tail: str | None, *, began: bool = True, load_error: str = "") -> tuple[Cause, str]:
    """The cause, and words that follow `job_on`. `began` says whether the function was reached."""
    log, state = log_tail or "", status.state
    if state == UNKNOWN and (notices := _NOTICE.findall(log)):
        state = _NOTICE_STATES.get(notices[-1][0], UNKNOWN)
    if state in ("NODE_FAIL", "BOOT_FAIL"):
        return Cause.NODE_FAILURE, "lost its node"
    if state == "PREEMPTED" or (state in ("FAILED", UNKNOWN) and (status.preempted or PREEMPTED_LINE in log)):
        return Cause.PREEMPTED, "was preempted"
    if ran_out_of_memory(status) or _OUT_OF_MEMORY.search(log):
        given = f" (it had {format_size(status.mem << 20)})" if status.mem else ""
        # The kernel kills only the largest process, and the others may wait for it until the time is up.
        return Cause.OUT_OF_MEMORY, f"ran out of memory{given}" + ", and then out of time" * (state == "TIMEOUT")
    if state in ("TIMEOUT", "DEADLINE"):
        limit = f" of {format_duration(status.time_limit)}" if status.time_limit else ""
        return Cause.TIME_LIMIT, "missed its deadline" if state == "DEADLINE" else f"reached its time limit{limit}"
    if state == "CANCELLED":
        return Cause.CANCELLED_OUTSIDE, "was cancelled from outside slurmfun"
    if state == UNKNOWN and log_tail is None and not began:
        return Cause.CANCELLED_OUTSIDE, "left the queue without a trace of having run"
    if load_error:
        return Cause.SETUP, load_error
    # Newer releases of Slurm create the log's directory, so a node that lacks the work directory has a log of its own.
    if not began and (log_tail is None or status.signal == CANNOT_OPEN_LOG):
        facts = ", ".join(filter(None, [status.state, status.reason]))
        return (
            Cause.SETUP,
            f"ended ({facts}) before it had a log; can the nodes see, and write to, the work directory?",
        )
    if status.exit_code == EXIT_CANNOT_STORE:
        words = "could not write to the run directory; is its disk full, or its quota used up?"
        return Cause.CRASH if began else Cause.SETUP, words
    if not began and (status.exit_code == EXIT_BROKEN or not (signal_of(status) or may_have_left_records(status))):
        last_words = log.strip().rpartition("\n")[2].removeprefix("slurmfun: ")
        return Cause.SETUP, f"{how_it_ended(status)} before the function started" + (last_words and f": {last_words}")
    if state == UNKNOWN:
        return Cause.CRASH, "ended without a result, and Slurm no longer knows how"
    if may_have_left_records(status):
        return (
            Cause.CRASH,
            f"{how_it_ended(status)} but no result appeared; did the call use os._exit, or was its journal deleted?",
        )
    return Cause.CRASH, how_it_ended(status)


def why_stopped(cause: Cause, note: dict[str, Any]) -> str:
    """The words for a call whose slot has died, from its parent's record."""
    if cause is Cause.TIME_LIMIT:
        frames = re.findall(r'^  File "(.*)", line (\d+) in (.*)', note["log_tail"].rpartition(_STACK)[2], re.MULTILINE)
        own = [frame for frame in frames if not re.search(r"/python3\.\d+t?/|-packages/|^<frozen ", frame[0])]
        where = "".join(f" at {file.rpartition('/')[2]}:{line} in {name}" for file, line, name in (own or frames)[:1])
        return f"the call was stopped{where}, as it ran for longer than time_per_call={format_duration(note['limit'])}"
    if cause is Cause.OUT_OF_MEMORY and "limit" in note:
        return f"the call ran out of memory (its slot had {format_size(int(note['limit']) << 20)})"
    if cause is Cause.OUT_OF_MEMORY:
        return "the call was killed by the kernel, as its job ran out of memory"
    if cause is Cause.CANCELLED:
        return "the call was cancelled"
    code = note["code"]
    return f"the call's process {how_it_ended(JobStatus(signal=-code) if code < 0 else JobStatus(exit_code=code))}"


def job_on(id: str, nodes: str) -> str:
    """How every error speaks of a job."""
    return f"job {id} on {nodes}" if nodes else f"job {id}"


def a_rank_died_first(log: str) -> bool:
    """Whether srun says that it stopped the ranks because one had died, and not because one had raised."""
    before, stopped, _ = log.partition("*** STEP ")
    endings = re.findall(r"^srun: error: \S+ tasks? [\d,-]+: (.*)", before if stopped else "", re.MULTILINE)
    return bool(endings) and not endings[0].endswith((f" {EXIT_RAISED}", f" {EXIT_INTERRUPTED}"))


def ran_out_of_memory(status: JobStatus) -> bool:
    return status.state == "OUT_OF_MEMORY" or status.step_out_of_memory


def exited_by_itself(status: JobStatus) -> bool:
    """Whether the job's exit code says that its journal is complete."""
    return status.state == "COMPLETED" or (
        status.state == "FAILED" and status.exit_code in (EXIT_RAISED, EXIT_INTERRUPTED)
    )


def may_have_left_records(status: JobStatus) -> bool:
    return exited_by_itself(status) or status.state == UNKNOWN


def how_it_ended(status: JobStatus) -> str:
    if number := signal_of(status):
        known = number in list(signal.Signals) and (sys.platform == "linux" or number in _SAME_ON_MACOS)
        name = signal.Signals(number).name if known else "a signal"
        return f"was killed by {name} (signal {number})"
    return "ended" if status.exit_code is None else f"exited with code {status.exit_code}"


def signal_of(status: JobStatus) -> int | None:
    """A shell or srun between Slurm and the worker turns signal N into exit code 128 + N."""
    code = status.exit_code or 0
    return status.signal or (code - 128 if 128 < code < 160 else None)
