"""The parts of a run's state. They are changed only through `RunState.apply` and `RunState.observe`."""

from __future__ import annotations

import enum
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from slurmfun._core.run.outcomes import Raised, Stop
from slurmfun._core.run.submit_limit import Queue, queue_of
from slurmfun._format import owners, slots
from slurmfun._format.events import Cause, Failure, Location, Requested, Submitted
from slurmfun._format.inbox import Message
from slurmfun._format.layout import RELATIVE
from slurmfun._format.owners import Owner
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Policy, Settings
from slurmfun._format.status import JobStatus, SbatchReply, Usage
from slurmfun._options import Resources

_PENDING = JobStatus()


@dataclass(eq=False)
class Pool:
    """The batches that have the same settings and resources, so that one kind of job can run them all."""

    id: int
    settings_number: int
    settings: Settings
    generation: int  # How many resubmissions the run had had when these settings were stored.
    resources: Resources
    active: dict[int, Batch] = field(default_factory=dict)
    jobs: dict[str, TrackedJob] = field(default_factory=dict)  # If Slurm has given an id twice, this has the later job.
    live: dict[int, TrackedJob] = field(default_factory=dict)  # The jobs whose end is not in the ledger.
    defaults: dict[str, int] = field(default_factory=dict)  # What its jobs were given where they named no amount.
    is_open: bool = False  # Whether an executor is adding calls to it, which its workers wait for.
    awaits_held_calls: bool = False  # Whether its workers have been told that more calls are to come.
    inbox: list[Message] | None = None  # A pool has one from when it is open, or first has a held batch.
    inbox_written: int = 0  # How many of the messages this process has written.
    deaths_in_a_row: int = 0  # How many workers have died in their first call since any call last ended.
    false_alarms: int = 0  # How many interrupted exceptions have turned out to be their calls' own.
    irreplaceable: int = 0  # How many workers could not start, or were cancelled from outside. None replaces them.
    last_failure: Failure | None = None  # Why the worker that ended last did so, if it was one of those.

    @property
    def policy(self) -> Policy:
        return self.settings.policy

    @property
    def queue(self) -> Queue:
        return queue_of(self.resources)

    def expects_more(self) -> bool:
        """Whether it is open, or has calls that are waiting for their inputs or for the cache."""
        return self.is_open or any(batch.request.held for batch in self.active.values())

    def busy(self) -> list[Batch]:
        """The batches that have work for a job."""
        return [batch for batch in self.active.values() if batch.opened and batch.pending]


@dataclass(eq=False)
class Batch:
    """Calls that go out together, and that have had the same attempts so far."""

    id: int
    pool: Pool
    request: Requested
    opened: bool = False  # Until then its calls wait, because a job of an earlier batch may still run them.
    pending: Ranges = field(default_factory=Ranges)  # The calls that have not ended, and not moved to a later batch.
    ready: Ranges = field(default_factory=Ranges)  # Those of them that may run, and have no job of their own.
    to_retry: Ranges = field(default_factory=Ranges)  # The calls that raised something that `Retry.on` names.
    calls: Ranges = field(default_factory=Ranges)  # The calls that it had when it was opened.
    slices: list[int] = field(default_factory=list)  # The first call of each. Empty if each call has a job.
    sent: Ranges = field(default_factory=Ranges)  # The calls that have had a job of their own.
    skips: Ranges = field(default_factory=Ranges)  # The calls that its jobs should no longer run.
    raised_or_skipped: Ranges = field(default_factory=Ranges)  # Its jobs will not go back to these calls.
    given_back: Ranges = field(default_factory=Ranges)  # The calls that their worker has left for the others.
    stopped: dict[int, Stop] = field(default_factory=dict)  # The calls whose slots have died, until that is judged.
    begun: set[int] = field(default_factory=set)  # The slices that a journal shows to be claimed.
    fenced: dict[int, str] = field(default_factory=dict)  # For each fenced slice, who held it last.

    @property
    def time_per_call(self) -> float | None:
        return self.request.limits.get("time", self.pool.policy.time_per_call)

    @property
    def mem_per_call(self) -> int | None:
        """In MiB."""
        return int(self.request.limits.get("mem", 0)) or slots.memory_of(self.pool.policy.slots)

    def bounds(self, first: int) -> tuple[int, int]:
        """The calls of the slice that starts at `first` lie between these two."""
        if not self.slices:
            return first, first + 1
        following = bisect_right(self.slices, first)
        return first, self.slices[following] if following < len(self.slices) else sys.maxsize

    def slices_with(self, calls: Ranges) -> Iterator[int]:
        if not self.slices:
            yield from calls
        position = 0
        for span in calls.spans() if self.slices else ():
            start = max(position, bisect_right(self.slices, span.start) - 1)
            position = bisect_right(self.slices, span[-1])
            yield from self.slices[start:position]


@dataclass(eq=False)
class Submission:
    """One run of sbatch, and the array that it made."""

    id: int
    request: Submitted
    pool: Pool
    batch: Batch | None  # None for workers, which serve every batch of the pool.
    first_job: int
    throttle: int | None
    throttle_sent: int | None
    resources: Resources  # What its waiting jobs ask for.
    figures_then: dict[str, int]  # How many figures of memory and time the run had when that was chosen.
    updates: int  # How many the run had had when it was submitted.
    excluded: tuple[str, ...] = ()  # The bad nodes that this process has last tried to keep its jobs from.
    excluded_at: float = 0
    reply: SbatchReply | None = None  # It is known only to the process that ran sbatch, or looked for its array.
    array: str = ""
    cluster: str = ""
    owner: Owner = field(default_factory=Owner)  # What tells its array from another that has the same id.
    adopted_script: str = ""  # If an earlier run has submitted its jobs, their batch script.
    jobs: dict[str, TrackedJob] = field(default_factory=dict)
    live: int = 0  # How many of the jobs have no end in the ledger.
    journals: dict[str, Journal] = field(default_factory=dict)
    # These are known only to the process that asks Slurm to change its jobs.
    answer: Answer | None = None  # The latest.
    change_reply: tuple[Change, Answer] | None = None  # It is kept until the ledger has what follows from it.

    def adopt(self, script: str, busy: list[str]) -> None:
        """Note that its jobs have come from an earlier run, and which of them were still in a call there."""
        self.adopted_script = script
        self.owner = self.owner._replace(paths=owners.of_script(script).paths)
        for id in busy:
            self.jobs[id].was_busy = True

    def most_running(self) -> int:
        """How many of its jobs may run at once. While sbatch has not answered, all that were asked for count."""
        jobs = self.live if self.array else len(self.request.tasks)
        return min(self.throttle or jobs, jobs)

    def batches(self) -> list[Batch]:
        return [self.batch] if self.batch else self.pool.busy()


class Answer(enum.Enum):
    """What Slurm has said to a change."""

    MADE = enum.auto()
    NOT_IN_PLACE = enum.auto()
    REFUSED = enum.auto()  # It would not take new jobs in their place either.


class Change(NamedTuple):
    """What Slurm is to give the waiting jobs of one array."""

    submission: Submission
    jobs: list[TrackedJob]
    resources: Resources
    before: Resources  # These two have the site's defaults filled in.
    after: Resources
    is_needed: bool  # Whether it is worth their place in the queue.
    updates: int  # How many the run had had when it was worked out.


@dataclass(eq=False, slots=True)
class TrackedJob:
    number: int
    id: str
    submission: Submission
    call: int | None  # None for a worker, which claims slices.
    resources: Resources  # What it asks for, or has asked for.
    status: JobStatus = _PENDING  # The latest that is known.
    ended: JobStatus | None = None  # What the ledger says of its end.
    cause: Cause | None = None  # Why it left work undone.
    dismissed: bool = False
    was_recalled: bool = False
    retired: bool = False
    passed_on: bool = False
    was_busy: bool = False  # Whether it was in a call of an earlier run when it was adopted.
    journals: list[Journal] = field(default_factory=list)
    # The rest is known only to this process.
    over_at: float | None = None  # When its latest start was first seen to be over.
    claims: list[tuple[int, Batch, int]] = field(default_factory=list)  # The starts and slices that fences have shown.
    log_read: bool = False
    log_tail: str | None = None  # None if there is no log.
    fenced_through: int = -1  # The slices of its starts up to this one have been fenced.
    cancelled_at: float | None = None
    cannot_start: bool = False  # Whether the driver has the claim to its next start.

    @property
    def log(self) -> str:
        return RELATIVE.log(self.submission.id, self.id)

    def pending_in(self) -> Batch | None:
        """Its batch, if it has a call of its own and that call still depends on it."""
        batch = self.submission.batch
        return batch if batch and self.call is not None and self.call in batch.pending else None

    def last_start(self) -> list[Journal]:
        """The journals, one for each rank, of its latest start. A job starts again each time that it is requeued."""
        latest = max([self.status.restarts, *(journal.restart for journal in self.journals)])
        return [journal for journal in self.journals if journal.restart == latest]

    def began(self) -> float:
        """When its latest start did, or 0 if that is not known."""
        started = self.status.started if self.status.state == "RUNNING" else None
        return started or min((journal.began for journal in self.last_start()), default=0)

    def counted_starts(self) -> set[int]:
        """The starts that raised a `Continue` which counts against `max_continues`."""
        return {journal.restart for journal in self.journals if journal.counted}

    def closed(self) -> bool:
        """Whether every rank has written its last record."""
        journals = self.last_start()
        return bool(journals) and len(journals) == journals[0].ranks and all(journal.closed for journal in journals)

    def interrupted(self) -> Journal | None:
        """The journal of its latest start that has an interrupted exception. Among ranks, that is the earliest."""
        found = ((each.interruption.time, each.rank, each) for each in self.last_start() if each.interruption)
        return min(found, default=(0, 0, None))[2]

    def has_run_a_call(self) -> bool:
        return bool(self.submission.adopted_script) or any(journal.calls_run for journal in self.last_start())

    def is_elsewhere(self) -> bool:
        """Whether it serves another run of its executor, and has not been seen in this one."""
        return not self.last_start() and (self.passed_on or bool(self.submission.adopted_script))

    def is_busy(self) -> bool:
        return bool(self.current_calls()) or (self.was_busy and not self.journals)

    def slots(self) -> int:
        """How many calls it can run at once, if it has slots and has said so."""
        return sum(journal.slots for journal in self.last_start()) if self.submission.pool.policy.slots else 0

    def nodes(self) -> str:
        """A journal says where a job runs long before the next squeue does, and Slurm forgets it at a requeue."""
        named = sorted({journal.node for journal in self.last_start() if journal.node})
        return self.status.nodes if self.status.nodes and (self.status.over or len(named) != 1) else ",".join(named)

    def current_calls(self) -> dict[int, Running]:
        """The calls that it is in, or that it was in when it was stopped."""
        return {index: call for journal in self.last_start() for index, call in journal.current_calls().items()}


class Running(NamedTuple):
    """A call that a job has begun, and for which it has stored no outcome."""

    batch: Batch
    slice: int
    since: float | None = None  # It is None until the journal has said, which it does within about a second.
    memory: int = 0  # The bytes that it holds, if it has been among the heaviest of its node.
    is_first: bool = False  # Whether no call had ended on its node when it began.
    is_fatal: bool = False  # Whether its process has died in it, and has taken the job along.


class Interruption(NamedTuple):
    """An exception that the end of its job may have caused. Its call has not ended until Slurm has said so."""

    call: int
    raised: Raised
    types: list[str]
    time: float


@dataclass(eq=False, slots=True)
class Journal:
    """What one rank, or one node, of one start of a job has written so far."""

    job: TrackedJob
    name: str
    restart: int
    rank: int
    ranks: int = 1
    node: str = ""
    slots: int = 0  # How many the node has. It is 0 where no parent writes the journal.
    cpus: int = 0  # How many Slurm has given the job on the node, if the journal says.
    began: float = 0
    offset: int = 0  # How much of it has been read.
    log_offset: int = 0
    batch: Batch | None = None
    slice: int = 0
    next_call: int = 0
    running: dict[int, Running] = field(default_factory=dict)  # The calls that it has said are running.
    calls_run: int = 0
    calls_stopped: int = 0  # Those that have ended with their slot's process.
    seconds: float = 0  # The time spent in the function.
    longest: float = 0  # That of the slowest call.
    peak: int = 0  # The bytes of the heaviest call that has returned, where a parent has measured them.
    value: Location | None = None  # Where its latest value is. A call has returned once every rank has one.
    continued: Counter[tuple[int, int]] = field(
        default_factory=Counter
    )  # By batch and call, how often it raised `Continue`.
    counted: Counter[tuple[int, int]] = field(default_factory=Counter)  # How often that counts against `max_continues`.
    interruption: Interruption | None = None
    load_error: str = ""  # Why the function never started, in words that follow the job's name.
    failed: bool = False
    usage: Usage = field(default_factory=dict)
    closed: bool = False
    leaves_work: bool = False  # Whether it has left with calls that it had claimed.

    @property
    def path(self) -> str:
        return f"{RELATIVE.journals(self.job.submission.id)}/{self.name}"

    def has_ended_a_call(self) -> bool:
        return bool(self.calls_run or self.calls_stopped)

    def current_calls(self) -> dict[int, Running]:
        """Slots name each call that they are in. Where calls run one at a time, it is the next one of the slice."""
        if self.batch is None or (self.closed and not self.interruption):
            return {}
        if self.batch.pool.policy.slots:
            return self.running
        ahead = self.batch.calls.within(self.next_call, self.batch.bounds(self.slice)[1])
        if not ahead or (index := ahead.edges[0]) in self.batch.given_back:
            return {}
        return {index: self.running.get(index) or Running(self.batch, self.slice, is_first=not self.has_ended_a_call())}
