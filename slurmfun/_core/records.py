"""What the records in a journal do to a run's state."""

from __future__ import annotations

import json
import sys
from array import array
from dataclasses import replace
from typing import Any, NamedTuple

from slurmfun._core import retries
from slurmfun._core.model import Batch, Raised, Stored, Submission, Verdict, Worker
from slurmfun._core.state import FAILED, FINISHED, RunState
from slurmfun._format import claims, journal
from slurmfun._format.ranges import Ranges


class Summary(NamedTuple):
    """As `journal.scan` gives it."""

    kind: int
    first: int
    start: int
    stop: int
    log_offset: int
    seconds: bytes
    note: bytes


def add_worker(submission: Submission, name: str) -> Worker | None:
    """Start following a journal, unless it is a stray file."""
    job = submission.jobs.get(name.partition(".")[0])
    if job is None or not name.partition(".")[2].replace(".", "", 1).isdecimal():
        return None
    worker = Worker(job, name, claims.parse_start(name)[1], int(name.rpartition(".")[2]))
    submission.journals[name] = worker
    job.workers.append(worker)
    return worker


def when_raised(summaries: list[Summary]) -> float:
    """Reading ranks in this order puts a cause before the errors that it led to on the others."""
    times = (json.loads(summary.note)["time"] for summary in summaries if summary.kind == journal.RAISED)
    return next(times, 0)


def apply(state: RunState, worker: Worker, summaries: list[Summary]) -> None:
    for summary in summaries:
        note = json.loads(summary.note or "{}")
        match summary.kind:
            case journal.START:
                worker.size = note["size"]
            case journal.BEGIN:
                if note["batch"] >= len(state.batches) or not state.batches[note["batch"]].opened:
                    return  # The journal is ahead of what we have read of the ledger.
                worker.batch, worker.slice, worker.next_call = (
                    state.batches[note["batch"]],
                    summary.first,
                    note["next"],
                )
                worker.batch.begun.add(summary.first)
            case journal.BROKEN:
                worker.broken, worker.failed = note["text"], True
            case journal.EXIT:
                worker.usage, worker.closed = note["usage"], True
            case _:
                assert worker.batch
                _call_ended(state, worker, worker.batch, summary, note)
        worker.offset, worker.log_offset = summary.stop, summary.log_offset


def _call_ended(state: RunState, worker: Worker, batch: Batch, summary: Summary, note: dict[str, Any]) -> None:
    seconds = array("f", summary.seconds)
    calls = range(summary.first, summary.first + len(seconds))
    worker.next_call = calls.stop
    worker.seconds += sum(seconds)
    if summary.kind == journal.CONTINUE:
        worker.continued = note["counted"]
        return
    if summary.kind != journal.SKIPPED:
        worker.calls_run += len(calls)
    if summary.kind == journal.VALUE:
        _finish(state, batch, Stored(worker, summary.start, summary.stop, calls), seconds)
        return
    batch.passed.add(calls.start, calls.stop)
    if summary.kind == journal.RAISED:
        worker.failed = True
        name, where = sys.intern(note["types"][0].rpartition(".")[2]), sys.intern(note["where"])
        raised = Raised(worker, summary.start, summary.stop, batch, name, note["text"], where)
        _raise(state, calls, raised, note["types"], seconds[0])


def _finish(state: RunState, batch: Batch, stored: Stored, seconds: array[float]) -> None:
    worker, first = stored.worker, stored.calls.start
    if worker.size > 1:
        worker.value = stored
        ranks = [other.value for other in worker.job.workers if other.restart == worker.restart and other.value]
        if len(ranks) < worker.size:
            return
        ranks.sort(key=lambda value: value.worker.rank)
        stored = replace(ranks[0], ranks=tuple(ranks))
    for calls in state.unfinished(stored.calls):
        state.elapsed[calls.start : calls.stop] = seconds[calls.start - first : calls.stop - first]
        state.mark(calls, FINISHED, stored)
        finished = Ranges([calls.start, calls.stop])
        # A result that comes late may find its call already on the way again.
        if late := finished - state.release(batch, finished):
            for other in list(state.active.values()):
                state.call_off(other, state.release(other, late))


def _raise(state: RunState, calls: range, raised: Raised, types: list[str], seconds: float) -> None:
    index, batch, job = calls.start, raised.batch, raised.worker.job
    state.note_attempt(index, job)
    earlier = state.outcome(index)
    # The exception says more than the death of its job, which may have been seen first.
    explains = isinstance(earlier, Verdict) and earlier.fault.job == job.number and earlier.batch is batch
    if index not in batch.outstanding and not explains:
        return
    if not explains and retries.covers_exception(batch, types):
        batch.outstanding.remove(index, index + 1)
        batch.to_retry.add(index, index + 1)
        return
    state.release(batch, Ranges.of(calls))
    state.elapsed[index] = seconds
    state.mark(calls, FAILED, raised)
    state.note_failure(batch, index)
