"""The loop that follows one run: observe, read, decide, act, and wake whoever waits."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from slurmfun._core.state import RunState
from slurmfun._errors import SlurmfunError
from slurmfun._format.events import Edition, Event
from slurmfun._format.ranges import Ranges
from slurmfun._jobs.monitor import FASTEST
from slurmfun._log import Outage, logger
from slurmfun._loop import Background, Changes, engine_loop, nap, soon
from slurmfun._runs.driver import Driver
from slurmfun._runs.notices import Notices
from slurmfun._runs.site import DEFAULT_WORKDIR
from slurmfun._runs.view import View
from slurmfun._site.channel import UnreachableError
from slurmfun._site.retry import persist

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 5.0


@dataclass(frozen=True)
class Request:
    """Something that the user has asked for."""

    events: Callable[[RunState, Ranges | None], Sequence[Event]]
    calls: Ranges | None  # None: all.
    prepare: Callable[[View], Awaitable[None]] | None = None
    edition: Edition | None = None  # Of a resubmission; a cancellation has none.


class Tracker:
    def __init__(self, view: View, environment: Mapping[str, str] | None) -> None:
        self.view, self.site = view, view.site
        self.changes = Changes()
        self.notices = Notices(view)
        self._effects = Background(self._effect_done)
        self.driver = Driver(view, self.notices, self._effects, environment)
        self.requests: deque[Request] = deque()
        self.error: BaseException | None = None  # Why the run cannot be followed.
        self.successor: Tracker | None = None  # Another tracker that turned out to have the run.
        self.stored, self.deleted = True, False
        self.own = self.detached = False  # Ctrl-C cancels a run that this process submitted, unless detached.
        self.hurried = False  # The site is being left, and nobody will wait for accounting.
        self.ticks = self.news = 0
        self._task: asyncio.Task[None] | None = None
        self._woken = asyncio.Event()
        self._disk = Outage(f"cannot use the directory of run {view.state.manifest['id']}; trying again")
        self._caught_up = self._error_raised = False
        self._began = self._last_news = 0.0

    @property
    def state(self) -> RunState:
        return self.view.state

    @property
    def running(self) -> bool:
        return self._task is not None

    @property
    def stillborn(self) -> bool:
        """Whether the run could not even be stored."""
        return self.error is not None and not self.stored and not self.deleted

    @property
    def settled(self) -> bool:
        """Whether all that can be sent to the scheduler for now has been sent."""
        if not self.running:
            return not self.requests or self.error is not None
        return self._caught_up and not self.requests and not self._effects

    @property
    def cancelling_in_case(self) -> bool:
        """Whether all that is asked is to cancel a run that has ended, in case another process has taken it up."""
        requests = list(self.requests)
        return bool(requests) and self.state.done and not any(request.edition for request in requests)

    @property
    def attach_hint(self) -> str:
        """The code that picks this run up in another process."""
        host, workdir = self.site.host, os.path.dirname(self.view.directory.root)
        home = self.site.link.host.home if host and self.site.link.host else os.path.expanduser("~")
        words = [repr(host)] * bool(host) + [f"workdir={workdir!r}"] * (workdir != DEFAULT_WORKDIR.replace("~", home))
        cluster = f".Cluster({', '.join(words)})" if words else ""
        return f"slurmfun{cluster}.attach({self.state.manifest['id']!r})"

    def ask(self, request: Request) -> None:
        """From any thread. Waits see the request at once, so none returns with what held before it."""
        self.check_process()
        self.requests.append(request)
        soon(self.start)

    def check_process(self) -> None:
        if self.site.loop is not engine_loop():
            raise SlurmfunError(f"this run belongs to the parent process; attach({self.state.manifest['id']!r}) here")

    def raise_error(self) -> None:
        """Raise why the run could not be followed. Once it has been raised, the next wait tries again."""
        if self.error and not (self._error_raised and self.stored):
            self._error_raised = True
            raise self.error

    def defer_to_twin(self) -> None:
        """A process drives a run once, however many handles it has."""
        if self.stored and not self.successor:
            known = self.site.trackers.setdefault(self.view.directory.root, self)
            self.successor = None if known is self else known

    def start(self, store: Callable[[], Awaitable[None]] | None = None) -> None:
        """Follow the run, if that is not going on already. A new run is first stored."""
        self.defer_to_twin()
        if self.successor:
            self.successor.detached |= self.detached
            self.successor.own |= self.own and self.stored
            while self.requests:
                self.successor.requests.append(self.requests.popleft())
            self.successor.start()
        elif self.running:
            self._wake()
        elif self.stored or store:
            self.error, self._error_raised, self._caught_up = None, False, False
            self._began = self._last_news = time.monotonic()
            self.site.active.add(self)
            self._task = asyncio.create_task(self._follow(store))
        else:
            self.requests.clear()

    async def next_tick(self) -> None:
        """Wait for a whole tick that begins after now."""
        self._wake()
        await self.changes.until(lambda: self._caught_up or not self.running, _LONGEST_PAUSE)

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _follow(self, store: Callable[[], Awaitable[None]] | None) -> None:
        try:
            await (self._begin(store) if store else self._resume())
            if self.view.mirror and not self.successor:
                await self.view.mirror.begin()
            while not self.successor:
                await self._follow_to_the_end()
                if not self.requests:
                    break
        except Exception as error:  # Whatever it is, it must reach the waiters instead of leaving them.
            self._fail(error)
        finally:
            self.view.diverged |= bool(self._effects)  # What they were doing must be found out afresh.
            self._effects.cancel()
            self.view.unwatch()
            self._task = None
            self.site.active.discard(self)
            if self.successor:
                self.start()
            self._announce()

    async def _begin(self, store: Callable[[], Awaitable[None]]) -> None:
        await store()
        # There is nothing to read yet, and over SSH each look is a round trip.
        if not self.successor and not self.requests:
            with contextlib.suppress(UnreachableError, OSError):
                await self.driver.keep_lease()
                while await self.driver.decide_and_act():
                    pass

    async def _resume(self) -> None:
        if self.state.manifest["scheduler"] != self.site.scheduler.name:
            raise SlurmfunError(f"this run's jobs are processes on {self.site.host}; attach to it there")
        if self.view.diverged:
            await self.driver.reload()
        self.state.to_reread.update(self.state.submissions)

    async def _follow_to_the_end(self) -> None:
        while True:
            self._woken.clear()
            began, behind = time.monotonic(), False
            try:
                behind = await self._tick()
                self._disk.ended()
            except UnreachableError:
                pass  # The link has said so, and is tried again.
            except OSError as error:
                self._disk.began(error)
                self._cancel_unrecorded()
            if self._is_over():
                break
            await nap(self._woken, 0 if behind else self._pause(began))
        with contextlib.suppress(OSError):
            await persist(self.view.finish_mirror, UnreachableError)
        await self.driver.drop_lease()

    def _is_over(self) -> bool:
        state = self.state
        if not self.settled or not state.done or state.live or state.unconfirmed:
            return False
        return self.hurried or not self.view.watches or all(job.status.accounted for job in state.jobs.values())

    def _pause(self, tick_began: float) -> float:
        """Journals are read often at first and then less, and never so often that it takes all the time."""
        now = time.monotonic()
        longest = 1.0 if self.state.edition.stop_on_error else _LONGEST_PAUSE
        lull = max((now - self._last_news) / 20, (now - self._began) / 200)
        cost = 0 if self.site.host else 2 * (now - tick_began)
        return min(longest, max(_SHORTEST_PAUSE, lull, cost))

    async def _tick(self) -> bool:
        view, driver = self.view, self.driver
        before = self.state.entries, view.bytes_read, view.workers_closed
        changed = view.take_statuses()
        await driver.keep_lease()
        behind = await driver.catch_up()
        await self._serve_requests()
        while await driver.decide_and_act():
            pass
        self._direct_monitor(workers_left=view.workers_closed > before[2])
        if changed or before != (self.state.entries, view.bytes_read, view.workers_closed):
            self._last_news = time.monotonic()
            self.news += 1
            await self.notices.tell(changed)
        self._caught_up = not self._woken.is_set()
        self.ticks += 1
        self._announce()
        return behind

    async def _serve_requests(self) -> None:
        while self.requests:
            request, calls, served = self.requests[0], self.requests[0].calls, 1
            # Calls that are cancelled one by one must not cost a ledger entry and an scancel each.
            for other in list(self.requests)[1:]:
                if other.events is not request.events or calls is None or other.calls is None:
                    break
                calls |= other.calls
                served += 1
            if request.prepare:
                await request.prepare(self.view)
            while (events := request.events(self.state, calls)) and not await self.driver.commit(events):
                pass
            self.driver.has_cancelled |= not request.edition
            self._caught_up = False
            for _ in range(served):
                self.requests.popleft()

    def _direct_monitor(self, *, workers_left: bool) -> None:
        state = self.state
        # The older the run, the less a few seconds matter.
        soon = state.edition.poll_interval or min(10, FASTEST + (time.monotonic() - self._began) / 60)
        # Another process's local jobs are not in our scheduler's queue, and would seem to be over.
        if self.driver.has_lease or not self.site.is_local:
            self.view.watch_jobs(self._wake, 0 if self.site.is_local else soon)
        if state.done and not state.live:
            self.view.hurry_accounting()
        if workers_left and (state.done or state.pace.limited or state.edition.max_running):
            self.site.monitor.ask_within(soon)

    def _wake(self) -> None:
        self._caught_up = False
        self._woken.set()

    def _effect_done(self, error: BaseException | None) -> None:
        self._wake()
        if error and self._task:
            self._fail(error)
            self._task.cancel()

    def _cancel_unrecorded(self) -> None:
        for request in list(self.requests):
            if not request.edition:
                self.driver.cancel_unrecorded(request.calls)

    def _fail(self, error: BaseException) -> None:
        # What has ended can still be read, from the mirror perhaps.
        self.error, self.view.diverged = None if self.cancelling_in_case else error, True
        if self.driver.has_lease:
            self.site.errands.start(self.driver.drop_lease())
        self._cancel_unrecorded()
        self.requests.clear()
        unexpected = None if isinstance(error, SlurmfunError) else error
        logger.error("run %s: %s", self.state.manifest["id"], error, exc_info=unexpected)

    def _announce(self) -> None:
        self.changes.announce()
        self.site.changes.announce()
