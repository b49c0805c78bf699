"""What a follow-up job runs: it drives the unattended runs of its chain until there is nothing more to do for now.

It has only the standard library and slurmfun's package, and never loads anything of the user's.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import sys
import time

from slurmfun._core.between.follow_ups import MOST_ROUNDS_WITHOUT_PROGRESS
from slurmfun._errors import SlurmfunError
from slurmfun._jobs.site import Site, site_here
from slurmfun._jobs.slurm.scheduler import Slurm
from slurmfun._log import logger
from slurmfun._loop import block
from slurmfun._worker.script import ENVIRONMENT_DESCRIPTOR
from slurmfun._workspace import shutdown
from slurmfun._workspace.catalog import Catalog
from slurmfun._workspace.follow_up import chains, keeper
from slurmfun._workspace.follow_up.chains import Chain
from slurmfun._workspace.follow_up.keeper import FollowUp

_QUIET_SECONDS, _QUIET_SECONDS_WITHOUT_JOBS = 5, 45
_SHARE_OF_TIME_LIMIT = 0.75
_LONGEST_STAY = 600


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    id = os.environ["SLURM_JOB_ID"]
    _restore_environment(id)
    site = site_here(local=False)
    block(_carry_on(Catalog(site, "", site.capture_environment()), sys.argv[1], id))


def _restore_environment(id: str) -> None:
    """The `setup` and `env` that started this Python belong to one run, and must not reach the jobs of the others."""
    with contextlib.suppress(OSError), open(ENVIRONMENT_DESCRIPTOR, "rb") as pipe:
        before = dict(os.fsdecode(entry).partition("=")[::2] for entry in pipe.read().split(b"\0") if entry)
        if before.get("SLURM_JOB_ID") == id and shutil.which("sbatch", path=before.get("PATH")):
            os.environ.clear()
            os.environ.update(before)


async def _carry_on(catalog: Catalog, folder: str, id: str) -> None:
    site, chain = catalog.site, await chains.read(catalog.site, folder)
    if chain is None or chain.job not in ("", id):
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
    ours = FollowUp(site, chain, is_follow_up_job=True)
    await _attach(catalog, ours)
    await _drive(site, ours)
    if ours.wants_room:
        await _come_back(site, chain, id)
    return await shutdown.leave(site, interrupted=False)


async def _attach(catalog: Catalog, ours: FollowUp) -> None:
    site, chain, runs = catalog.site, ours.chain, []
    for root, folder in zip(chain.runs, await chains.folders_of(site, chain.runs), strict=True):
        try:
            runs += [await catalog.open_at(root)] if folder == chain.folder else []
        except SlurmfunError as error:
            logger.warning("%s", error)
    if not runs:
        await chains.end(site, chain)
    for run in runs:
        run.follow()
        await run.changes.until(lambda: run.snapshot.settings or not run.following)  # noqa: B023
    await asyncio.gather(*(ours.cover(run) for run in runs if run.snapshot.settings and not run.snapshot.done))


async def _drive(site: Site, ours: FollowUp) -> None:
    limit = int(ours.chain.resources.get("time", 0))
    deadline = time.monotonic() + min(_LONGEST_STAY, _SHARE_OF_TIME_LIMIT * limit or _LONGEST_STAY)
    progress, changed_at = shutdown.progress(site), time.monotonic()
    while keeper.of(site) is ours and ours.runs and (now := time.monotonic()) < deadline:
        if shutdown.progress(site) != progress:
            progress, changed_at = shutdown.progress(site), now
        quiet = _QUIET_SECONDS if ours.awaited_jobs() else _QUIET_SECONDS_WITHOUT_JOBS
        if now > changed_at + quiet and not ours.wants_room and not ours.has_work_now():
            break
        await asyncio.sleep(0.2)


async def _come_back(site: Site, chain: Chain, id: str) -> None:
    """The queue has no room for a successor, so this job asks to be run again. If Slurm agrees, it ends here."""
    assert isinstance(site.scheduler, Slurm)
    chain.job = id
    await chains.write(site, chain)
    if not (await site.scheduler.commands.attempt("scontrol", "requeue", id)).code:
        await asyncio.sleep(_QUIET_SECONDS_WITHOUT_JOBS)
    chain.job = ""
