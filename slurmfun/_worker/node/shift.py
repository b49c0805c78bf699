"""A node's work for one run: the calls that it has claimed, and its journal. Only an executor's node has several."""

from __future__ import annotations

import math
import time
from collections import Counter
from heapq import heappop, heappush
from typing import NamedTuple

from slurmfun._format import arguments, journal
from slurmfun._format.ranges import Ranges
from slurmfun._worker.post import Post, Task
from slurmfun._worker.recorder import Recorder
from slurmfun._worker.slices import Claimer, Slice

_SLOW_SECONDS = 0.1


class Work(NamedTuple):
    """Consecutive calls of a slice that the node has claimed. Those that come first in the run sort first."""

    start: int
    stop: int
    batch: int
    slice: Slice

    def between(self, start: int, stop: int) -> Work:
        return Work(start, stop, self.batch, self.slice)


class Shift:
    def __init__(self, post: Post, slots: int) -> None:
        self.post, self.claimer, self.recorder = post, Claimer(post), Recorder(post)
        self.recorder.note_start(slots=slots)
        self.recorder.keep_syncing()
        self._queue: list[Work] = []
        self._has_claimed = False
        self._claimed_at = 0.0
        self._continued: Counter[tuple[int, int]] = Counter()  # By batch and call, in this start.
        self._unwritten: list[bytes] = []
        self._has_outcomes = False
        self._position: tuple[int, int, int] | None = None  # The batch, the slice and the call that the journal is at.

    @property
    def has_work(self) -> bool:
        return bool(self._queue)

    def next_work(self, *, afresh: bool = False) -> Work | None:
        """The calls that are to run next. This claims more if there are none, and leaves out the cancelled ones."""
        while self._queue or self._claim(afresh=afresh):
            work = self._queue[0]
            if not (skipped := self.claimer.skips(work.batch).within(work.start, work.stop)):
                return work
            heappop(self._queue)
            for span in skipped.spans():
                self._give_back(work.between(span.start, span.stop))
            for span in (Ranges([work.start, work.stop]) - skipped).spans():
                self.put_back(work.between(span.start, span.stop))
        return None

    def take(self, most: int) -> Work:
        """The first few of the calls that are to run next."""
        work = heappop(self._queue)
        stop = min(work.stop, work.start + (most if self.post.assignment["max_continues"] is None else 1))
        self.put_back(work.between(stop, work.stop))
        return work.between(work.start, stop)

    def put_back(self, work: Work) -> None:
        if work.start < work.stop:
            heappush(self._queue, work)

    def task_for(self, work: Work, deadline: float) -> Task:
        plan, call, post = work.slice.plan, (work.batch, work.start), self.post
        attempt = work.slice.attempt + self._continued[call]
        continues = plan["continues"] + self.claimer.earlier.continues[call] + self._continued[call]
        place = post.layout.root, post.submission, work.batch
        return Task(*place, work.start, work.stop, attempt, continues, plan["inputs"], deadline)

    def continue_later(self, work: Work) -> None:
        """A call has raised `Continue`. If the node is stopping, the call stays in the queue for the next start."""
        if self.post.is_shared:
            self._continued[work.batch, work.start] += 1
            self.put_back(work)

    def give_back_at(self) -> float:
        """When the calls that wait here should go to other workers, so that no short one waits behind a long one."""
        return self._claimed_at + _SLOW_SECONDS if self._queue and self.post.assignment["gives_back"] else math.inf

    def give_back_all(self) -> None:
        while self._queue:
            self._give_back(heappop(self._queue))

    def is_at(self, work: Work) -> bool:
        return self._position == (work.batch, work.slice.first, work.start)

    def turn_to(self, work: Work, **running: object) -> None:
        """Say that the next records are of these calls. With `time`, the first has been running since then."""
        if running or not self.is_at(work):
            self.note(journal.BEGIN, work.slice.first, batch=work.batch, next=work.start, **running)
            self._position = work.batch, work.slice.first, work.start

    def add_outcomes(self, work: Work, records: bytes) -> None:
        """Add the records that end these calls."""
        self.turn_to(work)
        self._unwritten.append(records)
        self._position, self._has_outcomes = (work.batch, work.slice.first, work.stop), True

    def note(self, kind: int, index: int = 0, **fields: object) -> None:
        self._unwritten.append(journal.frame(kind, index, 0, 0, journal.note(fields)))

    def write(self) -> None:
        """All that the slots have handed over since the last time takes one write."""
        if self._unwritten:
            self.recorder.append(b"".join(self._unwritten))
            self._unwritten.clear()
        if self._has_outcomes:
            self.recorder.sync_soon()
            self._has_outcomes = False

    def close(self, usage: dict[str, float | None]) -> None:
        self.note(journal.EXIT, usage=usage, **{"leaves_work": True} if self._queue else {})
        self.write()
        self.recorder.close()

    def _claim(self, *, afresh: bool) -> bool:
        if self.post.is_shared:
            claimed = self.claimer.next_slice(afresh=afresh)
        else:
            claimed = None if self._has_claimed else self.claimer.own_call()
        self._has_claimed, self._claimed_at = True, time.monotonic()
        if claimed is None:
            return False
        if self.post.assignment["executor"]:
            arguments.refresh(self.post.layout)
        for span in claimed.calls.spans():
            self.put_back(Work(span.start, span.stop, claimed.batch, claimed))
        if self.post.assignment["slots"]:  # The calls may have to wait for a slot, and the journal must show the claim.
            self.turn_to(self._queue[0])
        return True

    def _give_back(self, work: Work) -> None:
        if self._position is None or self._position[:2] != (work.batch, work.slice.first):
            self.turn_to(work)
        self.note(journal.GIVEN_BACK, work.start, stop=work.stop)
        self._has_outcomes = True
