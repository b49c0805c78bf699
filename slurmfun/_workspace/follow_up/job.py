"""What a follow-up job runs: it drives the unattended runs of its chain until there is nothing more to do for now.

It has only the standard library and slurmfun's bundle, and never loads anything of the user's.
"""

import asyncio
import logging
import os
import shutil
import sys
import time

from slurmfun._core.between import follow_ups
from slurmfun._core.between.follow_ups import MOST_ROUNDS_WITHOUT_PROGRESS
from slurmfun._errors import SlurmfunError
from slurmfun._jobs.site import site_here
from slurmfun._jobs.slurm.scheduler import Slurm
from slurmfun._log import logger
from slurmfun._loop import block
from slurmfun._run.directory import RunDirectory
from slurmfun._run.open_run import OpenRun
from slurmfun._workspace import shutdown, workspace
from slurmfun._workspace.coordinator import Coordinator
from slurmfun._workspace.follow_up import chains, variables
from slurmfun._workspace.follow_up.chains import Chain
from slurmfun._workspace.follow_up.keeper import NO_ROOM, Keeper
from slurmfun._workspace.workspace import Workspace

_QUIET_SECONDS, _QUIET_SECONDS_WITHOUT_JOBS = 5, 45
_SHARE_OF_TIME_LIMIT = 0.75
_LONGEST_STAY = 600


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    own = dict(os.environ)
    site = site_here(local=False)
    site.capture_environment()
    block(carry_on(workspace.current(), workspace.current().coordinator(site), sys.argv[1], own))


async def carry_on(process: Workspace, coordinator: Coordinator, folder: str, own: dict[str, str]) -> None:
    """`own` are the variables that this job has."""
    site, id = coordinator.site, own["SLURM_JOB_ID"]
    chain = await chains.read(site, folder)
    if chain is None or await chains.has_other_job(site, chain, id):
        return logger.info("this job is no longer needed")
    # The round is counted first, so that a job which dies cannot be followed by such jobs without end.
    chain.job, chain.rounds = "", chain.rounds + 1
    if not shutil.which("sbatch"):
        chain.problem = f"follow-up job {id} found no sbatch on its node, or inside its container"
    elif chain.rounds > MOST_ROUNDS_WITHOUT_PROGRESS:
        chain.problem = f"{chain.rounds - 1} follow-up jobs in a row died or saw no progress, so no more were queued"
    await chains.write(site, chain)
    if chain.problem:
        return logger.error("%s", chain.problem)
    site.is_on_a_node = True
    keeper = coordinator.keeper = Keeper(site, process, chain, coordinator.has_variables, is_follow_up_job=True)
    runs = await _open(process, coordinator, chain, own)
    await _attach(coordinator, keeper, runs)
    await _drive(coordinator, keeper)
    keeper.has_left = bool(site.denial)  # A successor would fare no better.
    await shutdown.leave(coordinator, interrupted=False)
    if site.denial:
        return await keeper.give_up(f"follow-up job {id} may not submit jobs from its node: {site.denial}")
    if keeper.runs and keeper.has_no_room:
        await _come_back(coordinator, chain, id)
        await keeper.give_up(NO_ROOM)
    return None


async def _open(process: Workspace, coordinator: Coordinator, chain: Chain, own: dict[str, str]) -> dict[str, OpenRun]:
    """The chain's runs and their earlier stages, as far as this job has their variables."""
    site, runs = coordinator.site, {}
    folders = await chains.folders_of(site, chain.runs)
    chain.runs = [root for root, folder in zip(chain.runs, folders, strict=True) if folder == chain.folder]
    carried = variables.unpack(own, chain.variables)
    coordinator.submits_only_for = set(carried)
    for root, sets in carried.items():
        its = {first: _with_slurm(each, own) for first, each in sets.items()}
        try:
            manifest = await RunDirectory(site.link, root).read_manifest()
            runs[root] = process.register(process.new_run(site, os.path.dirname(root), root, manifest, its))
        except SlurmfunError as error:
            logger.warning("%s", error)
    return runs


def _with_slurm(its: dict[str, str], own: dict[str, str]) -> dict[str, str]:
    """A node, or a container, may have Slurm's commands and settings in other places than the login node has."""
    if shutil.which("sbatch", path=its.get("PATH")):
        return its
    folder = os.path.dirname(shutil.which("sbatch") or "")
    settings = {name: own[name] for name in ("SLURM_CONF",) if name in own}
    return its | settings | {"PATH": os.pathsep.join(filter(None, [its.get("PATH"), folder]))}


async def _attach(coordinator: Coordinator, keeper: Keeper, opened: dict[str, OpenRun]) -> None:
    runs = [opened[root] for root in keeper.chain.runs if root in opened]
    if not runs:
        await chains.end(coordinator.site, keeper.chain)
    for run in runs:
        run.follow()
    for run in runs:
        await run.until(lambda view: view.entries or not view.following)
    await asyncio.gather(*(keeper.cover(run) for run in runs if run.view.entries and not run.snapshot.done))


async def _drive(coordinator: Coordinator, keeper: Keeper) -> None:
    limit = int(keeper.chain.resources.get("time", 0))
    deadline = time.monotonic() + min(_LONGEST_STAY, _SHARE_OF_TIME_LIMIT * limit or _LONGEST_STAY)
    progress, changed_at = -1, time.monotonic()
    while keeper.runs and not coordinator.site.denial and (now := time.monotonic()) < deadline:
        if (latest := follow_ups.progress(run.view for run in coordinator.runs)) != progress:
            progress, changed_at = latest, now
        quiet = _QUIET_SECONDS if keeper.awaited_jobs() else _QUIET_SECONDS_WITHOUT_JOBS
        if now > changed_at + quiet and not keeper.wants_room and not keeper.has_work_now():
            break
        await asyncio.sleep(0.2)


async def _come_back(coordinator: Coordinator, chain: Chain, id: str) -> None:
    """The queue has no room for a successor, so this job asks to be run again. If Slurm agrees, it ends here."""
    site = coordinator.site
    assert isinstance(site.scheduler, Slurm)
    chain.job = id
    await chains.write(site, chain)
    if not (await site.scheduler.commands.attempt("scontrol", "requeue", id)).code:
        await asyncio.sleep(_QUIET_SECONDS_WITHOUT_JOBS)
    chain.job = ""
