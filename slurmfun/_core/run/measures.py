"""How long each call has taken and how much memory it has held, whether it has returned, was killed or is running."""

from collections.abc import Iterable, Iterator

from slurmfun._core.run.job_snapshot import JobSnapshot
from slurmfun._core.run.outcomes import Aborted, Raised, Returned
from slurmfun._core.run.snapshot import Snapshot


def durations(snapshot: Snapshot, now: float, calls: range | None = None) -> Iterator[tuple[int, float]]:
    """The seconds of each of these calls, or of all, that has begun. `now` is the cluster's time."""
    for span, outcome in snapshot.outcomes.spans(calls or range(snapshot.size)):
        if isinstance(outcome, Returned):
            seconds = memoryview(outcome.seconds).cast("f")[span.start - outcome.calls.start :]
            yield from zip(span, seconds, strict=False)
        elif isinstance(outcome, Raised):
            yield span.start, outcome.seconds
        else:
            begun = span if len(span) == 1 else snapshot.carried(span) if outcome else snapshot.running
            for index in filter(span.__contains__, begun):
                if (so_far := _unfinished(snapshot, index, outcome, now)) is not None:
                    yield index, so_far


def elapsed(snapshot: Snapshot, index: int, now: float) -> float | None:
    return next((seconds for _, seconds in durations(snapshot, now, range(index, index + 1))), None)


def peak(snapshot: Snapshot, index: int) -> int | None:
    """In bytes. A call that has had a job to itself has that job's figure."""
    if (jobs := snapshot.jobs_of(index)) and jobs[-1].call is not None:
        return int(jobs[-1].usage.get("max_rss") or 0) or None
    outcome, position = snapshot.outcomes[index], 0
    if isinstance(outcome, Returned):
        peaks, position = outcome.peaks, index - outcome.calls.start
    elif isinstance(outcome, Raised):
        peaks = outcome.peaks
    else:
        peaks = stop.peaks if outcome and (stop := snapshot.stops.get((outcome.batch, index))) else b""
    if peaks:
        return memoryview(peaks).cast("I")[position if len(peaks) > 4 else 0] << 10
    return _peak_without_record(jobs[-1], index) if jobs else None


def _peak_without_record(job: JobSnapshot, index: int) -> int | None:
    """The workers of earlier releases measured only themselves, and a call may have ended with its job."""
    shown = (call.memory for call in job.current_calls if call.index == index and job.status.over)
    return next(shown, 0) or (0 if job.slots else int(job.usage.get("max_rss") or 0)) or None


def highest_peak(snapshot: Snapshot) -> int:
    """In bytes, that of the heaviest call which has returned or raised in a slot."""
    outcomes = (outcome for _, outcome in snapshot.outcomes.spans(range(snapshot.size)))
    peaks = (outcome.peaks for outcome in outcomes if isinstance(outcome, Returned | Raised) and outcome.peaks)
    return max((max(memoryview(each).cast("I")) for each in peaks), default=0) << 10


def busy_share(jobs: Iterable[JobSnapshot], now: float) -> float | None:
    """How much of their jobs' time the slots have spent in calls. A node that has left early is still paid for."""
    busy = whole = 0.0
    for job in (job for job in jobs if job.slots and job.began):
        own = max((usage.get("elapsed") or 0 for usage in job.measured), default=0) if job.closed else 0
        until = job.began + own if own else job.status.ended if job.status.over else now
        if until:
            busy += job.seconds + sum(max(0, until - call.since) for call in job.current_calls if call.since)
            whole += job.slots * (until - job.began + job.earlier_seconds)
    return min(1, busy / whole) if whole > 0 else None


def _unfinished(snapshot: Snapshot, index: int, outcome: Aborted | None, now: float) -> float | None:
    if outcome and (stop := snapshot.stops.get((outcome.batch, index))):
        return stop.seconds
    if outcome and outcome.raised:
        return outcome.raised.seconds
    if not (jobs := snapshot.jobs_of(index)) or not (outcome or index in snapshot.running):
        return None
    job = jobs[-1]
    for batch, its_index, since, _ in job.current_calls:
        if its_index == index and (outcome is None or outcome.batch == batch):
            until = job.status.ended if job.status.over else now
            return max(0.0, until - since) if until and since else 0.0 if job.has_labels else None
    return None
