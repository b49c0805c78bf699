"""How calls end, and a map from calls to their outcomes that costs little when neighbours end alike."""

from __future__ import annotations

import enum
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from slurmfun._core.causes import CAUSES
from slurmfun._errors import JobCancelledError
from slurmfun._format.events import Failure, Location, Origin
from slurmfun._format.ranges import Ranges


class State(enum.StrEnum):
    """The state of a call, a job or a run."""

    __module__ = "slurmfun"

    queued = "queued"
    running = "running"
    finished = "finished"
    failed = "failed"
    cancelled = "cancelled"
    unknown = "unknown"


@dataclass(frozen=True, slots=True)
class Returned:
    """Consecutive calls have returned, and their values lie together in a journal, or in a copy from another run's."""

    batch: int
    job: int | None  # None if they were reused.
    calls: range
    seconds: bytes  # A float32 for each call.
    locations: tuple[Location, ...]  # There is one for each rank. The first has the calls' results.
    origin: Origin | None = None
    first_number: int | None = None  # The call that the first record names, if they were reused.
    peaks: bytes = b""  # As in `Record`.
    state = State.finished

    @property
    def numbers_in_records(self) -> range:
        return (
            self.calls if self.first_number is None else range(self.first_number, self.first_number + len(self.calls))
        )


@dataclass(frozen=True, slots=True)
class Raised:
    """A call has raised an exception of its own."""

    batch: int
    job: int
    seconds: float
    locations: tuple[Location]
    type_name: str
    text: str
    where: str
    peaks: bytes = b""
    state = State.failed

    @property
    def lacked_input(self) -> bool:
        """Whether it is the job's own report that it found one of the call's inputs missing or damaged."""
        return self.type_name == "DependencyError"


@dataclass(frozen=True, slots=True)
class Aborted:
    """Calls have ended without returning or raising: their job died, or they were cancelled or refused."""

    batch: int
    failure: Failure
    raised: Raised | None = None  # The exception that the end of its job has caused in the call.

    @property
    def locations(self) -> tuple[Location, ...]:
        return self.raised.locations if self.raised else ()

    @property
    def job(self) -> int | None:
        return self.failure.job

    @property
    def state(self) -> State:
        return State.cancelled if CAUSES[self.failure.cause].error is JobCancelledError else State.failed


@dataclass(frozen=True, slots=True)
class Stop:
    """A call's slot has died in it, or was ended for its sake. Its job goes on."""

    failure: Failure
    seconds: float
    peaks: bytes


Outcome = Returned | Raised | Aborted


@dataclass
class Outcomes:
    """The outcome of each call, or None while it has not ended. Those that have not ended count as queued."""

    size: int = 0
    counts: dict[State, int] = field(default_factory=lambda: dict.fromkeys(State, 0))
    _starts: list[int] = field(default_factory=lambda: [0])
    _outcomes: list[Outcome | None] = field(default_factory=lambda: [None])

    def __getitem__(self, index: int) -> Outcome | None:
        return self._outcomes[bisect_right(self._starts, index) - 1]

    def spans(self, calls: range) -> Iterator[tuple[range, Outcome | None]]:
        """These calls, in stretches that share an outcome. A million cancelled calls are one stretch."""
        start, position = calls.start, bisect_right(self._starts, calls.start)
        while start < calls.stop:
            stop = min(calls.stop, self._starts[position]) if position < len(self._starts) else calls.stop
            yield range(start, stop), self._outcomes[position - 1]
            start, position = stop, position + 1

    def among(self, calls: Ranges) -> list[tuple[range, Outcome | None]]:
        return [stretch for span in calls.spans() for stretch in self.spans(span)]

    def grow(self, count: int) -> None:
        self.size += count
        self.counts[State.queued] += count

    def set(self, calls: range, outcome: Outcome | None) -> None:
        for span, old in self.spans(calls):
            self.counts[old.state if old else State.queued] -= len(span)
        self.counts[outcome.state if outcome else State.queued] += len(calls)
        left, right = bisect_left(self._starts, calls.start), bisect_right(self._starts, calls.stop)
        before, after = self._outcomes[left - 1], self._outcomes[right - 1]
        # A stretch that has the same outcome as its neighbour becomes one with it.
        edges = {calls.start: outcome} if left == 0 or before is not outcome else {}
        if after is not outcome:
            edges[calls.stop] = after
        self._starts[left:right], self._outcomes[left:right] = edges.keys(), edges.values()

    def copy(self) -> Outcomes:
        return replace(self, counts=self.counts.copy(), _starts=self._starts.copy(), _outcomes=self._outcomes.copy())

    @property
    def pending(self) -> int:
        return self.counts[State.queued]

    @property
    def all_returned(self) -> bool:
        return self.counts[State.finished] == self.size

    def failures(self) -> Iterator[tuple[range, Raised | Aborted]]:
        """The calls that have ended without a result."""
        if self.counts[State.failed] or self.counts[State.cancelled]:
            yield from ((span, end) for span, end in self.spans(range(self.size)) if isinstance(end, Raised | Aborted))
