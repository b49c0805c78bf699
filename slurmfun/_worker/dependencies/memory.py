"""Whether a call has left something in the memory of its worker, where a later call may find it.

A function that keeps a table in a global reads its file only once, and each later call depends on that file too. So
the user's objects are compared before and after a call. Only their identities are noted, which keeps none alive.
"""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from slurmfun._modules import ownership
from slurmfun._program.values import NUMBERS
from slurmfun._worker.dependencies import callers

_MOST_OBJECTS = 20_000
_LARGEST_ENTERED = 100  # Of a larger container, only the size is noted.
_DEPTH_IN_LIBRARIES = 3
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)


def of_user(function: object) -> list[object]:
    """Marks that differ if the function, the script or one of the user's modules holds anything else."""
    namespaces = [ownership.script(), *map(vars, ownership.users_modules().values())]
    waiting: list[tuple[Any, int]] = [
        (each, 0) for each in (function, *(value for names in namespaces for value in _values(names)))
    ]
    marks: list[object] = []
    seen: set[int] = set()
    for obj, depth in waiting:
        cls = type(obj)
        marks.append(hash(obj) if cls in NUMBERS or cls is str else id(obj))
        if cls in NUMBERS or cls is str or id(obj) in seen:
            continue
        seen.add(id(obj))
        if len(waiting) > _MOST_OBJECTS:
            return [object()]  # When in doubt, it has changed.
        if cls is ownership.CACHED_FUNCTION:
            marks.append(_misses_of(obj))
        elif cls in _CONTAINERS and len(obj) > _LARGEST_ENTERED:
            marks.append(len(obj))
        elif (depth := _depth_in(obj, depth)) <= _DEPTH_IN_LIBRARIES:
            waiting += [(part, depth) for part in _parts_of(obj)]
    return marks


def of_library(namespace: dict[str, Any]) -> list[object]:
    """The same for the globals of a library's module, with no look inside them."""
    return [len(value) if isinstance(value, dict | list | set) else id(value) for value in _values(namespace)]


def _values(namespace: Any) -> list[Any]:
    return [value for name, value in list(namespace.items()) if not str(name).startswith("__")]


def _misses_of(cached: Any) -> int:
    """The reads that fill most caches are known from the stack, which spares the rest of what the call has read."""
    inner = cached.__wrapped__
    is_known = type(inner) is FunctionType and callers.is_cached(inner.__globals__, inner.__code__.co_qualname)
    return 0 if is_known else int(cached.cache_info().misses)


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
