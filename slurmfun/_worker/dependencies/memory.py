"""Whether a call has left something in the memory of its worker, where a later call may find it.

A function that keeps a table in a global reads its file only once, and each later call depends on that file too. So
the user's objects are compared before and after a call. Only their identities are noted, which keeps none alive.
"""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from slurmfun._modules import ownership
from slurmfun._program.values import NUMBERS
from slurmfun._worker.dependencies import callers

_MOST_OBJECTS = 20_000
_LARGEST_ENTERED = 100  # Of a larger container, the items are not looked into.
_DEPTH_IN_LIBRARIES = 3
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)


class Marks(NamedTuple):
    """They differ if the function, the script or one of the user's modules holds anything else."""

    outside_caches: list[object]
    in_caches: list[object]  # Those of what the functions under `functools.cache` hold.


def of_user(function: object) -> Marks:
    namespaces = [ownership.script(), *map(vars, ownership.users_modules().values())]
    marks, caches = _marks_of([function, *(value for names in namespaces for value in _values(names))])
    held = [part for each in caches for part in gc.get_referents(each) if part is not each.__wrapped__]
    return Marks(marks, _marks_of([*held, *(each.cache_info().misses for each in caches)])[0])


def _marks_of(roots: list[object]) -> tuple[list[object], list[Any]]:
    """This also gives the functions under `functools.cache` that it has met, and does not look into those."""
    waiting: list[tuple[Any, int]] = [(each, 0) for each in roots]
    marks: list[object] = []
    caches, seen = [], set()
    for obj, depth in waiting:
        cls = type(obj)
        is_atom = cls in NUMBERS or cls is str
        marks.append(hash(obj) if is_atom else id(obj))
        if is_atom or marks[-1] in seen:
            continue
        seen.add(marks[-1])
        if len(waiting) > _MOST_OBJECTS:
            return [object()], []  # When in doubt, it has changed.
        if cls is ownership.CACHED_FUNCTION:
            caches.append(obj)
        elif cls in _CONTAINERS and len(obj) > _LARGEST_ENTERED:
            marks.append(hash(tuple(map(id, gc.get_referents(obj)))) if len(obj) <= _MOST_OBJECTS else len(obj))
        elif (depth := _depth_in(obj, depth)) <= _DEPTH_IN_LIBRARIES:
            waiting += [(part, depth) for part in _parts_of(obj)]
    return marks, caches


def of_library(namespace: dict[str, Any]) -> list[object]:
    """The same for the globals of a library's module, with no look inside them."""
    return [len(value) if isinstance(value, dict | list | set) else id(value) for value in _values(namespace)]


def _values(namespace: Any) -> list[Any]:
    return [value for name, value in list(namespace.items()) if not str(name).startswith("__")]


def _depth_in(obj: object, depth: int) -> int:
    """How many objects of libraries lie on the way to the parts of this one."""
    module = str(getattr(obj if isinstance(obj, type | FunctionType) else type(obj), "__module__", ""))
    if callers.is_users(module):
        return 0
    if isinstance(obj, type) or module in ("logging", "threading"):
        return _DEPTH_IN_LIBRARIES + 1
    return depth + (module != "builtins")


def _parts_of(obj: Any) -> Iterable[object]:
    if isinstance(obj, ModuleType | CodeType | BuiltinFunctionType):
        return ()
    if isinstance(obj, FunctionType):
        return obj.__defaults__, obj.__kwdefaults__, obj.__closure__, *_values(vars(obj))
    return _values(vars(obj)) if isinstance(obj, type) else gc.get_referents(obj)
