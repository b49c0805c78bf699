"""Carrying out decisions: holding the lease, adding to the ledger, and acting on the scheduler.

Of the processes that follow a run, the one with the lease decides. The others add to the ledger
only what their user asks for, and take over when the lease is free.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence

from slurmfun._core import decide, verdicts
from slurmfun._core.model import JobState, Submission
from slurmfun._core.plan import Circumstances, Plan
from slurmfun._core.state import RunState
from slurmfun._errors import ConnectError, RunNotFoundError
from slurmfun._format.events import Event, Submitted
from slurmfun._format.ranges import Ranges
from slurmfun._loop import Background
from slurmfun._runs import sending
from slurmfun._runs.notices import Notices
from slurmfun._runs.view import View
from slurmfun._site import files

_RENEW_LEASE_AFTER, _ASK_FOR_LEASE_AFTER = files.LEASE_SECONDS / 4, 2.0
_DROP_LEASE_WITHIN = 3


class Driver:
    def __init__(
        self, view: View, notices: Notices, effects: Background, environment: Mapping[str, str] | None
    ) -> None:
        self.environment = environment
        self.has_lease = False
        self.has_cancelled = False  # Then it sees the cancellation through, lease or no lease.
        self._view, self._site, self._notices, self._effects = view, view.site, notices, effects
        self._name = os.urandom(8).hex()
        self._lease_due = 0.0
        self._unwritten: deque[tuple[int, Sequence[Event]]] = deque()
        self._to_send: dict[int, OSError | None] = {}  # Our submissions, with what kept one from the ledger.

    async def keep_lease(self) -> None:
        if time.monotonic() >= self._lease_due:
            directory = self._view.directory
            self.has_lease = await directory.link.call(
                files.hold_lease, directory.root, directory.layout.lease, self._name
            )
            self._lease_due = time.monotonic() + (_RENEW_LEASE_AFTER if self.has_lease else _ASK_FOR_LEASE_AFTER)

    async def drop_lease(self) -> None:
        self.has_lease, self._lease_due = False, 0
        with contextlib.suppress(ConnectError, OSError):  # TimeoutError too. The lease then runs out by itself.
            async with asyncio.timeout(_DROP_LEASE_WITHIN):
                await self._site.link.call(files.drop_lease, self._view.directory.layout.lease, self._name)

    async def catch_up(self) -> bool:
        """Write what a full disk held back, and read what is new. True if there is more to read."""
        with contextlib.suppress(OSError):
            while self._unwritten:
                if await self._view.directory.append(*self._unwritten[0], self._name):
                    self._unwritten.popleft()
                    self._view.diverged = bool(self._unwritten)
                else:
                    await self.reload()
        return await (self._view.read_journals(verify=True) if self._unwritten else self._view.refresh())

    async def reload(self) -> None:
        await self._view.reload()
        self._unwritten.clear()
        self._to_send.clear()
        self._notices.pass_over_the_past()

    async def commit(self, events: Sequence[Event]) -> bool:
        """Store events and apply them. False if another process came first: decide again from its entry."""
        view, state = self._view, self._view.state
        failure = self._notices.disk_error if self._unwritten else None
        try:
            if not failure and not await view.directory.append(state.entries, events, self._name):
                await view.refresh()
                return False
        except FileNotFoundError:
            raise RunNotFoundError(f"the run in {view.directory.root} has been deleted") from None
        except OSError as error:
            failure = error
        if failure:  # A full disk must not keep a failure from the user, nor a cancellation from Slurm.
            self._notices.cannot_record(failure)
            self._unwritten.append((state.entries, events))
            view.diverged = True
        if any(isinstance(event, Submitted) for event in events):
            self._to_send[len(state.submissions)] = failure
        state.apply(events)
        state.entries += 1
        self._notices.decided(events)
        return True

    async def decide_and_act(self) -> bool:
        """One round. True if it has changed what the next would see."""
        state, plan, now = self._view.state, Plan(), time.monotonic()
        if self.has_lease:
            host = await self._site.link.connect()
            plan = decide.decide(state, Circumstances(now, host.now(), self._site.scheduler.array_limit))
        elif self.has_cancelled:
            decide.dismiss_workers(state, plan)
            decide.tidy_up(state, plan, now)
        if plan.events:
            await self.commit(plan.events)
            return True
        state.changed = {job for job in state.changed if not verdicts.is_settled(job)}
        self._kill(plan.kill, self._effects)
        learnt = await self._view.examine(plan)
        try:
            await self._view.directory.publish(plan.publish)
            state.unpublished.difference_update(plan.publish)
        except OSError as error:
            self._notices.cannot_record(error)
            self._to_send = dict.fromkeys(self._to_send, error)
        for submission in plan.send:
            submission.asking, submission.inherited = True, submission.id not in self._to_send
            self._effects.start(self._send(state, submission))
        for submission in plan.throttle:
            submission.throttle_sent = submission.throttle
            self._effects.start(self._throttle(submission))
        return learnt

    async def _send(self, state: RunState, submission: Submission) -> None:
        directory = self._view.directory
        if submission.inherited:
            answer = await sending.recover(self._site, directory, submission)
        elif failure := self._to_send.pop(submission.id):
            answer = sending.unwritable(failure)
        else:
            answer = await sending.send(self._site, directory, state, submission, self.environment)
        state.answer(submission, answer, time.monotonic())

    async def _throttle(self, submission: Submission) -> None:
        scheduler, cluster, array = self._site.scheduler, submission.cluster, submission.array
        await self._site.insist(lambda: scheduler.throttle(cluster, array, submission.throttle or 0))

    def cancel_unrecorded(self, calls: Ranges | None) -> None:
        """The user's cancellation must reach Slurm even if the run directory is unreadable, or gone."""
        live = (job for job in self._view.state.live_jobs() if not job.dismissed and not job.status.over)
        jobs = [job for job in live if calls is None or (job.call is not None and job.call in calls)]
        for job in jobs:
            job.dismissed = True
        self._kill(jobs, self._site.errands)

    def _kill(self, jobs: list[JobState], tasks: Background) -> None:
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
            tasks.start(self._site.cancel(cluster, ids))
