"""Leaving a site in good order, when a `with` block or the process ends."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import sys

from slurmfun._core import dispatch
from slurmfun._core.state import PENDING
from slurmfun._log import logger, plural
from slurmfun._loop import block
from slurmfun._runs import requests
from slurmfun._runs.site import Site, sites
from slurmfun._runs.tracker import Tracker

_SENDING_SECONDS = 30


async def _flush(site: Site) -> None:
    """Send what can be sent, within a bounded time. Slurm keeps a record of ended jobs; others need us to."""
    needs_an_ending = bool(site.host or site.is_local)

    def ready(tracker: Tracker) -> bool:
        return tracker.settled and not (needs_an_ending and tracker.stored and tracker.state.done)

    trackers = list(site.active)
    for tracker in trackers:
        tracker.hurried = bool(site.host)
        tracker.start()
    if needs_an_ending and site.active:
        site.monitor.ask_within(0.2)
    await site.changes.until(lambda: not site.errands and all(map(ready, site.active)), _SENDING_SECONDS)
    for tracker in trackers:
        tracker.hurried = False


async def hang_up(site: Site) -> None:
    await _flush(site)
    if site.host and not site.active:
        site.link.close()


async def _leave(site: Site, *, interrupted: bool) -> None:
    for tracker in site.active:
        if interrupted and tracker.own and not tracker.detached and (tracker.requests or not tracker.state.done):
            logger.warning("run %s: interrupted, so its jobs are cancelled", tracker.state.manifest["id"])
            tracker.ask(requests.cancel())
    await _flush(site)
    trackers = list(site.active)
    for tracker in trackers:
        _say_goodbye(tracker)
    driven = [tracker for tracker in trackers if tracker.driver.has_lease and tracker.settled and not site.is_local]
    await asyncio.gather(*(tracker.stop() for tracker in driven))
    await asyncio.gather(*(tracker.driver.drop_lease() for tracker in driven))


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
    elif not state.done and (tracker.driver.has_lease or tracker.own):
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
