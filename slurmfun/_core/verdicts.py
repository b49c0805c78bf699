"""What the end of a job means for its calls: nothing, another try, or a failure."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from slurmfun._core import retries
from slurmfun._core.diagnosis import diagnose, owes_a_record
from slurmfun._core.model import Batch, JobState, Lane
from slurmfun._core.plan import Fence, Plan
from slurmfun._core.state import RunState
from slurmfun._format import claims
from slurmfun._format.events import Cause, Ended, Failed, Fault, Revived
from slurmfun._format.ranges import Ranges
from slurmfun._format.status import UNKNOWN
from slurmfun._worker.failures import RAISED_LINE

_HOPELESS_DEATHS = 100
_STEP_ROWS_SECONDS = 2


def judge_jobs(state: RunState, plan: Plan, now: float, *, wait_for_steps: bool = True) -> None:
    ripe: dict[Lane, list[JobState]] = {}
    for job in sorted(state.changed, key=lambda job: job.number):
        status, recorded = job.status, job.recorded
        if recorded is not None:
            if not status.over or status.restarts > recorded.restarts:
                plan.events.append(Revived(job.number))
            elif status.accounted and not recorded.accounted:
                plan.events.append(Ended(job.number, status))
        elif not _matters(state, job):
            if status.over:
                plan.events.append(Ended(job.number, status))
        elif status.over and not _is_ripe(state, job, plan, now, wait_for_steps):
            continue
        elif job.call is None:
            ripe.setdefault(job.submission.lane, []).append(job)
        elif status.over:
            _judge_own_job(state, plan, job, job.call)
    for lane in {batch.lane: None for batch in state.active.values() if batch.lane.packed} | ripe:
        _judge_workers(state, plan, lane, ripe.get(lane, []))


def is_settled(job: JobState) -> bool:
    """Whether a change in this job can no longer call for a decision."""
    if job.recorded is None:
        return not job.status.over and (job.call is not None or job.swept >= job.status.restarts - 1)
    return (
        job.status.over
        and job.status.restarts <= job.recorded.restarts
        and job.status.accounted <= job.recorded.accounted
    )


def _matters(state: RunState, job: JobState) -> bool:
    batch = job.submission.request.batch
    if batch is None or job.call is None:
        return bool(job.submission.lane.busy())
    return job.call in state.batches[batch].outstanding


def _is_ripe(state: RunState, job: JobState, plan: Plan, now: float, wait_for_steps: bool) -> bool:
    """Whether all that will ever be known of a job that is over is known."""
    if _died_with_its_driver(state, job) or (job.call is None and _left_by_choice(job)):
        return True
    if not job.inspected:
        plan.inspect.append(job)
        return False
    patience = 0 if state.manifest["scheduler"] == "local" else job.submission.lane.edition.fs_timeout
    if job.status.state == UNKNOWN and not job.status.accounted:
        return now > job.over_at + (job.status.forgotten_for or 0) + patience
    # A step's row may be all that tells running out of memory from any other SIGKILL.
    unexplained = job.status.state == "FAILED" and not job.status.accounted
    if unexplained and wait_for_steps and now < job.over_at + _STEP_ROWS_SECONDS:
        return False
    owed = owes_a_record(job.status) or RAISED_LINE in (job.log_tail or "")
    return not owed or job.closed() or now > job.over_at + patience


def _died_with_its_driver(state: RunState, job: JobState) -> bool:
    return state.manifest["scheduler"] == "local" and job.status.state == UNKNOWN


def _left_by_choice(job: JobState) -> bool:
    return job.closed() and not job.last_start()[0].broken


def _fault(job: JobState, *, began: bool = False) -> Fault:
    workers = job.last_start()
    began = began or any(worker.batch for worker in workers)
    broken = next(filter(None, (worker.broken for worker in workers)), "")
    cause, words = diagnose(job.status, job.log_tail, began=began, broken=broken)
    return Fault(cause, f"job {job.id} {words}", job.number, job.log_tail or "")


def _judge_own_job(state: RunState, plan: Plan, job: JobState, index: int) -> None:
    assert job.submission.request.batch is not None
    batch, call = state.batches[job.submission.request.batch], Ranges.of([index])
    attempt = batch.request.attempt + job.status.restarts + 1
    if _died_with_its_driver(state, job):
        plan.events.append(Ended(job.number, job.status))
        return plan.request(batch, call, attempt=attempt - (not job.workers))
    fault, last = _fault(job), job.last_start()
    wants_more = any(worker.continued is not None for worker in last)
    paused = wants_more and job.status.state == "COMPLETED"
    plan.events.append(Ended(job.number, job.status, None if paused else fault))
    if paused or (wants_more and fault.cause in (Cause.TIME_LIMIT, Cause.PREEMPTED)):
        counted = job.counted_starts()
        if fault.cause is Cause.TIME_LIMIT:
            counted.add(last[0].restart)
        continues = batch.request.continues + len(counted)
        if continues <= batch.lane.edition.max_continues:
            return plan.request(batch, call, attempt=attempt, continues=continues)
    return retry_or_fail(state, plan, batch, call, fault, attempt=attempt)


def retry_or_fail(state: RunState, plan: Plan, batch: Batch, calls: Ranges, fault: Fault, **changes: Any) -> None:
    assert fault.job is not None
    resources = retries.resources_for_retry(batch, fault.cause, state.jobs[fault.job].status)
    if resources is None:
        plan.events.append(Failed(batch.id, calls, fault))
    else:
        changes = {"attempt": batch.request.attempt + 1, "reason": str(fault.cause)} | changes
        plan.request(batch, calls, resources, retries=batch.request.retries + 1, **changes)


def dead_starts(jobs: Iterable[JobState], ripe: Iterable[JobState] = ()) -> dict[str, int]:
    """For each job, the last of its starts that can write no more."""
    dead, ripe = {}, set(ripe)
    for job in jobs:
        status = job.status
        if status.over and (job.recorded or job in ripe):
            dead[job.id] = sys.maxsize if status.forgotten else status.restarts
        elif status.restarts and status.state != "COMPLETING":
            dead[job.id] = status.restarts - 1
    return dead


def _judge_workers(state: RunState, plan: Plan, lane: Lane, ripe: list[JobState]) -> None:
    """Fence what dead workers held; blame the calls that they were in; send the rest out again."""
    if ripe and _sweep(plan, lane, ripe):
        return
    blamed: dict[JobState, int | None] = {}
    for batch in lane.busy():
        for first, holder in batch.fenced.items():
            if not (calls := batch.outstanding.within(*batch.bounds(first))):
                continue
            id, restart = claims.parse_start(holder) if holder else ("", 0)
            job = lane.jobs.get(id)
            if job in ripe and job and job.status.over and (job.status.forgotten or restart == job.status.restarts):
                index = _culprit(state, job, batch, first, calls)
                blamed.setdefault(job, None)
                if index is not None and blamed[job] is None:
                    blamed[job] = index
                    calls.remove(index, index + 1)
                    retry_or_fail(state, plan, batch, Ranges.of([index]), _fault(job, began=True))
            if calls:
                plan.request(batch, calls)
    for job in (job for job in ripe if job.status.over):
        if job.dismissed or _left_by_choice(job) or _died_with_its_driver(state, job):
            plan.events.append(Ended(job.number, job.status))
            continue
        worked = job in blamed or any(worker.batch for worker in job.workers)
        fault = _fault(job, began=worked)
        lost = fault.cause is Cause.CANCELLED_OUTSIDE or not worked
        if not lost and _is_hopeless(lane):
            words = f"{_HOPELESS_DEATHS} workers died before any call had ended; {fault.message}"
            fault, lost = replace(fault, message=words), True
        plan.events.append(Ended(job.number, job.status, fault, blamed.get(job), lost))


def _is_hopeless(lane: Lane) -> bool:
    """With too little memory, say, each of a million calls would otherwise cost a job."""
    if sum(job.cause is not None for job in lane.jobs.values()) < _HOPELESS_DEATHS:
        return False
    return not any(worker.calls_run for job in lane.jobs.values() for worker in job.workers)


def _sweep(plan: Plan, lane: Lane, ripe: list[JobState]) -> bool:
    """Ask for the fences that these jobs' deaths call for, if they are not up yet."""
    dead = dead_starts(lane.jobs.values(), ripe)
    # The last one out is checked too, so that a claim that was seen late cannot strand its slice.
    last_out = all(job.status.over for job in lane.jobs.values())
    unswept = {job: dead[job.id] for job in ripe if job.swept < dead.get(job.id, -1)}
    if not any(last_out or not _left_by_choice(job) or job.status.restarts for job in unswept):
        return False
    plan.swept |= unswept
    for batch in lane.busy():
        slices = set(batch.slices_with(batch.outstanding))
        # A slice that a journal shows to be claimed need not wait for the claim to be listed.
        plan.fences.append(Fence(batch, sorted(slices & batch.begun), dead, unclaimed_too=True))
        plan.fences.append(Fence(batch, sorted(slices - batch.begun), dead, unclaimed_too=False))
    return True


def _culprit(state: RunState, job: JobState, batch: Batch, first: int, calls: Ranges) -> int | None:
    """The call that a dead worker was in, if it is to answer for the death."""
    if job.dismissed or _died_with_its_driver(state, job):
        return None
    worker = next(iter(job.last_start()), None)
    if worker and worker.calls_run and _fault(job, began=True).cause is Cause.TIME_LIMIT:
        return None  # It may well fit in a job of its own.
    if worker and (worker.batch, worker.slice) == (batch, first) and (current := worker.current_call()):
        return current[1] if current[1] in calls else None
    return calls.edges[0]
