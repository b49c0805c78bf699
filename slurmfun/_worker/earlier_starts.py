"""What a job had done before it was requeued, as its own journals tell."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from slurmfun._format import journal
from slurmfun._format.ranges import Ranges
from slurmfun._worker.post import Post

_Record = tuple[int, range, dict[str, Any]]  # Its kind, its calls and its note.


class EarlierStarts:
    def __init__(self, post: Post) -> None:
        self.slices: dict[tuple[int, int], None] = {}  # The batch and the first call of each that was begun.
        self.continues: Counter[tuple[int, int]] = Counter()  # By batch and call, those that count against the limit.
        self._ended: dict[int, Ranges] = {}
        for restart in range(post.restart):
            if post.is_shared:
                self._read(list(_records(post.journal(restart, post.rank))), [])
            else:
                first = list(_records(post.journal(restart, 0)))
                size = next((note["size"] for kind, _, note in first if kind == journal.START), 1)
                self._read(first, [list(_records(post.journal(restart, rank))) for rank in range(1, size)])

    def ended(self, batch: int) -> Ranges:
        """The calls of a batch that this job must not run again."""
        return self._ended.get(batch, Ranges())

    def _read(self, records: list[_Record], other_ranks: list[list[_Record]]) -> None:
        batch, ended = 0, Ranges()
        have_values = all(any(kind == journal.VALUE for kind, _, _ in rank) for rank in other_ranks)
        continued = set()
        for kind, calls, note in [*records, *(record for rank in other_ranks for record in rank)]:
            if kind == journal.BEGIN:
                batch = note["batch"]
                ended = self._ended.setdefault(batch, Ranges())
                self.slices[batch, calls.start] = None
            elif kind == journal.GIVEN_BACK:
                ended.add(calls.start, note["stop"])
            elif kind == journal.CONTINUE and note["counted"]:
                continued.add((batch, calls.start))
            elif kind == journal.VALUE:
                if have_values and (not other_ranks or any(each == journal.VALUE for each, _, _ in records)):
                    ended.add(calls.start, calls.stop)
            elif _is_failure(kind) and not other_ranks and "interrupted" not in note:
                ended.add(calls.start, calls.stop)
        self.continues.update(continued)
        # Among ranks the first failure counts, since it has caused the others.
        failures = [
            (note, calls) for rank in (records, *other_ranks) for kind, calls, note in rank if _is_failure(kind)
        ]
        if other_ranks and failures:
            note, calls = min(failures, key=lambda failure: failure[0]["time"])
            if "interrupted" not in note:
                ended.add(calls.start, calls.stop)


def _is_failure(kind: int) -> bool:
    return kind in (journal.RAISED, journal.STOPPED)


def _records(path: str) -> Iterator[_Record]:
    offset = 0
    while (found := journal.scan(path, offset)) and found[0]:
        for kind, first, _, _, _, seconds, note, _ in found[0]:
            yield kind, range(first, first + len(seconds) // 4), json.loads(note) if note else {}
        offset = found[0][-1][3]
