"""One monitor serves every run and job of a cluster: one squeue a tick, and sacct for ended jobs.

A query that fails changes nothing. A tick looks only at watches that existed when its query
began, so a job is never missed for being too new.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from slurmfun._engine.loop import nap
from slurmfun._errors import ConnectError
from slurmfun._log import Outage, logger
from slurmfun._schedulers.base import AccountingOffError, Listing, Scheduler, UnavailableError, array_of
from slurmfun._store.layout import EXIT_RAISED
from slurmfun._store.status import UNKNOWN, JobStatus
from slurmfun._transport.channel import UnreachableError

FASTEST, SLOWEST, _BACK_OFF = 1.0, 30.0, 1.5
_JOBS_PER_SECOND = 300  # A long queue costs more to list, so it is listed less often from the start.
ACCOUNTING_BATCH = 500
_GATHER_SECONDS = 300  # How long ended jobs may wait for a batch to fill.
_LAG_SECONDS = 60  # How long a record may take to reach the database...
_OUTAGE_SECONDS = 600  # ...and how long the database may be down, before we do without.
_CLOCK_SKEW = 300

Answer = asyncio.Future[dict[str, Listing] | None]


@dataclass(eq=False)
class Watch:
    """The jobs of one array, or one plain job, as last seen."""

    array: str
    cluster: str
    statuses: dict[str, JobStatus]
    on_change: Callable[[], None]
    identity: tuple[str, str] | None = None  # Name and script, to tell the job from a reuse of its id.
    submitted: float = 0
    discover: bool = False  # Take every task that turns up, and not only those in `statuses`.
    interval: float | None = None
    eager: bool = False  # Someone waits for accounting.
    changed: set[str] = field(default_factory=set)
    listing: Listing = field(default_factory=Listing)
    seen_at: float | None = None  # When the queue is last known to have had it.
    checked: bool = False
    error: Exception | None = None
    owed: dict[str, float] = field(default_factory=dict)  # Ended jobs without accounting: since when.
    asked: set[str] = field(default_factory=set)

    def update(self, job: str, status: JobStatus) -> None:
        if self.statuses.get(job) is not status and self.statuses.get(job) != status:
            self.statuses[job] = status
            self.changed.add(job)
        if status.over and not status.accounted:
            self.owed.setdefault(job, time.monotonic())
        elif self.owed:
            self.owed.pop(job, None)
            self.asked.discard(job)

    def owns(self, listing: Listing) -> bool:
        if self.identity is None or self.seen_at is not None:
            return True
        return listing.name == self.identity[0] or listing.script == self.identity[1]


class Monitor:
    def __init__(self, scheduler: Scheduler) -> None:
        self.outage = Outage("Slurm is not answering, so what is shown of the jobs is stale; they are not affected")
        self._scheduler = scheduler
        self._accounting_outage = Outage("Slurm's accounting is not answering; statistics may be incomplete")
        self._accounting = True
        self._watches: set[Watch] = set()
        self._askers: list[tuple[str, Answer]] = []
        self._task: asyncio.Task[None] | None = None
        self._hurried = asyncio.Event()
        self._interval = FASTEST
        self._woke_at = self._last_tick = self._due = float("-inf")

    def add(self, watch: Watch, within: float = FASTEST) -> None:
        self._watches.add(watch)
        self.ask_within(min(within, watch.interval or within))

    def remove(self, watch: Watch) -> None:
        self._watches.discard(watch)

    def ask_within(self, seconds: float) -> None:
        """Have the next tick at most this long after the last one."""
        if self._task is None:
            self._woke_at, self._due, self._interval = time.monotonic(), float("inf"), FASTEST
            self._task = asyncio.create_task(self._run())
        if not self.outage.ongoing:
            self._interval = min(self._interval, max(seconds, FASTEST))
        due = max(self._woke_at + seconds, self._last_tick + max(seconds, self._scheduler.shortest_interval))
        if due < self._due and (not self.outage.ongoing or self._due == float("inf")):
            self._due = due
            self._hurried.set()

    async def next_queue(self, cluster: str = "", within: float = 0) -> dict[str, Listing] | None:
        """The answer to the next tick's query, after the watches have had it. None if it fails."""
        future: Answer = asyncio.Future()
        self._askers.append((cluster, future))
        self.ask_within(within)
        return await future

    async def _run(self) -> None:
        while self._watches or self._askers:
            self._hurried.clear()
            if (delay := self._due - time.monotonic()) > 0:
                await nap(self._hurried, delay)
                continue
            self._interval = min(SLOWEST, self._interval * _BACK_OFF)
            usual = max(self._interval, min(SLOWEST, sum(len(w.statuses) for w in self._watches) / _JOBS_PER_SECOND))
            pause = min((watch.interval or usual for watch in self._watches), default=usual)
            self._last_tick, self._due = time.monotonic(), float("inf")
            watches, askers, self._askers = list(self._watches), self._askers, []
            for cluster in {watch.cluster for watch in watches} | {cluster for cluster, _ in askers}:
                futures = [future for wanted, future in askers if wanted == cluster]
                await self._tick(cluster, [watch for watch in watches if watch.cluster == cluster], futures)
            self._due = min(self._due, time.monotonic() + pause)
        self._task = None

    async def _tick(self, cluster: str, watches: list[Watch], askers: list[Answer]) -> None:
        queue = None
        try:
            others = [watch.array for watch in watches if watch.identity is None]
            listed = await self._scheduler.queue(cluster, others)
            memory = await self._scheduler.forgets_after(cluster)
            self.outage.ended()
            for watch in watches:
                if watch.discover and not watch.checked and watch.array not in listed:
                    _resolve_raw_id(watch, listed)
                _take_listing(watch, listed.get(watch.array), memory)
            queue = listed
            await self._account(cluster, watches)
        except UnavailableError as error:
            self.outage.began(error)
        except UnreachableError:
            pass  # The link has said so.
        except Exception as error:  # A lasting ConnectError, or a bug. Either way, nobody may hang.
            if not isinstance(error, ConnectError):
                logger.exception("the monitor failed")
            for watch in watches:
                watch.error = error
            for future in (future for future in askers if not future.done()):
                future.set_exception(error)
        for watch in watches:
            watch.checked |= queue is not None
            if watch.changed or watch.error:
                watch.on_change()
        for future in (future for future in askers if not future.done()):
            future.set_result(queue)

    async def _account(self, cluster: str, watches: list[Watch]) -> None:
        now = time.monotonic()
        owed = [(watch, job) for watch in watches for job in watch.owed]
        if not self._accounting:
            return _give_up(owed)
        if not any(_is_urgent(watch, job, now) for watch, job in owed):
            owed = [(watch, job) for watch, job in owed if job not in watch.asked]
            del owed[len(owed) // ACCOUNTING_BATCH * ACCOUNTING_BATCH :]
        for start in range(0, len(owed), ACCOUNTING_BATCH):
            batch = owed[start : start + ACCOUNTING_BATCH]
            for watch, job in batch:
                if job not in watch.asked:
                    watch.asked.add(job)
                    watch.owed[job] = now
            try:
                records = await self._scheduler.account(cluster, list({job: None for _, job in batch}))
            except AccountingOffError:
                logger.info("this site keeps no accounting, so statistics are the workers' own")
                self._accounting = False
                return _give_up(owed)
            except UnavailableError as error:
                self._accounting_outage.began(error)
                return _give_up(
                    [(watch, job) for watch, job in owed if now > watch.owed.get(job, now) + _OUTAGE_SECONDS]
                )
            if self._accounting_outage.ongoing:  # The controller sends its backlog only now.
                for watch, job in owed:
                    watch.owed[job] = now
            self._accounting_outage.ended()
            for watch, job in batch:
                _take_record(watch, job, records.get(array_of(job), Listing()), now)
        return None


def _resolve_raw_id(watch: Watch, listed: dict[str, Listing]) -> None:
    """An array task's $SLURM_JOB_ID is a plain number, but it is listed under its array."""
    for array, listing in listed.items():
        for job, status in listing.jobs.items():
            if status.raw_id == watch.array:
                watch.array, watch.statuses, watch.discover = array, {job: JobStatus()}, False
                return


def _take_listing(watch: Watch, listing: Listing | None, memory: float) -> None:
    now, listed = time.time(), {}  # The monotonic clock stops while a laptop sleeps.
    if listing and watch.owns(listing):
        watch.listing, listed = listing, listing.jobs
    too_soon_to_forget = watch.seen_at is not None and now < watch.seen_at + memory
    if watch.discover and listed and not watch.checked:
        first = min(status.submitted or 0 for status in listed.values())
        watch.submitted = first
        # The bare id stands for tasks that may have left the queue, until accounting has named them.
        if watch.array not in listed and now < first + memory - _LAG_SECONDS:
            del watch.statuses[watch.array]
    for job in watch.statuses.keys() | listed.keys() if watch.discover else list(watch.statuses):
        old, new = watch.statuses.get(job), listed.get(job)
        if new and not (old and old.over and not old.forgotten and new.over and new.restarts <= old.restarts):
            never_ran = new.over and not new.started
            watch.update(job, replace(new, accounted=True) if never_ran else new)
        elif old and (new or old.forgotten):
            watch.update(job, old)
        elif old and old.over:
            watch.update(job, replace(old, forgotten_for=memory))
        elif old and too_soon_to_forget and listed and old.state == "PENDING" and job != watch.array:
            # Only a task that is cancelled before it starts leaves the queue at once, and unrecorded.
            watch.update(job, replace(old, state="CANCELLED", reason="", started=None, accounted=True))
        elif old:
            gone_for = 0 if too_soon_to_forget else memory
            watch.update(job, replace(old, state=UNKNOWN, reason="", started=None, forgotten_for=gone_for))
    if listed:
        watch.seen_at = now


def _is_urgent(watch: Watch, job: str, now: float) -> bool:
    status = watch.statuses[job]
    needs_explaining = status.state != "COMPLETED" and status.exit_code != EXIT_RAISED
    return watch.eager or (needs_explaining and job not in watch.asked) or now > watch.owed[job] + _GATHER_SECONDS


def _take_record(watch: Watch, job: str, records: Listing, now: float) -> None:
    status = watch.statuses[job]
    # Ids wrap around, and until this job's row has landed, an older job's answers for it.
    rows = {id: row for id, row in records.jobs.items() if (row.submitted or 0) >= watch.submitted - _CLOCK_SKEW}
    if rows and not watch.listing.cwd:
        watch.listing = records
    if watch.discover and job == watch.array and job not in rows and (rows or len(watch.statuses) > 1):
        del watch.statuses[job], watch.owed[job]
        watch.changed.add(job)
        for id in rows.keys() - watch.statuses.keys():
            watch.update(id, replace(rows[id], forgotten_for=0, accounted=True))
    elif (row := rows.get(job)) and status.state == UNKNOWN:
        watch.update(job, replace(row, restarts=status.restarts, forgotten_for=status.forgotten_for, accounted=True))
    elif row and row.state == status.state and row.accounted:
        watch.update(job, replace(status, usage=row.usage, step_out_of_memory=row.step_out_of_memory, accounted=True))
    elif now + (status.forgotten_for or 0) >= watch.owed[job] + _LAG_SECONDS:
        _give_up([(watch, job)])


def _give_up(owed: list[tuple[Watch, str]]) -> None:
    for watch, job in owed:
        if watch.discover and job == watch.array and len(watch.statuses) > 1:
            del watch.statuses[job], watch.owed[job]
            watch.changed.add(job)
        else:
            watch.update(job, replace(watch.statuses[job], accounted=True))
