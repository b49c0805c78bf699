"""Noticing that an argument holds an object that the function holds too. In a job each has a copy of its own."""

import dataclasses
import dis
import enum
import functools
from collections import deque
from types import CellType, CodeType, FunctionType
from typing import Any

from slurmfun._modules import ownership
from slurmfun._program.loader import Loader
from slurmfun._program.packing import Pass

_CHANGING_OPERATIONS = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "STORE_ATTR", "STORE_DEREF"}
_IDENTITY_OPERATIONS = {"IS_OP", "CONTAINS_OP"}
_TELLING_NAMES = {
    *("append", "extend", "insert", "pop", "remove", "clear", "sort", "update", "add", "discard", "setdefault"),
    *("fill", "shuffle", "setattr", "index", "id"),
}


class SharedObjects:
    """Most functions only read what they share, so only code that may change or compare objects gets a warning."""

    def __init__(self, function: object, pickled: Pass) -> None:
        self._function, self._pickled = function, pickled

    @functools.cached_property
    def _watched(self) -> dict[int, Any]:
        """By id, the function's objects that a call could change. An array's base counts as the array."""
        functions = (each for each in self._pickled.definitions.values() if isinstance(each, FunctionType))
        if isinstance(self._function, FunctionType) and not any(_may_tell(each.__code__) for each in functions):
            return {}
        held = [entry[1] for entry in self._pickled.memo_copy().values()]
        classes = set(filter(_is_changeable, set(map(type, held))))
        return {id(each): obj for obj in held if type(obj) in classes for each in _with_base(obj)}

    def warning(self, row: tuple[Any, ...], pickled: Pass) -> str | None:
        """There is at most one for all the calls."""
        if not self._watched:
            return None
        bases = (id(each) for view in pickled.views for each in _with_base(view))
        if not (shared := self._watched.keys() & {*pickled.memo.copy(), *bases}):
            return None
        # What libraries share among their own objects is their business, and is not looked at again.
        in_function = ownership.held_by_user([self._function, *self._pickled.roots()])
        in_row = {id(each) for obj in ownership.held_by_user([row]).values() for each in _with_base(obj)}
        self._watched = {
            key: obj
            for key, obj in self._watched.items()
            if id(obj) in in_function and (key in in_row or key not in shared)
        }
        for key in shared & self._watched.keys():
            obj, self._watched = self._watched[key], {}
            variables = (part for part in self._pickled.parts.values() if part.method is Loader.set_global)
            name = next((each.place[1] for each in variables if id(obj) in ownership.held_by_user([each.value])), None)
            return (
                f"an argument and {f'the global {name}' if name else 'the function'} hold the same "
                f"{type(obj).__name__}, and in the job each has its own copy of it. That matters only if the call "
                "changes it, or compares it by identity. To keep it one object, pass its index or key instead."
            )
        return None


def _with_base(obj: Any) -> list[object]:
    return [obj, obj.base] if type(obj).__name__ == "ndarray" and obj.base is not None else [obj]


@functools.lru_cache(maxsize=4096)
def _may_tell(code: CodeType) -> bool:
    """Whether this code may be able to tell a copy from the original."""
    for each in dis.get_instructions(code):
        is_in_place = each.opname == "BINARY_OP" and each.argrepr.endswith("=")
        if is_in_place or each.opname in _CHANGING_OPERATIONS or each.opname in _IDENTITY_OPERATIONS:
            return True
        if isinstance(each.argval, CodeType) and _may_tell(each.argval):
            return True
    return not _TELLING_NAMES.isdisjoint(code.co_names)


def _is_changeable(cls: type) -> bool:
    if issubclass(cls, list | dict | set | bytearray | deque) or cls is CellType or cls.__name__ == "ndarray":
        return True
    if cls.__module__ == "builtins":
        return False
    is_frozen = dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]
    is_constant = is_frozen or issubclass(cls, type | enum.Enum | tuple | str | int | float | frozenset)
    return not is_constant and ownership.is_users(cls.__module__)
