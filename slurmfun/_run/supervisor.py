"""The one object in a process that looks after a run: it reads, decides, acts, and wakes whoever waits.

It lives on slurmfun's own event loop. Other threads read `snapshot`, `phase` and `requests`, and call `ask`.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

from slurmfun._core.run import actions, decide
from slurmfun._core.run.observations import Done
from slurmfun._core.run.phases import FINAL, FOLLOWING, TRANSITIONS, Phase
from slurmfun._core.run.requests import Cancel, Close, Request, Revive, RunRequest, next_request
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._errors import RunNotFoundError, SlurmfunError
from slurmfun._format.layout import Manifest
from slurmfun._jobs.monitor import FASTEST
from slurmfun._jobs.site import Site
from slurmfun._log import Outage, logger
from slurmfun._loop import Changes, background_loop, soon, wait_for_event
from slurmfun._run import run_requests
from slurmfun._run.arrays import Arrays
from slurmfun._run.call_names import CallNames
from slurmfun._run.driver import Driver
from slurmfun._run.folding import Folding
from slurmfun._run.lease import Lease
from slurmfun._run.notices import Notices
from slurmfun._run.pacing import LONGEST_PAUSE, Pacing
from slurmfun._run.preparation.preparer import Preparer
from slurmfun._run.replica import Replica
from slurmfun._run.reports import REPORTS_SHOWN, Reports
from slurmfun._run.results.storage import Storage
from slurmfun._site.channel import UnreachableError
from slurmfun._site.link import despite_outages
from slurmfun._workspace.cache.reuse import Reuse
from slurmfun._workspace.follow_up import keeper
from slurmfun._workspace.stages.held_calls import Inputs, Opener

_CANCEL_DIRECTLY_AFTER = 5

busy: set[Supervisor] = set()  # Those that have a task. A process that exits must see to them.
_all: weakref.WeakValueDictionary[int, Supervisor] = weakref.WeakValueDictionary()


def supervisors() -> list[Supervisor]:
    """Those of this process. Any thread may ask."""
    alive = (reference() for reference in _all.valuerefs())
    return [each for each in alive if each and each.site.loop is background_loop()]


def _has_requests(id: str) -> bool:
    """A run that two Clusters have open has two supervisors."""
    return any(each.requests and each.snapshot.id == id for each in supervisors())


class Supervisor:
    def __init__(self, site: Site, storage: Storage, manifest: Manifest, phase: Phase, open_run: Opener) -> None:
        self.open_run = open_run
        self.site = site
        self.storage = storage
        self.phase = phase
        self.replica = Replica(storage.directory, manifest)
        self.snapshot = self.replica.snapshot()
        self.changes = Changes()
        self.requests: deque[Request] = deque()
        self.error: BaseException | None = None
        self.arrays = Arrays(site, self.replica, self._command_done)
        self.lease = Lease(storage.directory, self.replica.name)
        self.reports = Reports()
        self.folding = Folding(self.replica)
        self.names = CallNames(storage, manifest)
        self.notices = Notices(storage, self.names, self.snapshot)
        self.submitted_here = phase is Phase.CREATING  # Then Ctrl-C cancels the run, unless it is detached.
        self.detached = False
        self.later_stages: weakref.WeakSet[Supervisor] = weakref.WeakSet()  # Those that this process has started.
        self.listeners: set[Callable[[], None]] = set()  # Later stages that are waiting for this one's news.
        # Whether an executor in this process may add to the run. Then it keeps the lease, even with nothing to do, so
        # that no other process submits those calls with its own variables.
        self.expects_calls = phase is Phase.CREATING and manifest["executor"]
        self.awaits_workers = False  # Whether it submits none yet, since it may adopt those of an earlier run.
        self.wake_executor: Callable[[], None] = lambda: None
        self._driver = Driver(
            self.replica, self.arrays, lambda events: self.notices.decided(self.replica.state, events)
        )
        self._reuse = Reuse(site, self.replica, self._driver, self.notices.inform, self._wake)
        self.preparer = Preparer(site, self.notices.inform, self._wake)
        self.inputs = Inputs(site, self.replica, self._driver, open_run, _has_requests, self._wake)
        self._task: asyncio.Task[None] | None = None
        self._woken = asyncio.Event()
        self._recording = asyncio.Lock()
        self._disk = Outage(f"cannot use the directory of run {manifest['id']}; trying again")
        self._up_to_date = False  # Whether a whole tick has passed since anything last asked for one.
        self._rested_at: int | None = None  # How long the ledger was when an executor's run last came to rest.
        self._has_cancelled = False
        self._may_have_follow_up = True
        self._skip_accounting = False
        self._cancel_timer: asyncio.TimerHandle | None = None
        self._pacing = Pacing()
        _all[id(self)] = self

    # For any thread

    @property
    def following(self) -> bool:
        return self.phase in FOLLOWING

    @property
    def settled(self) -> bool:
        """Whether all that can be sent to the scheduler for now has been sent."""
        if self.following:
            return self._up_to_date and not self.requests and not self.arrays.commands
        return self.phase is not Phase.CREATING and not self.requests

    @property
    def resting(self) -> bool:
        """Whether it follows the run only because an executor might add to it. Then nobody need wait for it."""
        return self._rested_at == self.replica.entries and all(isinstance(each, Close) for each in self.requests.copy())

    @property
    def is_being_cancelled(self) -> bool:
        """Whether a request to cancel the whole run is waiting for its turn."""
        return any(isinstance(each, Cancel) and each.calls is None for each in self.requests.copy())

    def ask(self, request: Request) -> None:
        """Waits see the request at once, so none of them returns with what held before it."""
        self.check_process()
        self.submitted_here |= isinstance(request, RunRequest) and not isinstance(request, Revive)
        self.requests.append(request)
        if isinstance(request, Close):
            self.expects_calls = False
        soon(self.follow)

    def detach(self) -> None:
        self.detached = True

    def check_process(self) -> None:
        if self.site.loop is not background_loop():
            raise SlurmfunError(
                f"this run belongs to the parent process. In a child, get it with attach({self.snapshot.id!r})."
            )

    def create(self, store: Callable[[], Awaitable[bool]], on_error: Callable[[Exception], None]) -> None:
        """Store the new run and follow it. `store` gives False if the handles have been pointed to another run."""
        self.snapshot = self.replica.snapshot()
        busy.add(self)
        soon(self._start, lambda: self._create(store, on_error))

    def refuse(self, error: Exception) -> None:
        self.snapshot, self.error = self.replica.snapshot(), error
        self.requests.clear()
        self._enter(Phase.CREATE_FAILED)

    # For our own loop

    def follow(self) -> None:
        """Start following the run if that is not going on, and have a tick soon."""
        if self.phase is Phase.IDLE:
            self.error = None
            self._enter(Phase.WATCHING)
            self._start(self._follow)
        elif self.phase in FINAL:
            self.requests.clear()
        if self.requests and self._cancel_timer is None:
            self._cancel_timer = self.site.loop.call_later(_CANCEL_DIRECTLY_AFTER, self._cancel_directly)
        self._wake()

    def raise_error(self) -> None:
        """An error is raised once, and the next wait tries again, unless the run does not exist."""
        if error := self.error:
            self.forget_error(error)
            raise error

    def forget_error(self, error: BaseException) -> None:
        if self.error is error and self.phase not in FINAL:
            self.error = None

    async def next_tick(self, at_most: float | None = LONGEST_PAUSE) -> None:
        """Wait for a whole tick that begins after now."""
        await self.changes.until(lambda: self.phase is not Phase.INSPECTING)
        self.follow()
        await self.changes.until(lambda: self._up_to_date or not self._task, at_most)

    async def stop(self) -> None:
        with contextlib.suppress(TimeoutError):  # An entry that is being written is given a moment to finish.
            async with asyncio.timeout(LONGEST_PAUSE), self._recording:
                pass
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def read_reports(self) -> None:
        """This comes between reading the journals and publishing their news, so a result never precedes a report."""
        with contextlib.suppress(OSError):  # A run must not fail for want of its reports.
            await self.reports.read(self.storage.readable, self.replica.state)

    async def learn_names(self, snapshot: Snapshot) -> None:
        await self.names.learn(snapshot, self.reports.latest(snapshot, REPORTS_SHOWN, running_only=True))

    def skip_accounting(self, skip: bool) -> None:
        """At shutdown there is no time to wait for sacct."""
        self._skip_accounting = skip

    @contextlib.asynccontextmanager
    async def inspecting(self) -> AsyncIterator[bool]:
        """Gives True if the caller may use the replica, and False if the supervisor keeps it up to date itself."""
        await self.changes.until(
            lambda: self.phase is not Phase.INSPECTING and (self.snapshot.settings or not self._task)
        )
        if self.phase is not Phase.IDLE:
            yield False
            return
        self._enter(Phase.INSPECTING)
        try:
            yield True
        finally:
            self.arrays.stop()
            self.snapshot = self.replica.snapshot()
            self.notices.pass_over(self.snapshot)
            self._rest()

    async def delete(self) -> None:
        """Remove the run's files. That is finished even if the caller gives up, so that the phase stays true."""

        async def remove() -> None:
            try:
                await self.storage.remove()
            except BaseException:
                self._rest()
                raise
            self.error = RunNotFoundError(f"run {self.snapshot.id} has been deleted")
            self.requests.clear()
            self._enter(Phase.DELETED)

        self._enter(Phase.DELETING)
        await asyncio.shield(remove())

    def _enter(self, phase: Phase) -> None:
        if phase is not self.phase:
            assert phase in TRANSITIONS[self.phase], f"a supervisor cannot go from {self.phase} to {phase}"
            self.phase = phase
            soon(self._announce)

    def _rest(self) -> None:
        self._enter(Phase.IDLE)
        if self.requests:
            self.follow()

    def _start(self, work: Callable[[], Awaitable[None]]) -> None:
        def ended(_: object) -> None:
            self._task = None
            self.arrays.stop()
            self._reuse.stop()
            self.preparer.stop()
            self.inputs.stop()
            busy.discard(self)
            if self.following:
                self._rest()
            self._announce()
            self._tell_listeners()

        busy.add(self)
        self._pacing.note_new_work()
        self._task = asyncio.ensure_future(work())
        self._task.add_done_callback(ended)

    async def _create(self, store: Callable[[], Awaitable[bool]], on_error: Callable[[Exception], None]) -> None:
        try:
            stored = await store()
        except Exception as error:
            self.refuse(error)
            return on_error(error)
        self._enter(Phase.WATCHING if stored else Phase.REPLACED)
        return await self._follow(is_new=True) if stored else None

    async def _follow(self, *, is_new: bool = False) -> None:
        try:
            if self.snapshot.manifest["scheduler"] != self.site.scheduler.name:
                raise SlurmfunError(
                    f"this run was started in local processes on {self.site.host}; log in and attach to it there"
                )
            await self.storage.begin()
            while True:
                await self._tick_until_over(is_new=is_new)
                with contextlib.suppress(OSError):
                    await despite_outages(lambda: self.storage.finish(self.replica))
                await self.lease.drop()
                self._enter(Phase.WATCHING)
                if not self.requests:
                    break
                is_new = False
        except Exception as error:  # Whatever it is, it must reach those who wait.
            self._fail(error)

    async def _tick_until_over(self, *, is_new: bool) -> None:
        while True:
            self._woken.clear()
            began, behind = time.monotonic(), False
            try:
                behind = await self._tick(read=not is_new)  # A new run has nothing to read, and that is a round trip.
            except UnreachableError:
                pass  # The link has already warned the user, and the next tick tries it again.
            except OSError as error:
                if not self.snapshot.settings:
                    raise SlurmfunError(f"cannot open the run in {self.storage.directory.root}: {error}") from None
                self._disk.began(error)
                self._cancel_directly()
            if self._is_over():
                if not self.expects_calls:
                    return
                await self._come_to_rest()
            is_new = False
            await wait_for_event(self._woken, 0 if behind else self._pause(began))

    async def _come_to_rest(self) -> None:
        if not self.resting:
            with contextlib.suppress(UnreachableError, OSError):  # The next tick tries again.
                await self.storage.finish(self.replica)
                self._rested_at = self.replica.entries
                self._announce()

    async def _tick(self, *, read: bool) -> bool:
        """True if there is more to read. Journals are read after the scheduler's news, and before any decision."""
        changed_jobs = self.arrays.take_statuses()
        self._enter(Phase.DRIVING if await self.lease.take() else Phase.WATCHING)
        is_quick = self.expects_calls and self.replica.state.open_pools and self.phase is Phase.DRIVING
        if is_quick and not changed_jobs and not self._pacing.should_read_all():
            behind = not self.requests and await self.replica.read_results()
        else:
            behind = read and await self.replica.read()
        self.storage.go_online()
        await self.read_reports()
        if not self.snapshot.settings:
            self._publish()
            self.notices.pass_over(self.snapshot)
        before = self.snapshot
        await self._serve_requests()
        await self._release_held_calls()
        error = None
        if self.phase is Phase.DRIVING or self._has_cancelled:
            decider = decide.decide if self.phase is Phase.DRIVING else decide.finish_cancelling
            may_submit = await self._keep_follow_up() and not self.awaits_workers
            error = await self._driver.act(decider, may_submit=may_submit)
        if error:
            self._disk.began(error)
        else:
            self._disk.ended()
        self._publish()
        self._release_follow_up()
        self._direct_monitor(some_job_has_left=self.snapshot.journals_closed > before.journals_closed)
        self.storage.prefetch(self.snapshot)
        await self.learn_names(self.snapshot)
        await self.notices.tell(self.snapshot, [job.number for job in changed_jobs])
        self._up_to_date = not self._woken.is_set()
        self._announce()
        if self.phase is Phase.DRIVING:  # This comes last, since nobody who waits for results need wait for it.
            async with self._recording:
                await self._driver.record_results()
            self._publish()  # In doing so it may have come upon another process's entry.
            if self.folding.is_due():
                await self.folding.fold()
                behind |= self.folding.is_due()
                self._announce()
        return behind

    async def _release_held_calls(self) -> None:
        if self.phase is not Phase.DRIVING:
            self.inputs.stop()
            return self._reuse.stop()
        await self.inputs.step()
        return self._wake() if await self._reuse.step() else None

    async def _keep_follow_up(self) -> bool:
        """False if the run must not submit its own jobs yet."""
        state = self.replica.state
        if self.phase is not Phase.DRIVING or not state.policy.unattended or state.done or self.site.is_local:
            return True
        self._may_have_follow_up = True
        return await keeper.cover(self)

    def _release_follow_up(self) -> None:
        state = self.replica.state
        was_unattended = any(each.policy.unattended for each in state.settings) and not self.site.is_local
        if self._may_have_follow_up and was_unattended and (state.done or not state.policy.unattended):
            self._may_have_follow_up = False
            keeper.release(self)

    async def _serve_requests(self) -> None:
        while self.requests:
            request, count = next_request(list(self.requests))
            if isinstance(request, RunRequest):
                if not self.preparer.is_ready(self.replica, request) and not await self._cancel_ahead_of(request):
                    return
                await run_requests.serve(request, self.site, self.replica, self.arrays)
                self._pacing.note_new_work()
            else:
                while (events := request.events(self.replica.state)) and not await self._driver.commit(events):
                    pass
            self._has_cancelled |= isinstance(request, Cancel)
            self._up_to_date = False
            self._publish()  # This comes first, so that other threads see either the request or its effect.
            for _ in range(count):
                self.requests.popleft()
            self._tell_listeners()

    async def _cancel_ahead_of(self, waiting: RunRequest) -> bool:
        """Cancellations do not wait for a build or an upload. True if they leave nothing to prepare for."""
        for cancel in [each for each in list(self.requests) if isinstance(each, Cancel)]:
            if waiting.give_way_to(cancel):
                self.preparer.stop()
                return True
            while (events := cancel.events(self.replica.state)) and not await self._driver.commit(events):
                pass
            self._has_cancelled = True
        return False

    def _cancel_directly(self) -> None:
        """A cancellation must reach Slurm even if the run directory hangs, is unreadable or is gone."""
        self._cancel_timer = None
        wanted = [request.calls for request in list(self.requests) if isinstance(request, Cancel)]
        live = (job for job in self.replica.state.jobs.live.values() if not job.status.over and not job.cancelled_at)
        if jobs := [job for job in live if any(c is None or (job.call is not None and job.call in c) for c in wanted)]:
            self.arrays.cancel(jobs, self.site.background_tasks)
            self.replica.observe(Done(actions.CancelJobs(jobs)))

    def _direct_monitor(self, *, some_job_has_left: bool) -> None:
        state = self.replica.state
        within = state.policy.poll_interval or self._pacing.scheduler_interval()
        # Another process's local jobs are not in our scheduler's queue, and would seem to be over.
        if self.phase is Phase.DRIVING or not self.site.is_local:
            self.arrays.watch(self._wake, 0 if self.site.is_local else within)
        if state.done and not state.jobs.live:
            self.arrays.hurry_accounting()
        awaits_its_end = state.done or state.has_submit_limit or state.policy.max_running
        if some_job_has_left and (awaits_its_end or any(job.interrupted for job in self.snapshot.live_jobs)):
            self.site.monitor.ask_within(within)
        elif state.open_pools and state.calls.ready:  # A worker that has left holds its place until its job is over.
            has_left = any(job.closed and not job.status.over for job in self.snapshot.live_jobs)
            usual = state.policy.poll_interval or self._pacing.interval_while_warm()
            self.site.monitor.ask_within(within if has_left else usual)

    def _is_over(self) -> bool:
        state = self.replica.state
        if not self.settled or not state.done or state.jobs.live_submissions or state.unconfirmed:
            return False
        return self._skip_accounting or not self.arrays.awaits_accounting()

    def _pause(self, tick_began: float) -> float:
        state, took = self.replica.state, 0 if self.site.host else time.monotonic() - tick_began
        if self._is_serving and not self._disk.ongoing:
            return self._pacing.pause_while_warm(took)
        longest = 1.0 if state.settings and state.policy.stop_on_error else LONGEST_PAUSE
        pause = self._pacing.pause(took, longest=longest, has_later_stage=bool(self.listeners), runs=len(busy))
        return max(FASTEST, pause) if self._disk.ongoing else pause

    @property
    def _is_serving(self) -> bool:
        """Whether this process drives warm workers that have calls."""
        state = self.replica.state
        has_workers = any(job.journals or job.is_elsewhere() for pool in state.open_pools for job in pool.live.values())
        return self.phase is Phase.DRIVING and has_workers and bool(state.calls.ready)

    def _publish(self) -> None:
        if (snapshot := self.replica.snapshot()) is not self.snapshot:
            self.snapshot = snapshot
            self._pacing.note_news()
            self._tell_listeners()

    def _tell_listeners(self) -> None:
        for listener in list(self.listeners):
            listener()

    def _wake(self) -> None:
        self._up_to_date = False
        self._woken.set()

    def _command_done(self, error: BaseException | None) -> None:
        self._wake()
        if error and self._task:
            self._fail(error)
            self._task.cancel()

    def _fail(self, error: BaseException) -> None:
        trace = None if isinstance(error, SlurmfunError) else error
        logger.error("run %s: %s", self.snapshot.id, error, exc_info=trace)
        # The results of a run that has ended can still be read, from the mirror perhaps, so no wait need fail.
        self.error = None if self.requests_change_nothing else error
        self.site.background_tasks.start(self.lease.drop())
        self._cancel_directly()
        while self.requests:
            if isinstance(request := self.requests[0], RunRequest):
                request.error = error
            self.requests.popleft()

    @property
    def requests_change_nothing(self) -> bool:
        """Closing or cancelling an ended run changes no outcome, unless another process has resubmitted some of it."""
        requests = list(self.requests)
        return bool(requests) and self.snapshot.done and all(isinstance(each, Cancel | Close) for each in requests)

    def _announce(self) -> None:
        self.changes.announce()
        self.site.changes.announce()
        self.wake_executor()
