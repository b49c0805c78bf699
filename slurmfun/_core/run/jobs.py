"""Where each job of a run stands. A job is *live* until the ledger has its end, and again if Slurm requeues it."""

from collections.abc import Iterable

from slurmfun._core.causes import CAUSES
from slurmfun._core.run.diagnosis import exited_by_itself
from slurmfun._core.run.job_snapshot import JobSnapshot
from slurmfun._core.run.limits import asked_for
from slurmfun._core.run.model import Answer, Batch, Change, Journal, Submission, TrackedJob
from slurmfun._core.run.submit_limit import Queue
from slurmfun._format import claims, owners
from slurmfun._format.events import Accepted, Cause, Ended, Failure
from slurmfun._format.layout import Manifest
from slurmfun._format.status import JobStatus
from slurmfun._options import Resources, learned_options


class Jobs(dict[int, TrackedJob]):
    """All jobs by their numbers, with lists of those that need attention."""

    def __init__(self, manifest: Manifest) -> None:
        self.live: dict[int, TrackedJob] = {}
        self.live_submissions: dict[int, Submission] = {}
        self.to_judge: set[TrackedJob] = (
            set()
        )  # They have ended or been requeued, and that may still call for a decision.
        self.running: set[TrackedJob] = set()  # They have started, and have not been seen to leave.
        self.outdated: set[TrackedJob] = set()  # They are live, and lack the run's latest update.
        self.recalled: dict[TrackedJob, int] = {}  # Until the claim is settled, how often each had been requeued.
        self.to_cancel: set[TrackedJob] = set()
        self.missing_journals: set[TrackedJob] = set()  # They seem to have stored results that cannot be seen yet.
        self.reporting: list[tuple[Journal, str]] = []  # Each file of reports: its journal, and the end of its name.
        self.changed: dict[TrackedJob, None] = {}  # Since the last snapshot.
        self._manifest = manifest
        self._snapshots: dict[int, JobSnapshot] = {}

    def snapshot(self) -> dict[int, JobSnapshot]:
        self._snapshots.update((job.number, JobSnapshot.of(job)) for job in self.changed)
        self.changed.clear()
        return self._snapshots.copy()

    def count_in(self, queue: Queue) -> int:
        """How many live jobs the run has in this queue."""
        return sum(each.live for each in self.live_submissions.values() if each.pool.queue == queue)

    def note_change(self, job: TrackedJob) -> None:
        self.changed[job] = None
        has_started = job.status.state == "RUNNING" or (job.journals and job.last_start())
        if has_started and not (job.status.over or job.closed()):
            self.running.add(job)
        else:
            self.running.discard(job)

    def add_array(self, submission: Submission, event: Accepted) -> None:
        request, calls = submission.request, iter(submission.request.calls)
        submission.array, submission.cluster = event.array, event.cluster
        owner = owners.of_submission(self._manifest["id"], submission.id).since(request.time)
        submission.owner = owner.until(event.time) if event.time else owner
        for number, task in enumerate(request.tasks, submission.first_job):
            id = f"{event.array}_{task}" if request.as_array else event.array
            self._add(TrackedJob(number, id, submission, next(calls, None), submission.resources))

    def _add(self, job: TrackedJob) -> None:
        submission = job.submission
        self[job.number] = submission.jobs[job.id] = submission.pool.jobs[job.id] = job
        self.live[job.number] = submission.pool.live[job.number] = job
        self.live_submissions[submission.id] = submission
        submission.live += 1
        self.note_change(job)

    def see(self, job: TrackedJob, status: JobStatus, now: float) -> None:
        if job.ended and not job.ended.forgotten and not status.over and status.restarts <= job.ended.restarts:
            return  # This is older than what another driver has put in the ledger.
        if status.over > job.status.over or status.restarts > job.status.restarts:
            job.over_at, job.log_read = now - (status.forgotten_for or 0), False
        job.status = status
        self.note_change(job)
        if job not in self.outdated:
            self._note_defaults(job)
        if status.over or status.restarts or job.ended:
            self.to_judge.add(job)

    def _note_defaults(self, job: TrackedJob) -> None:
        """A site's plugin may give a job something other than what its partition shows. One that has started knows."""
        pool = job.submission.pool
        for option in learned_options(pool.resources):
            shown = job.status.given(option)
            is_news = option not in pool.defaults or job.status.state == "RUNNING"
            if shown and is_news and not asked_for(job.resources, option):
                pool.defaults[option] = shown

    def end(self, job: TrackedJob, event: Ended) -> None:
        submission, pool = job.submission, job.submission.pool
        if job.ended is None:
            del self.live[job.number], pool.live[job.number]
            submission.live -= 1
            if not submission.live:
                del self.live_submissions[submission.id]
            if not job.dismissed:
                pool.irreplaceable += event.irreplaceable
                pool.last_failure = event.failure if event.irreplaceable else None
            job.cause = event.failure.cause if event.failure else None
            pool.deaths_in_a_row += counts_as_death(job, event.failure)
        job.status = job.ended = event.status
        self.note_change(job)
        self.to_judge.add(job)  # Its journal may not have been read to the end.
        self.to_cancel.discard(job)
        self.outdated.discard(job)
        self.recalled.pop(job, None)

    def requeue(self, job: TrackedJob) -> None:
        if job.status == job.ended:  # This process has not seen the requeue for itself.
            job.status = JobStatus(restarts=job.status.restarts + 1)
        job.ended = job.cause = None
        self._add(job)
        if job.dismissed:
            self.to_cancel.add(job)

    def dismiss(self, numbers: Iterable[int]) -> None:
        for job in filter(None, map(self.live.get, numbers)):
            job.dismissed = True
            self.to_cancel.add(job)
            self.recalled.pop(job, None)
            self.note_change(job)

    def change(self, numbers: Iterable[int], resources: Resources, *, is_up_to_date: bool) -> None:
        for job in map(self.__getitem__, numbers):
            job.resources = resources
            if is_up_to_date:
                self.outdated.discard(job)
            self.note_change(job)

    def take_answer(self, change: Change, answer: Answer, *, is_latest: bool) -> None:
        """An answer that leads to no event leaves the jobs as they are, and they are not asked about again."""
        change.submission.answer = answer
        if answer is Answer.MADE or (answer is Answer.NOT_IN_PLACE and change.is_needed):
            change.submission.change_reply = change, answer
        elif is_latest:
            self.outdated.difference_update(change.jobs)

    def recall(self, starts: Iterable[tuple[int, int]]) -> None:
        for number, restart in starts:
            self[number].was_recalled = True
            self.recalled[self[number]] = restart

    def note_start_claim(self, job: TrackedJob, holder: str) -> None:
        job.cannot_start = holder == claims.DRIVER
        if not job.cannot_start:
            self.recalled.pop(job, None)

    def pass_on(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self[number].passed_on = True
            self.note_change(self[number])

    def note_fenced(self, batch: Batch, first: int, holder: str) -> None:
        """Whatever a job wrote before it was fenced must be read before its calls go out again."""
        id, restart = claims.parse_start(holder)
        self.to_judge.add(job := batch.pool.jobs[id])
        job.claims.append((restart, batch, first))

    def review(self, now: float) -> None:
        """The journals have just been read, so stop looking at the jobs that can call for no more decisions."""
        for job in self.to_judge:
            job.over_at = now if job.over_at is None else job.over_at
        self.missing_journals = {job for job in self.to_judge if self._lacks_a_journal(job, now)}
        self.to_judge = {job for job in self.to_judge if job in self.missing_journals or _needs_judging(job)}

    def _lacks_a_journal(self, job: TrackedJob, now: float) -> bool:
        pool = job.submission.pool
        if self._manifest["scheduler"] == "local" or now > (job.over_at or 0) + pool.policy.fs_timeout:
            return False
        starts = {journal.restart for journal in job.journals}
        if any(restart not in starts or first not in batch.begun for restart, batch, first in job.claims):
            return True
        if job.submission.request.is_recorded or not job.ended:
            return False
        # The ledger says that the job has ended, but only its journal says what it has stored.
        if job.call is not None or not pool.active:
            return job.pending_in() is not None
        if job.cause is None:
            return exited_by_itself(job.ended) and not job.closed()
        return not job.journals and job.cause not in (Cause.SETUP, Cause.CANCELLED_OUTSIDE)


def counts_as_death(job: TrackedJob, failure: Failure | None) -> bool:
    """Whether a worker was spent on a single call, in a way that may be the function's doing."""
    if failure is None:
        return job.interrupted() is not None and not job.has_run_a_call()
    return not CAUSES[failure.cause].is_chance and not job.has_run_a_call()


def _needs_judging(job: TrackedJob) -> bool:
    status, ended = job.status, job.ended
    if ended is None:
        return status.over or status.restarts > 0
    has_news = not status.over or status.restarts > ended.restarts or status.accounted > ended.accounted
    return has_news or job.pending_in() is not None
