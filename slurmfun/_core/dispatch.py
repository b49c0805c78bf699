"""Which jobs to submit next, within the array size, the submit limits, `max_running` and `workers`."""

from __future__ import annotations

import sys
from itertools import islice

from slurmfun._core.model import Lane, Submission
from slurmfun._core.plan import Circumstances, Plan
from slurmfun._core.state import RunState
from slurmfun._format.events import Submitted, Throttled
from slurmfun._format.ranges import Ranges
from slurmfun._options import Resources

_SLICES_PER_WORKER = 32


def cut_slices(calls: Ranges, workers: int, chunksize: int | None) -> list[int]:
    """The first call of each slice.

    Nothing is known yet of how long calls take. Slices start small in case the longest calls come
    first, grow so that claiming costs little, and shrink again so that workers finish together.
    """
    total = len(calls)
    largest = max(1, total // (workers * _SLICES_PER_WORKER))
    firsts: list[int] = []
    position = offset = 0
    for span in calls.spans():
        while position < offset + len(span):
            firsts.append(span[position - offset])
            position += chunksize or max(1, min(largest, position // workers, (total - position) // (2 * workers)))
        offset += len(span)
    return firsts


def resources_for(state: RunState, lane: Lane) -> Resources:
    """A gate that one job has passed does not stop a retry: Slurm may even have forgotten the dependency."""
    started = {submission.lane for submission in state.submissions if submission.journals}
    passed = {(gate, other.resources.get(gate)) for other in started for gate in ("dependency", "begin", "hold")}
    return {"job_name": state.manifest["name"]} | dict(item for item in lane.resources.items() if item not in passed)


def unsent(state: RunState) -> int:
    """How many calls would not run if the driver left now."""
    served = {submission.lane for submission in state.live.values()}
    total = sum(len(submission.request.calls) for submission in state.unconfirmed.values())
    for batch in state.active.values():
        total += len(batch.to_retry)
        if not (batch.lane.packed and batch.opened and batch.lane in served):
            total += len(batch.outstanding - batch.sent)
    return total


def submit_next(state: RunState, plan: Plan, at: Circumstances) -> None:
    """At most one submission: its answer may change what the next should be."""
    room = min(state.pace.room(state.queued, at.now), sys.maxsize if at.array_limit is None else at.array_limit or 1)
    batches = [batch for batch in state.active.values() if batch.opened]
    waiting = [(batch, batch.outstanding - batch.sent) for batch in batches if not batch.lane.packed]
    waiting = [(batch, calls) for batch, calls in waiting if calls]
    cap = state.edition.max_running
    free = sys.maxsize if cap is None else cap - sum(map(_running_share, state.live.values()))

    def submit(lane: Lane, batch: int | None, calls: Ranges, tasks: int, throttle: int | None) -> None:
        plan.events.append(Submitted(lane.id, batch, calls, tasks, throttle, at.array_limit != 0, at.date))

    if room > 0 and free > 0:
        # Newest first: a retry with more memory takes the place of the worker that died.
        for lane in sorted({batch.lane for batch in batches if batch.lane.packed}, key=lambda lane: -lane.id):
            if (wanted := _workers_wanted(state, lane)) > 0:
                return submit(lane, None, Ranges(), min(wanted, room, free), None)
        for batch, calls in waiting:
            part, total = calls.first(room), sum(len(calls) for _, calls in waiting)
            # Each part gets its share of the cap now, so that all of them go on without a driver.
            share = free if state.pace.limited else max(1, free * len(part) // total)
            return submit(batch.lane, batch.id, part, len(part), None if cap is None else min(share, len(part)))
    for submission in state.live.values():
        if submission.throttle and (more := min(free, submission.unjudged - submission.throttle)) > 0:
            plan.events.append(Throttled(submission.id, submission.throttle + more))
            free -= more
    return None


def _running_share(submission: Submission) -> int:
    return min(submission.throttle or sys.maxsize, submission.unjudged)


def _workers_wanted(state: RunState, lane: Lane) -> int:
    workers = lane.edition.workers or 0
    peers = [job for job in state.live_jobs() if job.submission.lane.edition is lane.edition]
    own = [job for job in peers if job.submission.lane is lane and not job.dismissed]
    unclaimed = (
        first for batch in lane.busy() for first in batch.slices_with(batch.outstanding) if first not in batch.begun
    )
    idle = sum(job.current_call() is None for job in own)
    needed = len(list(islice(unclaimed, workers))) - idle
    return min(workers - len(peers), max(min(workers - len(own), needed) - lane.lost, bool(lane.busy()) and not own))
