"""A run's dealings with the scheduler: submitting its arrays, watching them, and cancelling their jobs.

Whoever first takes a submission's claim settles which array it has: the driver with the id that sbatch gave, a job
with its own, or a driver that has given up looking for it. Any other array leaves as soon as it starts. So searching
for a job whose id was lost only saves waste, and is not what keeps a call from running twice.
"""

import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from slurmfun._core.run import start_conditions
from slurmfun._core.run.dispatch import Circumstances
from slurmfun._core.run.model import Submission, TrackedJob
from slurmfun._core.run.observations import JobSeen, SbatchReplied
from slurmfun._core.run.state import RunState
from slurmfun._core.run.view import Variables, variables_for
from slurmfun._format import claims
from slurmfun._format.layout import ALLOCATION_VARIABLE
from slurmfun._format.status import SbatchReply
from slurmfun._jobs.listings import OwnedJob
from slurmfun._jobs.scheduler import JobRequest
from slurmfun._jobs.site import Site
from slurmfun._jobs.watch import Watch
from slurmfun._loop import Background
from slurmfun._run import job_conditions
from slurmfun._run.exclusions import Exclusions
from slurmfun._run.job_changes import JobChanges
from slurmfun._run.replica import Replica
from slurmfun._site.link import despite_outages


class Arrays:
    def __init__(
        self,
        site: Site,
        replica: Replica,
        on_done: Callable[[BaseException | None], None],
        variables: Callable[[], Mapping[int, Variables]],
    ) -> None:
        self.commands = Background(on_done)  # The commands that are under way.
        self.changes = JobChanges(site, replica, self.commands)
        self._site = site
        self._replica = replica
        self._variables = variables
        self._exclusions = Exclusions(site, replica.state.manifest["id"])
        self._awaiting_reply: set[int] = set()
        self._watches: dict[Submission, Watch] = {}
        self._watched_state = replica.state
        self._checked = 0  # The submissions before this one have a watch if they need one.

    async def context(self) -> Circumstances:
        host = self._site.link.host or await self._site.link.connect()
        return Circumstances(time.monotonic(), host.now(), self._site.scheduler.array_limit)

    async def submit(self, submission: Submission, bad_nodes: tuple[str, ...]) -> None:
        """Write the submission's files, and start sbatch."""
        site, state, layout = self._site, self._replica.state, self._replica.directory.layout
        cwd = await site.full_path(submission.pool.settings.environment.cwd)
        resources = await site.with_full_paths(start_conditions.resources_for(state, submission))
        settings, variables = (
            submission.pool.settings,
            variables_for(submission.pool.settings_number, self._variables()),
        )
        in_allocation = bool(settings.policy.slots) and ALLOCATION_VARIABLE in (variables or {})
        conditions = await job_conditions.of(site, settings, resources, variables)
        plan = job_conditions.recording_plan(site, state.manifest["id"], settings, resources, conditions)
        await self._replica.directory.write_submission(
            state.manifest, submission, conditions.directory, plan, conditions.foreign, in_allocation=in_allocation
        )
        request = JobRequest(
            script=layout.script(submission.id),
            resources=resources,
            cwd=cwd,
            environment=variables,
            tasks=submission.request.tasks if submission.request.as_array else None,
            throttle=submission.request.throttle,
            logs=layout.logs(submission.id),
            warn_before=submission.pool.policy.checkpoint,
            slots=submission.pool.policy.slots,
        )

        async def sbatch() -> SbatchReply:
            return await site.submit(request._replace(resources=await self._exclusions.add(resources, bad_nodes)))

        self._await_reply(submission.id, sbatch)

    def exclude(self, submission: Submission, bad_nodes: tuple[str, ...]) -> None:
        if any(job.status.state == "PENDING" and not job.last_start() for job in submission.jobs.values()):
            resources = start_conditions.resources_for(self._replica.state, submission)
            self.commands.start(self._exclusions.update(submission, resources, bad_nodes))

    def recover(self, submission: Submission) -> None:
        """Learn what became of a submission whose driver died before it could say."""
        site, layout, id = self._site, self._replica.directory.layout, submission.id

        async def search() -> SbatchReply:
            claimed = await despite_outages(lambda: site.link.call(claims.holder_of, layout.submission_claim(id)))
            found = None if claimed or site.is_local else await site.find(layout.script(id), submission.pool.resources)
            return found or SbatchReply()

        self._await_reply(id, search)

    def _await_reply(self, id: int, ask: Callable[[], Coroutine[Any, Any, SbatchReply]]) -> None:
        async def settle() -> None:
            try:
                self._replica.observe(SbatchReplied(id, await self._claim(id, await ask())))
            finally:
                self._awaiting_reply.discard(id)

        if id not in self._awaiting_reply:
            self._awaiting_reply.add(id)
            self.commands.start(settle())

    async def _claim(self, id: int, reply: SbatchReply) -> SbatchReply:
        path = self._replica.directory.layout.submission_claim(id)
        name = f"{reply.array};{reply.cluster}" if reply.array else claims.DRIVER
        try:
            holder = await despite_outages(lambda: self._site.link.call(claims.claim, path, name))
        except OSError:
            return reply  # Nobody has the claim, so the first of our jobs takes it.
        array, _, cluster = holder.partition(";")
        if holder == claims.DRIVER:
            return SbatchReply(refusal=reply.refusal, words=reply.words)
        return reply if array == reply.array else SbatchReply(array, cluster)

    def throttle(self, submission: Submission) -> None:
        site, cluster, array, running = self._site, submission.cluster, submission.array, submission.throttle or 0
        own = [(array, submission.owner)]
        self.commands.start(site.change(cluster, own, lambda _: site.scheduler.throttle(cluster, array, running)))

    def cancel(self, jobs: list[TrackedJob], tasks: Background | None = None) -> None:
        """This is one scancel for each cluster, which names whole arrays where it can."""
        by_cluster: dict[str, list[OwnedJob]] = {}
        chosen = set(jobs)
        for submission in {job.submission: None for job in jobs}:
            alive = [job for job in submission.jobs.values() if not job.status.over]
            ids = [job.id for job in alive if job.dismissed or job in chosen]
            # The array of adopted workers may have other tasks, which are still an earlier run's.
            if len(ids) == len(alive) and not submission.adopted_script:
                ids = [submission.array]
            by_cluster.setdefault(submission.cluster, []).extend((id, submission.owner) for id in ids)
        for cluster, owned in by_cluster.items():
            (self.commands if tasks is None else tasks).start(self._site.cancel(cluster, owned))

    def watch(self, on_change: Callable[[], None], within: float) -> None:
        """Have the monitor follow every array that Slurm still knows, since even an ended job may be requeued."""
        state = self._current_state()
        for submission in state.submissions[self._checked :]:
            if submission.array and submission not in self._watches and not _is_history(submission):
                self._watches[submission] = watch = Watch(
                    submission.array,
                    submission.cluster,
                    {id: job.status for id, job in submission.jobs.items()},
                    on_change,
                    submission.owner,
                    interval=state.policy.poll_interval,
                    seen_at=time.time() if submission.reply and submission.reply.just_now else None,
                )
                self._site.monitor.add(watch, within)
        self._checked = min(state.unconfirmed, default=len(state.submissions))

    def stop(self) -> None:
        self.commands.cancel()
        self._awaiting_reply.clear()
        self.changes.forget()
        self._unwatch()

    def _unwatch(self) -> None:
        self._checked = 0
        while self._watches:
            self._site.monitor.remove(self._watches.popitem()[1])

    def _current_state(self) -> RunState:
        if self._watched_state is not self._replica.state:  # It has been built afresh.
            self._watched_state = self._replica.state
            self._unwatch()
        return self._watched_state

    def take_statuses(self) -> list[TrackedJob]:
        """Move the monitor's news into the state, and give the jobs that have changed."""
        self._current_state()
        jobs = []
        for submission, watch in [item for item in self._watches.items() if item[1].changed or item[1].error]:
            if watch.error:
                raise watch.error
            while watch.changed:
                jobs.append(job := submission.jobs[watch.changed.pop()])
                self._replica.observe(JobSeen(job, watch.statuses[job.id]))
            if _is_history(submission):
                self._site.monitor.remove(self._watches.pop(submission))
        return jobs

    def awaits_accounting(self) -> bool:
        return any(not job.status.accounted for submission in self._watches for job in submission.jobs.values())

    def hurry_accounting(self, job: int | None = None) -> None:
        """Somebody waits for the statistics of this job, or of all."""
        for submission, watch in self._watches.items():
            watch.eager |= job is None or 0 <= job - submission.first_job < len(submission.jobs)

    async def hear_from_scheduler(self) -> None:
        """Wait, for a bounded time, until the monitor has asked about every array that is watched."""
        await self._site.monitor.hear_about({watch.cluster for watch in self._watches.values()})


def _is_history(submission: Submission) -> bool:
    jobs = submission.jobs.values()
    return not submission.live and all(job.status.forgotten and job.status.accounted for job in jobs)
