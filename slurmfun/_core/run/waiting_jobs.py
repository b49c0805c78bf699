"""Giving the jobs that still wait what the run now asks for, after `update` or as its sizes are learned.

Slurm is first asked to change them where they stand. If it will not, they are *recalled*. Each start of a job takes a
claim before anything else, and the driver now tries to take that claim first. Where it wins, the job can never run a
call, so it is cancelled and another is submitted. Where it loses, the job has started, and is left alone.
"""

from collections.abc import Iterator

from slurmfun._core import sizing
from slurmfun._core.run.actions import ChangeJobs, ClaimStarts
from slurmfun._core.run.dispatch import Decision
from slurmfun._core.run.limits import Limits, asked_for
from slurmfun._core.run.model import Change, Submission, TrackedJob
from slurmfun._core.run.sizes import Sizes, learned_in
from slurmfun._core.run.state import RunState
from slurmfun._format import events
from slurmfun._format.ranges import Ranges
from slurmfun._options import learned_options, without_auto


class WaitingJobs(Decision):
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
        changes = []
        for submission in self.state.jobs.live_submissions.values():
            if submission.change_reply:
                self._take_reply(submission, *submission.change_reply)
            elif change := self._change_for(submission):
                changes.append(change)
        if changes:
            self.plan.other_actions.append(ChangeJobs(changes))

    def _take_reply(self, submission: Submission, change: Change, is_made: bool) -> None:
        if is_made:
            self.plan.events.append(
                events.Changed(submission.id, [job.number for job in change.jobs], change.resources)
            )
        else:
            starts = [(job.number, job.status.restarts) for job in waiting_in(submission)]
            self.plan.events.append(events.Recalled(submission.id, starts))

    def _change_for(self, submission: Submission) -> Change | None:
        state, pool = self.state, submission.pool
        if not ((is_outdated := _is_outdated(submission)) or learned_in(state.manifest, pool)):
            return None
        if not (first := next(waiting_in(submission), None)):
            return None
        if (limits := self.limits_for(pool)) is None or (old_limits := self.limits_at(submission.resources)) is None:
            return None
        sizes = Sizes(state, pool, submission.batch, limits, self.context.cluster_time)
        had = {option: _has(submission, first, option, old_limits) for option in sizes.options}
        wanted = sizes.resources_with({option: self._request(submission, sizes, option, had[option]) for option in had})
        if wanted == submission.resources:
            return None
        grows = any(had[option] and (asked_for(wanted, option) or 0) > had[option] for option in had)
        is_needed = grows or is_outdated
        if not is_needed and submission.refuses_change:
            return None  # Asking for less is not worth a place in the queue.
        before, after = old_limits.with_defaults(submission.resources), limits.with_defaults(wanted)
        return Change(submission, list(waiting_in(submission)), wanted, before, after, is_needed)

    def _request(self, submission: Submission, sizes: Sizes, option: str, had: int) -> int | None:
        need = sizes.need(option)
        if had and sizing.is_worth_changing(need, had, submission.figures_then.get(option, 0)):
            return need.request
        return asked_for(submission.resources, option) or (sizing.first_request(need, None) if not had else None)


def waiting_in(submission: Submission) -> Iterator[TrackedJob]:
    jobs = (job for job in submission.jobs.values() if job.status.state == "PENDING")
    return (job for job in jobs if not (job.ended or job.dismissed or job.was_recalled or job.last_start()))


def count_outdated(state: RunState) -> int:
    """How many waiting jobs have yet to get the latest update, or to be replaced for it."""
    behind = (each for each in state.jobs.live_submissions.values() if _is_outdated(each))
    return len(state.jobs.recalled) + sum(1 for each in behind for _ in waiting_in(each))


def _is_outdated(submission: Submission) -> bool:
    """Whether it differs from its pool in more than what is learned, and the partitions that this rules out."""
    wanted, has = without_auto(submission.pool.resources), dict(submission.resources)
    for option in (learned := learned_options(submission.pool.resources)):
        has.pop(option, None)
    if learned and set(str(has.get("partition")).split(",")) < set(str(wanted.get("partition")).split(",")):
        has["partition"] = wanted["partition"]
    return has != wanted


def _has(submission: Submission, job: TrackedJob, option: str, limits: Limits) -> int:
    """What the waiting jobs would get, or 0 if nothing says."""
    shown = job.status.mem if option == "mem" else job.status.time_limit
    return asked_for(submission.resources, option) or shown or limits.default(submission.resources, option) or 0
