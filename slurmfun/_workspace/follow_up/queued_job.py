"""The follow-up job of one chain, as the process that keeps it in the queue knows it."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from slurmfun._core.between.follow_ups import Launch, Start
from slurmfun._core.run.outcomes import State
from slurmfun._format.status import SbatchReply
from slurmfun._jobs.external import ExternalJob
from slurmfun._jobs.scheduler import JobRequest, RefusedError
from slurmfun._jobs.site import Site
from slurmfun._jobs.slurm.scheduler import Slurm
from slurmfun._options import merge
from slurmfun._provision import bundle
from slurmfun._run.directory import RunDirectory
from slurmfun._run.preparation import upload
from slurmfun._site import files
from slurmfun._worker import script
from slurmfun._workspace.follow_up import chains
from slurmfun._workspace.follow_up.chains import Chain
from slurmfun._workspace.follow_up.variables import Carried


class QueuedJob:
    def __init__(self, site: Site, chain: Chain, on_news: Callable[[], None]) -> None:
        self.launch: Launch | None = None
        self.start: Start | None = None
        self.moved_at = 0.0
        self._site = site
        self._chain = chain
        self._on_news = on_news
        self._job: ExternalJob | None = None

    @property
    def id(self) -> str:
        return self._job.id if self._job else ""

    @property
    def ending(self) -> str:
        """Slurm's word for how it has ended, if it has."""
        return self._job.representative()[1].state if self._job and self._job.ended() else ""

    async def has_started(self) -> bool:
        """The chain's file shows that before the monitor does, since the job first takes its own id out of it."""
        if not self._job:
            return False
        stored = await chains.read(self._site, self._chain.folder)
        return stored is None or stored.job != self.id or self._job.state() is State.running

    async def submit(self, launch: Launch, run: RunDirectory, carried: Carried, start: Start) -> SbatchReply:
        """`run` is one whose jobs start Python in this way."""
        site, chain = self._site, self._chain
        text = await self._script(launch, run)
        chain.resources = launch.resources
        await chains.write(site, replace(chain, variables=carried.digests), text)
        resources = merge(launch.resources, {"begin": f"now+{start.delay}", "dependency": start.dependency or None})
        request = JobRequest(chain.script, resources, chain.folder, carried.for_sbatch(run.root), logs=chain.folder)
        reply = await site.submit(request)
        if reply.array:
            self.watch(reply.array, submitted=time.time())
            self.launch, self.start, self.moved_at = launch, start, time.monotonic()
            chain.problem, chain.variables = "", carried.digests
            await chains.write(site, chain)
        elif start.dependency and "ependency" in reply.words:  # Slurm has forgotten one of those jobs.
            return await self.submit(launch, run, carried, start._replace(dependency=""))
        return reply

    async def _script(self, launch: Launch, run: RunDirectory) -> str:
        """It names nothing in the run, which may be deleted first. And it runs this release, whatever the run's is."""
        link, layout, environment = run.link, run.layout, launch.environment
        if not await link.call(files.prepare, self._chain.folder, layout.packages, bundle.name()):
            await upload.add_bundle(link, layout.packages)
        built = await link.call(files.read, layout.uses(environment.name())) if environment.packages else None
        python = script.Python(environment, launch.python_version, f"{layout.packages}/{bundle.name()}")
        directory = await self._site.full_path(environment.cwd)
        return script.render_follow_up(python, os.fsdecode(built or b"").rstrip("\n"), self._chain.folder, directory)

    def watch(self, id: str, *, submitted: float | None) -> None:
        self._chain.job, self.start = id, None
        self._job = ExternalJob(self._site, self._chain.cluster, None)
        self._job.identify(id, submitted=submitted, owner=self._chain.owner)
        self._job.listeners.add(self._on_news)

    def forget(self) -> None:
        self._job, self._chain.job = None, ""

    async def move(self, start: Start) -> None:
        """Change when the job starts. Where a site does not let its users do that, it is cancelled instead."""
        site, chain, slurm = self._site, self._chain, self._site.scheduler
        assert isinstance(slurm, Slurm)
        try:
            await site.change(
                chain.cluster,
                [(self.id, chain.owner)],
                lambda ids: slurm.reschedule(chain.cluster, ids[0], start.delay, start.dependency),
            )
            self.start, self.moved_at = start, time.monotonic()
        except RefusedError:
            await self.withdraw()

    async def withdraw(self) -> None:
        """Cancel the job unless it is running, so that another can take its place."""
        await self._site.monitor.next_queue(self._chain.cluster)
        if self._job and self._job.state() is State.queued:
            await self.cancel()
        elif self.ending:
            self.forget()

    async def cancel(self) -> None:
        if self.id:
            await chains.cancel_job(self._site, self._chain)
            self.forget()
