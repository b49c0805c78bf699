"""Sending what is left to send when a `with` block or the process ends, and saying what becomes of the runs."""

import asyncio
import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable

from slurmfun._core.between import follow_ups
from slurmfun._core.run.phases import Phase
from slurmfun._core.run.requests import Cancel, Close
from slurmfun._core.run.view import RunView
from slurmfun._errors import ConnectError
from slurmfun._jobs.scheduler import UnavailableError
from slurmfun._jobs.site import sites
from slurmfun._log import logger, plural
from slurmfun._loop import block
from slurmfun._run.open_run import OpenRun
from slurmfun._workspace import workspace
from slurmfun._workspace.coordinator import Coordinator
from slurmfun._workspace.reference import attach_hint

_SENDING_SECONDS, _CLOSING_SECONDS, _LAST_JOBS_SECONDS = 30, 3, 10
_RUNS_NAMED = 5

Fate = tuple[str, *tuple[object, ...]]  # A message, and the values that go in it after the run's id.

_handlers: list[Callable[[], None]] = []
_registered_in: set[int] = set()


def _at_work(coordinator: Coordinator) -> list[OpenRun]:
    return [run for run in coordinator.busy if not run.view.resting]


async def _flush(coordinator: Coordinator) -> None:
    """Send what can be sent. This gives up once nothing has been sent for a while."""
    site = coordinator.site
    # A mirror is completed only when the jobs have ended, and nobody but us knows how local jobs have ended.
    waits_for_jobs = bool(site.host or site.is_local)

    def ready() -> bool:
        views = [run.view for run in _at_work(coordinator)]
        is_settled = not site.background_tasks and all(view.settled for view in views)
        return is_settled and not (waits_for_jobs and any(view.snapshot.done for view in views))

    resting = [run for run in coordinator.busy if run.view.resting]
    # Little is lost if a run stays open, so a cluster that does not answer is not given long to close it.
    await site.changes.until(lambda: not any(run.view.requests for run in resting), _CLOSING_SECONDS)
    at_work, coordinator.is_leaving = _at_work(coordinator), True
    for run in at_work:
        run.follow()
    if waits_for_jobs and at_work:
        site.monitor.ask_within(0.2)
    if await _each_has_settled(coordinator, at_work):
        await site.changes.until(ready, _SENDING_SECONDS)
    coordinator.is_leaving = False


async def _each_has_settled(coordinator: Coordinator, runs: list[OpenRun]) -> bool:
    """A thousand runs may take minutes to submit, so the wait goes on for as long as some get further."""
    waiting = runs.copy()

    def none_is_left() -> bool:
        while waiting and waiting[-1].view.settled:
            waiting.pop()
        return not waiting

    def steps_left() -> int:
        waiting[:] = [run for run in waiting if not run.view.settled]
        return len(waiting) + sum(run.view.phase is Phase.CREATING or bool(run.view.preparing) for run in waiting)

    before, has_said = steps_left(), False
    while not await coordinator.site.changes.until(none_is_left, _SENDING_SECONDS):
        now = steps_left()
        preparing = [run.view for run in waiting if run.view.preparing and not run.view.is_being_cancelled]
        if now == before and not preparing:
            return False
        if preparing and not has_said:
            words = "run %s is waiting %s, so this process stays until it is submitted"
            logger.warning(words, preparing[0].id, preparing[0].preparing)
            has_said = True
        before = now
    return True


async def _let_runs_fold(coordinator: Coordinator) -> None:
    """A script usually ends with its last result, a moment before its last jobs do. Nobody may open the run again."""

    def driven() -> list[RunView]:
        return [run.view for run in coordinator.busy if run.view.phase is Phase.DRIVING]

    def jobs_have_left() -> bool:
        return not any(view.folds_after_jobs for view in driven())

    site, deadline = coordinator.site, time.monotonic() + _LAST_JOBS_SECONDS
    while not jobs_have_left() and time.monotonic() < deadline:
        site.monitor.ask_within(0.2)
        await site.changes.until(jobs_have_left, 1)
    await site.changes.until(lambda: not any(view.is_folding for view in driven()), _SENDING_SECONDS)


async def hang_up(coordinator: Coordinator) -> None:
    await _flush(coordinator)
    if coordinator.site.host and not coordinator.busy:
        coordinator.site.link.close()


async def leave(coordinator: Coordinator, *, interrupted: bool) -> None:
    site = coordinator.site
    ours = [run for run in coordinator.busy if interrupted and run.submitted_here and not run.detached]
    cancelled = [run for run in ours if run.view.requests or not run.snapshot.done]
    _say(cancelled, lambda _: ("run %s: interrupted, so its jobs are cancelled",))
    for run in cancelled:
        run.ask(Cancel())
    for run in [each for each in coordinator.busy if each.view.expects_calls]:
        run.ask(Close())
    await _flush(coordinator)
    if not interrupted:
        await _let_runs_fold(coordinator)
    if keeper := coordinator.keeper:
        progress = follow_ups.progress(run.view for run in coordinator.runs)
        try:
            await asyncio.wait_for(keeper.leave(progress), _SENDING_SECONDS)
        except (ConnectError, OSError, UnavailableError):  # That includes the timeout.
            logger.warning("Slurm did not answer, so the follow-up job, if there is one, starts only in a few minutes")
        await site.changes.until(lambda: not site.background_tasks, _SENDING_SECONDS)
    _say(_at_work(coordinator), functools.partial(_fate, coordinator))
    # The leases are given up, so that the next driver need not wait for them to run out.
    driven = [run for run in coordinator.busy if run.view.phase is Phase.DRIVING and not site.is_local]
    await asyncio.gather(*(run.stop() for run in driven if not (run.view.requests or run.view.is_sending)))


def _say(runs: list[OpenRun], fate_of: Callable[[OpenRun], Fate | None]) -> None:
    """Many runs that have the same fate share a line."""
    fates: dict[str, list[tuple[RunView, tuple[object, ...]]]] = {}
    for run in sorted(runs, key=lambda each: each.snapshot.manifest["created"]):
        if fate := fate_of(run):
            fates.setdefault(fate[0], []).append((run.view, fate[1:]))
    for words, alike in fates.items():
        others = ""
        if len(alike) > _RUNS_NAMED:
            others = f". The same goes for {len(alike) - 1:,} earlier runs, which `slurmfun ls` lists."
        for view, details in alike[-1:] if others else alike:
            log = logger.error if view.phase is Phase.CREATING else logger.warning
            first_line, line_break, rest = (words % (view.id, *details)).partition("\n")
            log("%s", first_line + others + line_break + rest)


def _fate(coordinator: Coordinator, run: OpenRun) -> Fate | None:
    view, keeper, attach = run.view, coordinator.keeper, attach_hint(run)
    is_driver = view.phase is Phase.DRIVING
    if view.phase is Phase.CREATING:
        return ("run %s could not be stored before the process ended, so nothing was submitted",)
    if view.snapshot.done:
        words = "run %s: Slurm did not answer, so some jobs may be left. To cancel them, call %s"
        return (words, attach) if _may_leave_jobs(view) else None
    if is_driver and run.site.is_local:
        left = plural(view.snapshot.outcomes.pending, "call")
        return "run %s: local jobs end with this process. To run the %s left, call %s", left, attach
    if keeper and keeper.carries(view.root):
        return "run %s goes on unattended, with follow-up job %s; get its results with %s", keeper.job_id, attach
    if view.root in coordinator.left or not (is_driver or run.submitted_here):
        return None
    advice = _advice(view)
    if view.unsent:
        unsent = plural(view.unsent, "call")
        return "run %s has %s not yet submitted. %sTo send them, call %s", unsent, advice, attach
    return "run %s is still running; get its results with %s%s", attach, advice and f"\n{advice.strip()}"


def _may_leave_jobs(view: RunView) -> bool:
    """Whether a run that has ended has jobs that should be cancelled, and Slurm has not said that they are."""
    unwanted = [job for job in view.snapshot.live_jobs if job.dismissed and not job.status.over]
    return view.snapshot.is_submitting or any(view.is_sending or not job.cancelled for job in unwanted)


def _advice(view: RunView) -> str:
    """This names `unattended=` where it would have made a difference."""
    policy = view.snapshot.settings[-1].policy
    reasons = {"That": view.unsent, "A retry": policy.retries, "stop_on_error": policy.stop_on_error}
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
        await asyncio.gather(
            *(leave(workspace.current().coordinator(site), interrupted=interrupted) for site in list(sites))
        )

    if sites:
        with contextlib.suppress(KeyboardInterrupt):
            block(leave_all(ended_by_ctrl_c()))
