"""Leaving the submissions of a run to the follow-up job of another process, since only that job has their variables."""

import asyncio
import contextlib
import time

from slurmfun._jobs.monitor import ANSWER_SECONDS
from slurmfun._jobs.scheduler import RefusedError, UnavailableError
from slurmfun._jobs.site import Site
from slurmfun._jobs.slurm.scheduler import Slurm
from slurmfun._workspace.follow_up import chains
from slurmfun._workspace.follow_up.chains import Chain

_CHECK_EVERY = 60


class OtherChains:
    def __init__(self, site: Site) -> None:
        self.put_off: dict[str, bool] = {}  # For each folder, whether its job was last waiting only for its time.
        self._site = site
        self._sound: dict[str, tuple[Chain, float]] = {}  # By their folders, each with the time of its next check.
        self._checking = asyncio.Lock()  # The runs of one chain share a query.

    def folder_with(self, root: str) -> str:
        """An earlier stage that is not unattended names no chain, so it is found through a later stage's."""
        return next((folder for folder, (chain, _) in self._sound.items() if root in chain.variables), "")

    async def carrying(self, root: str, folder: str) -> Chain | None:
        """The chain in this folder, if it has the run's variables, and a job that runs or can start."""
        async with self._checking:
            chain, due = self._sound.get(folder, (None, 0))
            if not chain or root not in chain.variables or time.monotonic() >= due:
                if chain := await self._read_if_sound(folder):
                    self._sound[folder] = chain, time.monotonic() + _CHECK_EVERY
                else:
                    self._sound.pop(folder, None)
        return chain if chain and root in chain.variables else None

    async def _read_if_sound(self, folder: str) -> Chain | None:
        chain = await chains.read(self._site, folder)
        if chain is None or chain.problem:
            return None
        with contextlib.suppress(UnavailableError, TimeoutError):  # Silence does not show that the job is lost.
            queue = await asyncio.wait_for(self._site.scheduler.queue(chain.cluster), ANSWER_SECONDS)
            self.put_off[folder] = chains.is_only_put_off(chain, queue)
            return None if chains.problem_of(chain, queue) else chain
        return chain

    async def hurry(self, folder: str) -> None:
        """Let the chain's job start now. If that fails, it starts when one of the jobs that it waits for ends."""
        site, slurm = self._site, self._site.scheduler
        assert isinstance(slurm, Slurm)
        with contextlib.suppress(RefusedError, UnavailableError, OSError):
            if (chain := await chains.read(site, folder)) and chain.job:
                cluster = chain.cluster
                await site.change(
                    cluster, [(chain.job, chain.owner)], lambda ids: slurm.reschedule(cluster, ids[0], 0, "")
                )
