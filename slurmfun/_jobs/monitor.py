"""One monitor serves every run and job of a cluster: one squeue a tick, and sacct for ended jobs.

A query that fails changes nothing. A tick looks only at watches that existed when its query
began, so a job is never missed for being too new.
"""

import asyncio
import contextlib
import time

from slurmfun._errors import ConnectError
from slurmfun._format.status import UNKNOWN, JobStatus
from slurmfun._jobs.listings import Listings
from slurmfun._jobs.scheduler import AccountingOffError, Listing, Scheduler, UnavailableError, array_of
from slurmfun._jobs.watch import Watch
from slurmfun._log import Outage, logger
from slurmfun._loop import wait_for_event
from slurmfun._site.channel import UnreachableError

FASTEST, SLOWEST, _BACK_OFF = 1.0, 30.0, 1.5
_JOBS_PER_SECOND = 300  # A long queue costs more to list, so it is listed less often from the start.
ANSWER_SECONDS = 10  # How long opening a run waits for the scheduler.
ACCOUNTING_SECONDS = 15  # How long a user is kept waiting for statistics.
_ACCOUNTING_BATCH = 500
_OUTAGE_SECONDS = 600  # How long the database may be down before we do without it.
_ASK_AGAIN_SECONDS = 2

_Waiter = asyncio.Future[dict[str, Listing] | None]


class Monitor:
    def __init__(self, scheduler: Scheduler, listings: Listings) -> None:
        self.outage = Outage("Slurm is not answering, so what is shown of the jobs is stale; they are not affected")
        self._scheduler = scheduler
        self._listings = listings
        self._accounting_outage = Outage("Slurm's accounting is not answering; statistics may be incomplete")
        self._accounting = True
        self._watches: set[Watch] = set()
        self._waiters: list[tuple[str, _Waiter]] = []
        self._task: asyncio.Task[None] | None = None
        self._wake_early = asyncio.Event()
        self._interval = FASTEST
        self._woke_at = self._last_tick = self._due = float("-inf")

    def add(self, watch: Watch, within: float = FASTEST) -> None:
        self._watches.add(watch)
        self.ask_within(min(within, watch.interval or within))

    def remove(self, watch: Watch) -> None:
        self._watches.discard(watch)

    def live_jobs(self, cluster: str) -> dict[str, JobStatus]:
        """The state of a job is unknown if it is only in a ledger, and the queue has not been seen to have it."""
        found: dict[str, JobStatus] = {}
        for watch in (each for each in self._watches if each.cluster == cluster):
            live = {id: status for id, status in watch.statuses.items() if not status.over}
            found |= live if watch.seen_at else dict.fromkeys(live, JobStatus(UNKNOWN))
        return found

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
            self._wake_early.set()

    async def next_queue(self, cluster: str = "", within: float = 0) -> dict[str, Listing] | None:
        """The answer to the next tick's query, after the watches have had it. None if it fails."""
        future: _Waiter = asyncio.Future()
        self._waiters.append((cluster, future))
        self.ask_within(within)
        return await future

    async def hear_about(self, clusters: set[str]) -> None:
        """Wait, for a bounded time, until every watch on these clusters has had an answer."""
        unchecked = clusters & {watch.cluster for watch in self._watches if not watch.checked}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                await asyncio.gather(*(self.next_queue(cluster, within=0.05) for cluster in unchecked))

    async def _run(self) -> None:
        while self._watches or self._waiters:
            self._wake_early.clear()
            if (delay := self._due - time.monotonic()) > 0:
                await wait_for_event(self._wake_early, delay)
                continue
            self._interval = min(SLOWEST, self._interval * _BACK_OFF)
            usual = max(self._interval, min(SLOWEST, sum(len(w.statuses) for w in self._watches) / _JOBS_PER_SECOND))
            pause = min((watch.interval or usual for watch in self._watches), default=usual)
            self._last_tick, self._due = time.monotonic(), float("inf")
            watches, waiters, self._waiters = list(self._watches), self._waiters, []
            for cluster in {watch.cluster for watch in watches} | {cluster for cluster, _ in waiters}:
                futures = [future for wanted, future in waiters if wanted == cluster]
                await self._tick(cluster, [watch for watch in watches if watch.cluster == cluster], futures)
            now = time.monotonic()
            if any(watch.awaits_steps(job, now) for watch in watches for job in watch.unaccounted):
                pause = min(pause, _ASK_AGAIN_SECONDS)
            self._due = min(self._due, now + pause)
        self._task = None

    async def _tick(self, cluster: str, watches: list[Watch], waiters: list[_Waiter]) -> None:
        queue = None
        try:
            others = [watch.array for watch in watches if not watch.owner.paths]
            listed = await self._listings.ask(cluster, others)
            retention = await self._scheduler.forgets_after(cluster)
            self.outage.ended()
            for watch in watches:
                watch.take_queue(listed, retention)
            queue = listed
            await self._account(cluster, watches)
        except UnavailableError as error:
            self.outage.began(error)
        except UnreachableError:
            pass  # The link has already warned the user.
        except Exception as error:  # This is a lasting ConnectError or a bug, and must reach those who wait.
            if not isinstance(error, ConnectError):
                logger.exception("the monitor failed")
            for watch in watches:
                watch.error = error
            for future in (future for future in waiters if not future.done()):
                future.set_exception(error)
        for watch in watches:
            watch.checked |= queue is not None
            if watch.changed or watch.error:
                watch.on_change()
        for future in (future for future in waiters if not future.done()):
            future.set_result(queue)

    async def _account(self, cluster: str, watches: list[Watch]) -> None:
        now = time.monotonic()
        unaccounted = [(watch, job) for watch in watches for job in watch.unaccounted]
        if not self._accounting:
            return _give_up(unaccounted)
        if not any(watch.needs_accounting_now(job, now) for watch, job in unaccounted):
            unaccounted = [(watch, job) for watch, job in unaccounted if job not in watch.asked]
            del unaccounted[len(unaccounted) // _ACCOUNTING_BATCH * _ACCOUNTING_BATCH :]
        for start in range(0, len(unaccounted), _ACCOUNTING_BATCH):
            batch = unaccounted[start : start + _ACCOUNTING_BATCH]
            for watch, job in batch:
                if job not in watch.asked:
                    watch.asked.add(job)
                    watch.unaccounted[job] = now
            try:
                records = await self._scheduler.account(cluster, list({job: None for _, job in batch}))
            except AccountingOffError:
                logger.info("this site keeps no accounting, so statistics are the workers' own")
                self._accounting = False
                return _give_up(unaccounted)
            except UnavailableError as error:
                self._accounting_outage.began(error)
                return _give_up(
                    [
                        (watch, job)
                        for watch, job in unaccounted
                        if now > watch.unaccounted.get(job, now) + _OUTAGE_SECONDS
                    ]
                )
            if self._accounting_outage.ongoing:  # The controller sends its backlog only now, so the wait starts again.
                for watch, job in unaccounted:
                    watch.unaccounted[job] = now
            self._accounting_outage.ended()
            for watch, job in batch:
                watch.take_record(job, records.get(array_of(job), Listing()), now)
        return None


def _give_up(unaccounted: list[tuple[Watch, str]]) -> None:
    for watch, job in unaccounted:
        watch.do_without_record(job)
