"""Pickling, with cloudpickle. A job that returns only numbers never pays for importing it."""

from __future__ import annotations

import copyreg
import enum
import functools
import marshal
import pickle
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle

from slurmfun._store.values import (
    MAX_VALUE_BYTES,
    cached,
    class_by_key,
    complete_enum,
    fill,
    key_for,
    rebuild_exception,
)

_CACHED_FUNCTION = type(functools.cache(abs))
_HEAP_TYPE = 1 << 9  # In `__flags__`: the class was made at run time.
_dump = pickle.Pickler.dump  # Without cloudpickle's wrapper, which doubles the cost of a small value.


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles values one by one, with the classes in `classes` by key."""

    def __init__(self, classes: dict[type, str]) -> None:
        self.classes = classes
        self._parts: list[Any] = []
        super().__init__(SimpleNamespace(write=self._parts.append), protocol=5)

    def pack(self, value: object) -> list[bytes]:
        """The pickle in pieces. Large buffers are lent, not copied."""
        try:
            _dump(self, value)
            return self._parts.copy() if len(self._parts) == 1 else self._checked_parts()
        finally:
            self.memo: dict[int, Any] = {}
            self._parts.clear()

    def _checked_parts(self) -> list[Any]:
        parts = [pickle.PickleBuffer(part).raw() for part in self._parts]
        if sum(map(len, parts)) > MAX_VALUE_BYTES:
            raise pickle.PicklingError(f"it is over {MAX_VALUE_BYTES >> 30} GiB; write it to a file, and pass the path")
        return parts

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj in self.classes:
            return class_by_key, (self.classes[obj], obj.__module__, obj.__qualname__)
        return self._reduce(obj)

    def _reduce(self, obj: Any) -> Any:
        if type(obj) is CodeType:  # cloudpickle would drop the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(obj),)
        if type(obj) is _CACHED_FUNCTION and (obj.__module__ == "__main__" or "<locals>" in obj.__qualname__):
            return cached, (obj.__wrapped__, obj.cache_parameters())
        if type(obj) is functools.cached_property:  # In Python 3.11 it holds a lock.
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
        if isinstance(obj, BaseException) and _has_only_its_own_constructor(type(obj)) and _rebuilds(obj):
            return _Rebuilt(obj).__reduce__()
        reduced = super().reducer_override(obj)
        return _complete_class(obj, reduced) if isinstance(obj, type) and reduced is not NotImplemented else reduced

    def pack_exception(self, error: BaseException) -> bytes:
        """A pickle that gives back the same type and text, or nothing if there is none."""
        for candidate in (error, _Rebuilt(error)):
            try:
                data = b"".join(self.pack(candidate))
                copy = pickle.loads(data)
                if type(copy) is type(error) and (candidate is not error or str(copy) == str(error)):
                    return data
            except Exception:
                continue
        return b""


def _complete_class(cls: type, reduced: Any) -> Any:
    """Add what cloudpickle leaves out of a class that it sends by value."""
    if reduced[0].__name__ == "_make_skeleton_class" and "__slots__" in vars(cls) and not issubclass(cls, tuple):
        # Rebuilt without them, its instances would come back with a __dict__ that the real class lacks.
        reduced[1][3]["__slots__"] = vars(cls)["__slots__"]
    if isinstance(cls, enum.EnumType) and reduced[0].__name__ == "_make_skeleton_enum":
        make, arguments, state, *_, set_state = reduced
        members = {
            name: {key: value for key, value in vars(member).items() if not key[0] == key[-1] == "_"}
            for name, member in vars(cls)["_member_map_"].items()
        }
        return make, arguments, (set_state, state, members), None, None, complete_enum
    return reduced


def _has_only_its_own_constructor(cls: type[BaseException]) -> bool:
    """Pickle would call it with the exception's `args`, which it may not expect."""
    own = [vars(base) for base in cls.__mro__ if base.__module__ != "builtins"]
    constructs = any(isinstance(getattr(cls, name), FunctionType) for name in ("__init__", "__new__"))
    pickles = any(name in names for names in own for name in ("__reduce__", "__reduce_ex__", "__setstate__"))
    return constructs and not pickles and cls not in copyreg.dispatch_table


def _rebuilds(error: BaseException) -> bool:
    try:
        make, arguments, attributes, *_ = _Rebuilt(error).__reduce__()
        fill(copy := make(*arguments), attributes)
        return str(copy) == str(error)
    except Exception:
        return False


class _Rebuilt:
    """Pickles as the exception, made without its own constructor."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        builtin: Any = type(self.error)
        while builtin.__module__ != "builtins":
            builtin = builtin.__base__
        _, args, *state = builtin.__reduce__(self.error)
        with_slots = object.__getstate__(self.error)
        attributes = dict(*state) | (with_slots[1] if isinstance(with_slots, tuple) else {})
        return rebuild_exception, (type(self.error), builtin, args), attributes, None, None, fill


class Sender(Packer):
    """Pickles a run's arguments and then its function, noting the classes and code that they carry."""

    def __init__(self) -> None:
        super().__init__({})
        self.code: set[CodeType] = set()
        self._defining = False

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj in self.classes and not self._defining:
            return super().reducer_override(obj)
        by_value = self._reduce(obj)
        if type(obj) is CodeType:
            self.code.add(obj)
        elif by_value is not NotImplemented and isinstance(obj, type) and obj.__flags__ & _HEAP_TYPE:
            self.classes[obj] = key_for(obj)
            if not self._defining:
                return super().reducer_override(obj)
        return by_value

    def pack_function(self, function: object, aliases: dict[str, type]) -> tuple[bytes, dict[str, type]]:
        """The function's file, and the classes in it. `aliases` gives earlier keys today's classes."""
        self._defining = True
        _dump(self, function)
        table: dict[str, type] = {}
        fresh = aliases
        # One memo serves all these pickles, so methods and the function share their globals.
        while fresh := fresh | {key: cls for cls, key in self.classes.items() if key not in table}:
            _dump(self, fresh)
            table |= fresh
            fresh = {}
        _dump(self, None)
        return b"".join(self._checked_parts()), table


def pack_classes(table: dict[str, type]) -> bytes:
    """The classes alone, for a driver that needs them but not the function."""
    return b"".join(Packer({}).pack(table))
