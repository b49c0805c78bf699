"""Sending what is left to send when a `with` block or the process ends, and saying what becomes of the runs."""

import asyncio
import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable

from slurmfun._core.run import decide
from slurmfun._core.run.phases import Phase
from slurmfun._core.run.requests import Cancel, Close
from slurmfun._core.run.state import RunState
from slurmfun._errors import ConnectError
from slurmfun._jobs.scheduler import UnavailableError
from slurmfun._jobs.site import Site, sites
from slurmfun._log import logger, plural
from slurmfun._loop import block
from slurmfun._run.folding import Folding
from slurmfun._run.supervisor import Supervisor, busy, supervisors
from slurmfun._workspace.follow_up import keeper
from slurmfun._workspace.reference import attach_hint

_SENDING_SECONDS, _CLOSING_SECONDS, _LAST_JOBS_SECONDS = 30, 3, 10
_RUNS_NAMED = 5

Fate = tuple[str, *tuple[object, ...]]  # A message, and the values that go in it after the run's id.

_handlers: list[Callable[[], None]] = []
_registered_in: set[int] = set()


def _busy_at(site: Site) -> list[Supervisor]:
    return [supervisor for supervisor in list(busy) if supervisor.site is site]


def _at_work(site: Site) -> list[Supervisor]:
    return [supervisor for supervisor in _busy_at(site) if not supervisor.resting]


async def _flush(site: Site) -> None:
    """Send what can be sent. This gives up once nothing has been sent for a while."""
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
    if await _each_has_settled(site, at_work):
        await site.changes.until(ready, _SENDING_SECONDS)
    for supervisor in at_work:
        supervisor.skip_accounting(False)


async def _each_has_settled(site: Site, supervisors: list[Supervisor]) -> bool:
    """A thousand runs may take minutes to submit, so the wait goes on for as long as some get further."""
    waiting = supervisors.copy()

    def none_is_left() -> bool:
        while waiting and waiting[-1].settled:
            waiting.pop()
        return not waiting

    def steps_left() -> int:
        waiting[:] = [each for each in waiting if not each.settled]
        return len(waiting) + sum(each.phase is Phase.CREATING for each in waiting)

    before, has_said = steps_left(), False
    while not await site.changes.until(none_is_left, _SENDING_SECONDS):
        preparing = [each for each in waiting if each.preparer.doing and not each.is_being_cancelled]
        if preparing and not has_said:
            logger.warning(
                "run %s is waiting %s, so this process stays until it is submitted",
                preparing[0].snapshot.id,
                preparing[0].preparer.doing,
            )
        has_said |= bool(preparing)
        if before == (before := steps_left() + len(preparing)) and not preparing:
            return False
    return True


async def _let_runs_fold(site: Site) -> None:
    """A script usually ends with its last result, a moment before its last jobs do. Nobody may open the run again."""

    def any_run(condition: Callable[[Folding], bool]) -> bool:
        return any(each.phase is Phase.DRIVING and condition(each.folding) for each in _busy_at(site))

    deadline = time.monotonic() + _LAST_JOBS_SECONDS
    while any_run(Folding.awaits_jobs) and time.monotonic() < deadline:
        site.monitor.ask_within(0.2)
        await site.changes.until(lambda: not any_run(Folding.awaits_jobs), 1)
    await site.changes.until(lambda: not any_run(Folding.is_due), _SENDING_SECONDS)


async def hang_up(site: Site) -> None:
    await _flush(site)
    if site.host and not _busy_at(site):
        site.link.close()


async def leave(site: Site, *, interrupted: bool) -> None:
    ours = [each for each in _busy_at(site) if interrupted and each.submitted_here and not each.detached]
    cancelled = [each for each in ours if each.requests or not each.snapshot.done]
    _say(cancelled, lambda _: ("run %s: interrupted, so its jobs are cancelled",))
    for each in _busy_at(site):
        if each in cancelled:
            each.ask(Cancel())
        if each.expects_calls:
            each.ask(Close())
    await _flush(site)
    if not interrupted:
        await _let_runs_fold(site)
    if successor := keeper.of(site):
        try:
            await asyncio.wait_for(successor.hand_over(progress(site)), _SENDING_SECONDS)
        except (ConnectError, OSError, UnavailableError):  # That includes the timeout.
            logger.warning("Slurm did not answer, so the follow-up job, if there is one, starts only in a few minutes")
        await site.changes.until(lambda: not site.background_tasks, _SENDING_SECONDS)
    _say(_at_work(site), _fate)
    driving = [each for each in _busy_at(site) if each.phase is Phase.DRIVING and each.settled and not site.is_local]
    await asyncio.gather(*(supervisor.stop() for supervisor in driving))
    await asyncio.gather(*(supervisor.lease.drop() for supervisor in driving))


def progress(site: Site) -> int:
    """A count that grows whenever a call ends, or a job is submitted or ends."""
    snapshots = [each.snapshot for each in supervisors() if each.site is site]
    return sum(each.size - each.outcomes.pending + 2 * len(each.jobs) - len(each.live) for each in snapshots)


def _say(supervisors: list[Supervisor], fate_of: Callable[[Supervisor], Fate | None]) -> None:
    """Many runs that have the same fate share a line."""
    fates: dict[str, list[tuple[Supervisor, tuple[object, ...]]]] = {}
    for supervisor in sorted(supervisors, key=lambda each: each.snapshot.manifest["created"]):
        if fate := fate_of(supervisor):
            fates.setdefault(fate[0], []).append((supervisor, fate[1:]))
    for words, runs in fates.items():
        others = ""
        if len(runs) > _RUNS_NAMED:
            others, runs = f". The same goes for {len(runs) - 1:,} earlier runs, which `slurmfun ls` lists.", runs[-1:]
        for supervisor, details in runs:
            log = logger.error if supervisor.phase is Phase.CREATING else logger.warning
            first_line, line_break, rest = (words % (supervisor.snapshot.id, *details)).partition("\n")
            log("%s", first_line + others + line_break + rest)


def _fate(supervisor: Supervisor) -> Fate | None:
    snapshot, attach, driving = supervisor.snapshot, attach_hint(supervisor), supervisor.phase is Phase.DRIVING
    if supervisor.phase is Phase.CREATING:
        return ("run %s could not be stored before the process ended, so nothing was submitted",)
    if snapshot.done:
        words = "run %s: Slurm did not answer, so some jobs may be left. To cancel them, call %s"
        return None if supervisor.settled else (words, attach)
    if driving and supervisor.site.is_local:
        left = plural(snapshot.outcomes.pending, "call")
        return "run %s: local jobs end with this process. To run the %s left, call %s", left, attach
    if (ours := keeper.of(supervisor.site)) and ours.job_id and supervisor in ours.runs.values():
        return "run %s goes on unattended, with follow-up job %s; get its results with %s", ours.job_id, attach
    if not (driving or supervisor.submitted_here):
        return None
    unsent, advice = decide.count_unsent(supervisor.replica.state), _advice(supervisor.replica.state)
    if unsent:
        return "run %s has %s not yet submitted. %sTo send them, call %s", plural(unsent, "call"), advice, attach
    return "run %s is still running; get its results with %s%s", attach, advice and f"\n{advice.strip()}"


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
