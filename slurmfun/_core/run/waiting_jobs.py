"""Giving the jobs that still wait what the run now asks for, after `update` or as its sizes are learned.

Slurm is first asked to change them where they stand. If it will not, but would take new ones, they are *recalled*.
Each start of a job takes a claim before anything else, and the driver now tries to take that claim first. Where it
wins, the job can never run a call, so it is cancelled and another is submitted. Where it loses, the job has started,
and is left alone.
"""

from slurmfun._core.run.actions import ChangeJobs, ClaimStarts, Plan
from slurmfun._core.run.dispatch import Circumstances, Decision
from slurmfun._core.run.model import Answer, Batch, Change, Pool, Submission, TrackedJob
from slurmfun._core.run.sizes import Sizes, learned_in
from slurmfun._core.run.state import RunState
from slurmfun._format import events
from slurmfun._format.ranges import Ranges


class WaitingJobs(Decision):
    def __init__(self, state: RunState, plan: Plan, context: Circumstances) -> None:
        super().__init__(state, plan, context)
        self._sizes: dict[Batch | Pool, Sizes] = {}
        self._wanted: dict[object, Change | None] = {}

    def replace_recalled(self) -> None:
        recalled = self.state.jobs.recalled
        if unclaimed := {job: restart for job, restart in recalled.items() if not job.cannot_start}:
            self.plan.other_actions.append(ClaimStarts(unclaimed))
        if stopped := sorted((job for job in recalled if job.cannot_start), key=lambda job: job.number):
            self.plan.events.append(events.Dismissed([job.number for job in stopped]))
        for job in stopped:
            if (batch := job.pending_in()) and job.call is not None:
                attempt, continues = batch.request.attempt + recalled[job], batch.request.continues
                continues += len(job.counted_starts())
                self.plan.request(batch, Ranges.of([job.call]), attempt=attempt, continues=continues, reason="")

    def change(self) -> None:
        changes, outdated = [], {job.submission: job for job in self.state.jobs.outdated if _is_waiting(job)}
        for submission in self.state.jobs.live_submissions.values():
            if submission.change_reply:
                self._take_reply(*submission.change_reply)
            elif (job := outdated.get(submission) or self._first_to_size(submission)) and (change := self._for(job)):
                changes.append(change)
        if changes:
            self.plan.other_actions.append(ChangeJobs(changes))

    def _take_reply(self, change: Change, answer: Answer) -> None:
        id, numbers = change.submission.id, [job.number for job in change.jobs]
        if answer is Answer.MADE:
            self.plan.events.append(events.Changed(id, numbers, change.resources, change.updates))
        else:
            starts = [(job.number, job.status.restarts) for job in change.jobs if _is_waiting(job)]
            self.plan.events.append(events.Recalled(id, starts))

    def _first_to_size(self, submission: Submission) -> TrackedJob | None:
        learns = learned_in(self.state.manifest, submission.pool) and submission.answer is not Answer.REFUSED
        return next(filter(_is_waiting, submission.jobs.values()), None) if learns else None

    def _for(self, job: TrackedJob) -> Change | None:
        """The change for this job, and for all those of its array that wait and are like it."""
        submission, old, is_outdated = job.submission, job.resources, job in self.state.jobs.outdated
        # Where there are no arrays, thousands of submissions have the same answer.
        alike = submission.batch or submission.pool, is_outdated, *old.items(), *submission.figures_then.values()
        if alike not in self._wanted:
            self._wanted[alike] = self._work_out(job, is_outdated=is_outdated)
        if not (change := self._wanted[alike]) or (submission.answer is Answer.NOT_IN_PLACE and not change.is_needed):
            return None  # Asking for less is not worth a place in the queue.
        jobs = [each for each in submission.jobs.values() if _is_waiting(each) and each.resources == old]
        return change._replace(submission=submission, jobs=jobs)

    def _work_out(self, job: TrackedJob, *, is_outdated: bool) -> Change | None:
        submission, old = job.submission, job.resources
        if (limits := self.limits_for(submission.pool)) is None or (old_limits := self.limits_at(old)) is None:
            return None
        key = submission.batch or submission.pool
        if key not in self._sizes:
            self._sizes[key] = Sizes(self.state, submission.pool, submission.batch, limits, self.context.cluster_time)
        sizes = self._sizes[key]
        wanted = sizes.for_new_jobs() if is_outdated else sizes.for_waiting_jobs(old, submission.figures_then)
        if wanted == old and not is_outdated:
            return None
        before, after = old_limits.with_defaults(old), limits.with_defaults(wanted)
        is_needed = is_outdated or sizes.is_more(wanted, old)
        return Change(submission, [], wanted, before, after, is_needed, self.state.updates)


def count_outdated(state: RunState) -> int:
    """How many waiting jobs have yet to get the latest update, or to be replaced for it."""
    return len(state.jobs.recalled) + sum(map(_is_waiting, state.jobs.outdated))


def _is_waiting(job: TrackedJob) -> bool:
    is_pending = job.status.state == "PENDING" and not (job.ended or job.dismissed or job.was_recalled)
    return is_pending and not (job.journals and job.last_start())
