"""Keeping one follow-up job queued for all the unattended runs that this process drives.

The job's start lies some minutes ahead, and is moved on for as long as this process lives. So it starts only if the
process dies or is cut off. A process that leaves in good order lets it start when there is next something to do.
The follow-up job is itself such a process: the first thing that it does is to queue its own successor.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
import weakref
from typing import TYPE_CHECKING

from slurmfun._core.between import follow_ups
from slurmfun._core.between.follow_ups import MOST_ROUNDS_WITHOUT_PROGRESS, Start
from slurmfun._core.run.outcomes import State
from slurmfun._errors import ConnectError
from slurmfun._format import owners
from slurmfun._format.status import JobStatus, Refusal
from slurmfun._jobs.external import ExternalJob
from slurmfun._jobs.scheduler import JobRequest, RefusedError, UnavailableError, array_of
from slurmfun._jobs.site import Site
from slurmfun._jobs.slurm.scheduler import Slurm
from slurmfun._log import logger
from slurmfun._loop import wait_for_event
from slurmfun._options import Resources, merge
from slurmfun._site.link import despite_outages
from slurmfun._worker import script
from slurmfun._workspace.follow_up import chains
from slurmfun._workspace.follow_up.chains import Chain

if TYPE_CHECKING:
    from slurmfun._run.supervisor import Supervisor

_RESOURCES: Resources = {"job_name": "slurmfun-follow-up", "cpus_per_task": 1, "mem": 500, "time": 300}
_INHERITED = ("account", "qos", "partition", "clusters", "reservation")

# By the time that the job starts, the leases of a driver that has died have run out.
_AHEAD_SECONDS, _POSTPONE_EVERY = 180, 60
_CHECK_EVERY, _TRY_FOR_ROOM_EVERY = 10, 2
_RUN_WAITS_SECONDS = 10
_IN_THE_WAY_SECONDS = 30
_MOST_LOSSES = 3

_of_site: weakref.WeakKeyDictionary[Site, FollowUp] = weakref.WeakKeyDictionary()


def of(site: Site) -> FollowUp | None:
    return _of_site.get(site)


async def cover(supervisor: Supervisor) -> bool:
    """See to it that a follow-up job would carry this run on. False if the run's own jobs must wait for its turn."""
    site = supervisor.site
    if (follow_up := of(site)) is None:
        root = supervisor.storage.directory.root
        follow_up = FollowUp(site, Chain(chains.new_folder(os.path.dirname(root)), _resources_for(supervisor)))
    return await follow_up.cover(supervisor)


def release(supervisor: Supervisor) -> None:
    """The run has ended, or is no longer unattended. Its chain may be that of another process."""
    site, root = supervisor.site, supervisor.storage.directory.root
    if follow_up := of(site):
        follow_up.forget(root)

    async def leave_chain() -> None:
        with contextlib.suppress(OSError):
            if not ((current := of(site)) and root in current.runs):
                await chains.move_run(site, root, "")

    site.background_tasks.start(despite_outages(leave_chain))


def _resources_for(supervisor: Supervisor) -> Resources:
    snapshot = supervisor.snapshot
    theirs, given = snapshot.batches[-1].resources, snapshot.settings[-1].policy.unattended
    inherited = {name: theirs[name] for name in _INHERITED if name in theirs}
    return merge(_RESOURCES, inherited, given if isinstance(given, dict) else {})


class FollowUp:
    def __init__(self, site: Site, chain: Chain, *, is_follow_up_job: bool = False) -> None:
        self.chain = chain
        self.runs: dict[str, Supervisor] = {}  # By their paths.
        self.wants_room = False  # Whether the job has been refused for a full queue, and should get the next place.
        self._site = site
        self._is_follow_up_job = is_follow_up_job
        self._job: ExternalJob | None = None
        self._new: list[str] = []  # The runs that have yet to be moved to our chain.
        self._start: Start | None = None
        self._postponed_at = self._in_the_way_since = 0.0
        self._has_made_way = False
        self._losses = 0
        self._tried = [chain.resources]  # If Slurm refuses the job, a run with other options for it gets a try.
        self._working = asyncio.Lock()
        self._woken = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        _of_site[site] = self

    @property
    def job_id(self) -> str:
        return self._job.id if self._job else ""

    async def cover(self, supervisor: Supervisor) -> bool:
        """The job is queued before the run's own, so that a submit limit has room for it."""
        if (
            self.chain.problem
            and not self._is_follow_up_job
            and (resources := _resources_for(supervisor)) not in self._tried
        ):
            self._tried.append(resources)
            self.chain.resources, self.chain.problem, self._losses = resources, "", 0
            self._woken.set()
        if (root := supervisor.storage.directory.root) not in self.runs:
            self._warn_of_other_variables(supervisor)
            self.runs[root] = supervisor
            self._new.append(root)
            self._woken.set()
            self._task = self._task or asyncio.create_task(self._keep())
            await self._site.changes.until(
                lambda: root not in self._new and not self._working.locked(), _RUN_WAITS_SECONDS
            )
        return not self.wants_room

    def _warn_of_other_variables(self, supervisor: Supervisor) -> None:
        """A process's variables are never stored, so the follow-up job can pass on only those that it has itself."""
        first = next(iter(self.runs.values()), supervisor)
        theirs, own = first.arrays.latest_environment or {}, supervisor.arrays.latest_environment or {}
        given = supervisor.snapshot.settings[-1].environment.env
        if names := sorted(name for name in {*theirs, *own} - given.keys() if theirs.get(name) != own.get(name)):
            logger.warning(
                "run %s: %s changed after run %s was started. Jobs that are submitted unattended get the variables of "
                "that earlier run. To give this run its own, use env=.",
                supervisor.snapshot.id,
                ", ".join(names[:5]),
                first.snapshot.id,
            )

    def forget(self, root: str) -> None:
        if self.runs.pop(root, None) and not self.runs:
            del _of_site[self._site]
            self._woken.set()
            self._site.background_tasks.start(self._end())

    async def hand_over(self, progress: int) -> None:
        """This process is leaving, so the job should start as soon as it has something to do."""
        async with self._working:
            if self._task:
                self._task.cancel()
            await self._update_runs()
            if not self.runs:
                return None
            chain, jobs = self.chain, self.awaited_jobs()
            inputs = [earlier for run in self.runs.values() for earlier in run.inputs.runs.values() if earlier]
            has_running_jobs = any(run.snapshot.counts[State.running] for run in (*self.runs.values(), *inputs))
            if progress != chain.progress or has_running_jobs or not self._is_follow_up_job:
                chain.progress, chain.rounds = progress, 0
            if chain.rounds >= MOST_ROUNDS_WITHOUT_PROGRESS:
                return await self._give_up(
                    f"{chain.rounds} follow-up jobs in a row saw no progress, so no more were queued"
                )
            start = await self._start_after_leaving({} if self.has_work_now() else jobs)
            await (self._move(start) if self._job and not self._job.ended() else self._submit(start))
            if self.wants_room:
                await self._give_up("the queue had no room for a follow-up job")
            return await chains.write(self._site, chain)

    def awaited_jobs(self) -> dict[str, JobStatus]:
        """The monitor has the runs' own jobs, and those of the runs and jobs that they wait for."""
        jobs = self._site.monitor.live_jobs(self.chain.cluster)
        return {id: status for id, status in jobs.items() if array_of(id) != self.job_id}

    def has_work_now(self) -> bool:
        """Whether some run needs its driver again, even if no more of its jobs end."""
        return any(
            not run.settled
            or any(job.status.over for job in run.snapshot.live_jobs)
            or (run.inputs.has_ready_calls and not self._is_limited())
            for run in self.runs.values()
        )

    def _is_limited(self) -> bool:
        return any(run.replica.state.has_submit_limit for run in self.runs.values())

    async def _keep(self) -> None:
        while self.runs:
            self._woken.clear()
            async with self._working:
                with contextlib.suppress(ConnectError, OSError, UnavailableError):  # The next round tries again.
                    await self._round()
            self._site.changes.announce()
            await wait_for_event(self._woken, _TRY_FOR_ROOM_EVERY if self.wants_room else _CHECK_EVERY)

    async def _end(self) -> None:
        async with self._working:
            with contextlib.suppress(OSError):
                await despite_outages(lambda: chains.end(self._site, self.chain))

    async def _round(self) -> None:
        await self._update_runs()
        if self.runs and self._job and self._job.ended():
            await self._note_loss(self._job)
        # If a run's supervisor has stopped on an error, the job is let through.
        if not self.runs or self.chain.problem or not all(run.following for run in self.runs.values()):
            return
        # Under a submit limit, the job can queue its successor only once another job has left the queue.
        jobs = self.awaited_jobs()
        start = Start(_AHEAD_SECONDS, follow_ups.any_end(jobs) if self._is_limited() else "")
        if self._job is None:
            if jobs or not self._has_made_way:
                await self._submit(start)
        elif self._is_in_the_way():
            logger.warning("the queue has no room for both the follow-up job and the runs' own, so that one makes way")
            self._has_made_way = True
            await self._cancel()
        elif start != self._start or time.monotonic() > self._postponed_at + _POSTPONE_EVERY:
            await self._move(start)

    async def _update_runs(self) -> None:
        site, chain = self._site, self.chain
        if new := [root for root in self._new if root in self.runs]:
            chain.runs = list(dict.fromkeys([*chain.runs, *new]))
            await chains.write(site, chain)
        for root in new:
            prospect = None if self._is_follow_up_job else await chains.prospect(site, root)
            if prospect and prospect.problem:
                logger.warning("run %s was not being carried on: %s", os.path.basename(root), prospect.problem)
            await chains.move_run(site, root, chain.folder)
        self._new = [root for root in self._new if root not in new and root in self.runs]
        roots = [root for root in self.runs if root not in self._new]
        for root, folder in zip(roots, await chains.folders_of(site, roots), strict=True):
            if folder != chain.folder:  # It has ended, or another process has taken it over.
                self.forget(root)

    async def _note_loss(self, job: ExternalJob) -> None:
        """The job may also have run, as it does while a laptop sleeps, and then we go on with its successor."""
        stored, self._job = await chains.read(self._site, self.chain.folder), None
        if stored and stored.job not in ("", job.id):
            return self._watch(stored.job, submitted=None)
        self._losses += 1
        self.chain.job, ending = "", f"follow-up job {job.id} has ended as {job.representative()[1].state}"
        if self._losses >= _MOST_LOSSES:
            return await self._give_up(f"{ending}, and after {self._losses} such losses no more are queued")
        return logger.warning("%s, so another takes its place", ending)

    def _is_in_the_way(self) -> bool:
        """Whether the job has held a place in the queue for a while, with none left for the work itself."""
        is_stuck = self._is_limited() and any(run.replica.state.calls.ready for run in self.runs.values())
        if not is_stuck or self.awaited_jobs():
            self._in_the_way_since = 0
            return False
        self._in_the_way_since = self._in_the_way_since or time.monotonic()
        return time.monotonic() > self._in_the_way_since + _IN_THE_WAY_SECONDS

    async def _start_after_leaving(self, jobs: dict[str, JobStatus]) -> Start:
        now, stages = (await self._site.link.connect()).now(), list(self.runs.values())
        eager = [run for run in stages if run.listeners or run.replica.state.policy.stop_on_error]
        eager += [
            earlier for run in stages if run.snapshot.awaiting_inputs for earlier in run.inputs.runs.values() if earlier
        ]
        workers = [job for run in eager for job in run.snapshot.live_jobs if job.call is None and job.id in jobs]
        age = time.time() - max(run.snapshot.manifest["created"] for run in stages)
        return follow_ups.after_driver_leaves(jobs, workers, now=now, age=age, rounds=self.chain.rounds)

    async def _submit(self, start: Start) -> None:
        site, chain, run = self._site, self.chain, next(iter(self.runs.values()))
        settings = run.snapshot.settings[-1]
        directory = await site.full_path(settings.environment.cwd)
        text = script.render_follow_up(run.storage.directory.layout, settings, chain.folder, directory)
        await chains.write(site, chain, None if self._is_follow_up_job else text)
        conditions = {"begin": f"now+{start.delay}", "dependency": start.dependency or None}
        environment = run.arrays.latest_environment
        reply = await site.submit(
            JobRequest(chain.script, merge(chain.resources, conditions), chain.folder, environment, logs=chain.folder)
        )
        self.wants_room = reply.refusal is Refusal.FULL and not self._has_made_way
        if reply.array:
            self._watch(reply.array, submitted=time.time())
            self._start, self._postponed_at, chain.problem = start, time.monotonic(), ""
            await chains.write(site, chain)
            for each in self.runs.values():
                each.follow()
        elif start.dependency and "ependency" in reply.words:  # Slurm has forgotten one of those jobs.
            await self._submit(start._replace(dependency=""))
        elif reply.refusal not in (Refusal.FULL, Refusal.LOST):
            advice = 'Its options can be given, as in unattended={"partition": "short"}'
            await self._give_up(f"Slurm refused the follow-up job: {reply.words.strip().rstrip('.')}. {advice}")

    def _watch(self, id: str, *, submitted: float | None) -> None:
        self.chain.job, self._start = id, None
        self._job = ExternalJob(self._site, self.chain.cluster, None)
        self._job.identify(id, submitted=submitted, owner=owners.of_folder(self.chain.folder))
        self._job.listeners.add(self._woken.set)

    async def _move(self, start: Start) -> None:
        """Where a site does not let its users change a job, it is replaced."""
        slurm, job = self._site.scheduler, self._job
        assert isinstance(slurm, Slurm) and job  # noqa: PT018
        try:
            await slurm.reschedule(self.chain.cluster, job.id, start.delay, start.dependency)
            self._start, self._postponed_at = start, time.monotonic()
        except RefusedError:
            await self._site.monitor.next_queue(self.chain.cluster)
            if job.state() is State.queued:
                await self._cancel()
                await self._submit(start)

    async def _cancel(self) -> None:
        if id := self.job_id:
            self._job, self.chain.job = None, ""
            await self._site.cancel(self.chain.cluster, [(id, owners.of_folder(self.chain.folder))])

    async def _give_up(self, problem: str) -> None:
        await self._cancel()
        self.chain.problem, self.wants_room = problem, False
        logger.warning("%s. Unattended runs now go on only while a process waits for them.", problem)
        await chains.write(self._site, self.chain)
        for run in self.runs.values():
            run.follow()
