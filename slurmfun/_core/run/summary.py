"""What a scheduler says about jobs, in the terms that users see."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from types import MappingProxyType
from typing import NamedTuple

from slurmfun._core.run.outcomes import State
from slurmfun._format.reports import Values
from slurmfun._format.status import ACTIVE, UNKNOWN, JobStatus, Usage

_ENDED_JOB = {"COMPLETED": State.finished, "CANCELLED": State.cancelled, UNKNOWN: State.unknown}


@dataclass(frozen=True)
class JobStats:
    """What a job used, over all of its steps. Sizes are bytes. What is not known is None."""

    __module__ = "slurmfun"

    elapsed: timedelta | None = None
    cpu_time: timedelta | None = None
    queue_wait: timedelta | None = None
    max_rss: int | None = None
    max_vmsize: int | None = None
    disk_read: int | None = None
    disk_write: int | None = None
    exit_code: int | None = None
    signal: int | None = None


class Progress(NamedTuple):
    """One line of the progress display."""

    name: str
    counts: dict[State, int]
    began: float
    reasons: Counter[str]  # Why jobs wait.
    expected_start: datetime | None
    stale: bool  # Whether Slurm has stopped answering.
    reports: Mapping[int, Values] = MappingProxyType({})  # The latest of a few running calls.
    names: Mapping[int, str] = MappingProxyType({})  # Those of the calls that are shown, by their arguments.
    slots: int = 0  # How many its running jobs have.
    slots_busy: float | None = None  # The share of their time that all of its slots have spent in calls.


def group_state(states: Iterable[State]) -> State:
    present = set(states)
    if present <= {State.finished}:
        return State.finished
    order = (State.running, State.queued, State.failed, State.cancelled)
    return next((state for state in order if state in present), State.unknown)


def status_state(status: JobStatus) -> State:
    if status.over:
        return _ENDED_JOB.get(status.state, State.failed)
    return State.running if status.state in ACTIVE else State.queued


def waiting(statuses: Iterable[JobStatus]) -> tuple[Counter[str], datetime | None]:
    """Why the pending ones among these wait, and when the first is expected to start."""
    pending = [status for status in statuses if status_state(status) is State.queued]
    first = min((status.started for status in pending if status.started), default=None)
    return Counter(status.reason for status in pending if status.reason), local_time(first)


def local_time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).astimezone()


def stats_of(status: JobStatus, usage: Usage) -> JobStats:
    def duration(seconds: float | None) -> timedelta | None:
        return None if seconds is None else timedelta(seconds=max(0, seconds))

    def size(name: str) -> int | None:
        return None if (figure := usage.get(name)) is None else int(figure)

    started = None if status_state(status) is State.queued else status.started
    lasted = status.ended - started if started and status.ended else None
    return JobStats(
        elapsed=duration(usage.get("elapsed") or lasted or None),
        cpu_time=duration(usage.get("cpu_time")),
        queue_wait=duration(started - status.submitted if started and status.submitted else None),
        max_rss=size("max_rss"),
        max_vmsize=size("max_vmsize"),
        disk_read=size("disk_read"),
        disk_write=size("disk_write"),
        exit_code=status.exit_code,
        signal=status.signal,
    )
