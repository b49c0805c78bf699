"""What a handle holds: a reference to its run's supervisor, with the ways to wait for the run."""

import asyncio
import contextlib
import os
import shlex
import threading
import time
from collections.abc import Callable, Container

from slurmfun._core.run.phases import FINAL, Phase
from slurmfun._core.run.requests import AddCalls, Request, RunRequest
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._errors import ConnectError, SlurmfunError, WaitTimeoutError
from slurmfun._jobs.monitor import ACCOUNTING_SECONDS
from slurmfun._log import logger, plural
from slurmfun._loop import soon
from slurmfun._run.results.storage import DEFAULT_WORKDIR
from slurmfun._run.supervisor import Supervisor
from slurmfun._workspace.stages import later_stages

Condition = Callable[[Snapshot], object]

_SETTLE_SECONDS = 3
_JOBS_LEAVE_SECONDS = 30
_CHECK_OVER_SSH_EVERY = 1


class StillNeededError(SlurmfunError):
    """A later stage of a pipeline needs the run, or warm workers do."""


class RunRef:
    """The supervisor changes at most once, when a `map` with `if_exists="attach"` turns out to mean an earlier run."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self._lock = threading.Lock()
        self.is_replaced = False
        self.is_discarded = False  # Whether `keep=False` has deleted the run, or is about to.
        self._asked: list[RunRequest] = []  # If one of these fails, it is a wait on this handle that raises.
        self._checked_at = 0.0
        self.fingerprints: bytes | None = None  # Those of its calls, if it has `cache=` and they are at hand.

    @property
    def snapshot(self) -> Snapshot:
        return self.supervisor.snapshot

    @property
    def never_stored(self) -> bool:
        return self.supervisor.phase is Phase.CREATE_FAILED

    @property
    def is_gone(self) -> bool:
        """Whether the run has been deleted, or was never stored."""
        return self.supervisor.phase in FINAL

    @property
    def has_lent_jobs(self) -> bool:
        """Whether workers that it has submitted and passed on are alive. They import their modules from it."""
        return any(job.is_lent and not job.status.over for job in self.snapshot.live_jobs)

    def ask(self, request: Request) -> None:
        self.supervisor.check_process()  # A forked child's copy of the lock may be held for good.
        with self._lock:
            self.supervisor.ask(request)
            if isinstance(request, RunRequest):  # One that has failed has been logged, and this is the next attempt.
                self._asked = [*(each for each in self._asked if not each.error), request]

    def detach(self) -> None:
        with self._lock:
            self.supervisor.detach()

    def point_to(self, other: Supervisor) -> None:
        with self._lock:
            for request in self.supervisor.requests:
                other.ask(request)
            if self.supervisor.detached:
                other.detach()
            self.is_replaced = True
            self.supervisor = other

    def holds(self, condition: Condition, asked_before: Container[Request] | None = None) -> bool:
        """Whether a condition is true of the run, with all that the user has asked for so far.

        A busy executor is always adding calls, so a wait minds only those that were `asked_before` it began.
        """
        supervisor = self.supervisor
        is_stored = supervisor.phase is not Phase.CREATING and not self.is_gone
        is_later = (
            isinstance(each, AddCalls) and asked_before is not None and each not in asked_before
            for each in supervisor.requests.copy()
        )
        is_current = all(is_later) or supervisor.requests_change_nothing
        return is_stored and is_current and bool(condition(supervisor.snapshot))

    async def until(self, condition: Condition, timeout: float | None = None) -> Snapshot:
        """Wait, and drive the run if nobody else does."""
        self.supervisor.check_process()
        asked_before = self.supervisor.requests.copy()
        try:
            async with asyncio.timeout(timeout) as limit:
                while True:
                    self._raise_error()
                    if self.holds(condition, asked_before):
                        return self.snapshot
                    if self.supervisor.phase is Phase.IDLE:
                        self.supervisor.follow()
                    await self.supervisor.changes.next()
        except TimeoutError:
            if not limit.expired():
                raise
            left = f"{self.snapshot.outcomes.pending:,} of {plural(self.snapshot.size, 'call')} not ended"
            raise WaitTimeoutError(
                f"run {self.snapshot.id} has {left} after {timeout:g} s. Only the wait has ended; the run goes on."
            ) from None

    def _raise_error(self) -> None:
        with self._lock:
            while self._asked and self._asked[0] not in self.supervisor.requests.copy():
                if error := self._asked.pop(0).error:
                    self.supervisor.forget_error(error)
                    raise error
        self.supervisor.raise_error()

    async def catch_up(self) -> None:
        """An idle supervisor does not hear of other processes' resubmissions, so a failure is checked before use."""
        supervisor = self.supervisor
        supervisor.check_process()
        if supervisor.phase is not Phase.IDLE or supervisor.snapshot.final or not supervisor.site.link.connected:
            return
        if not supervisor.site.host or time.monotonic() > self._checked_at + _CHECK_OVER_SSH_EVERY:
            with contextlib.suppress(ConnectError, OSError):  # What is known will do if the cluster does not answer.
                async with asyncio.timeout(_SETTLE_SECONDS):
                    if await supervisor.replica.is_behind():
                        await supervisor.next_tick()
            self._checked_at = time.monotonic()

    async def until_done(self, timeout: float | None = None) -> None:
        await self.catch_up()
        await self.until(lambda snapshot: snapshot.done, timeout)
        await self.settle()

    async def settle(self, at_most: float = _SETTLE_SECONDS) -> None:
        """Let the last scancel go out, and the last failure be logged, before the caller acts on the end."""
        await self.supervisor.site.changes.until(lambda: self.supervisor.settled, at_most)

    async def until_submitted(self) -> Snapshot:
        def accepted(snapshot: Snapshot) -> bool:
            is_queued = (
                bool(snapshot.live or snapshot.held or snapshot.awaiting_inputs)
                and not self.supervisor.replica.state.unconfirmed
            )
            return self.supervisor.settled and (snapshot.done or is_queued)

        return await self.until(accepted)

    async def until_accounted(self) -> Snapshot:
        """Give accounting a bounded time for the jobs that have ended, or are about to."""

        def accounted(*, ended_only: bool) -> bool:
            statuses = (job.status for job in self.snapshot.jobs.values())
            return all(status.accounted or (ended_only and not status.over) for status in statuses)

        def is_accounted_enough() -> bool:
            is_over = not self.supervisor.following or self.supervisor.resting
            return is_over or (not self.snapshot.done and accounted(ended_only=True))

        await self.catch_up()
        if self.supervisor.following or self.supervisor.phase is Phase.CREATING:
            await self.until(lambda snapshot: True)
        elif self.snapshot.done and not self.supervisor.storage.offline and not accounted(ended_only=False):
            await self.supervisor.next_tick()
        if (supervisor := self.supervisor).following:
            supervisor.arrays.hurry_accounting()
            supervisor.site.monitor.ask_within(1)
            await supervisor.changes.until(is_accounted_enough, ACCOUNTING_SECONDS)
        return self.snapshot

    async def delete(self) -> None:
        while self.supervisor.phase is not Phase.DELETED:
            if self.supervisor.phase in (Phase.INSPECTING, Phase.DELETING):
                await self.supervisor.changes.next()
            elif await self._stop_for_deletion():
                await self.supervisor.delete()

    async def check_deletable(self) -> None:
        await self.until(lambda snapshot: not self.supervisor.requests)
        supervisor = self.supervisor
        if await supervisor.replica.is_behind():  # Another process may have resubmitted.
            await supervisor.next_tick(None)
        if pending := self.snapshot.outcomes.pending:
            raise SlurmfunError(
                f"run {self.snapshot.id} has {plural(pending, 'call')} under way, "
                "so it was not deleted; wait for it, or cancel it first"
            )
        if not self.snapshot.closed and (supervisor.expects_calls or await supervisor.lease.is_taken_by_another()):
            raise SlurmfunError(f"run {self.snapshot.id} belongs to an executor that is in use; shut that down first")

        if stage := await later_stages.first_unfinished(supervisor):
            raise StillNeededError(
                f"run {stage} has not ended and needs the results of run {self.snapshot.id}, so that was not deleted"
            )

        if self.has_lent_jobs:
            raise StillNeededError(
                f"run {self.snapshot.id} has the code of workers that still serve its executor, so it was not deleted"
            )

    async def _stop_for_deletion(self) -> bool:
        await self.check_deletable()
        supervisor = self.supervisor

        def jobs_have_left() -> bool:
            jobs = supervisor.replica.state.jobs.live.values()
            leaving = all(job.closed() or ((job.cancelled_at or job.passed_on) and not job.journals) for job in jobs)
            return not supervisor.following or (supervisor.settled and leaving)

        if any(job.dismissed for job in self.snapshot.live_jobs) and not supervisor.storage.offline:
            supervisor.follow()  # Whoever cancelled them may have left before Slurm answered.
        await supervisor.changes.until(jobs_have_left, _JOBS_LEAVE_SECONDS)
        if supervisor.following and not supervisor.settled:
            words = f"Slurm has not answered the cancellation of run {self.snapshot.id}, so it is kept; try again later"
            raise ConnectError(words)
        if self.snapshot.done:
            await supervisor.stop()
        return supervisor.phase is Phase.IDLE and self.snapshot.done

    def discard_in_background(self) -> None:
        self.is_discarded = True
        soon(self.supervisor.site.background_tasks.start, self.discard())

    async def discard(self) -> None:
        """Delete the run for `keep=False`. Failing to tidy up must not keep the results from the caller."""
        try:
            await self.delete()
        except StillNeededError as error:
            logger.info("%s", error)
        except (SlurmfunError, OSError) as error:
            if self.supervisor.phase is not Phase.DELETED:
                logger.warning("%s", error)


def attach_hint(supervisor: Supervisor) -> str:
    """The code that picks a run up in another process."""
    site, workdir = supervisor.site, os.path.dirname(supervisor.storage.directory.root)
    words = [repr(site.host)] if site.host else []
    words += [f"workdir={workdir!r}"] if workdir != site.known_path(DEFAULT_WORKDIR) else []
    cluster = f".Cluster({', '.join(words)})" if words else ""
    return f"slurmfun{cluster}.attach({supervisor.snapshot.id!r})"


def debug_hint(supervisor: Supervisor, index: int) -> str:
    """The command that runs a call under a debugger."""
    site, workdir = supervisor.site, os.path.dirname(supervisor.storage.directory.root)
    words = ["slurmfun", "debug", supervisor.snapshot.id, str(index), *(["--host", site.host] if site.host else [])]
    return shlex.join(words + (["--workdir", workdir] if workdir != site.known_path(DEFAULT_WORKDIR) else []))
