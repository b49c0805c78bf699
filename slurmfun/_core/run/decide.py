"""What to do next, as a pure function of a run's state.

A driver reads the journals after it has heard from the scheduler, and again after it has put up a fence, and only
then decides. So a job that is over here has had its last records read, if they can be seen at all.

The steps in `decide` are tried in order, and the first that has events ends the round. Those are stored and applied,
and the next round starts from there.
"""

import sys
from collections.abc import Iterable

from slurmfun._core.run import warm_workers
from slurmfun._core.run.actions import (
    Action,
    AppendEntry,
    CancelJobs,
    ExcludeNodes,
    FenceSlices,
    Plan,
    ReadLogs,
    Slices,
    Submit,
    Throttle,
    WriteBatches,
)
from slurmfun._core.run.diagnosis import job_on
from slurmfun._core.run.dispatch import Circumstances, Dispatch, dead_starts
from slurmfun._core.run.job_per_call import JobPerCall
from slurmfun._core.run.model import Batch, Pool, Submission, TrackedJob
from slurmfun._core.run.shared_workers import SharedWorkers
from slurmfun._core.run.state import RunState
from slurmfun._core.run.submit_limit import Queue
from slurmfun._core.run.waiting_jobs import WaitingJobs
from slurmfun._format import events
from slurmfun._format.events import Cause, Failure
from slurmfun._format.ranges import Ranges
from slurmfun._format.status import Refusal
from slurmfun._options import one_node_for_gpus

_CANCEL_AGAIN_AFTER = 30
_REVIEW_EXCLUSION_AFTER = 300
_UNDO_SECONDS = (
    60  # A refusal this soon after a map's first sbatch cancels it all. Later, that could cost days of work.
)
_RECORD_BYTES = 1 << 18


def decide(state: RunState, context: Circumstances) -> list[Action]:
    """For the driver that has the lease."""
    round = _Round(state, context)
    steps = [round.take_replies, round.stop_on_error, round.give_up_writing]
    if not state.jobs.missing_journals:  # Otherwise calls that have a result could be run again.
        steps += [
            round.take_back_calls,
            round.waiting_jobs.replace_recalled,
            round.judge_stopped_calls,
            round.judge_jobs,
            round.retry_exceptions,
            round.open_batches,
        ]
        steps += [round.end_abandoned_calls, round.submit, round.waiting_jobs.change]
    for step in (*steps, round.tend_open_pools, round.release_waiting_workers, round.dismiss_jobs):
        step()
        if round.plan.events:
            return round.plan.actions()
    return [*round.plan.actions(), *round.carry_out_ledger(submit=True)]


def finish_cancelling(state: RunState, context: Circumstances) -> list[Action]:
    """For a process that has cancelled calls. It sees that through, even though another has the lease."""
    (round := _Round(state, context)).dismiss_jobs()
    return round.plan.actions() or round.carry_out_ledger(submit=False)


def judge_only(state: RunState, context: Circumstances) -> list[Action]:
    """For a process that only inspects the run. It leaves out whatever would change the run directory."""
    round = _Round(state, context)
    for step in (round.take_back_calls, round.judge_stopped_calls, round.judge_jobs):
        if not round.plan.events:
            step()
    return [action for action in round.plan.actions() if isinstance(action, AppendEntry | ReadLogs)]


def should_record(state: RunState) -> bool:
    """Entries are kept small, because encoding one holds up the application's threads."""
    size = sum(100 + len(record.seconds) for records in state.unrecorded.values() for record in records)
    return size > (0 if state.done and not state.open_pools else _RECORD_BYTES)


def should_remember(state: RunState) -> bool:
    """The history gets a run's figures when it has ended and, if it learns, each time that they have doubled."""
    figures, learns = state.figures, state.figures.earlier is not None
    is_due = state.done or (learns and figures.changes >= 2 * figures.saved)
    return bool(figures.function) and figures.changes > figures.saved and is_due


def cancellations(batches: Iterable[Batch], calls: Ranges | None, failure: Failure) -> list[events.Event]:
    """Events that end these calls of these batches, or all of them."""
    ending: list[events.Event] = []
    for batch in batches:
        pending = Ranges(batch.pending.edges)
        pending |= batch.to_retry
        if chosen := pending if calls is None else pending & calls:
            ending.append(events.Failed(batch.id, chosen, failure))
    return ending


def openings(state: RunState) -> list[events.Event]:
    """Events that open the batches which need not wait for any other."""
    (round := _Round(state, Circumstances(0))).open_batches()
    return round.plan.events


def count_unsent(state: RunState) -> int:
    """How many calls would not run if the driver left now."""
    round, batches = _Round(state, Circumstances(0)), state.calls.active.values()
    unconfirmed = sum(len(submission.request.calls) for submission in state.unconfirmed.values())
    return unconfirmed + sum(
        len(each.to_retry) + len(round.dispatch(each.pool).without_a_job(each)) for each in batches
    )


def _is_first_try(pool: Pool, batches: list[Batch]) -> bool:
    return not any(batch.request.reason for batch in batches) and not any(j.was_recalled for j in pool.jobs.values())


class _Round:
    def __init__(self, state: RunState, context: Circumstances) -> None:
        self.state, self.context, self.plan = state, context, Plan()
        self.waiting_jobs = WaitingJobs(state, self.plan, context)

    def dispatch(self, pool: Pool) -> Dispatch:
        return (SharedWorkers if pool.policy.workers else JobPerCall)(self.state, pool, self.plan, self.context)

    def take_replies(self) -> None:
        for submission in self.state.unconfirmed.values():
            if (reply := submission.reply) and reply.array:
                now = self.context.cluster_time
                self.plan.events.append(events.Accepted(submission.id, reply.array, reply.cluster, now))
                self._dismiss_namesakes(submission, reply.array)
            elif reply:
                self.plan.events.append(events.Withdrawn(submission.id))
                if reply.refusal in (Refusal.FINAL, Refusal.STRANGE, Refusal.CLOSED):
                    self._refuse(submission, reply.words, temporary=reply.refusal is Refusal.CLOSED)

    def _dismiss_namesakes(self, submission: Submission, array: str) -> None:
        """Claims name workers by their ids, so one that has got the id of an earlier one would take its slices."""
        tasks = submission.request.tasks
        if not submission.batch and any(id in submission.pool.jobs for id in (array, *(f"{array}_{n}" for n in tasks))):
            first = submission.first_job
            self.plan.events.append(events.Dismissed(list(range(first, first + len(tasks)))))

    def _refuse(self, submission: Submission, words: str, *, temporary: bool) -> None:
        state, pool, request = self.state, submission.pool, submission.request
        if not submission.batch and any(not job.passed_on for job in pool.live.values()):
            return  # The workers that there are go on, and another is asked for later.
        batches = submission.batches()
        if one_node_for_gpus(pool.resources, pool.policy.launch) != pool.resources:
            words += "\nThe GPUs were asked for on one node, since a single process cannot use those of another."
        if state.manifest["executor"]:  # Its calls have nothing to do with each other, and new ones are like a new map.
            temporary &= any(each.request.after or each.begun or each.sent - request.calls for each in batches)
        elif pool.generation == state.generation and _is_first_try(pool, batches):
            began = self.context.cluster_time if state.first_submitted is None else state.first_submitted
            if self.context.cluster_time < began + _UNDO_SECONDS:
                latest = (batch for batch in state.calls.active.values() if batch.pool.generation == state.generation)
                self.plan.events += cancellations(latest, None, Failure(Cause.REFUSED, words))
                return
        for batch in () if temporary else batches:  # A run that is under way outlasts the site's maintenance.
            message = f"a retry after {batch.request.reason} was refused: {words}" if batch.request.reason else words
            calls = batch.pending - (batch.sent - request.calls)
            self.plan.events.append(events.Failed(batch.id, calls, Failure(Cause.REFUSED, message)))

    def stop_on_error(self) -> None:
        if (index := self.state.first_failure) is not None:
            failure = Failure(Cause.CANCELLED, f"cancelled by stop_on_error after call {index} failed", because=index)
            self.plan.events += cancellations(
                filter(self.state.stops_on_error, self.state.calls.active.values()), None, failure
            )

    def give_up_writing(self) -> None:
        """No job can be submitted while the run directory cannot be written. After `fs_timeout`, say so."""
        since, error = self.state.write_error or (self.context.now, "")
        if not self.context.can_write and self.context.now > since + self.state.policy.fs_timeout:
            failure = Failure(Cause.REFUSED, f"cannot write to the run directory: {error}")
            for batch in self.state.calls.active.values():
                self.plan.events += cancellations([batch], self.dispatch(batch.pool).without_a_job(batch), failure)

    def take_back_calls(self) -> None:
        for batch in self.state.calls.ready.values():
            if batch.given_back and (calls := batch.pending & batch.given_back):
                self.plan.request(batch, calls)

    def judge_stopped_calls(self) -> None:
        for batch in (batch for batch in self.state.calls.active.values() if batch.stopped):
            self.dispatch(batch.pool).judge_stopped_calls(batch)

    def tend_open_pools(self) -> None:
        for pool in self.state.open_pools:
            if self.state.closed or pool is not self.state.open_pools[-1]:
                self.plan.events.append(events.PoolClosed(pool.id))
            elif jobs := warm_workers.near_time_limit(pool, self.context.cluster_time):
                self.plan.events.append(events.Retired(jobs))

    def release_waiting_workers(self) -> None:
        """The held calls that they wait for may end without a job, and then no batch says that it is the last."""
        pools = {each.pool: None for each in self.state.jobs.live_submissions.values() if not each.batch}
        for pool in () if self.state.manifest["executor"] else pools:
            if pool.awaits_held_calls and not pool.expects_more():
                self.plan.events.append(events.PoolClosed(pool.id))

    def judge_jobs(self) -> None:
        state, add = self.state, self.plan.events.append
        # A fence may have left calls without a worker, so a pool with fences is judged even if no job has ended.
        by_pool: dict[Pool, list[TrackedJob]] = {batch.pool: [] for batch in state.calls.ready.values() if batch.fenced}
        for job in sorted(state.jobs.to_judge - state.jobs.recalled.keys(), key=lambda job: job.number):
            status, pool = job.status, job.submission.pool
            if job.ended is None:
                if self.dispatch(pool).matters(job):
                    by_pool.setdefault(pool, []).append(job)
                elif status.over:
                    add(events.Ended(job.number, status))
            elif not status.over or status.restarts > job.ended.restarts:
                add(events.Requeued(job.number))
            elif status.accounted and not job.ended.accounted:
                add(events.Ended(job.number, status))
            elif (batch := job.pending_in()) and job.call is not None and job not in state.jobs.missing_journals:
                words = (
                    f"{job_on(job.id, job.nodes())} has ended, but the journal with its result is missing or damaged"
                )
                add(events.Failed(batch.id, Ranges.of([job.call]), Failure(Cause.CRASH, words, job.number)))
        for pool, jobs in by_pool.items():
            self.dispatch(pool).judge(jobs)

    def retry_exceptions(self) -> None:
        for batch in self.state.calls.to_retry.values():
            self.dispatch(batch.pool).retry_exceptions(batch)

    def open_batches(self) -> None:
        for batch in (batch for batch in self.state.calls.waiting.values() if not batch.request.held):
            fences = [self._fence(self.state.batches[id], batch.pending) for id in batch.request.after]
            self.plan.other_actions += filter(None, fences)
            if not any(fences):
                calls = Ranges(batch.pending.edges)
                self.plan.events.append(events.Opened(batch.id, calls, self.dispatch(batch.pool).cut_slices(calls)))

    def _fence(self, earlier: Batch, calls: Ranges) -> FenceSlices | None:
        """What must still be fenced before no job of an earlier batch can run any of these calls."""
        calls, jobs = self.dispatch(earlier.pool).within_reach(earlier, calls)
        if not (slices := [first for first in earlier.slices_with(calls) if first not in earlier.fenced]):
            return None
        # An unclaimed slice that has other calls to run is left for a worker, who will skip ours.
        shared = {first for first in slices if earlier.pending.within(*earlier.bounds(first))}
        alone = Slices(earlier, sorted(set(slices) - shared), unclaimed_too=True)
        return FenceSlices([alone, Slices(earlier, sorted(shared), unclaimed_too=False)], dead_starts(jobs))

    def end_abandoned_calls(self) -> None:
        for pool in {batch.pool: None for batch in self.state.calls.ready.values() if batch.pool.last_failure}:
            self.dispatch(pool).end_abandoned_calls()

    def dismiss_jobs(self) -> None:
        for pool in {each.pool: None for each in self.state.jobs.live_submissions.values() if not each.batch}:
            self.dispatch(pool).dismiss_jobs()

    def submit(self) -> None:
        """Each queue has one submission at a time, because its reply may change what the next should be."""
        state = self.state
        if not (self.context.can_write and self.context.may_submit):
            return
        if (free := self._free_to_run()) <= 0:
            return
        room = {each.pool.queue: 0 for each in state.unconfirmed.values()}
        for pool in self._pools_in_turn():
            if pool.queue not in room:
                room[pool.queue] = self._room_in(pool.queue)
            if room[pool.queue] > 0:
                self.dispatch(pool).submit(room[pool.queue], free)
            if self.plan.events:
                return
        if state.policy.max_running and not state.unconfirmed:
            self._raise_throttles(free)

    def _room_in(self, queue: Queue) -> int:
        """How many jobs the next array for this queue may have."""
        room = self.state.submit_limits[queue].room(self.state.jobs.count_in(queue), self.context.now)
        array_limit = self.context.array_limit
        return room if array_limit is None else min(room, array_limit or 1)

    def _free_to_run(self) -> int:
        """How much of `max_running` no array has been given."""
        state = self.state
        if not state.policy.max_running:
            return sys.maxsize
        given = sum(each.most_running() for each in (state.jobs.live_submissions | state.unconfirmed).values())
        passed_on = sum(job.passed_on for job in state.jobs.live.values()) if state.manifest["executor"] else 0
        return state.policy.max_running - given + passed_on

    def _raise_throttles(self, free: int) -> None:
        for submission in self.state.jobs.live_submissions.values():
            if submission.throttle and (more := min(free, submission.live - submission.throttle)) > 0:
                self.plan.events.append(events.Throttled(submission.id, submission.throttle + more))
                free -= more

    def _pools_in_turn(self) -> Iterable[Pool]:
        """Workers come first, and among them retries, so that one with more memory replaces the worker that died."""
        batches = self.state.calls.ready.values()
        turns = {batch.pool: (not batch.request.reason, batch.pool.id) for batch in batches if batch.slices}
        return [*sorted(turns, key=turns.__getitem__), *(batch.pool for batch in batches if not batch.slices)]

    def carry_out_ledger(self, *, submit: bool) -> list[Action]:
        """The actions that follow from what the ledger already says."""
        state, again_before = self.state, self.context.now - _CANCEL_AGAIN_AFTER
        actions: list[Action] = []
        due = (job for job in state.jobs.to_cancel if job.cancelled_at is None or job.cancelled_at < again_before)
        if jobs := [job for job in due if not job.status.over]:
            actions.append(CancelJobs(jobs))
        if state.to_write or state.inboxes_to_write:
            batches = sorted(state.to_write, key=lambda batch: batch.id)
            actions.append(WriteBatches(batches, list(state.inboxes_to_write)))
        if submit:
            actions += [
                Throttle(each) for each in state.jobs.live_submissions.values() if each.throttle != each.throttle_sent
            ]
            for each in state.jobs.live_submissions.values():
                nodes = state.bad_nodes.to_avoid(each, self.context.cluster_time)
                if nodes != each.excluded or (nodes and self._should_review_exclusion(each)):
                    actions.append(ExcludeNodes(each, nodes))
            for each in (each for each in state.unconfirmed.values() if not each.reply):
                actions.append(Submit(each, state.bad_nodes.to_avoid(each, self.context.cluster_time)))
        return actions

    def _should_review_exclusion(self, submission: Submission) -> bool:
        """The other nodes may have gone down since, and then jobs that are waiting need the bad ones after all."""
        is_due = self.context.now > submission.excluded_at + _REVIEW_EXCLUSION_AFTER
        return is_due and any(job.status.state == "PENDING" for job in submission.jobs.values())
