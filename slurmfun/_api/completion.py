"""A run's calls in the order in which they end."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Generic, TypeVar

from slurmfun._api.access import RunAccess
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._format.ranges import Ranges
from slurmfun._loop import block, bridge
from slurmfun._workspace.reference import RunRef

C = TypeVar("C")  # The handle of a call.

PAUSE_EVERY = 100  # Items that are already there need no waiting, so without a pause a loop would starve other tasks.


class AsCompleted(Generic[C]):
    """For `for` and `async for`. Each call comes once."""

    def __init__(self, access: RunAccess, call_at: Callable[[int], C]) -> None:
        self._access = access
        self._call_at = call_at

    def __iter__(self) -> Iterator[C]:
        endings = EndedCalls(self._access.ref)
        with self._access.showing(), self._access.cleanup.postponed():
            while block(endings.wait()):
                yield from map(self._call_at, endings.take())

    async def __aiter__(self) -> AsyncIterator[C]:
        endings = EndedCalls(self._access.ref)
        async with self._access.showing():
            with self._access.cleanup.postponed():
                while await bridge(endings.wait()):
                    for count, index in enumerate(endings.take(), 1):
                        yield self._call_at(index)
                        if count % PAUSE_EVERY == 0:
                            await asyncio.sleep(0)


class EndedCalls:
    """Keeps track of which calls have been given out."""

    def __init__(self, ref: RunRef) -> None:
        self._ref = ref
        self._seen: Snapshot | None = None
        self._queue: deque[range] = deque()
        self._given = Ranges()

    async def wait(self, timeout: float | None = None) -> bool:
        """Until more calls have ended. False if there will be no more."""
        if self._seen is None:
            await self._ref.catch_up()
        snapshot = await self._ref.until(lambda snapshot: snapshot.done or snapshot.endings_since(self._seen), timeout)
        self._queue += snapshot.endings_since(self._seen)
        self._seen = snapshot
        return bool(self._queue)

    def take(self) -> Iterator[int]:
        """A call that has been resubmitted since it ended is left for its next ending."""
        while self._queue:
            calls = self._queue.popleft()
            for span, outcome in self._ref.snapshot.outcomes.spans(calls):
                if outcome:
                    new = Ranges([span.start, span.stop]) - self._given.within(span.start, span.stop)
                    self._given |= new
                    yield from new
