"""A run's state in the terms that users see. These functions only read, and may run on any thread."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from slurmfun._core.model import JobState, Stored, Verdict
from slurmfun._core.state import CANCELLED, FAILED, FINISHED, PENDING, RunState
from slurmfun._format.status import ACTIVE, UNKNOWN, JobStatus, Usage, merge_usage


class State(enum.StrEnum):
    """The state of a call, a job or a run."""

    __module__ = "slurmfun"

    queued = "queued"
    running = "running"
    finished = "finished"
    failed = "failed"
    cancelled = "cancelled"
    unknown = "unknown"


_ENDED_CALL = {FINISHED: State.finished, FAILED: State.failed, CANCELLED: State.cancelled}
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


@dataclass(frozen=True)
class Progress:
    """One line of the progress display."""

    name: str
    counts: dict[State, int]
    began: float
    reasons: Counter[str]  # Why jobs wait.
    expected_start: datetime | None
    stale: bool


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


def job_state(job: JobState) -> State:
    state = status_state(job.status)
    # A journal shows a start long before the next squeue does.
    return State.running if state is State.queued and job.last_start() else state


def last_known_state(job: JobState) -> State:
    """Where Slurm has not said how a job ended, or no longer knows, its worker's last words stand in."""
    if job.closed() and (job.status.state == UNKNOWN or not job.status.over):
        return State.failed if any(worker.failed for worker in job.last_start()) else State.finished
    return job_state(job)


def running_calls(state: RunState) -> dict[int, JobState]:
    running = {}
    for job in state.live_jobs():
        if job.call is None:
            if current := job.current_call():
                running[current[1]] = job
        elif (
            (job.workers or job.status.state != "PENDING") and not job.dismissed and job_state(job) is not State.queued
        ):
            running[job.call] = job  # If it is over, the verdict is moments away.
    return {index: job for index, job in running.items() if state.status[index] == PENDING}


def call_state(state: RunState, index: int) -> State:
    if ended := _ENDED_CALL.get(state.status[index]):
        return ended
    live = [job for job in call_attempts(state, index) if job.recorded is None and not job.dismissed]
    started = (job_state(job) is not State.queued if job.call is not None else _is_in(job, index) for job in live)
    return State.running if any(started) else State.queued


def _is_in(job: JobState, index: int) -> bool:
    return (current := job.current_call()) is not None and current[1] == index


def call_attempts(state: RunState, index: int) -> list[JobState]:
    jobs = list(state.attempts.get(index, ()))
    if isinstance(outcome := state.outcome(index), Stored):
        jobs.append(outcome.worker.job)
    elif outcome is None and state.edition.workers:
        jobs += [job for job in state.live_jobs() if _is_in(job, index)]
    elif isinstance(outcome, Verdict):  # A worker may have been stopped in it.
        workers = (worker for job in list(outcome.batch.lane.jobs.values()) for worker in job.last_start())
        jobs += [worker.job for worker in workers if worker.current_call() == (outcome.batch, index)]
    return list(dict.fromkeys(jobs))


def call_counts(state: RunState) -> dict[State, int]:
    counts = state.counts
    running = min(len(running_calls(state)), counts[PENDING])
    ended = {name: counts[status] for status, name in _ENDED_CALL.items()}
    return {State.queued: counts[PENDING] - running, State.running: running, **ended}


def waiting(statuses: Iterable[JobStatus]) -> tuple[Counter[str], datetime | None]:
    """Why the pending ones among these wait, and when the first is expected to start."""
    pending = [status for status in statuses if status_state(status) is State.queued]
    first = min((status.started for status in pending if status.started), default=None)
    return Counter(status.reason for status in pending if status.reason), moment(first)


def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).astimezone()


def job_usage(job: JobState) -> Usage:
    """Accounting merged with the workers' own figures. The ranks' CPU times add up; the rest are peaks."""
    measured = [worker.usage for worker in job.last_start() if worker.usage]
    cpu_time = sum(usage["cpu_time"] or 0 for usage in measured) or None
    return merge_usage(job.status.usage, *measured, {"cpu_time": cpu_time})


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
