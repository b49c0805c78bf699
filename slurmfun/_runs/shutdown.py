"""Sending what is left to send when a `with` block or the process ends, and saying what becomes of the runs."""

import asyncio
import atexit
import contextlib
import os
import sys
from collections.abc import Callable

from slurmfun._core import decide
from slurmfun._core.requests import Cancel, Close
from slurmfun._core.state import RunState
from slurmfun._errors import ConnectError
from slurmfun._jobs.scheduler import UnavailableError
from slurmfun._jobs.site import Site, sites
from slurmfun._log import logger, plural
from slurmfun._loop import block
from slurmfun._runs import follow_up
from slurmfun._runs.phases import Phase
from slurmfun._runs.reference import attach_hint
from slurmfun._runs.supervisor import Supervisor, busy, supervisors

_SENDING_SECONDS, _CLOSING_SECONDS = 30, 3

_handlers: list[Callable[[], None]] = []
_registered_in: set[int] = set()


def _busy_at(site: Site) -> list[Supervisor]:
    return [supervisor for supervisor in list(busy) if supervisor.site is site]


def _at_work(site: Site) -> list[Supervisor]:
    return [supervisor for supervisor in _busy_at(site) if not supervisor.resting]


async def _flush(site: Site) -> None:
    """Send what can be sent, within a bounded time."""
    # A mirror is completed only when the jobs have ended, and nobody but us knows how local jobs have ended.
    waits_for_jobs = bool(site.host or site.is_local)

    def ready() -> bool:
        is_ending = any(each.snapshot.done for each in _at_work(site))
        is_settled = not site.background_tasks and all(each.settled for each in _at_work(site))
        return is_settled and not (waits_for_jobs and is_ending)

    resting = [each for each in _busy_at(site) if each.resting]
    # Little is lost if a run stays open, so a cluster that does not answer is not given long to close it.
    await site.changes.until(lambda: not any(each.requests for each in resting), _CLOSING_SECONDS)
    at_work = _at_work(site)
    for supervisor in at_work:
        supervisor.skip_accounting(bool(site.host))
        supervisor.follow()
    if waits_for_jobs and at_work:
        site.monitor.ask_within(0.2)
    await site.changes.until(ready, _SENDING_SECONDS)
    for supervisor in at_work:
        supervisor.skip_accounting(False)


async def hang_up(site: Site) -> None:
    await _flush(site)
    if site.host and not _busy_at(site):
        site.link.close()


async def leave(site: Site, *, interrupted: bool) -> None:
    for each in _busy_at(site):
        if interrupted and each.submitted_here and not each.detached and (each.requests or not each.snapshot.done):
            logger.warning("run %s: interrupted, so its jobs are cancelled", each.snapshot.id)
            each.ask(Cancel())
        if each.expects_calls:
            each.ask(Close())
    await _flush(site)
    if ours := follow_up.of(site):
        try:
            await asyncio.wait_for(ours.hand_over(progress(site)), _SENDING_SECONDS)
        except (ConnectError, OSError, UnavailableError):  # That includes the timeout.
            logger.warning("Slurm did not answer, so the follow-up job, if there is one, starts only in a few minutes")
        await site.changes.until(lambda: not site.background_tasks, _SENDING_SECONDS)
    for supervisor in _at_work(site):
        _say_what_is_left(supervisor)
    driving = [each for each in _busy_at(site) if each.phase is Phase.DRIVING and each.settled and not site.is_local]
    await asyncio.gather(*(supervisor.stop() for supervisor in driving))
    await asyncio.gather(*(supervisor.lease.drop() for supervisor in driving))


def progress(site: Site) -> int:
    """A count that grows whenever a call ends, or a job is submitted or ends."""
    snapshots = [each.snapshot for each in supervisors() if each.site is site]
    return sum(each.size - each.outcomes.pending + 2 * len(each.jobs) - len(each.live) for each in snapshots)


def _say_what_is_left(supervisor: Supervisor) -> None:
    snapshot, id, attach = supervisor.snapshot, supervisor.snapshot.id, attach_hint(supervisor)
    driving = supervisor.phase is Phase.DRIVING
    if supervisor.phase is Phase.CREATING:
        logger.error("run %s could not be stored before the process ended, so nothing was submitted", id)
    elif snapshot.done and not supervisor.settled:
        logger.warning("run %s: Slurm did not answer, so some jobs may be left. To cancel them, call %s", id, attach)
    elif not snapshot.done and driving and supervisor.site.is_local:
        left = plural(snapshot.outcomes.pending, "call")
        logger.warning("run %s: local jobs end with this process. To run the %s left, call %s", id, left, attach)
    elif (
        not snapshot.done
        and (ours := follow_up.of(supervisor.site))
        and ours.job_id
        and supervisor in ours.runs.values()
    ):
        logger.warning(
            "run %s goes on unattended, with follow-up job %s; get its results with %s", id, ours.job_id, attach
        )
    elif not snapshot.done and (driving or supervisor.submitted_here):
        unsent, advice = decide.count_unsent(supervisor.replica.state), _advice(supervisor.replica.state)
        if unsent:
            words = "run %s has %s not yet submitted. %sTo send them, call %s"
            logger.warning(words, id, plural(unsent, "call"), advice, attach)
        else:
            logger.warning(
                "run %s is still running; get its results with %s%s", id, attach, advice and f"\n{advice.strip()}"
            )


def _advice(state: RunState) -> str:
    """This names `unattended=` where it would have made a difference."""
    policy = state.policy
    reasons = {"That": decide.count_unsent(state), "A retry": policy.retries, "stop_on_error": policy.stop_on_error}
    what = next((words for words, applies in reasons.items() if applies and not policy.unattended), None)
    return f"{what} needs a process that waits for the run, or unattended=True. " if what else ""


def ended_by_ctrl_c() -> bool:
    """This is for exit handlers. In a REPL or a notebook, the last interrupt only ended a wait."""
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")


def at_exit(handler: Callable[[], None]) -> None:
    """As with atexit, the handler that was registered last runs first."""
    _handlers.append(atexit.register(handler))


def prepare_child_process() -> None:
    """A child of multiprocessing may run no atexit handlers, but it does run multiprocessing's own."""

    def run_handlers() -> None:
        for handler in reversed(_handlers):
            atexit.unregister(handler)
            handler()

    util = sys.modules.get("multiprocessing.util")
    if util and os.getpid() not in _registered_in and sys.modules["multiprocessing"].parent_process():
        _registered_in.add(os.getpid())
        util.Finalize(None, run_handlers, exitpriority=0)


@at_exit
def _leave_all_sites() -> None:
    async def leave_all(interrupted: bool) -> None:
        await asyncio.gather(*(leave(site, interrupted=interrupted) for site in list(sites)))

    if sites:
        with contextlib.suppress(KeyboardInterrupt):
            block(leave_all(ended_by_ctrl_c()))
