"""Waiting on a run, deleting it, and leaving it in good order when the process ends."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import sys
from collections.abc import Callable

from slurmfun._engine import requests
from slurmfun._engine.logic import dispatch
from slurmfun._engine.logic.state import PENDING
from slurmfun._engine.loop import block
from slurmfun._engine.site import Site, sites
from slurmfun._engine.tracker import Tracker
from slurmfun._errors import RunNotFoundError, SlurmfunError, WaitTimeoutError
from slurmfun._log import logger, plural
from slurmfun._transport import files

_SETTLE_SECONDS = 3
ACCOUNTING_SECONDS = 15
_LEAVING_SECONDS = 30


def latest(tracker: Tracker) -> Tracker:
    while tracker.successor:
        tracker = tracker.successor
    return tracker


def holds(tracker: Tracker, condition: Callable[[Tracker], object]) -> bool:
    """Whether a condition is true of the run as the user has asked for it to be."""
    return tracker.stored and not tracker.requests and bool(condition(tracker))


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
    tracker = await until(tracker, lambda tracker: True)
    state, id = tracker.state, tracker.state.manifest["id"]
    if not state.done:
        raise SlurmfunError(f"run {id} has {plural(state.counts[PENDING], 'call')} under way; cancel it first")

    def quiet() -> bool:
        leaving = (job.closed() or (job.killed_at and not job.workers) for job in tracker.state.live_jobs())
        return not tracker.running or (tracker.settled and all(leaving))

    await tracker.changes.until(quiet, _LEAVING_SECONDS)
    await tracker.stop()
    await tracker.site.link.call(files.remove, tracker.view.directory.root)
    if tracker.view.mirror:
        await tracker.view.mirror.remove()
    tracker.site.trackers.pop(tracker.view.directory.root, None)
    tracker.deleted, tracker.stored, tracker.error = (
        True,
        False,
        RunNotFoundError(f"run {id} has been deleted"),
    )


async def flush(site: Site) -> None:
    """Send what can be sent, within a bounded time. Slurm keeps a record of ended jobs; others need us to."""
    needs_an_ending = bool(site.host or site.is_local)

    def ready(tracker: Tracker) -> bool:
        return tracker.settled and not (needs_an_ending and tracker.stored and tracker.state.done)

    for tracker in site.active:
        tracker.hurried |= bool(site.host)
        tracker.start()
    if needs_an_ending and site.active:
        site.monitor.ask_within(0.2)
    await site.changes.until(lambda: not site.errands and all(map(ready, site.active)), _LEAVING_SECONDS)


async def hang_up(site: Site) -> None:
    await flush(site)
    if site.host and not site.active:
        site.link.close()


async def _leave(site: Site, *, interrupted: bool) -> None:
    for tracker in site.active:
        if interrupted and tracker.own and not tracker.detached and (tracker.requests or not tracker.state.done):
            logger.warning("run %s: interrupted, so its jobs are cancelled", tracker.state.manifest["id"])
            tracker.ask(requests.cancel())
    await flush(site)
    trackers = list(site.active)
    for tracker in trackers:
        _say_goodbye(tracker)
    driven = [tracker for tracker in trackers if tracker.driver.has_lease and tracker.settled and not site.is_local]
    await asyncio.gather(*(tracker.stop() for tracker in driven))
    with contextlib.suppress(TimeoutError, SlurmfunError):
        await asyncio.wait_for(asyncio.gather(*(tracker.driver.drop_lease() for tracker in driven)), _SETTLE_SECONDS)


def _say_goodbye(tracker: Tracker) -> None:
    state, id = tracker.state, tracker.state.manifest["id"]
    if not tracker.stored:
        logger.error("run %s could not be stored before the process ended, so nothing was submitted", id)
    elif state.done and not tracker.settled:
        logger.warning(
            "run %s: Slurm did not answer, so some jobs may be left; %s cancels them", id, tracker.attach_hint
        )
    elif not state.done and tracker.driver.has_lease and tracker.site.is_local:
        left = plural(state.counts[PENDING], "call")
        logger.warning("run %s: local jobs end with this process; %s runs the %s left", id, tracker.attach_hint, left)
    elif not state.done and tracker.driver.has_lease:
        unsent = plural(dispatch.unsent(state), "call")
        logger.warning("run %s goes on, with %s not yet submitted; pick it up with %s", id, unsent, tracker.attach_hint)


def ended_by_ctrl_c() -> bool:
    """For exit handlers. In a REPL or a notebook, the last interrupt only ended a wait."""
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")


@atexit.register
def _at_exit() -> None:
    interrupted = ended_by_ctrl_c()

    async def leave_all() -> None:
        await asyncio.gather(*(_leave(site, interrupted=interrupted) for site in list(sites)))

    if sites:
        with contextlib.suppress(KeyboardInterrupt):
            block(leave_all())
