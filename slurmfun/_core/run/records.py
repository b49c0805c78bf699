"""What the records in a journal mean."""

import json
import sys
from array import array
from collections.abc import Iterable
from typing import Any

from slurmfun._core.run.model import Batch, Interruption, Journal, Submission
from slurmfun._core.run.outcomes import Raised, Returned
from slurmfun._format import journal as kinds
from slurmfun._format.events import Location, Record


def new_journal(submission: Submission, name: str) -> Journal | None:
    """The journal with this file name, or None if the file is a stray one."""
    id, _, numbers = name.partition(".")
    restart, _, rank = numbers.partition(".")
    if id in submission.jobs and restart.isdecimal() and rank.isdecimal():
        return Journal(submission.jobs[id], name, int(restart), int(rank))
    return None


def when_raised(records: Iterable[Record]) -> float:
    """Taking ranks in this order puts a cause before the errors that it led to on the other ranks."""
    return next((json.loads(record.note)["time"] for record in records if record.kind == kinds.RAISED), 0)


def follow(journal: Journal, record: Record, note: dict[str, Any], batches: list[Batch]) -> bool:
    """Move on by one record. False if it names a batch that is not in what has been read of the ledger."""
    match record.kind:
        case kinds.START:
            journal.ranks, journal.node = note["size"], note.get("node", "")
        case kinds.BEGIN:
            if note["batch"] >= len(batches) or not batches[note["batch"]].opened:
                return False
            journal.batch, journal.slice, journal.next_call = batches[note["batch"]], record.first, note["next"]
            journal.batch.begun.add(record.first)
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
            journal.usage, journal.closed = note["usage"], True
        case kinds.RAISED if "interrupted" in note:
            journal.interruption = Interruption(
                record.first, _raised(journal, record, note), note["types"], note["time"]
            )
            journal.next_call, journal.failed = record.first, True
        case _:
            _pass_calls(journal, record, counted=note.get("counted", False))
    journal.offset = record.stop
    if not journal.interruption:  # Otherwise the job is judged as if it had died in the call, by the call's output.
        journal.log_offset = record.log_offset
    return True


def _pass_calls(journal: Journal, record: Record, *, counted: bool) -> None:
    assert journal.batch
    # Another driver may have grouped the values differently, so the first of these may have been counted.
    seconds = array("f", record.seconds)[max(0, journal.next_call - record.first) :]
    journal.next_call = record.first + len(record.seconds) // 4
    journal.seconds += sum(seconds)
    if journal.batch.pool.is_open:
        journal.longest = max(journal.longest, max(seconds, default=0))
    if record.kind in (kinds.VALUE, kinds.RAISED):
        journal.calls_run += len(seconds)
        journal.batch.pool.deaths_in_a_row = 0
    if record.kind == kinds.VALUE:
        journal.value = Location(journal.path, record.start, record.stop)
    elif record.kind == kinds.CONTINUE:
        journal.continued, journal.counted = True, counted
    else:
        journal.batch.raised_or_skipped.add(record.first, journal.next_call)
        journal.failed |= record.kind == kinds.RAISED


def outcome_of(journal: Journal, record: Record, note: dict[str, Any]) -> Returned | Raised | None:
    """How the calls of a record that has been followed have ended, if they have."""
    if journal.batch is None or record.kind not in (kinds.VALUE, kinds.RAISED):
        return None
    if record.kind == kinds.RAISED:
        # When one rank is interrupted, the others soon raise too, and that is no more their own doing.
        peers = _ranks_beside(journal)
        is_interrupted = any(each.interruption and each.interruption.time <= note["time"] for each in peers)
        return None if is_interrupted else _raised(journal, record, note)
    batch, job, location = journal.batch.id, journal.job.number, Location(journal.path, record.start, record.stop)
    ranks: tuple[Location, ...] = (location,)
    if journal.ranks > 1:
        ranks = tuple(peer.value for peer in _ranks_beside(journal) if peer.value)
        if len(ranks) < journal.ranks:
            return None
    return Returned(batch, job, range(record.first, record.first + len(record.seconds) // 4), record.seconds, ranks)


def _ranks_beside(journal: Journal) -> list[Journal]:
    """The journals of the same start, its own among them, in the order of their ranks."""
    return sorted(
        (each for each in journal.job.journals if each.restart == journal.restart), key=lambda each: each.rank
    )


def _raised(journal: Journal, record: Record, note: dict[str, Any]) -> Raised:
    assert journal.batch
    name, where = sys.intern(note["types"][0].rpartition(".")[2]), sys.intern(note["where"])
    seconds, location = array("f", record.seconds)[0], Location(journal.path, record.start, record.stop)
    return Raised(journal.batch.id, journal.job.number, seconds, (location,), name, note["text"], where)
