"""Waiting on a run: for its calls, for its accounting, or for quiet in which to delete it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from slurmfun._core.state import PENDING
from slurmfun._errors import ConnectError, RunNotFoundError, SlurmfunError, WaitTimeoutError
from slurmfun._log import logger, plural
from slurmfun._runs.tracker import Tracker
from slurmfun._site import files

_SETTLE_SECONDS = 3
ACCOUNTING_SECONDS = 15
_QUIET_SECONDS = 30


def latest(tracker: Tracker) -> Tracker:
    while tracker.successor:
        tracker = tracker.successor
    return tracker


def holds(tracker: Tracker, condition: Callable[[Tracker], object]) -> bool:
    """Whether a condition is true of the run as the user has asked for it to be."""
    return tracker.stored and (tracker.cancelling_in_case or not tracker.requests) and bool(condition(tracker))


async def until(tracker: Tracker, condition: Callable[[Tracker], object], timeout: float | None = None) -> Tracker:
    """Wait, driving the run if need be."""
    latest(tracker).check_process()
    try:
        async with asyncio.timeout(timeout):
            while True:
                tracker = latest(tracker)
                tracker.raise_error()
                if holds(tracker, condition):
                    return tracker
                if not tracker.running:
                    tracker.start()
                if tracker.running:
                    await tracker.changes.next()
    except TimeoutError:
        state = tracker.state
        left = f"{state.counts[PENDING]:,} of {plural(len(state.status), 'call')} not ended"
        raise WaitTimeoutError(f"run {state.manifest['id']} has {left} after {timeout:g} s; it goes on") from None


async def until_done(tracker: Tracker, timeout: float | None = None) -> Tracker:
    tracker = await until(tracker, lambda tracker: tracker.state.done, timeout)
    await settle(tracker)
    return tracker


async def settle(tracker: Tracker, at_most: float = _SETTLE_SECONDS) -> None:
    """Let the last scancel go out, and the last failure be logged, before the caller acts on the end."""
    await latest(tracker).changes.until(lambda: latest(tracker).settled, at_most)


async def until_submitted(tracker: Tracker) -> Tracker:
    def accepted(tracker: Tracker) -> bool:
        state = tracker.state
        return tracker.settled and (state.done or bool(state.live and not state.unconfirmed))

    return await until(tracker, accepted)


async def until_accounted(tracker: Tracker) -> Tracker:
    """Give accounting a bounded time for the jobs that have ended, or are about to."""
    if (tracker := latest(tracker)).running:
        tracker = await until(tracker, lambda tracker: True)
    elif tracker.stored and tracker.state.done and not tracker.view.offline and not _accounted(tracker):
        tracker.start()
        await (tracker := latest(tracker)).next_tick()
    if tracker.running:
        tracker.view.hurry_accounting()
        tracker.site.monitor.ask_within(1)
        await tracker.changes.until(
            lambda: not tracker.running or (not tracker.state.done and _accounted(tracker, ended_only=True)),
            ACCOUNTING_SECONDS,
        )
    return tracker


def _accounted(tracker: Tracker, *, ended_only: bool = False) -> bool:
    jobs = tracker.state.jobs.values()
    return all(job.status.accounted or (ended_only and not job.status.over) for job in jobs)


async def delete(tracker: Tracker) -> None:
    if latest(tracker).deleted:
        return
    latest(tracker).defer_to_twin()
    tracker = await until(tracker, lambda tracker: not tracker.requests)
    known = tracker.state.entries
    if await tracker.site.link.call(files.age, tracker.view.directory.layout.entry(known)) is not None:
        # Another process may have resubmitted.
        tracker = await until(tracker, lambda tracker: tracker.state.entries > known)
    state, id = tracker.state, tracker.state.manifest["id"]
    if not state.done:
        raise SlurmfunError(f"run {id} has {plural(state.counts[PENDING], 'call')} under way; cancel it first")

    def quiet() -> bool:
        leaving = (job.closed() or (job.killed_at and not job.workers) for job in tracker.state.live_jobs())
        return not tracker.running or (tracker.settled and all(leaving))

    if any(job.dismissed for job in state.live_jobs()) and not tracker.view.offline:
        tracker.start()  # Whoever cancelled them may have left before Slurm answered.
    await tracker.changes.until(quiet, _QUIET_SECONDS)
    if tracker.running and not tracker.settled:
        raise ConnectError(f"Slurm has not answered the cancellation of run {id}, so it is kept; try again later")
    await tracker.stop()
    await tracker.site.link.call(files.remove, tracker.view.directory.root)
    if tracker.view.mirror:
        await tracker.view.mirror.remove()
    tracker.site.trackers.pop(tracker.view.directory.root, None)
    tracker.deleted, tracker.stored, tracker.error = True, False, RunNotFoundError(f"run {id} has been deleted")


async def discard(tracker: Tracker) -> None:
    """For keep=False. Failing to tidy up must not keep the results from the caller."""
    try:
        await delete(tracker)
    except (SlurmfunError, OSError) as error:
        logger.warning("%s", error)
