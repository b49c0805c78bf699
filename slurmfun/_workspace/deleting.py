"""Deleting a run. `_core/between/deletion.py` judges whether that may be done, and this gathers the views for it."""

import os
from typing import cast

from slurmfun._core.between import deletion
from slurmfun._core.run.phases import Phase
from slurmfun._errors import ConnectError, SlurmfunError
from slurmfun._format import owners
from slurmfun._format.layout import FORMAT, Manifest
from slurmfun._log import logger
from slurmfun._loop import soon
from slurmfun._run.open_run import OpenRun
from slurmfun._run.orders import Delete, Depth
from slurmfun._site import files
from slurmfun._workspace.catalog import Catalog
from slurmfun._workspace.reference import RunRef
from slurmfun._workspace.stages import later_stages

_JOBS_LEAVE_SECONDS = 30


async def delete(ref: RunRef) -> None:
    """Much can happen while its jobs leave, so the check is made again just before the run goes."""
    while ref.view.phase is not Phase.DELETED:
        if ref.view.phase in (Phase.INSPECTING, Phase.DELETING):
            await ref.run.until(lambda view: view.phase not in (Phase.INSPECTING, Phase.DELETING))
            continue
        marks = await _check(ref)
        if any(job.dismissed and not job.cancelled for job in ref.snapshot.live_jobs) and not ref.run.storage.offline:
            ref.run.follow()  # Whoever cancelled them may have left before Slurm answered.
        if ref.view.following:
            await _let_jobs_leave(ref.run)
            marks = await _check(ref)
        if ref.view.phase is Phase.IDLE and not ref.view.requests:
            await remove(ref.run, marks)


async def remove(run: OpenRun, known_stages: list[str]) -> None:
    run.ask(order := Delete(known_stages))
    await run.until(lambda view: view.phase is not Phase.DELETING)
    if order.error:
        raise order.error


async def _check(ref: RunRef) -> list[str]:
    obstacle, marks = await judge(ref)
    if obstacle:
        raise obstacle
    return marks


async def judge(ref: RunRef) -> tuple[SlurmfunError | None, list[str]]:
    """The reason why the run must stay, if there is one, and the later stages that have been looked at."""
    await ref.until(lambda _: not ref.view.requests)
    run = ref.run
    if await run.is_behind():  # Another process may have resubmitted.
        await run.next_tick(None)
    if not run.snapshot.closed:
        await run.inspect()
    if deletion.has_lent_jobs(run.view):  # Their driver may have been killed before it saw them end.
        await run.inspect(Depth.SCHEDULER)
    marks = await later_stages.marks_in(run)
    stages = await later_stages.unfinished(ref.workspace, run, marks)
    return deletion.obstacle(run.view, stages), list(marks)


async def _let_jobs_leave(run: OpenRun) -> None:
    await run.until(deletion.jobs_have_left, _JOBS_LEAVE_SECONDS)
    if run.view.following and not run.view.settled:
        raise ConnectError(
            f"Slurm has not answered the cancellation of run {run.view.id}, so it is kept; try again later"
        )
    if run.snapshot.done:
        await run.stop()


async def discard(ref: RunRef) -> None:
    """Delete the run for `keep=False`. Failing to tidy up must not keep the results from the caller."""
    try:
        await delete(ref)
    except deletion.StillNeededError as error:
        logger.info("%s", error)
    except (SlurmfunError, OSError) as error:
        if ref.view.phase is not Phase.DELETED:
            logger.warning("%s", error)


def discard_in_background(ref: RunRef) -> None:
    ref.is_discarded = True
    soon(ref.run.site.background_tasks.start, discard(ref))


async def check_damaged(catalog: Catalog, root: str) -> tuple[OpenRun, list[str]]:
    """Raise the reason why a run that cannot be read must stay. Only its lease and the queue show it at work."""
    known = {"id": os.path.basename(root), "scheduler": catalog.site.scheduler.name, "format": FORMAT}
    run = catalog.new_run(root, cast(Manifest, known))  # The manifest may be what is damaged.
    site, layout = run.site, run.storage.directory.layout
    if await site.link.call(files.is_leased, layout.lease, ""):
        raise SlurmfunError(f"run {run.view.id} is damaged, but a process is still driving it, so it was not deleted")
    queue = {} if site.is_local else await site.monitor.next_queue()
    if queue is None:
        raise ConnectError(f"Slurm is not answering, so run {run.view.id} may have jobs, and it was not deleted")
    own = (array for array, listing in queue.items() if listing.belongs_to(owners.of_folder(root)))
    if arrays := [array for array in own if not all(status.over for status in queue[array].jobs.values())]:
        raise SlurmfunError(
            f"run {run.view.id} is damaged, but it still has jobs, so it was not deleted; "
            f"`scancel {' '.join(arrays)}` ends them"
        )
    marks = await later_stages.marks_in(run)
    for stage in await later_stages.unfinished(catalog.workspace, run, marks):
        raise deletion.needed_by(stage, run.view.id)
    return run, list(marks)
