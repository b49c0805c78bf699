"""The keys by which arguments and results name the script's classes and functions.

Such a definition travels once, with the function, under a random key. A value only names the key, and so a result is
an instance of the class that is live in the driver. Stored pickles name `class_by_key` and `Arguments` in this module,
which makes those names part of the format.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from slurmfun._errors import SerializationError
from slurmfun._program import rebuilding

# Pickles of format 1 name these two modules by the places that they had then.
sys.modules.update({"slurmfun._store.values": sys.modules[__name__], "slurmfun._store.rebuilding": rebuilding})

MAX_VALUE_BYTES = 16 << 30
NUMBERS = frozenset({int, float, complex, bool, type(None)})  # Plain pickle serves, and they are never large.
_PLAIN = NUMBERS | {str}
INITIALIZER = "initializer-"  # The key of a run's initializer starts with this.

Table = dict[str, Any]  # Classes and functions by their keys.

by_key: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
keys: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
preferred: ContextVar[Table | None] = ContextVar("preferred", default=None)  # While this is set, it is looked in first.


class Arguments(tuple[Any, ...]):
    """A call's positional arguments, with those given by keyword in `kwargs`."""

    kwargs: dict[str, Any]

    @classmethod
    def of(cls, args: Iterable[Any], kwargs: dict[str, Any]) -> Arguments:
        arguments = cls(args)
        arguments.kwargs = kwargs
        return arguments


def is_plain(row: tuple[Any, ...]) -> bool:
    """Whether a call's arguments are all numbers or text, as those of most sweeps are. That allows some shortcuts."""
    return _PLAIN.issuperset(map(type, (*row, *row.kwargs.values()) if type(row) is Arguments else row))


class UnknownClassError(pickle.UnpicklingError):
    """A value names a class or function that this process has not loaded from the run."""


def key_for(definition: object, prefix: str = "") -> str:
    """The key under which this process sends a class or function."""
    if (key := keys.get(definition)) is None:
        key = keys.setdefault(definition, prefix + os.urandom(8).hex())
        by_key[key] = definition
    return key


def name_of(definition: Any) -> tuple[str, str]:
    """Its module and the name that it has there. The name is empty if it would lead to something else."""
    module, name = str(definition.__module__), definition.__qualname__
    is_absent = module == "__main__" and name.partition(".")[0] not in vars(sys.modules[module])  # This loads nothing.
    return module, "" if is_absent or named(module, name) is not definition else name


def named(module: str, qualname: str) -> Any:
    found: object = sys.modules.get(module)
    try:
        for name in qualname.split(".") if found else ():
            found = getattr(found, name)
    except (AttributeError, SerializationError):  # A job's script may have had to leave the name behind.
        return None
    return found if callable(found) else None


def find(key: str, module: str, qualname: str) -> Any:
    """What was sent under a key, or else what has its name, as in a script that is run again. It may be None."""
    for table in (preferred.get() or {}, by_key):
        if (found := table.get(key)) is not None:
            return found
    return named(module, qualname)


def namesakes(names: dict[str, list[str]], table: Table) -> Table:
    """For these keys of another run, the classes and functions in the table that alone have the same names."""
    by_name: dict[tuple[str, ...], list[Any]] = {}
    for definition in table.values():
        by_name.setdefault((str(definition.__module__), definition.__qualname__), []).append(definition)
    found = {key: by_name.get(tuple(name), []) for key, name in names.items() if "<lambda>" not in name[1]}
    return {key: definitions[0] for key, definitions in found.items() if len(definitions) == 1}


@contextlib.contextmanager
def assigned(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Pickles call plain functions, so context variables tell those who is loading them."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


preferring = functools.partial(assigned, preferred)


def class_by_key(key: str, module: str, qualname: str) -> Any:
    """Despite its name, this also finds functions."""
    if (found := find(key, module, qualname)) is None:
        raise UnknownClassError(f"{module}.{qualname or '<unnamed>'} is not stored with the run")
    return found
