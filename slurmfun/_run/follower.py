"""The part of a supervisor that follows its run: in each tick it reads, decides, acts, and wakes whoever waits."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Protocol

from slurmfun._core.run import decide
from slurmfun._core.run.phases import Phase
from slurmfun._core.run.requests import Request, RunRequest
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._errors import SlurmfunError
from slurmfun._format.layout import RUN_VARIABLE
from slurmfun._jobs.monitor import FASTEST
from slurmfun._jobs.site import Site
from slurmfun._log import Outage
from slurmfun._loop import wait_for_event
from slurmfun._run.arrays import Arrays
from slurmfun._run.board import Board
from slurmfun._run.driver import Driver
from slurmfun._run.folding import Folding
from slurmfun._run.notices import Notices
from slurmfun._run.pacing import LONGEST_PAUSE, Pacing
from slurmfun._run.preparation.preparer import Preparer
from slurmfun._run.reader import Reader
from slurmfun._run.replica import Replica
from slurmfun._run.request_server import RequestServer
from slurmfun._run.results.storage import Storage
from slurmfun._site.channel import UnreachableError
from slurmfun._site.link import despite_outages


class Neighbours(Protocol):
    """What a run needs to know of all the others. The site's coordinator answers, from their views."""

    def requests(self) -> AsyncIterator[Request]:
        """What is to become of the run's held calls. The view has the effect of each before the next is asked for."""

    async def may_submit(self) -> bool:
        """False while a follow-up job, or the workers of an earlier run, should come before the run's own jobs."""

    async def secure_resubmission(self) -> None:
        """Get a follow-up job for what was resubmitted here, since the process that has the lease may be dead."""

    def leaves_submitting(self) -> bool:
        """Whether the run's jobs are left to another process's follow-up job, which must then find the lease free."""

    def is_awaited(self) -> bool:
        """Whether another run is waiting for this one's results."""

    def count_followed(self) -> int:
        """How many runs this process is following at the site."""

    def skips_accounting(self) -> bool:
        """Whether the process is leaving, and has no time to wait for sacct."""


class Follower:
    def __init__(
        self,
        site: Site,
        storage: Storage,
        notices: Notices,
        neighbours: Neighbours,
        board: Board,
        replica: Replica,
        arrays: Arrays,
        reader: Reader,
    ) -> None:
        self._site = site
        self._storage = storage
        self._notices = notices
        self._neighbours = neighbours
        self._board = board
        self._replica = replica
        self._arrays = arrays
        self._reader = reader
        self._driver = Driver(replica, arrays, lambda events: notices.decided(replica.state, events))
        self.preparer = Preparer(site, notices.inform, self.wake, lambda words: board.post(preparing=words))
        self.server = RequestServer(site, board, replica, arrays, self._driver, self.preparer)
        self.recording = asyncio.Lock()  # It is held while the last entry of a tick is being written.
        self._folding = Folding(replica)
        self._pacing = Pacing()
        self._woken = asyncio.Event()
        self._disk = Outage(f"cannot use the directory of run {board.view.id}; trying again")

    def wake(self) -> None:
        self._woken.set()
        if self._board.view.has_caught_up:
            self._board.post(has_caught_up=False)

    async def follow(self, *, is_new: bool) -> None:
        """Go on for as long as anything is under way."""
        if self._replica.state.manifest["scheduler"] != self._site.scheduler.name:
            raise SlurmfunError(
                f"this run was started in local processes on {self._site.host}; log in and attach to it there"
            )
        self._pacing.note_new_work()
        await self._storage.begin()
        while True:
            await self._tick_until_over(is_new=is_new)
            with contextlib.suppress(OSError):
                await despite_outages(lambda: self._storage.finish(self._replica))
            await self._reader.lease.drop()
            self._board.enter(Phase.WATCHING)
            if not self._board.view.requests:
                return
            is_new = False

    async def _tick_until_over(self, *, is_new: bool) -> None:
        while True:
            self._woken.clear()
            began, has_more = time.monotonic(), False
            try:
                has_more = await self._tick(is_new=is_new)
            except UnreachableError:
                pass  # The link has already warned the user, and the next tick tries it again.
            except OSError as error:
                if not self._board.view.snapshot.settings:
                    raise SlurmfunError(f"cannot open the run in {self._board.view.root}: {error}") from None
                self._disk.began(error)
                self.server.cancel_directly()
            if self._is_over():
                if not self._board.view.expects_calls:
                    return
                await self._come_to_rest()
            is_new = False
            await wait_for_event(self._woken, 0 if has_more else self._pause(began))

    async def _come_to_rest(self) -> None:
        if not self._board.view.resting:
            with contextlib.suppress(UnreachableError, OSError):  # The next tick tries again.
                await self._storage.finish(self._replica)
                self._board.post(rested_at=self._replica.entries)
                self._board.announce()

    async def _tick(self, *, is_new: bool) -> bool:
        """True if there is more to do at once. Journals are read after the scheduler's news, and before decisions."""
        board = self._board
        changed_jobs = self._arrays.take_statuses()
        is_driver = await self._reader.lease.take(keep_free=self._neighbours.leaves_submitting())
        board.enter(Phase.DRIVING if is_driver else Phase.WATCHING)
        if board.view.is_driven_elsewhere == is_driver:
            board.post(is_driven_elsewhere=not is_driver)
        # A new run has nothing to read, and that would be a round trip.
        has_more = not is_new and await self._read(is_driver=is_driver, has_news_of_jobs=bool(changed_jobs))
        before = board.view.snapshot
        await self.server.serve_queue(self._note_served)
        if is_driver:
            await self._settle_held_calls()
        await self._act(is_driver=is_driver)
        self._publish()
        self._direct_monitor(before)
        self._storage.prefetch(board.view.snapshot)
        await self._reader.learn_names()
        self._notices.tell_sizes(self._replica.state, self._site.now())
        await self._notices.tell(board.view.snapshot, [job.number for job in changed_jobs], self._unused_allocation())
        self._post_progress(has_caught_up=not self._woken.is_set(), is_sending=bool(self._arrays.commands))
        if is_driver:  # This comes last, since nobody who waits for results need wait for it.
            has_more |= await self._tidy_up()
        return has_more

    async def _read(self, *, is_driver: bool, has_news_of_jobs: bool) -> bool:
        """True if there is more to read."""
        view = self._board.view
        is_serving = is_driver and view.expects_calls and self._replica.state.open_pools
        if is_serving and not has_news_of_jobs and not self._pacing.should_read_all():
            has_more = not view.requests and await self._replica.read_results()
        else:
            has_more = await self._replica.read()
        self._storage.go_online()
        await self._reader.read_reports()
        if not view.snapshot.settings:
            self._publish()
            self._notices.pass_over(self._board.view.snapshot)
            self._board.announce()
        return has_more

    def _unused_allocation(self) -> str:
        """A call that starts a map, or a follow-up job, is in a job only because slurmfun has put it there."""
        variables = self._board.view.latest_variables or {}
        is_users = not (RUN_VARIABLE in variables or self._site.is_on_a_node or self._site.is_local)
        return variables.get("SLURM_JOB_ID", "") if is_users else ""

    def _note_served(self, request: Request) -> None:
        if isinstance(request, RunRequest):
            self._pacing.note_new_work()
        self._board.post(has_caught_up=False)
        self._publish()

    async def _settle_held_calls(self) -> None:
        if any(batch.request.held for batch in self._replica.state.calls.waiting.values()):
            self._publish()
            async for request in self._neighbours.requests():
                await self.server.serve(request)
                await self._reader.read_reports()  # Reused results bring theirs.
                self._publish()

    async def _act(self, *, is_driver: bool) -> None:
        error = None
        if is_driver:
            if self._replica.state.policy.unattended:
                self._publish()
            error = await self._driver.act(decide.decide, may_submit=await self._neighbours.may_submit())
        else:
            await self._neighbours.secure_resubmission()
            if self.server.has_cancelled:
                error = await self._driver.act(decide.finish_cancelling, may_submit=False)
        if error:
            self._disk.began(error)
        else:
            self._disk.ended()

    async def _tidy_up(self) -> bool:
        """Store what has been learned, and fold a run that has ended. True if there is more to fold."""
        async with self.recording:
            await self._driver.record_figures()
            await self._driver.record_results()
        has_news = self._publish()  # In doing so it may have come upon another process's entry.
        if is_due := self._folding.is_due():
            await self._folding.fold()
        if has_news or is_due:
            self._post_progress()
        return self._folding.is_due()

    def _post_progress(self, **changes: bool) -> None:
        self._board.post(folds_after_jobs=self._folding.awaits_jobs(), is_folding=self._folding.is_near(), **changes)
        self._board.announce()

    def _publish(self) -> bool:
        if has_news := self._reader.publish():
            self._pacing.note_news()
        return has_news

    def _direct_monitor(self, before: Snapshot) -> None:
        view, state, monitor = self._board.view, self._replica.state, self._site.monitor
        within = state.policy.poll_interval or self._pacing.scheduler_interval()
        # Another process's local jobs are not in our scheduler's queue, and would seem to be over.
        if view.phase is Phase.DRIVING or not self._site.is_local:
            self._arrays.watch(self.wake, 0 if self._site.is_local else within)
        if state.done and not state.jobs.live:
            self._arrays.hurry_accounting()
        some_job_has_left = view.snapshot.journals_closed > before.journals_closed
        awaits_its_end = state.done or view.is_limited or state.policy.max_running
        if some_job_has_left and (awaits_its_end or any(job.interrupted for job in view.snapshot.live_jobs)):
            monitor.ask_within(within)
        elif state.open_pools and state.calls.ready:  # A worker that has left holds its place until its job is over.
            has_left = any(job.closed and not job.status.over for job in view.snapshot.live_jobs)
            usual = state.policy.poll_interval or self._pacing.interval_while_warm()
            monitor.ask_within(within if has_left else usual)

    def _is_over(self) -> bool:
        state = self._replica.state
        if not self._board.view.settled or not state.done or state.jobs.live_submissions or state.unconfirmed:
            return False
        return self._neighbours.skips_accounting() or not self._arrays.awaits_accounting()

    def _pause(self, tick_began: float) -> float:
        state, took = self._replica.state, 0 if self._site.host else time.monotonic() - tick_began
        if self._has_busy_warm_workers() and not self._disk.ongoing:
            return self._pacing.pause_while_warm(took)
        longest = 1.0 if state.settings and state.policy.stop_on_error else LONGEST_PAUSE
        is_awaited, runs = self._neighbours.is_awaited(), self._neighbours.count_followed()
        pause = self._pacing.pause(took, longest=longest, has_later_stage=is_awaited, runs=runs)
        return max(FASTEST, pause) if self._disk.ongoing else pause

    def _has_busy_warm_workers(self) -> bool:
        state = self._replica.state
        has_workers = any(job.journals or job.is_elsewhere() for pool in state.open_pools for job in pool.live.values())
        return self._board.view.phase is Phase.DRIVING and has_workers and bool(state.calls.ready)
