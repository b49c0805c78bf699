"""What the records in a journal mean."""

import json
import sys
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import Any

from slurmfun._core.run import diagnosis
from slurmfun._core.run.model import Batch, Interruption, Journal, Running, Submission
from slurmfun._core.run.outcomes import Raised, Returned, Stop
from slurmfun._format import journal as kinds
from slurmfun._format.events import Cause, Failure, Location, Record

_FAILURES = (kinds.RAISED, kinds.STOPPED)


def new_journal(submission: Submission, name: str) -> Journal | None:
    """The journal with this file name, or None if the file is a stray one."""
    id, _, numbers = name.partition(".")
    restart, _, rank = numbers.partition(".")
    if id in submission.jobs and restart.isdecimal() and rank.isdecimal():
        return Journal(submission.jobs[id], name, int(restart), int(rank))
    return None


def when_raised(records: Iterable[Record]) -> float:
    """Taking ranks in this order puts a cause before the errors that it led to on the other ranks."""
    return next((json.loads(record.note)["time"] for record in records if record.kind in _FAILURES), 0)


def follow(journal: Journal, record: Record, note: dict[str, Any], batches: list[Batch]) -> bool:
    """Move on by one record. False if it names a batch that is not in what has been read of the ledger."""
    match record.kind:
        case kinds.START:
            journal.ranks, journal.node = note["size"], note.get("node", "")
            journal.slots, journal.cpus = note.get("slots", 0), note.get("cpus", 0)
            journal.log_offset, journal.began = record.log_offset, note.get("time", 0)
        case kinds.BEGIN:
            if note["batch"] >= len(batches) or not batches[note["batch"]].opened:
                return False
            journal.batch, journal.slice, journal.next_call = batches[note["batch"]], record.first, note["next"]
            journal.batch.begun.add(record.first)
            if "time" in note:
                _note_running(journal, journal.batch, note)
        case kinds.BROKEN:
            journal.load_error, journal.failed = (
                note.get("words") or f"could not load the function: {note['text']}",
                True,
            )
        case kinds.REPORTING | kinds.WARNING:
            journal.offset = record.stop
            return True  # It comes in the middle of a call, whose output began earlier.
        case kinds.GIVEN_BACK:
            assert journal.batch
            journal.batch.given_back.add(record.first, note["stop"])
            journal.batch.raised_or_skipped.add(record.first, note["stop"])
            journal.offset = record.stop
            return True  # So does this.
        case kinds.EXIT:
            journal.usage, journal.closed, journal.leaves_work = note["usage"], True, "leaves_work" in note
        case kinds.RAISED if "interrupted" in note:
            journal.interruption = Interruption(
                record.first, _raised(journal, record, note), note["types"], note["time"]
            )
            journal.next_call, journal.failed = record.first, True
        case _:
            _pass_calls(journal, record, counted=note.get("counted", False))
    journal.offset = record.stop
    # An interrupted job is judged as if it had died in the call, by the call's output. A slot's records have no offset.
    if not (journal.interruption or journal.slots):
        journal.log_offset = record.log_offset
    return True


def _note_running(journal: Journal, batch: Batch, note: dict[str, Any]) -> None:
    index, earlier = note["next"], journal.running.get(note["next"])
    is_first = earlier.is_first if earlier else not journal.has_ended_a_call()
    journal.running[index] = Running(
        batch, journal.slice, note["time"], note.get("memory", 0), is_first, "is_fatal" in note
    )


def _pass_calls(journal: Journal, record: Record, *, counted: bool) -> None:
    assert journal.batch
    # Another driver may have grouped the values differently, so the first of these may have been counted.
    seconds = array("f", record.seconds)[max(0, journal.next_call - record.first) :]
    journal.next_call = record.first + len(record.seconds) // 4
    passed = range(record.first, journal.next_call)
    for index in [*passed] if len(passed) < len(journal.running) else [*filter(passed.__contains__, journal.running)]:
        journal.running.pop(index, None)
    journal.seconds += sum(seconds)
    if journal.batch.pool.is_open:
        journal.longest = max(journal.longest, max(seconds, default=0))
    if record.kind in (kinds.VALUE, kinds.RAISED):
        journal.calls_run += len(seconds)
        journal.batch.pool.deaths_in_a_row = 0
    journal.calls_stopped += record.kind == kinds.STOPPED
    if record.kind == kinds.VALUE:
        journal.value = Location(journal.path, record.start, record.stop)
        if journal.slots and record.peaks:
            journal.peak = max(journal.peak, max(memoryview(record.peaks).cast("I")) << 10)
    elif record.kind == kinds.CONTINUE:
        journal.continued[call := (journal.batch.id, record.first)] += 1
        journal.counted += Counter({call: counted})
    else:
        journal.batch.raised_or_skipped.add(record.first, journal.next_call)
        journal.failed |= record.kind in _FAILURES


def outcome_of(journal: Journal, record: Record, note: dict[str, Any]) -> Returned | Raised | Stop | None:
    """How the calls of a record that has been followed have ended, if they have."""
    if record.kind == kinds.STOPPED:
        return _stop(journal, record, note)
    if journal.batch is None or record.kind not in (kinds.VALUE, kinds.RAISED):
        return None
    if record.kind == kinds.RAISED:
        # When one rank is interrupted, the others soon raise too, and that is no more their own doing.
        peers = _ranks_beside(journal)
        is_interrupted = any(each.interruption and each.interruption.time <= note["time"] for each in peers)
        return None if is_interrupted else _raised(journal, record, note)
    batch, job, location = journal.batch.id, journal.job.number, Location(journal.path, record.start, record.stop)
    ranks: tuple[Location, ...] = (location,)
    if journal.ranks > 1 and journal.job.call is not None:
        ranks = tuple(peer.value for peer in _ranks_beside(journal) if peer.value)
        if len(ranks) < journal.ranks:
            return None
    calls = range(record.first, record.first + len(record.seconds) // 4)
    return Returned(batch, job, calls, record.seconds, ranks, peaks=record.peaks if journal.slots else b"")


def _ranks_beside(journal: Journal) -> list[Journal]:
    """The journals of the same start, its own among them, in the order of their ranks."""
    return sorted(
        (each for each in journal.job.journals if each.restart == journal.restart), key=lambda each: each.rank
    )


def _stop(journal: Journal, record: Record, note: dict[str, Any]) -> Stop:
    cause, job = Cause(note["cause"]), journal.job
    message = f"{diagnosis.why_stopped(cause, note)}, in {diagnosis.job_on(job.id, journal.node)}"
    return Stop(Failure(cause, message, job.number, note["log_tail"]), array("f", record.seconds)[0], record.peaks)


def _raised(journal: Journal, record: Record, note: dict[str, Any]) -> Raised:
    assert journal.batch
    name, where = sys.intern(note["types"][0].rpartition(".")[2]), sys.intern(note["where"])
    seconds, location = array("f", record.seconds)[0], Location(journal.path, record.start, record.stop)
    peaks = record.peaks if journal.slots else b""
    return Raised(journal.batch.id, journal.job.number, seconds, (location,), name, note["text"], where, peaks)
