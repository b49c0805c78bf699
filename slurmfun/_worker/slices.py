"""Finding and claiming the next piece of work."""

import contextlib
import json
import os
import sys
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import islice
from typing import NamedTuple

from slurmfun._format import archive, claims, inbox, journal, nfs
from slurmfun._format.layout import Assignment, BatchFile, Layout
from slurmfun._format.ranges import Ranges

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.65  # A look takes three system calls, so there are under five a second.
# A look for cancelled calls takes one system call, and making NFS look properly takes two. That is one a second in all.
CHECK_SKIPS_EVERY, _REFRESH_SKIPS_EVERY = 1.5, 6.0


class Slice(NamedTuple):
    """Calls that this worker has claimed."""

    batch: int
    first: int
    calls: Ranges
    skips: Ranges  # The calls of the batch that were no longer wanted when the slice was claimed.
    attempt: int
    continues: int
    inputs: dict[str, str] | None


class Claimer:
    def __init__(self, layout: Layout, submission: int, assignment: Assignment, job: str, restart: int) -> None:
        self._layout, self._submission, self._assignment = layout, submission, assignment
        self._pool, self._job, self._restart = assignment["lane"], job, restart
        self._batches: dict[int, BatchFile] = {}
        self._seen = Ranges()  # The batches that it has heard of.
        self._messages = 0  # How many it has read of the pool's inbox.
        self._expects_more = True
        self._is_retired = False
        self.has_ended = False  # Whether its executor has said that this run has no more calls for it.
        self._recorded = Ranges()
        self._continues = 0
        self._interrupted: tuple[int, int] | None = None  # The batch and the slice of this job's previous start.
        self._refresh_skips_at = time.monotonic() + _REFRESH_SKIPS_EVERY

    def __iter__(self) -> Iterator[Slice]:
        if self._restart:
            self._read_earlier_starts()
        for batch, first in self._candidates():
            if claimed := self._claim(batch, first):
                yield claimed

    def skips(self, batch: int) -> Ranges:
        """The calls of a batch that are no longer wanted. Their file exists only once there are some."""
        path = self._layout.skips(self._pool, batch)
        if time.monotonic() >= self._refresh_skips_at:
            nfs.forget_missing(path)
            self._refresh_skips_at = time.monotonic() + _REFRESH_SKIPS_EVERY
        try:
            with open(path, "rb") as file:
                return Ranges(json.load(file))
        except OSError:  # The file may be missing, or just being replaced. The driver also uses scancel.
            return Ranges()

    def skip_all(self, batch: int) -> None:
        """Tell the batch's other jobs not to begin their calls. The driver cancels those when it sees why."""
        draft = f"{self._layout.pool(self._pool)}/.{self._job}"
        with contextlib.suppress(OSError):
            with open(draft, "w") as file:
                json.dump([0, sys.maxsize], file)
            os.replace(draft, self._layout.skips(self._pool, batch))

    def _candidates(self) -> Iterator[tuple[int, int]]:
        if (batch := self._assignment["batch"]) is not None:
            task = int(self._job.partition("_")[2] or 0)
            yield batch, next(islice(Ranges(self._assignment["calls"]), task, None))
            return
        if self._interrupted:
            yield self._interrupted
        # The earliest calls come first, even if they have moved to a later batch.
        queue: list[tuple[int, int, Iterator[int]]] = []
        fresh = self._new(self._list_batches()) + self._read_inbox()
        while not self._is_retired and (fresh or queue or (fresh := self._look_for_more())):
            for batch in fresh:
                self._queue_next(queue, batch, self._unclaimed(batch))
            if queue:
                first, batch, rest = heappop(queue)
                yield batch, first
                self._queue_next(queue, batch, rest)
            fresh = self._read_inbox()

    def _queue_next(self, queue: list[tuple[int, int, Iterator[int]]], batch: int, firsts: Iterator[int]) -> None:
        if (first := next(firsts, None)) is not None:
            heappush(queue, (first, batch, firsts))
        else:
            self._batches.pop(batch, None)

    def _look_for_more(self) -> list[int]:
        """If more calls are to come, look for them often at first and then less, until it has been idle too long."""
        if not self._assignment["has_inbox"]:
            return self._new(self._list_batches())
        began = time.monotonic()
        while self._expects_more and not (self.has_ended or self._is_retired):
            if (idle := time.monotonic() - began) >= self._assignment["idle"]:
                nfs.refresh(self._layout.inbox(self._pool))
                return self._read_inbox()
            time.sleep(min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, idle / 5)))
            if fresh := self._read_inbox():
                return fresh
        return []

    def _read_inbox(self) -> list[int]:
        """The batches that it announces."""
        messages = inbox.read(self._layout.inbox(self._pool), self._messages) if self._assignment["has_inbox"] else []
        self._messages += len(messages)
        self.has_ended |= (inbox.END, "") in messages
        self._is_retired |= (inbox.RETIRE, self._job) in messages
        return self._new({int(about) for kind, about in messages if kind == inbox.BATCH})

    def _new(self, batches: set[int]) -> list[int]:
        new = sorted(batch for batch in batches if batch >= self._assignment["first_batch"] and batch not in self._seen)
        for batch in new:
            self._seen.add(batch, batch + 1)
        return new

    def _list_batches(self) -> set[int]:
        names = os.listdir(self._layout.pool(self._pool))
        return {int(name.removesuffix(".json")) for name in names if name.endswith(".json")}

    def _unclaimed(self, batch: int) -> Iterator[int]:
        try:
            plan = self._batch(batch)
        except FileNotFoundError:  # All of its calls were cancelled at once.
            return
        directory, slices, self._expects_more = self._layout.claims(batch), plan["slices"], not plan["is_last"]

        def is_free(first: int) -> bool:
            return not os.path.lexists(f"{directory}/{first}.0")

        # Slices are taken in order, so bisection passes those of a thousand other workers cheaply.
        position = 0
        while (position := bisect_left(slices, True, position, key=is_free)) < len(slices):
            yield slices[position]
            position += 1
        # A fence may have broken the order.
        taken = set(os.listdir(directory))
        yield from (first for first in slices if f"{first}.0" not in taken)

    def _batch(self, batch: int) -> BatchFile:
        if batch not in self._batches:
            with archive.open_file(self._layout.batch(self._pool, batch)) as file:
                self._batches[batch] = json.load(file)
        return self._batches[batch]

    def _claim(self, batch: int, first: int) -> Slice | None:
        plan = self._batch(batch)
        following = bisect_right(plan["slices"], first)
        if not plan["slices"]:
            stop = first + 1
        else:
            stop = plan["slices"][following] if following < len(plan["slices"]) else sys.maxsize
        calls = Ranges(plan["calls"]).within(first, stop)
        if (batch, first) == self._interrupted:
            calls -= self._recorded
        skips = self.skips(batch)
        if not calls - skips:
            return None
        # Once claims have been folded, the slices that this job has finished look as free as any other.
        may_resume = self._assignment["batch"] is not None or (batch, first) == self._interrupted
        earlier = claims.take(
            self._layout.claims(batch),
            first,
            claims.start_name(self._job, self._restart),
            lambda job, restart: may_resume and job == self._job and restart < self._restart,
        )
        if earlier is None:
            return None
        attempt, continues = plan["attempt"] + len(earlier), plan["continues"] + self._continues
        return Slice(batch, first, calls, skips, attempt, continues, plan["inputs"])

    def _read_earlier_starts(self) -> None:
        """After a requeue, learn which slice this job was in, and what of it is already stored."""
        for restart in range(self._restart):
            notes = list(self._summaries(restart, rank=0))
            size = next((json.loads(note)["size"] for kind, _, note in notes if kind == journal.START), 1)
            ranks = [notes, *(list(self._summaries(restart, rank)) for rank in range(1, size))]
            for kind, calls, note in notes:
                if kind == journal.BEGIN:
                    begun = json.loads(note)["batch"], calls.start
                    if begun != self._interrupted:
                        self._interrupted, self._recorded = begun, Ranges()
                if kind == journal.GIVEN_BACK:
                    self._recorded.add(calls.start, json.loads(note)["stop"])
                returned = kind == journal.VALUE and all(_has(rank, journal.VALUE) for rank in ranks[1:])
                if returned or (kind == journal.RAISED and size == 1 and "interrupted" not in json.loads(note)):
                    self._recorded.add(calls.start, calls.stop)
            others = [entry for rank in ranks[1:] for entry in rank]
            # Among ranks the first exception counts, since it has caused the others.
            raised = [(json.loads(note), calls) for kind, calls, note in notes + others if kind == journal.RAISED]
            if size > 1 and raised:
                first, calls = min(raised, key=lambda each: each[0]["time"])
                if "interrupted" not in first:
                    self._recorded.add(calls.start, calls.stop)
            self._continues += any(
                kind == journal.CONTINUE and json.loads(note)["counted"] for kind, _, note in notes + others
            )

    def _summaries(self, restart: int, rank: int) -> Iterator[tuple[int, range, bytes]]:
        path, offset = self._layout.journal(self._submission, self._job, restart, rank), 0
        while (found := journal.scan(path, offset)) and found[0]:
            for kind, first, _, _, _, seconds, note in found[0]:
                yield kind, range(first, first + len(seconds) // 4), note
            offset = found[0][-1][3]


def _has(summaries: list[tuple[int, range, bytes]], kind: int) -> bool:
    return any(summary[0] == kind for summary in summaries)
