"""The parts of a run's state. `state.py` says how they change.

A *batch* is calls that go out together, with the same settings and the same history. A *lane*
holds the batches that one kind of job can run. A *slice*, named by its first call, is what a
worker claims: one call, or with `workers=` many. A *submission* is one sbatch.
"""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field

from slurmfun._format.events import Cause, Edition, Fault, Requested, Submitted
from slurmfun._format.ranges import Ranges
from slurmfun._format.status import JobStatus, Usage
from slurmfun._jobs.scheduler import RefusedError
from slurmfun._options import Resources

_PENDING = JobStatus()


@dataclass(eq=False)
class Lane:
    id: int
    edition: Edition
    resources: Resources
    batches: list[Batch] = field(default_factory=list)
    jobs: dict[str, JobState] = field(default_factory=dict)  # By id; with `workers=` only.
    lost: int = 0  # Workers that ended in a way that a replacement would repeat.
    last_loss: Fault | None = None  # Set while the worker that ended last was one of those.

    @property
    def packed(self) -> bool:
        return self.edition.workers is not None

    def has_live_workers(self) -> bool:
        return any(job.recorded is None for job in self.jobs.values())

    def busy(self) -> list[Batch]:
        return [batch for batch in self.batches if batch.opened and batch.outstanding]


@dataclass(eq=False)
class Batch:
    id: int
    lane: Lane
    request: Requested
    outstanding: Ranges = field(default_factory=Ranges)  # Calls whose fate is still this batch's.
    to_retry: Ranges = field(default_factory=Ranges)  # Raised something that `Retry.on` names.
    opened: bool = False
    calls: Ranges = field(default_factory=Ranges)  # What workers were told to run.
    slices: list[int] = field(default_factory=list)
    sent: Ranges = field(default_factory=Ranges)  # Calls that have a job of their own.
    skips: Ranges = field(default_factory=Ranges)  # Calls that workers should no longer run.
    passed: Ranges = field(default_factory=Ranges)  # Calls that a worker has raised in, or skipped.
    begun: set[int] = field(default_factory=set)
    fenced: dict[int, str] = field(default_factory=dict)  # Slice: the last worker that held it.

    def bounds(self, first: int) -> tuple[int, int]:
        if not self.lane.packed:
            return first, first + 1
        following = bisect_right(self.slices, first)
        return first, self.slices[following] if following < len(self.slices) else sys.maxsize

    def slices_with(self, calls: Ranges) -> Iterator[int]:
        if not self.lane.packed:
            yield from calls
            return
        position = 0
        for span in calls.spans():
            start = max(position, bisect_right(self.slices, span.start) - 1)
            position = bisect_right(self.slices, span[-1])
            yield from self.slices[start:position]


@dataclass(frozen=True)
class Answer:
    """Which array a submission turned out to have, or why it has none."""

    array: str = ""
    cluster: str = ""
    refusal: RefusedError | None = None
    fresh: bool = False  # sbatch gave the id just now.


@dataclass(eq=False)
class Submission:
    id: int
    request: Submitted
    lane: Lane
    first_job: int
    throttle: int | None
    array: str = ""
    cluster: str = ""
    jobs: dict[str, JobState] = field(default_factory=dict)  # By id.
    unjudged: int = 0
    journals: dict[str, Worker] = field(default_factory=dict)
    # What this process alone knows.
    listed: int = 0  # How many names the directory of journals had.
    asking: bool = False
    inherited: bool = False  # Its own driver is gone, so its array must be looked for.
    answer: Answer | None = None
    throttle_sent: int | None = None


@dataclass(eq=False, slots=True)
class JobState:
    number: int
    id: str
    submission: Submission
    call: int | None  # None for a worker that claims slices.
    status: JobStatus = _PENDING
    recorded: JobStatus | None = None  # The ledger's word that it is over, and judged.
    cause: Cause | None = None  # Why it left work undone.
    dismissed: bool = False
    workers: list[Worker] = field(default_factory=list)
    # What this process alone knows.
    over_at: float = 0
    inspected: bool = False
    log_tail: str | None = None  # None: there is no log.
    swept: int = -1  # The slices of its starts up to this one have been fenced.
    killed_at: float | None = None

    def last_start(self) -> list[Worker]:
        """The workers, one for each rank, of its latest start."""
        seen = max((worker.restart for worker in self.workers), default=0)
        return [worker for worker in self.workers if worker.restart == max(seen, self.status.restarts)]

    def counted_starts(self) -> set[int]:
        """Those that raised a `Continue` which counts against max_continues."""
        return {worker.restart for worker in self.workers if worker.continued}

    def closed(self) -> bool:
        workers = self.last_start()
        return bool(workers) and len(workers) == workers[0].size and all(worker.closed for worker in workers)

    def current_call(self) -> tuple[Batch, int] | None:
        """The call that a live worker is in."""
        if self.status.over:
            return None
        return next(filter(None, (worker.current_call() for worker in self.last_start())), None)


@dataclass(eq=False, slots=True)
class Worker:
    """One journal, and what it has said so far."""

    job: JobState
    name: str
    restart: int
    rank: int
    size: int = 1
    offset: int = 0
    log_offset: int = 0
    batch: Batch | None = None
    slice: int = 0
    next_call: int = 0
    calls_run: int = 0
    seconds: float = 0  # Spent in the function.
    value: Stored | None = None  # Of one rank, until all have theirs.
    continued: bool | None = None  # Raised Continue: whether that counts against max_continues.
    broken: str = ""
    failed: bool = False
    usage: Usage = field(default_factory=dict)
    closed: bool = False

    def current_call(self) -> tuple[Batch, int] | None:
        if self.batch is None or self.closed:
            return None
        ahead = self.batch.calls.within(self.next_call, self.batch.bounds(self.slice)[1])
        return (self.batch, ahead.edges[0]) if ahead else None


@dataclass(frozen=True, slots=True)
class Stored:
    """The results of consecutive calls, at these bytes of a journal."""

    worker: Worker
    start: int
    stop: int
    calls: range
    ranks: tuple[Stored, ...] = ()


@dataclass(frozen=True, slots=True)
class Raised:
    """A call's own exception, at these bytes of a journal."""

    worker: Worker
    start: int
    stop: int
    batch: Batch
    type_name: str
    text: str
    where: str


@dataclass(frozen=True, slots=True)
class Verdict:
    """A driver's finding that calls have ended with no record."""

    batch: Batch
    fault: Fault


Outcome = Stored | Raised | Verdict
