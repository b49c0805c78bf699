"""A run's calls in the order in which they end."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

from slurmfun._api.call import Call
from slurmfun._core.state import PENDING, RunState
from slurmfun._loop import block, bridge
from slurmfun._runs import waits
from slurmfun._runs.tracker import Tracker

if TYPE_CHECKING:
    from slurmfun._api.run import Run

T = TypeVar("T")

_AT_ONCE = 1000


class AsCompleted(Generic[T]):
    """For `for` and `async for`. Each call comes once."""

    def __init__(self, run: Run[T]) -> None:
        self._run = run

    def __iter__(self) -> Iterator[Call[T]]:
        cursor = _Cursor(self._run)
        with self._run._showing():
            while indices := block(cursor.advance()):
                yield from (Call(self._run, index) for index in indices)

    async def __aiter__(self) -> AsyncIterator[Call[T]]:
        cursor, breather = _Cursor(self._run), Breather()
        async with self._run._showing():
            while indices := await bridge(cursor.advance()):
                for index in indices:
                    yield Call(self._run, index)
                    if breather.due():
                        await asyncio.sleep(0)


class Breather:
    """Items that are already there need no waiting, so without a pause a long loop would starve other tasks."""

    def __init__(self) -> None:
        self._count = 0

    def due(self) -> bool:
        self._count += 1
        return self._count % 100 == 0


class _Cursor:
    def __init__(self, run: Run[T]) -> None:
        self._run = run
        self._state: RunState | None = None
        self._given = bytearray()
        self._position = self._offset = 0

    async def advance(self) -> list[int]:
        """The next calls to have ended; none once all have been given."""
        if self._run._tracker.deleted and self._given and all(self._given):
            return []  # With keep=False, fetching the last result has deleted the run.
        while True:
            state = (await waits.until(self._run._tracker, self._has_more)).state
            if state is not self._state:  # The run has been read afresh, perhaps in another order.
                self._state, self._position, self._offset = state, 0, 0
                self._given = self._given or bytearray(len(state.status))
            indices: list[int] = []
            while self._position < len(state.endings) and len(indices) < _AT_ONCE:
                calls = state.endings[self._position][self._offset :]
                for index in calls[:_AT_ONCE]:
                    if not self._given[index] and state.status[index] != PENDING:
                        self._given[index] = True
                        indices.append(index)
                whole = len(calls) <= _AT_ONCE
                self._position, self._offset = self._position + whole, 0 if whole else self._offset + _AT_ONCE
            if indices or state.done:
                return indices

    def _has_more(self, tracker: Tracker) -> bool:
        state = tracker.state
        return state.done or state is not self._state or self._position < len(state.endings)
