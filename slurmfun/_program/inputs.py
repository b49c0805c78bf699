"""The results of other runs, as the arguments of a pipeline's stage name them.

A handle is pickled as a call of `value_of`, which makes that name part of the format. Whoever loads the pickle says
what it becomes: a job gets the result, and the driver gets the handle again.
"""

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from slurmfun._program import values

STAR = "*"  # As the position of a column, it says that each result is the whole tuple of a call's arguments.

Resolver = Callable[[str, int | None], Any]


class Input(NamedTuple):
    run: str  # The id that the run had when it was passed. With `if_exists="attach"`, it may get another.
    call: int | None  # None stands for the list of all its results.

    def __repr__(self) -> str:
        return f"<run {self.run}>" if self.call is None else f"<call {self.call} of {self.run}>"


class ReferredRun(Protocol):
    """The run that a handle refers to."""

    @property
    def id(self) -> str: ...

    def fingerprint(self, index: int | None) -> object:
        """What the cache knows the call or run by. Which of its results is meant is settled only once it has one."""


class Target(NamedTuple):
    """What a handle stands for in the arguments of another call."""

    run: ReferredRun
    call: int | None  # None stands for the list of all the run's results.
    stand_in: tuple[Any] | None = None  # The result, if only this process has that any more.

    @property
    def input(self) -> Input:
        return Input(self.run.id, self.call)


class Handle:
    """The base of Run and Call."""

    __slots__ = ()

    def _target(self) -> Target:
        raise NotImplementedError


def target_of(handle: Handle) -> Target:
    return handle._target()  # noqa: SLF001 - This is the one way in.


resolver: ContextVar[Resolver] = ContextVar("resolver", default=Input)
resolved_by = functools.partial(values.assigned, resolver)


def value_of(run: str, call: int | None) -> Any:
    return resolver.get()(run, call)


def values_for(row: tuple[Any, ...], columns: Mapping[str, str]) -> tuple[Any, ...]:
    """A call's positional arguments as its function gets them."""
    filled = fill_columns(row, columns, resolver.get())
    return tuple(filled[0]) if STAR in columns else filled


def fill_columns(row: tuple[Any, ...], columns: Mapping[str, str], resolve: Resolver) -> tuple[Any, ...]:
    """A run that is an input of `map` is stored as the numbers of its calls, which is far faster than handles.

    `columns` has the run for each such position.
    """
    filled = list(row)
    for position, run in columns.items():
        at = 0 if position == STAR else int(position)
        filled[at] = resolve(run, row[at])
    return tuple(filled)
