"""The calls of any number of runs, in the order in which they end."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, Generic, TypeVar

from slurmfun._api.access import access_of
from slurmfun._api.completion import PAUSE_EVERY, EndedCalls
from slurmfun._api.executor.future import CallFuture
from slurmfun._api.job import Timeout, seconds
from slurmfun._api.run import Call, Run
from slurmfun._errors import OptionError, SlurmfunError, WaitTimeoutError
from slurmfun._format.ranges import Ranges
from slurmfun._loop import Background, Changes, block, bridge, soon

T = TypeVar("T")


def as_completed(
    calls_or_runs: Iterable[Call[T] | Run[T] | CallFuture[T]] | Run[T], timeout: Timeout = None
) -> Completions[T]:
    """Each of these calls once, as it ends, for `for` and `async for`.

    A run stands for all of its calls, and an executor's future for its call. If some have not ended `timeout` after
    this was called, the loop raises `WaitTimeoutError`, and they go on. A future that has no call, as it could not be
    sent, has its error raised after all the calls.
    """
    parts: dict[str, _Part[T]] = {}
    unsent: Exception | None = None
    for item in [calls_or_runs] if isinstance(calls_or_runs, Run | Call) else calls_or_runs:
        try:
            handle = item.call if isinstance(item, CallFuture) else item
        except SlurmfunError as error:
            unsent = unsent or error
            continue
        if not isinstance(handle, Call | Run):
            raise OptionError(f"as_completed takes calls, runs and an executor's futures, not a {type(item).__name__}")
        run = handle.run if isinstance(handle, Call) else handle
        part = parts.get(run.id) or parts.setdefault(run.id, _Part(run))
        if isinstance(handle, Call):
            part.calls.setdefault(handle.index, handle)
        else:
            part.is_whole = True
    return Completions(list(parts.values()), seconds(timeout), unsent)


as_completed.__module__ = "slurmfun"


class _Part(Generic[T]):
    """What is wanted of one run."""

    def __init__(self, run: Run[T]) -> None:
        self.run = run
        self.calls: dict[int, Call[T]] = {}
        self.is_whole = False


class Completions(Generic[T]):
    def __init__(self, parts: list[_Part[T]], timeout: float | None, last_error: Exception | None) -> None:
        self._parts = parts
        self._last_error = last_error
        self._deadline = None if timeout is None else time.monotonic() + timeout

    def __iter__(self) -> Iterator[Call[T]]:
        with self._watching() as watch:
            while ended := block(watch.next(self._deadline)):
                yield from _handles(ended)

    async def __aiter__(self) -> AsyncIterator[Call[T]]:
        with self._watching() as watch:
            while ended := await bridge(watch.next(self._deadline)):
                for count, call in enumerate(_handles(ended), 1):
                    yield call
                    if count % PAUSE_EVERY == 0:
                        await asyncio.sleep(0)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[_Watch]:
        with contextlib.ExitStack() as stack:
            for part in (part for part in self._parts if part.is_whole):
                stack.enter_context(access_of(part.run).cleanup.postponed())
            watch = _Watch(self._parts)
            soon(watch.start)
            stack.callback(soon, watch.stop)
            yield watch
        if self._last_error:
            raise self._last_error


def _handles(ended: list[tuple[_Part[Any], list[int]]]) -> Iterator[Call[Any]]:
    return (part.calls.get(index) or Call(part.run, index) for part, indices in ended for index in indices)


class _Watch:
    """It has a task for each run, on slurmfun's own loop."""

    def __init__(self, parts: list[_Part[Any]]) -> None:
        self._parts = parts
        self._ended: list[tuple[_Part[Any], list[int]]] = []
        self._error: BaseException | None = None
        self._changes = Changes()
        self._tasks = Background(self._task_done)

    def start(self) -> None:
        for part in self._parts:
            self._tasks.start(self._follow(part))

    def stop(self) -> None:
        self._tasks.cancel()

    async def next(self, deadline: float | None) -> list[tuple[_Part[Any], list[int]]]:
        """The calls that have ended since the last time. There are none once all have."""
        left = None if deadline is None else max(0, deadline - time.monotonic())
        if not await self._changes.until(lambda: self._ended or self._error or not self._tasks, left):
            raise WaitTimeoutError("some calls have not ended in time. Only the wait has ended; they go on.")
        if self._error and not self._ended:
            raise self._error
        ended, self._ended = self._ended, []
        return ended

    async def _follow(self, part: _Part[Any]) -> None:
        ref, given, left = access_of(part.run).ref, Ranges(), set(part.calls)
        endings = EndedCalls(ref)
        try:
            while (part.is_whole or left) and await endings.wait():
                self._give(part, [index for index in endings.take() if part.is_whole or index in left], given, left)
        except SlurmfunError:
            if not ref.view.is_gone:
                raise
        # These belong to a run that was never stored, or is gone. Asking one for its result says so.
        rest = Ranges([0, len(part.run)]) - given if part.is_whole and ref.view.is_gone else Ranges()
        self._give(part, sorted({*rest, *left}), given, left)

    def _give(self, part: _Part[Any], indices: list[int], given: Ranges, left: set[int]) -> None:
        if indices:
            given |= Ranges.of(indices)
            left.difference_update(indices)
            self._ended.append((part, indices))
            self._changes.announce()

    def _task_done(self, error: BaseException | None) -> None:
        self._error = self._error or error
        self._changes.announce()
