"""Pickling of functions, arguments, results and exceptions.

cloudpickle sends a class from `__main__` by value, and loading one overwrites the live class of
the same identity. So such classes travel once, with the function, under a key; arguments and
results only name the key. Stored pickles call `class_by_key`, `rebuild_exception` and `Arguments`
by this module's name, which makes those names part of the format.
"""

from __future__ import annotations

import io
import marshal
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable
from types import CodeType, SimpleNamespace
from typing import Any, BinaryIO

import cloudpickle

MAX_VALUE_BYTES = 16 << 30

_HEAP_TYPE = 1 << 9  # In `__flags__`: the class was made at run time.
_dump = pickle.Pickler.dump  # Without cloudpickle's wrapper, which doubles the cost of a small value.

_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_keys: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


class Arguments(tuple[Any, ...]):
    """A call's positional arguments, with those given by keyword in `kwargs`."""

    kwargs: dict[str, Any]

    @classmethod
    def of(cls, args: Iterable[Any], kwargs: dict[str, Any]) -> Arguments:
        arguments = cls(args)
        arguments.kwargs = kwargs
        return arguments


class UnknownClassError(pickle.UnpicklingError):
    """A value names a class that this process has not loaded from the run."""


def find_class(key: str, module: str, qualname: str) -> type | None:
    """The class that was sent under a key, or else its namesake, as in a script that is run again."""
    return _classes.get(key) or namesake(module, qualname)


def namesake(module: str, qualname: str) -> type | None:
    found: object = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, type) else None


def class_by_key(key: str, module: str, qualname: str) -> type:
    found = find_class(key, module, qualname)
    if found is None:
        raise UnknownClassError(f"the class {module}.{qualname} is not stored with the run")
    return found


def rebuild_exception(cls: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> object:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(state)
    return error


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles values one by one, with the classes in `classes` by key."""

    def __init__(self, classes: dict[type, str]) -> None:
        self.classes = classes
        self._parts: list[Any] = []
        super().__init__(SimpleNamespace(write=self._parts.append), protocol=5)

    def pack(self, value: object) -> list[bytes]:
        """The pickle in pieces, valid until the next call. Large buffers are lent, not copied."""
        self.memo: dict[int, Any] = {}
        parts = self._parts
        parts.clear()
        _dump(self, value)
        if len(parts) > 1:
            self._check_parts()
        return parts

    def _check_parts(self) -> None:
        self._parts[:] = [pickle.PickleBuffer(part).raw() for part in self._parts]
        if sum(map(len, self._parts)) > MAX_VALUE_BYTES:
            self._parts.clear()
            raise pickle.PicklingError(f"it is over {MAX_VALUE_BYTES >> 30} GiB; write it to a file, and pass the path")

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj in self.classes:
            return class_by_key, (self.classes[obj], obj.__module__, obj.__qualname__)
        return self._reduce(obj)

    def _reduce(self, obj: Any) -> Any:
        if type(obj) is CodeType:  # cloudpickle would drop the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)

    def pack_exception(self, error: BaseException) -> bytes:
        """A pickle that gives back the same type and text, or nothing if there is none."""
        # Pickle calls `type(error)(*error.args)`, which many exception classes do not expect.
        for candidate in (error, _Rebuilt(error)):
            try:
                data = b"".join(self.pack(candidate))
                copy = pickle.loads(data)
                if type(copy) is type(error) and (candidate is not error or str(copy) == str(error)):
                    return data
            except Exception:
                continue
        return b""


class _Rebuilt:
    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_exception, (type(self.error), self.error.args, vars(self.error))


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
            self.classes[obj] = key = _keys.setdefault(obj, os.urandom(8).hex())
            _classes[key] = obj
            if not self._defining:
                return super().reducer_override(obj)
        return by_value

    def pack_function(self, function: object, aliases: dict[str, type]) -> tuple[bytes, dict[str, type]]:
        """The function's file, and the classes in it. `aliases` gives earlier keys today's classes."""
        self._defining = True
        self.pack(function)
        table: dict[str, type] = {}
        fresh = aliases
        # One memo serves all these pickles, so methods and the function share their globals.
        while fresh := fresh | {key: cls for cls, key in self.classes.items() if key not in table}:
            _dump(self, fresh)
            table |= fresh
            fresh = {}
        _dump(self, None)
        self._check_parts()
        return b"".join(self._parts), table


def load_function(file: BinaryIO) -> tuple[Callable[..., Any], dict[type, str]]:
    unpickler = pickle.Unpickler(file)
    function = unpickler.load()
    classes: dict[type, str] = {}
    while table := unpickler.load():
        classes |= _register(table)
    return function, classes


def pack_classes(table: dict[str, type]) -> bytes:
    """The classes alone, for a driver that needs them but not the function."""
    data: bytes = cloudpickle.dumps(table)
    return data


def load_classes(data: bytes) -> dict[type, str]:
    """Make stored classes known. They stay known for as long as the caller keeps them."""
    return _register(_ClassUnpickler(io.BytesIO(data)).load())


def _register(table: dict[str, type]) -> dict[type, str]:
    for key, cls in table.items():
        _classes.setdefault(key, cls)
        _keys[cls] = key
    return {cls: key for key, cls in table.items()}


class _ClassUnpickler(pickle.Unpickler):
    """Leaves alone the classes that are already live in this process."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name == "_class_setstate":
            return lambda cls, state: cls if cls in _keys else found(cls, state)
        return found
