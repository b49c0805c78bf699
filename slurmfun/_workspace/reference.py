"""What a handle holds: a reference to its run, with the ways to wait for the run that drive it if nobody does."""

import asyncio
import contextlib
import hashlib
import os
import shlex
import threading
import time
from collections.abc import Callable, Sequence

from slurmfun._core.run.phases import Phase
from slurmfun._core.run.requests import AddCalls, Request, RunRequest
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._core.run.view import RunView
from slurmfun._errors import ConnectError, WaitTimeoutError
from slurmfun._format import fingerprints
from slurmfun._format.fingerprints import FINGERPRINT_BYTES
from slurmfun._jobs.monitor import ACCOUNTING_SECONDS
from slurmfun._log import plural
from slurmfun._loop import block
from slurmfun._run.open_run import SETTLE_SECONDS, OpenRun, is_at_work
from slurmfun._run.orders import HurryAccounting
from slurmfun._run.results.storage import DEFAULT_WORKDIR
from slurmfun._site import files
from slurmfun._workspace.workspace import Workspace

Condition = Callable[[Snapshot], object]

_CHECK_OVER_SSH_EVERY = 1


class RunRef:
    """The run changes at most once, when a `map` with `if_exists="attach"` turns out to mean an earlier one."""

    def __init__(self, workspace: Workspace, run: OpenRun, allocation: str = "") -> None:
        self.workspace = workspace
        self.allocation = allocation  # The one in which resubmitted calls are to run, if any.
        self.run = run
        self.is_replaced = False
        self.is_discarded = False  # Whether `keep=False` has deleted the run, or is about to.
        self.fingerprints: bytes | None = None  # Those of its calls, if it has `cache=` and they are at hand.
        self._lock = threading.Lock()
        self._asked: list[RunRequest] = []  # If one of these fails, it is a wait on this handle that raises.
        self._checked_at = 0.0

    @property
    def view(self) -> RunView:
        return self.run.view

    @property
    def snapshot(self) -> Snapshot:
        return self.run.snapshot

    @property
    def id(self) -> str:
        return self.run.snapshot.id

    @property
    def never_stored(self) -> bool:
        return self.run.view.phase is Phase.CREATE_FAILED

    def ask(self, request: Request) -> None:
        self.run.check_process()  # A forked child's copy of the lock may be held for good.
        with self._lock:
            self.run.ask(request)
            if isinstance(request, RunRequest):  # One that has failed has been logged, and this is the next attempt.
                self._asked = [*(each for each in self._asked if not each.error), request]

    def detach(self) -> None:
        """This goes for the stages before it too, as far as this process has them open."""
        with self._lock:
            runs = {self.run.view.id: self.run}
            others = [each for each in self.workspace.runs() if each.site.host == self.run.site.host]
            waiting = [self.run]
            for run in waiting:
                run.detached = True
                ids = set(map(run.snapshot.id_of_input, run.snapshot.input_runs)) - runs.keys()
                earlier = [each for each in others if each.view.id in ids] if ids else []
                runs |= {each.view.id: each for each in earlier}
                waiting += earlier

    def point_to(self, other: OpenRun) -> None:
        with self._lock:
            for request in self.run.view.requests:
                other.ask(request)
            other.detached |= self.run.detached
            other.later_stages |= self.run.later_stages
            self.is_replaced = True
            self.run = other

    def holds(self, condition: Condition, asked_before: Sequence[Request] | None = None) -> bool:
        """Whether a condition is true of the run, with all that the user has asked for so far.

        A busy executor is always adding calls, so a wait minds only those that were `asked_before` it began.
        """
        view = self.view
        if view.phase is Phase.CREATING or view.is_gone:
            return False
        is_later = (
            isinstance(each, AddCalls) and asked_before is not None and each not in asked_before
            for each in view.requests
        )
        return (all(is_later) or view.requests_change_nothing) and bool(condition(view.snapshot))

    async def until(self, condition: Condition, timeout: float | None = None) -> Snapshot:
        """Wait, and drive the run if nobody else does."""
        self.run.check_process()
        asked_before = self.view.requests
        try:
            async with asyncio.timeout(timeout) as limit:
                while True:
                    self._raise_error()
                    if self.holds(condition, asked_before):
                        return self.snapshot
                    if self.view.phase is Phase.IDLE:
                        self.run.follow()
                    await self._news()
        except TimeoutError:
            if not limit.expired():
                raise
            left = f"{self.snapshot.outcomes.pending:,} of {plural(self.snapshot.size, 'call')} not ended"
            raise WaitTimeoutError(
                f"run {self.id} has {left} after {timeout:g} s. Only the wait has ended; the run goes on."
            ) from None

    async def _news(self) -> None:
        seen = self.view
        await self.run.until(lambda view: view is not seen)

    def _raise_error(self) -> None:
        with self._lock:
            while self._asked and self._asked[0] not in self.view.requests:
                if error := self._asked.pop(0).error:
                    self.run.raise_error(error)
        self.run.raise_error()

    async def stored(self) -> OpenRun:
        """Wait until the run is stored and has all that was asked of it. An idle one is not driven for that."""
        await self.until(lambda _: True)
        return self.run

    async def catch_up(self) -> None:
        """An idle supervisor does not hear of other processes' resubmissions, so a failure is checked before use."""
        run = self.run
        run.check_process()
        if run.view.phase is not Phase.IDLE or run.snapshot.final or not run.site.link.connected:
            return
        if not run.site.host or time.monotonic() > self._checked_at + _CHECK_OVER_SSH_EVERY:
            with contextlib.suppress(ConnectError, OSError):  # What is known will do if the cluster does not answer.
                async with asyncio.timeout(SETTLE_SECONDS):
                    if await run.is_behind():
                        await run.next_tick()
            self._checked_at = time.monotonic()

    async def settle(self, at_most: float = SETTLE_SECONDS) -> None:
        deadline, run = time.monotonic() + at_most, self.run
        await run.settle(at_most)
        if run is not self.run:
            await self.run.settle(deadline - time.monotonic())

    async def until_done(self, timeout: float | None = None) -> None:
        await self.catch_up()
        await self.until(lambda snapshot: snapshot.done, timeout)
        await self.settle()

    async def until_submitted(self) -> Snapshot:
        def is_accepted(snapshot: Snapshot) -> bool:
            is_queued = bool(snapshot.live or snapshot.held or snapshot.awaiting_inputs) and not snapshot.is_submitting
            return self.view.settled and (snapshot.done or is_queued)

        return await self.until(is_accepted)

    async def until_accounted(self) -> Snapshot:
        """Give accounting a bounded time for the jobs that have ended, or are about to."""

        def is_accounted_enough(view: RunView) -> bool:
            statuses = (job.status for job in view.snapshot.jobs.values() if job.status.over)
            is_over = not view.following or view.resting
            return is_over or (not view.snapshot.done and all(status.accounted for status in statuses))

        await self.catch_up()
        lacks_some = not all(job.status.accounted for job in self.snapshot.jobs.values())
        if is_at_work(self.view):
            await self.stored()
        elif self.snapshot.done and lacks_some and not self.run.storage.offline:
            await self.run.next_tick()
        if self.view.following:
            self.run.ask(HurryAccounting())
            self.run.site.monitor.ask_within(1)
            await self.run.until(is_accounted_enough, ACCOUNTING_SECONDS)
        return self.snapshot

    def awaited(self, index: int | None = None) -> list[str]:
        """As the snapshot's, without the runs that this process knows to have finished."""
        known = {name: self.workspace.known_at(root, self.run) for name, root in self.view.input_roots.items()}
        finished = {name for name, run in known.items() if run and run.view.entries and run.snapshot.final}
        return self.snapshot.awaited(index, finished)

    def fingerprint(self, index: int | None) -> object:
        """With `cache=`, a call is known by what it computes, and so is the same when the script is run again."""
        key, directory = self.snapshot.manifest["cache"], self.run.storage.directory
        if self.fingerprints is None and key and self.view.phase is not Phase.CREATING:
            stored = block(directory.link.call(files.read, directory.layout.fingerprints))
            self.fingerprints = b"".join(fingerprints.decode(stored))
        if not key or not self.fingerprints or (index or 0) >= len(self.fingerprints) // FINGERPRINT_BYTES:
            return self.id, index
        if index is None:
            return key["key"], "all", hashlib.sha256(self.fingerprints).hexdigest()
        return key["key"], self.fingerprints[index * FINGERPRINT_BYTES : (index + 1) * FINGERPRINT_BYTES].hex()


def attach_hint(run: OpenRun) -> str:
    """The code that picks a run up in another process."""
    site, workdir = run.site, os.path.dirname(run.view.root)
    words = [repr(site.host)] if site.host else []
    words += [f"workdir={workdir!r}"] if workdir != site.known_path(DEFAULT_WORKDIR) else []
    cluster = f".Cluster({', '.join(words)})" if words else ""
    return f"slurmfun{cluster}.attach({run.view.id!r})"


def command_hint(run: OpenRun, command: str, *arguments: object) -> str:
    """The line that gives the run to one of slurmfun's commands."""
    site, workdir = run.site, os.path.dirname(run.view.root)
    words = ["slurmfun", command, run.view.id, *map(str, arguments), *(["--host", site.host] if site.host else [])]
    return shlex.join(words + (["--workdir", workdir] if workdir != site.known_path(DEFAULT_WORKDIR) else []))
