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

from slurmfun._format import archive, claims, inbox, nfs
from slurmfun._format.layout import BatchFile
from slurmfun._format.ranges import Ranges
from slurmfun._worker.earlier_starts import EarlierStarts
from slurmfun._worker.post import Post

# A look for cancelled calls takes one system call, and making NFS look properly takes two. That is one a second in all.
CHECK_SKIPS_EVERY, _REFRESH_SKIPS_EVERY = 1.5, 6.0


class Slice(NamedTuple):
    """Calls that this worker has claimed."""

    batch: int
    first: int
    calls: Ranges
    attempt: int
    plan: BatchFile


class Claimer:
    def __init__(self, post: Post) -> None:
        self._post, self._layout, self._assignment = post, post.layout, post.assignment
        self._pool = post.assignment["lane"]
        self._batches: dict[int, BatchFile] = {}
        self._seen = Ranges()  # The batches that it has heard of.
        self._queue: list[tuple[int, int, Iterator[int]]] = []  # For each batch its next free slice, and the others.
        self._messages = 0  # How many it has read of the pool's inbox.
        self._has_listed = self._is_retired = False
        self._has_more_to_come = True
        self.has_ended = False  # Whether its executor has said that this run has no more calls for it.
        self.earlier = EarlierStarts(post)
        self._to_resume = list(self.earlier.slices)
        self._skips: dict[int, tuple[Ranges, float]] = {}  # For each batch, with when to look again.
        self._refresh_skips_at = time.monotonic() + _REFRESH_SKIPS_EVERY

    @property
    def expects_more(self) -> bool:
        """Whether more calls may yet be announced to this worker."""
        return self._assignment["has_inbox"] and self._has_more_to_come and not (self.has_ended or self._is_retired)

    def own_call(self) -> Slice | None:
        """In a job that has a call to itself, that call, unless it is no longer wanted or is another's."""
        batch, task = self._assignment["batch"], int(self._post.job.partition("_")[2] or 0)
        assert batch is not None
        return self._claim(batch, next(islice(Ranges(self._assignment["calls"]), task, None)))

    def next_slice(self, *, afresh: bool = False) -> Slice | None:
        """In a job that shares the calls, the next slice that is free now. `afresh` gets past the caches of NFS."""
        if afresh:
            nfs.refresh(self._layout.inbox(self._pool))
        while self._to_resume:
            if claimed := self._claim(*self._to_resume.pop(0)):
                return claimed
        while self._find_batches():
            # The earliest calls come first, even if they have moved to a later batch.
            first, batch, rest = heappop(self._queue)
            claimed = self._claim(batch, first)
            self._queue_next(batch, rest)
            if claimed:
                return claimed
        return None

    def skips(self, batch: int) -> Ranges:
        """The calls of a batch that are no longer wanted, as of a moment ago."""
        now = time.monotonic()
        if batch not in self._skips or now >= self._skips[batch][1]:
            self._skips = {each: known for each, known in self._skips.items() if now < known[1]}
            self._skips[batch] = self._read_skips(batch), now + CHECK_SKIPS_EVERY
        return self._skips[batch][0]

    def skip_all(self, batch: int) -> None:
        """Tell the batch's other jobs not to begin their calls. The driver cancels those when it sees why."""
        draft = f"{self._layout.pool(self._pool)}/.{self._post.job}"
        with contextlib.suppress(OSError):
            with open(draft, "w") as file:
                json.dump([0, sys.maxsize], file)
            os.replace(draft, self._layout.skips(self._pool, batch))

    def _read_skips(self, batch: int) -> Ranges:
        """Their file exists only once there are some."""
        path = self._layout.skips(self._pool, batch)
        if time.monotonic() >= self._refresh_skips_at:
            nfs.forget_missing(path)
            self._refresh_skips_at = time.monotonic() + _REFRESH_SKIPS_EVERY
        try:
            with open(path, "rb") as file:
                return Ranges(json.load(file))
        except OSError:  # The file may be missing, or just being replaced. The driver also uses scancel.
            return Ranges()

    def _find_batches(self) -> bool:
        """Add new batches to the queue, and say whether that has a slice to try."""
        has_inbox = self._assignment["has_inbox"]
        must_list = not self._has_listed or not (has_inbox or self._queue)
        found = (self._list_batches() if must_list else set()) | (self._read_inbox() if has_inbox else set())
        self._has_listed = True
        for batch in sorted(found):
            if batch >= self._assignment["first_batch"] and batch not in self._seen:
                self._seen.add(batch, batch + 1)
                self._queue_next(batch, self._unclaimed(batch))
        return bool(self._queue) and not self._is_retired

    def _queue_next(self, batch: int, firsts: Iterator[int]) -> None:
        if (first := next(firsts, None)) is not None:
            heappush(self._queue, (first, batch, firsts))
        else:
            self._batches.pop(batch, None)

    def _read_inbox(self) -> set[int]:
        """The batches that it announces."""
        messages = inbox.read(self._layout.inbox(self._pool), self._messages)
        self._messages += len(messages)
        self.has_ended |= (inbox.END, "") in messages
        self._is_retired |= (inbox.RETIRE, self._post.job) in messages
        return {int(about) for kind, about in messages if kind == inbox.BATCH}

    def _list_batches(self) -> set[int]:
        names = os.listdir(self._layout.pool(self._pool))
        return {int(name.removesuffix(".json")) for name in names if name.endswith(".json")}

    def _unclaimed(self, batch: int) -> Iterator[int]:
        try:
            plan = self._batch(batch)
        except FileNotFoundError:  # All of its calls were cancelled at once.
            return
        directory, slices, self._has_more_to_come = self._layout.claims(batch), plan["slices"], not plan["is_last"]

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
        post, plan = self._post, self._batch(batch)
        following = bisect_right(plan["slices"], first)
        if not plan["slices"]:
            stop = first + 1
        else:
            stop = plan["slices"][following] if following < len(plan["slices"]) else sys.maxsize
        calls = Ranges(plan["calls"]).within(first, stop) - self.earlier.ended(batch)
        self._skips.pop(batch, None)
        if not calls - self.skips(batch):
            return None
        # Once claims have been folded, the slices that this job has finished look as free as any other.
        may_resume = not post.is_shared or (batch, first) in self.earlier.slices
        earlier = claims.take(
            self._layout.claims(batch),
            first,
            post.claim_name,
            lambda job, restart: may_resume and job == post.job and restart < post.restart,
        )
        return None if earlier is None else Slice(batch, first, calls, plan["attempt"] + len(earlier), plan)
