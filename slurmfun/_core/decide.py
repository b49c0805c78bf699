"""What to do next, as a pure function of a run's state and the latest observations.

The driver calls `decide` only after it has read the journals, and reads them again after any
fence. So a job that is over here has had its last records read, if they can be seen at all.

Each step below sees the state as it is. Once a step has events, the round ends: they are stored
and applied, and the next round starts from there.
"""

from __future__ import annotations

from slurmfun._core import dispatch, verdicts
from slurmfun._core.model import Batch, Submission
from slurmfun._core.plan import Circumstances, Fence, Plan
from slurmfun._core.state import RunState
from slurmfun._format.events import Accepted, Cause, Dismissed, Failed, Fault, Opened, Withdrawn
from slurmfun._format.ranges import Ranges
from slurmfun._jobs.scheduler import Refusal, RefusedError

_KILL_AGAIN_AFTER = 30
# A refusal this soon after the first sbatch undoes it. A later one must not cost days of work.
_FIRST_WAVE_SECONDS = 60


def decide(state: RunState, at: Circumstances) -> Plan:
    plan = Plan()
    for step in (
        _take_answers,
        _stop_on_error,
        _judge,
        _retry_exceptions,
        _open_batches,
        _manage_workers,
        _submit,
    ):
        step(state, plan, at)
        if plan.events:
            return plan
    plan.send = [
        submission for submission in state.unconfirmed.values() if not submission.asking and not submission.answer
    ]
    plan.throttle = [
        submission for submission in state.live.values() if submission.throttle != submission.throttle_sent
    ]
    tidy_up(state, plan, at.now)
    return plan


def tidy_up(state: RunState, plan: Plan, now: float) -> None:
    """Carry out cancellations. A process that cancels does this even if another drives the run."""
    plan.publish = sorted(state.unpublished, key=lambda batch: batch.id)
    plan.kill = [
        job
        for job in state.doomed
        if not job.status.over and (job.killed_at is None or now > job.killed_at + _KILL_AGAIN_AFTER)
    ]


def cancellations(state: RunState, calls: Ranges | None, fault: Fault) -> list[Failed]:
    """Events that end these calls, or all, if they have not ended."""
    events = []
    for batch in state.active.values():
        pending = Ranges(batch.outstanding.edges)
        pending |= batch.to_retry
        if doomed := pending if calls is None else pending & calls:
            events.append(Failed(batch.id, doomed, fault))
    return events


def _take_answers(state: RunState, plan: Plan, at: Circumstances) -> None:
    for submission in state.unconfirmed.values():
        if (answer := submission.answer) is None:
            continue
        if answer.array:
            plan.events.append(Accepted(submission.id, answer.array, answer.cluster))
            continue
        plan.events.append(Withdrawn(submission.id))
        if answer.refusal and answer.refusal.kind in (Refusal.FINAL, Refusal.STRANGE, Refusal.CLOSED):
            plan.events += _refuse(state, submission, answer.refusal, at)


def _refuse(state: RunState, submission: Submission, refusal: RefusedError, at: Circumstances) -> list[Failed]:
    lane, own, words = submission.lane, submission.request.batch, str(refusal)
    if lane.has_live_workers():
        return []  # The workers that there are go on. Another is asked for later.
    batches = lane.busy() if own is None else [state.batches[own]]
    if lane.edition is state.edition and not any(batch.request.reason for batch in batches):
        started = state.first_submitted
        if started is None or at.date < started + _FIRST_WAVE_SECONDS:
            events = cancellations(state, None, Fault(Cause.REFUSED, words))
            return [event for event in events if state.batches[event.batch].lane.edition is lane.edition]
    if refusal.kind is Refusal.CLOSED:
        return []  # A run that is under way outlasts the site's maintenance.
    events = []
    for batch in batches:
        message = f"a retry after {batch.request.reason} was refused: {words}" if batch.request.reason else words
        calls = batch.outstanding - (batch.sent - submission.request.calls)
        events.append(Failed(batch.id, calls, Fault(Cause.REFUSED, message)))
    return events


def _stop_on_error(state: RunState, plan: Plan, at: Circumstances) -> None:
    if state.edition.stop_on_error and (index := state.first_failure) is not None:
        fault = Fault(Cause.CANCELLED, f"cancelled by stop_on_error after call {index} failed", because=index)
        plan.events += cancellations(state, None, fault)


def _judge(state: RunState, plan: Plan, at: Circumstances) -> None:
    verdicts.judge_jobs(state, plan, at.now)


def _retry_exceptions(state: RunState, plan: Plan, at: Circumstances) -> None:
    for batch in state.active.values():
        if not batch.to_retry:
            continue
        request = batch.request
        again = {"reason": "an exception", "retries": request.retries + 1}
        if batch.lane.packed:
            plan.request(batch, batch.to_retry, None, attempt=request.attempt + 1, **again)
            continue
        for index in batch.to_retry:
            job = state.attempts[index][-1]  # It may have been requeued.
            attempt = request.attempt + 1 + max((worker.restart for worker in job.workers), default=0)
            continues = request.continues + len(job.counted_starts())
            plan.request(batch, Ranges.of([index]), None, attempt=attempt, continues=continues, **again)


def _open_batches(state: RunState, plan: Plan, at: Circumstances) -> None:
    for batch in state.active.values():
        if batch.opened:
            continue
        fences = [fence for id in batch.request.after for fence in _fences(state, state.batches[id], batch.outstanding)]
        plan.fences += fences
        if not fences:
            plan.events.append(opening(batch))


def opening(batch: Batch) -> Opened:
    edition, calls = batch.lane.edition, Ranges(batch.outstanding.edges)
    slices = dispatch.cut_slices(calls, edition.workers, edition.chunksize) if edition.workers else []
    return Opened(batch.id, calls, slices)


def _fences(state: RunState, earlier: Batch, calls: Ranges) -> list[Fence]:
    """What must be fenced before no job of an earlier batch can run any of these calls."""
    at_large = (calls & (earlier.calls if earlier.lane.packed else earlier.sent)) - earlier.passed
    slices = [first for first in earlier.slices_with(at_large) if first not in earlier.fenced]
    if not slices:
        return []
    if earlier.lane.packed:
        dead = verdicts.dead_starts(earlier.lane.jobs.values())
    else:
        dead = verdicts.dead_starts(job for index in slices for job in state.attempts.get(index, ()))
    # A slice with other calls still to run is left for a worker, who will skip ours.
    alone = [first for first in slices if not earlier.outstanding.within(*earlier.bounds(first))]
    shared = sorted(set(slices).difference(alone))
    return [Fence(earlier, group, dead, group is alone) for group in (alone, shared) if group]


def _manage_workers(state: RunState, plan: Plan, at: Circumstances) -> None:
    dismiss_workers(state, plan)
    served = {submission.lane for submission in (*state.live.values(), *state.unconfirmed.values())}
    for lane in {batch.lane: None for batch in state.active.values()}:
        if lane.last_loss and lane not in served:
            for batch in lane.busy():
                calls = Ranges(batch.outstanding.edges)
                verdicts.retry_or_fail(state, plan, batch, calls, lane.last_loss, new_lane=True)


def dismiss_workers(state: RunState, plan: Plan) -> None:
    """Stop the workers that are in a cancelled call, and those that are queued for work that is done."""
    needless = []
    for submission in state.live.values():
        lane = submission.lane
        if not lane.packed:
            continue
        idle = not any(batch.outstanding or batch.to_retry for batch in lane.batches)
        for job in submission.jobs.values():
            if job.dismissed or job.status.over:
                continue
            current = job.current_call()
            leaving = job.closed() or any(worker.batch for worker in job.last_start())
            if (current and current[1] in current[0].skips) or (idle and not leaving):
                needless.append(job.number)
    if needless:
        plan.events.append(Dismissed(needless))


def _submit(state: RunState, plan: Plan, at: Circumstances) -> None:
    if not state.unconfirmed:
        dispatch.submit_next(state, plan, at)
