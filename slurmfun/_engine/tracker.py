"""The loop that drives one run: observe, read, decide, act, and wake whoever waits.

Of the processes that track a run, the one with the lease decides. The others follow the ledger,
add to it only what their user asks for, and take over when the lease is free.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from slurmfun._backoff import persist
from slurmfun._engine import decide, sending, verdicts
from slurmfun._engine.loop import Background, Changes, engine_loop, soon
from slurmfun._engine.model import JobState, Submission
from slurmfun._engine.monitor import FASTEST
from slurmfun._engine.notices import Notices
from slurmfun._engine.plan import Circumstances, Plan
from slurmfun._engine.site import DEFAULT_WORKDIR
from slurmfun._engine.state import RunState
from slurmfun._engine.view import View
from slurmfun._errors import RunNotFoundError, SlurmfunError
from slurmfun._log import Outage, logger
from slurmfun._store.events import Event, Submitted
from slurmfun._transport import files
from slurmfun._transport.channel import UnreachableError

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 5.0
_RENEW_LEASE_AFTER, _ASK_FOR_LEASE_AFTER = files.LEASE_SECONDS / 4, 2.0


@dataclass(frozen=True)
class Request:
    """Something that the user has asked for."""

    events: Callable[[RunState], Sequence[Event]]
    prepare: Callable[[View], Awaitable[None]] | None = None
    adds_work: bool = False


class Tracker:
    def __init__(self, view: View, environment: Mapping[str, str] | None) -> None:
        self.view, self.site = view, view.site
        self.environment = environment
        self.changes = Changes()
        self.notices = Notices(view)
        self.requests: deque[Request] = deque()
        self.error: BaseException | None = None  # Why the run cannot be followed.
        self._error_raised = False
        self.stored, self.deleted = True, False
        self.ticks = self.news = 0
        self.successor: Tracker | None = None  # The run that if_exists="attach" found instead.
        self.own = False  # This process submitted the run, and has not detached it.
        self.detached = False
        self.hurried = False  # The process is leaving, and will not wait for accounting.
        self.diverged = False  # The state holds events that the ledger does not.
        self.driving = False
        self._name = os.urandom(8).hex()
        self._task: asyncio.Task[None] | None = None
        self._woken = asyncio.Event()
        self._effects = Background(self._effect_done)
        self._disk = Outage(f"cannot use the directory of run {view.state.manifest['id']}; trying again")
        self._unwritten: deque[tuple[int, Sequence[Event]]] = deque()
        self._ours: set[int] = set()  # Submissions that we have recorded, and not yet sent.
        self._cancelling = self._caught_up = False
        self._lease_due = self._began = self._last_news = 0.0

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
    def attach_hint(self) -> str:
        """The code that picks this run up in another process."""
        host, workdir = self.site.host, os.path.dirname(self.view.directory.root)
        home = self.site.link.host.home if self.site.link.host else os.path.expanduser("~")
        words = [repr(host)] * bool(host) + [f"workdir={workdir!r}"] * (workdir != DEFAULT_WORKDIR.replace("~", home))
        cluster = f".Cluster({', '.join(words)})" if words else ""
        return f"slurmfun{cluster}.attach({self.state.manifest['id']!r})"

    @property
    def settled(self) -> bool:
        """Whether all that can be sent to the scheduler for now has been sent."""
        if not self.running:
            return not self.requests or self.error is not None
        return self._caught_up and not self.requests and not self._effects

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

    def start(self, first: Callable[[], Awaitable[None]] | None = None) -> None:
        if self.stored and not self.successor:  # A process drives a run once, however many handles it has.
            known = self.site.trackers.setdefault(self.view.directory.root, self)
            self.successor = None if known is self else known
        if self.successor:
            self.successor.requests += self.requests
            self.requests.clear()
            self.successor.start()
        elif self.running:
            self._wake()
        elif self.stored or first:
            self.error, self._error_raised, self._caught_up, self._lease_due = None, False, False, 0
            self._began = self._last_news = time.monotonic()
            self.site.active.add(self)
            self._task = asyncio.create_task(self._follow(first))
        else:
            self.requests.clear()

    async def next_tick(self) -> None:
        """Wait for a whole tick that begins after now."""
        self._wake()
        await self.changes.until(lambda: self._caught_up or not self.running, _LONGEST_PAUSE)

    def _wake(self) -> None:
        self._caught_up = False
        self._woken.set()

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _follow(self, first: Callable[[], Awaitable[None]] | None) -> None:
        try:
            if first:
                await first()
                await self._submit_at_once()
            else:
                await self._resume()
            while not self.successor:
                await self._follow_to_the_end()
                if not self.requests:
                    break
        except Exception as error:  # Whatever it is, it must reach the waiters instead of leaving them.
            self.error = error
            self.requests.clear()
            logger.error("run %s: %s", self.state.manifest["id"], error, exc_info=not isinstance(error, SlurmfunError))
        finally:
            self._effects.cancel()
            self.view.unwatch()
            self._task, self.driving = None, False
            self.site.active.discard(self)
            if self.successor:
                self.start()
            self._announce()

    async def _submit_at_once(self) -> None:
        """A run that we have just stored has nothing to read, and over SSH each look is a round trip."""
        if not self.successor and not self.requests:
            with contextlib.suppress(UnreachableError, OSError):
                await self._keep_lease()
                while await self._decide_and_act():
                    pass

    async def _resume(self) -> None:
        view = self.view
        if self.state.manifest["scheduler"] != self.site.scheduler.name:
            raise SlurmfunError(f"this run's jobs are processes on {self.site.host}; attach to it there")
        if self.diverged or view.offline:
            await self._reload()
        self.state.to_reread.update(self.state.submissions)
        self.notices.pass_over_the_past()

    async def _reload(self) -> None:
        """Start again from the run directory. Until that is read, others go on seeing the old state."""
        view = self.view
        fresh = View(self.site, view.directory, RunState(self.state.manifest), None)
        while await fresh.refresh():
            pass
        view.unwatch()
        view.state, view.offline, self.diverged = fresh.state, None, False
        view.mirror_journals(
            worker for submission in fresh.state.submissions for worker in submission.journals.values()
        )
        self._unwritten.clear()
        self.notices.pass_over_the_past()

    async def _follow_to_the_end(self) -> None:
        while not (self._caught_up and self._is_over()):
            self._woken.clear()
            began, behind = time.monotonic(), False
            try:
                behind = await self._tick()
                self._disk.ended()
            except UnreachableError:
                pass  # The link has said so, and is tried again.
            except OSError as error:
                self._disk.began(error)
            if not (self._caught_up and self._is_over()):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), 0 if behind else self._pause(began))
        if self.view.mirror:
            with contextlib.suppress(OSError):
                await persist(self.view.finish_mirror, UnreachableError)
        await self.drop_lease()
        self._caught_up, self._lease_due = False, 0

    async def drop_lease(self) -> None:
        with contextlib.suppress(UnreachableError, OSError):
            await self.site.link.call(files.drop_lease, self.view.directory.layout.lease, self._name)

    def _is_over(self) -> bool:
        state = self.state
        if self.requests or self._effects or not state.done or state.live or state.unconfirmed:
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
        view = self.view
        before = self.state.entries, view.bytes_read, view.workers_closed
        changed = view.take_statuses()
        await self._keep_lease()
        behind = await view.refresh()
        self._watch()
        await self._write_backlog()
        asked = bool(self.requests)
        await self._serve_requests()
        while await self._decide_and_act():
            pass
        self._hurry_monitor(workers_left=view.workers_closed > before[2])
        if changed or asked or before != (self.state.entries, view.bytes_read, view.workers_closed):
            self._last_news = time.monotonic()
            self.news += 1
            await self.notices.tell(changed)
        self._caught_up = not self._woken.is_set()
        self.ticks += 1
        self._announce()
        return behind

    def _watch(self) -> None:
        # Another process's local jobs are not in our scheduler's queue, and would seem to be over.
        if self.driving or not self.site.is_local:
            self.view.watch_jobs(self._wake, self._soon())

    def _soon(self) -> float:
        """How soon to ask Slurm when something is expected. The older the run, the less a few seconds matter."""
        return self.state.edition.poll_interval or min(10, FASTEST + (time.monotonic() - self._began) / 60)

    def _hurry_monitor(self, *, workers_left: bool) -> None:
        state = self.state
        if state.done and not state.live:
            self.view.hurry_accounting()
        waits_for_room = state.pace.limited or state.edition.max_running
        if workers_left and (state.done or waits_for_room):
            self.site.monitor.ask_within(self._soon())

    async def _keep_lease(self) -> None:
        if time.monotonic() >= self._lease_due:
            directory = self.view.directory
            self.driving = await directory.link.call(
                files.hold_lease, directory.root, directory.layout.lease, self._name
            )
            self._lease_due = time.monotonic() + (_RENEW_LEASE_AFTER if self.driving else _ASK_FOR_LEASE_AFTER)

    async def _serve_requests(self) -> None:
        while self.requests:
            request = self.requests[0]
            if request.prepare:
                await request.prepare(self.view)
            while (events := request.events(self.state)) and not await self._commit(events):
                await self.view.refresh()
            self._cancelling |= not request.adds_work
            self._caught_up = False
            self.requests.popleft()

    async def _decide_and_act(self) -> bool:
        """One round. True if it changed what the next would see."""
        state, directory, plan = self.state, self.view.directory, Plan()
        if self.driving:
            host = await directory.link.connect()
            plan = decide.decide(
                state,
                Circumstances(self._name, time.monotonic(), host.now(), self.site.scheduler.array_limit),
            )
        elif self._cancelling:
            decide.dismiss_workers(state, plan)
            decide.tidy_up(state, plan, time.monotonic())
        if plan.events:
            if not await self._commit(plan.events):
                await self.view.refresh()
            self._watch()
            return True
        state.changed = {job for job in state.changed if not verdicts.is_settled(job)}
        self._kill(plan.kill)
        await directory.inspect(plan.inspect)
        if fenced := await directory.fence(plan.fences):
            lanes = {batch.lane for batch in fenced}
            state.to_reread.update(submission for submission in state.submissions if submission.lane in lanes)
            await self.view.refresh()
        for job, restart in plan.swept.items():
            job.swept = restart
        await self._publish(plan)
        for submission in plan.send:
            submission.asking = True
            self._effects.start(self._send(state, submission))
        for submission in plan.throttle:
            submission.throttle_sent = submission.throttle
            self._effects.start(self._throttle(submission))
        return bool(plan.inspect or fenced or plan.swept)

    async def _commit(self, events: Sequence[Event]) -> bool:
        """Store events and apply them. False if another process has added to the ledger first."""
        state = self.state
        try:
            if self._unwritten:
                raise OSError("earlier entries are not written yet")
            if not await self.view.directory.append(state.entries, events, self._name):
                return False
        except FileNotFoundError:
            raise RunNotFoundError(f"the run in {self.view.directory.root} has been deleted") from None
        except OSError as error:
            # A full disk must not keep a failure from the user, nor a cancellation from Slurm.
            self.notices.cannot_record(error)
            self._unwritten.append((state.entries, events))
            self.diverged = True
        else:
            if any(isinstance(event, Submitted) for event in events):
                self._ours.add(len(state.submissions))
        state.apply(events)
        state.entries += 1
        self.notices.decided(events)
        return True

    async def _write_backlog(self) -> None:
        with contextlib.suppress(OSError):
            while self._unwritten:
                if await self.view.directory.append(*self._unwritten[0], self._name):
                    self._unwritten.popleft()
                    self.diverged = bool(self._unwritten)
                else:
                    await self._reload()

    async def _publish(self, plan: Plan) -> None:
        try:
            await self.view.directory.publish(plan.publish)
            self.state.unpublished.difference_update(plan.publish)
        except OSError as error:
            self.notices.cannot_record(error)

    async def _send(self, state: RunState, submission: Submission) -> None:
        directory, recorded = self.view.directory, submission.id in self._ours
        self._ours.discard(submission.id)
        if submission.request.driver != self._name or (not recorded and not self.diverged):
            answer = await sending.recover(self.site, directory, submission)
        elif not recorded or any(batch.outstanding for batch in state.unpublished):
            answer = sending.unwritable(self.notices.disk_error)
        else:
            answer = await sending.send(self.site, directory, submission, state.manifest["name"], self.environment)
        state.answer(submission, answer, time.monotonic())

    async def _throttle(self, submission: Submission) -> None:
        scheduler = self.site.scheduler
        await self.site.insist(
            lambda: scheduler.throttle(submission.cluster, submission.array, submission.throttle or 0)
        )

    def _kill(self, jobs: list[JobState]) -> None:
        """One scancel, naming whole arrays where it can."""
        doomed: dict[str, list[str]] = {}
        for job in jobs:
            job.killed_at = time.monotonic()
        for submission in {job.submission: None for job in jobs}:
            alive = [job for job in submission.jobs.values() if not job.status.over]
            chosen = [job.id for job in alive if job.dismissed]
            doomed.setdefault(submission.cluster, []).extend(
                [submission.array] if len(chosen) == len(alive) else chosen
            )
        for cluster, ids in doomed.items():
            self._effects.start(self.site.cancel(cluster, ids))

    def _effect_done(self, error: BaseException | None) -> None:
        self._wake()
        if error and self._task:
            self.error = error
            logger.error("run %s: %s", self.state.manifest["id"], error)
            self._task.cancel()

    def _announce(self) -> None:
        self.changes.announce()
        self.site.changes.announce()
