"""What a `Job` handle reads from, when the job is one of a run's."""

from slurmfun._core.run.job_snapshot import JobSnapshot
from slurmfun._core.run.outcomes import State
from slurmfun._core.run.phases import Phase
from slurmfun._core.run.requests import Cancel
from slurmfun._format import logs
from slurmfun._format.owners import Owner
from slurmfun._format.ranges import Ranges
from slurmfun._format.status import JobStatus, Usage
from slurmfun._jobs.external import JobSource
from slurmfun._loop import soon
from slurmfun._run.open_run import OpenRun
from slurmfun._run.orders import HurryAccounting
from slurmfun._site.link import Link


class RunJob(JobSource):
    def __init__(self, run: OpenRun, job: JobSnapshot) -> None:
        self.site, self.cluster, self.identity = run.site, job.cluster, (run.site.host, job.id)
        self._run = run
        self._first_seen = job

    @property
    def _job(self) -> JobSnapshot:
        return self._run.snapshot.jobs.get(self._first_seen.number, self._first_seen)

    @property
    def id(self) -> str:
        return self._first_seen.id

    @property
    def owner(self) -> Owner:
        return self._first_seen.owner

    def statuses(self) -> dict[str, JobStatus]:
        return {self.id: self._job.status}

    def state(self) -> State:
        job = self._job
        will_hear_more = self._run.view.following and not job.status.over
        return job.state if will_hear_more else job.last_known_state

    def usage(self) -> Usage:
        return self._job.usage

    def accounted(self) -> bool:
        return super().accounted() or not self._run.view.following

    def log_path(self, job: str) -> str:
        return self._run.storage.directory.root + self._job.log

    async def log(self, lines: int | None, job: str | None = None) -> str:
        """Where calls run one after another, their lines need no labels."""
        text = await super().log(lines, job)
        return logs.without_labels(text) if self._job.has_labels and not self._job.slots else text

    async def _locate_log(self, job: str | None) -> tuple[Link, str]:
        directory = self._run.storage.readable
        return directory.link, directory.root + self._job.log

    def follow(self, *, eager: bool) -> None:
        self._run.check_process()
        self._run.raise_error()
        if self._run.view.phase is Phase.IDLE and not self.ended():
            self._run.follow()
        if eager:
            self._run.ask(HurryAccounting(self._job.number))

    def cancel(self) -> None:
        """Cancelling the job that a call is waiting for cancels the call, so that it is not taken for a failure."""
        job, snapshot = self._job, self._run.snapshot
        if job.call is not None and not snapshot.outcomes[job.call] and snapshot.attempts[job.call][-1] == job.number:
            self._run.ask(Cancel(Ranges.of([job.call])))
        elif not job.status.over:
            soon(self._scancel)
