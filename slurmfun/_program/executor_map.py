"""What `executor.map` wraps a function in. Jobs import this module, so it imports little."""

import functools
from collections.abc import Callable, Iterable
from types import CoroutineType
from typing import Any


class Constant(functools.partial[Any]):
    """A function that cannot change between its submissions, as in one `executor.map`, and so is pickled once."""

    __slots__ = ("sent",)  # Unlike an attribute, this is not pickled.
    sent: Any  # What the executor has pickled of it.


def call_each(fn: Callable[..., Any], rows: Iterable[tuple[Any, ...]]) -> Any:
    """The function of a chunk. If `fn` is async, this gives a coroutine, which the worker runs."""

    async def awaited() -> list[Any]:
        return [await result if type(result) is CoroutineType else result for result in results]

    results = [fn(*row) for row in rows]
    return awaited() if CoroutineType in map(type, results) else results
