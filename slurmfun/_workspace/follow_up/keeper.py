"""Keeping one follow-up job queued for all the unattended runs that this process drives at a site.

The job's start lies some minutes ahead, and is moved on for as long as this process lives. So it starts only if the
process dies or is cut off. A process that leaves in good order lets it start when there is next something to do.
The follow-up job is itself such a process: the first thing that it does is to queue its own successor.
"""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from slurmfun._core.between import follow_ups
from slurmfun._core.between.follow_ups import MOST_ROUNDS_WITHOUT_PROGRESS, Launch, Start
from slurmfun._core.run.view import RunView
from slurmfun._errors import ConnectError
from slurmfun._format.status import JobStatus, Refusal
from slurmfun._jobs.scheduler import UnavailableError, array_of
from slurmfun._jobs.site import Site
from slurmfun._jobs.slurm import qos_limits
from slurmfun._jobs.slurm.scheduler import Slurm
from slurmfun._log import logger
from slurmfun._loop import wait_for_event
from slurmfun._options import Resources
from slurmfun._run.open_run import OpenRun
from slurmfun._site.link import despite_outages
from slurmfun._workspace.finder import Finder
from slurmfun._workspace.follow_up import chains
from slurmfun._workspace.follow_up.chains import Chain
from slurmfun._workspace.follow_up.queued_job import QueuedJob
from slurmfun._workspace.follow_up.variables import Carried

# By the time that the job starts, the leases of a driver that has died have run out.
_AHEAD_SECONDS, _POSTPONE_EVERY = 180, 60
_CHECK_EVERY, _TRY_FOR_ROOM_EVERY = 10, 2
_RUN_WAITS_SECONDS = 10
_IN_THE_WAY_SECONDS = 30
_MOST_LOSSES = 3
_OUTAGES = (ConnectError, OSError, UnavailableError)
NO_ROOM = "the queue had no room for a follow-up job"
_ADVICE = 'Its options can be given, as in unattended={"partition": "short", "qos": None, "time": "2m"}'
_TOO_LARGE = (
    "the variables of the unattended runs are together too large for a follow-up job to carry. Unset the large ones "
    "before you start a run, or give them in env=, which is stored with the run"
)


class Keeper:
    """It lasts from a process's first unattended run until none is left."""

    def __init__(
        self,
        site: Site,
        finder: Finder,
        chain: Chain,
        has_variables: Callable[[str], bool],
        *,
        is_follow_up_job: bool = False,
    ) -> None:
        self.chain = chain
        self.runs: dict[str, OpenRun] = {}  # By their paths.
        self.has_ended = False
        self.has_left = False
        self.has_no_room = False  # Whether the job has last been refused for a full queue.
        self._site = site
        self._finder = finder
        self._has_variables = has_variables  # Whether this process has those of the run at a path.
        self._is_follow_up_job = is_follow_up_job
        self._woken = asyncio.Event()
        self._job = QueuedJob(site, chain, self._woken.set)
        self._new: list[str] = []  # The runs that have yet to be moved to our chain.
        self._refused: list[Resources] = []  # If Slurm refuses the job, a run with other options for it gets a try.
        self._in_the_way_since = 0.0
        self._has_made_way = False
        self._losses = 0
        self._error = ""  # The unexpected one that ended the last round.
        self._working = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None

    @property
    def job_id(self) -> str:
        return self._job.id

    def carries(self, root: str) -> bool:
        return bool(self.job_id) and root in self.runs and root in self.chain.variables

    @property
    def wants_room(self) -> bool:
        """Whether the job should get the next place in the queue."""
        return self.has_no_room and not self._has_made_way

    async def cover(self, run: OpenRun) -> bool:
        """See to it that a follow-up job would carry this run on. False if the run's own jobs must wait for its turn.

        The job is queued before the run's own, so that a submit limit has room for it.
        """
        if (root := run.view.root) not in self.runs:
            self.runs[root] = run
            self._new.append(root)
            self._woken.set()
            self._task = self._task or asyncio.create_task(self._keep())
            await self._site.changes.until(
                lambda: (root not in self._new or self._error) and not self._working.locked(), _RUN_WAITS_SECONDS
            )
        return not self.wants_room

    def forget(self, root: str) -> None:
        if self.runs.pop(root, None):
            self._woken.set()
            if not self.runs:
                self.has_ended = True
                self._site.background_tasks.start(self._end())

    async def leave(self, progress: int) -> None:
        """This process is leaving, so the job should start as soon as it has something to do."""
        async with self._working:
            if self._task:
                self._task.cancel()
            with self._reporting_errors():
                await self._leave(progress)

    async def _leave(self, progress: int) -> None:
        await self._update_runs()
        if not self.runs or self.has_left:
            return None
        self.has_left = True
        chain, views = self.chain, self._views()
        if progress != chain.progress or follow_ups.has_running_calls(views) or not self._is_follow_up_job:
            chain.progress, chain.rounds = progress, 0
        if chain.rounds >= MOST_ROUNDS_WITHOUT_PROGRESS:
            return await self.give_up(f"{chain.rounds} follow-up jobs in a row saw no progress, so no more were queued")
        jobs, now = {} if self.has_work_now() else self.awaited_jobs(), (await self._site.link.connect()).now()
        if self._job.ending:
            self._job.forget()
        await self._queue(follow_ups.after_driver_leaves(views, jobs, now=now, rounds=chain.rounds))
        if self.has_no_room and not self._is_follow_up_job:  # That one can ask to be run again.
            await self.give_up(NO_ROOM)
        return await chains.write(self._site, chain)

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Outages are left to the caller. Any other error is logged, unless it is the same as the last."""
        try:
            yield
            self._error = ""
        except _OUTAGES:
            raise
        except Exception as error:
            if repr(error) != self._error:
                logger.exception("the follow-up job could not be kept, so unattended runs may stop with this process")
            self._error = repr(error)

    def awaited_jobs(self) -> dict[str, JobStatus]:
        """The monitor has the runs' own jobs, and those of the runs and jobs that they wait for."""
        jobs = self._site.monitor.live_jobs(self.chain.cluster)
        return {id: status for id, status in jobs.items() if array_of(id) != self.job_id}

    def has_work_now(self) -> bool:
        views = (run.view for run in self.runs.values())
        if self._has_made_way and not self.awaited_jobs() and any(map(follow_ups.has_calls_to_submit, views)):
            return True  # They have yet to take the room that was made for them.
        return any(follow_ups.has_work_now(run.view, self._inputs_of(run)) for run in self._driven())

    def _inputs_of(self, stage: OpenRun) -> dict[str, RunView]:
        known = {name: self._finder.known_at(root, stage) for name, root in stage.view.input_roots.items()}
        return {name: run.view for name, run in known.items() if run}

    def _views(self) -> list[RunView]:
        return [run.view for run in self._driven()]

    def _driven(self) -> list[OpenRun]:
        """The runs, and the stages before them that have not ended, which the job drives too."""
        runs = list(self.runs.values())
        roots = set(self.runs)
        for stage in runs:
            for root in sorted(set(stage.view.input_roots.values()) - roots):
                if (earlier := self._finder.known_at(root, stage)) and earlier.view.following:
                    runs.append(earlier)
                    roots.add(root)
        return runs

    async def _keep(self) -> None:
        while self.runs:
            self._woken.clear()
            async with self._working:
                with contextlib.suppress(*_OUTAGES), self._reporting_errors():  # The next round tries again.
                    await self._round()
            self._site.changes.announce()
            await wait_for_event(self._woken, _TRY_FOR_ROOM_EVERY if self.wants_room else _CHECK_EVERY)

    async def _end(self) -> None:
        async with self._working:
            with contextlib.suppress(OSError):
                await despite_outages(lambda: chains.end(self._site, self.chain))

    async def _round(self) -> None:
        await self._update_runs()
        if self.runs and self._job.ending:
            await self._note_loss()
        if not self.runs or self._losses >= _MOST_LOSSES:
            return
        jobs, is_limited = self.awaited_jobs(), any(run.view.is_limited for run in self.runs.values())
        if self.job_id and self._is_in_the_way(is_limited and not jobs):
            logger.warning("the queue has no room for both the follow-up job and the runs' own, so that one makes way")
            self._has_made_way = True
            await self._job.cancel()
        elif self.job_id or jobs or not self._has_made_way:
            # Under a submit limit, the job can queue its successor only once another job has left the queue.
            await self._queue(Start(_AHEAD_SECONDS, follow_ups.any_end(jobs) if is_limited else ""))

    async def _update_runs(self) -> None:
        site, chain = self._site, self.chain
        roots = [root for root in self.runs if root not in self._new]
        for root, folder in zip(roots, await chains.folders_of(site, roots), strict=True):
            if folder != chain.folder:  # It has ended, or another process has taken it over.
                self.forget(root)
        if self._new and await self._job.has_started():
            # That job writes the chain's file without the new runs, so all of ours move to another chain.
            self._job.forget()
            chain.folder = chains.new_folder(os.path.dirname(os.path.dirname(chain.folder)))
            chain.runs, chain.variables, self._new = [], {}, list(self.runs)
        if new := [root for root in self._new if root in self.runs]:
            chain.runs = list(dict.fromkeys([*chain.runs, *new]))
            await chains.write(site, chain)
        for root in new:
            prospect = None if self._is_follow_up_job else await chains.prospect(site, root)
            if prospect and prospect.problem:
                words = "run %s was not being carried on: %s. This process takes it over."
                logger.warning(words, os.path.basename(root), prospect.problem)
            await chains.move_run(site, root, chain.folder)
        self._new = [root for root in self._new if root not in new and root in self.runs]

    async def _note_loss(self) -> None:
        """The job may also have run, as it does while a laptop sleeps, and then we go on with its successor."""
        id, stored = self.job_id, await chains.read(self._site, self.chain.folder)
        if stored and stored.job not in ("", id):
            self.chain.variables = stored.variables
            return self._job.watch(stored.job, submitted=None)
        ending = f"follow-up job {id} has ended as {self._job.ending}"
        self._job.forget()
        self._losses += 1
        if self._losses >= _MOST_LOSSES:
            return await self.give_up(f"{ending}, and after {self._losses} such losses no more are queued")
        return logger.warning("%s, so another takes its place", ending)

    def _is_in_the_way(self, has_no_room: bool) -> bool:
        """Whether the job has held a place in the queue for a while, with none left for the work itself."""
        if not (has_no_room and any(follow_ups.has_calls_to_submit(run.view) for run in self.runs.values())):
            self._in_the_way_since = 0
            return False
        self._in_the_way_since = self._in_the_way_since or time.monotonic()
        return time.monotonic() > self._in_the_way_since + _IN_THE_WAY_SECONDS

    async def _queue(self, start: Start) -> None:
        """See to it that the job which the runs need is queued, and starts then."""
        job, chain = self._job, self.chain
        own = {run.view: run for run in self.runs.values()}
        launch = follow_ups.choose_launch(own, job.launch, self._refused)
        if launch is None:
            return None
        starter = next(run for view, run in own.items() if follow_ups.launch_for(view) == launch)
        login = (await self._site.link.connect()).environment
        views = [view for view in self._views() if view in own or self._has_variables(view.root)]
        carried = Carried.of(views, login, salt=chain.folder)
        if job.id and not (job.launch == launch and carried.is_within(chain.variables)):
            await job.withdraw()
        elif job.id:
            if carried.digests != chain.variables:
                await chains.write(self._site, replace(chain, variables=carried.digests))
                chain.variables = carried.digests
            # If a run's supervisor has stopped on an error, the job is let through.
            is_due = start != job.start or time.monotonic() > job.moved_at + _POSTPONE_EVERY
            if is_due and (self.has_left or all(view.following for view in own)):
                await job.move(start)
        return None if job.id else await self._submit(launch, starter, carried, start)

    async def _submit(self, launch: Launch, starter: OpenRun, carried: Carried, start: Start) -> None:
        job = self._job
        is_untried = job.launch is None or job.launch.resources != launch.resources
        reply = await job.submit(launch, starter.storage.directory, carried, start)
        self.has_no_room = reply.refusal is Refusal.FULL
        problem = ""
        if "Argument list too long" in reply.words:
            problem = _TOO_LARGE
        elif reply.refusal not in (None, Refusal.FULL, Refusal.LOST):
            problem = f"Slurm refused the follow-up job: {reply.words.strip().rstrip('.')}. {_ADVICE}"
        elif reply.array and is_untried and not self._is_follow_up_job:
            seconds = int(launch.resources.get("time", 0))
            slurm = self._site.scheduler
            assert isinstance(slurm, Slurm)
            lack = await qos_limits.unmet(functools.partial(slurm.show, self.chain.cluster), reply.array, seconds)
            problem = lack and f"the follow-up job could never start, since {lack}. {_ADVICE}"
        if problem:
            self._refused.append(launch.resources)
            await self.give_up(problem)
            return await self._queue(start)
        return self._wake_runs() if reply.array else None

    async def give_up(self, problem: str) -> None:
        await self._job.cancel()
        self.chain.problem, self.has_no_room = problem, False
        logger.warning("%s. Unattended runs now go on only while a process waits for them.", problem)
        await chains.write(self._site, self.chain)
        self._wake_runs()

    def _wake_runs(self) -> None:
        for run in (each for each in self.runs.values() if each.view.following):
            run.follow()
