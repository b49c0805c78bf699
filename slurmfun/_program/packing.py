"""Pickling, with cloudpickle. A job that returns only numbers never pays for importing it."""

import pickle
import sys
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle

from slurmfun._program import lazy_annotations, reductions
from slurmfun._program.values import MAX_VALUE_BYTES, class_by_key, key_for

_HEAP_TYPE = 1 << 9  # This bit of `__flags__` says that the class was made at run time.
_dump = pickle.Pickler.dump  # Without cloudpickle's wrapper, which doubles the cost of a small value.


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles values one by one, with the classes in `classes` by key."""

    def __init__(self, classes: dict[type, str]) -> None:
        self.classes = classes
        self._parts: list[Any] = []
        super().__init__(SimpleNamespace(write=self._parts.append), protocol=5)

    def pack(self, value: object) -> list[bytes]:
        """The pickle in pieces. Large buffers are not copied."""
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
        if special := reductions.reduce(obj):
            return special
        try:
            reduced = super().reducer_override(obj)
        except Exception:
            if not (lazy_annotations.ARE_LAZY and isinstance(obj, FunctionType)):
                raise
            reduced = super().reducer_override(lazy_annotations.evaluated_copy(obj))
        by_value = isinstance(obj, type) and reduced is not NotImplemented
        return reductions.complete_class(obj, reduced) if by_value else reduced

    def pack_exception(self, error: BaseException) -> bytes:
        """A pickle that gives back the same type and text, or nothing if there is none."""
        for candidate in (error, reductions.Rebuilt(error)):
            try:
                data = b"".join(self.pack(candidate))
                copy = pickle.loads(data)
                if type(copy) is type(error) and (candidate is not error or str(copy) == str(error)):
                    return data
            except Exception:
                continue
        return b""


class Sender(Packer):
    """Pickles a run's arguments and then its function, noting the classes and code that they carry."""

    def __init__(self) -> None:
        super().__init__({})
        self.code: set[CodeType] = set()
        self._defining = False
        self._named: dict[str, object] = {}  # What the function uses of the script's own definitions.

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj in self.classes and not self._defining:
            return super().reducer_override(obj)
        by_value = self._reduce(obj)
        if self._defining and by_value is not NotImplemented and callable(obj):
            name = getattr(obj, "__qualname__", "")
            self._named |= {name: obj} if vars(sys.modules["__main__"]).get(name) is obj else {}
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
        _dump(self, self._named.copy())
        return b"".join(self._checked_parts()), table


def pack_classes(table: dict[str, type]) -> bytes:
    """The classes alone, for a driver that needs them but not the function."""
    return b"".join(Packer({}).pack(table))


def can_pickle(value: object) -> bool:
    try:
        Packer({}).pack(value)
    except Exception:
        return False
    return True


def first_unpicklable(named: dict[Any, object]) -> tuple[object, str] | None:
    """Its name, and that of its type."""
    return next(((name, type(value).__name__) for name, value in named.items() if not can_pickle(value)), None)
