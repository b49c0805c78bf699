"""Loading functions, arguments, results and exceptions. `packing.py` pickles them.

cloudpickle sends a class from `__main__` by value, and loading one overwrites the live class of
the same identity. So such classes travel once, with the function, under a key; arguments and
results only name the key. Stored pickles call `class_by_key`, `cached`, `complete_enum`, `rebuild_exception`,
`fill` and `Arguments` by this module's name, which makes those names part of the format.
"""

from __future__ import annotations

import functools
import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, BinaryIO

MAX_VALUE_BYTES = 16 << 30
NUMBERS = frozenset({int, float, complex, bool, type(None)})  # Plain pickle serves, and they are never large.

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


def key_for(cls: type) -> str:
    """The key under which this process sends a class."""
    _classes[key := _keys.setdefault(cls, os.urandom(8).hex())] = cls
    return key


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


def rebuild_exception(cls: type[BaseException], builtin: type[BaseException], args: tuple[Any, ...]) -> object:
    """As its built-in base would make it, without its own constructor."""
    error = builtin.__new__(cls, *args)
    builtin.__init__(error, *args)
    return error


def fill(error: BaseException, attributes: dict[str, Any]) -> None:
    """Set attributes, even of a frozen dataclass."""
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)


def complete_enum(cls: Any, parts: tuple[Callable[..., object], object, dict[str, dict[str, Any]]]) -> None:
    """Give its members what their `__init__` had set."""
    set_state, state, members = parts
    set_state(cls, state)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes | vars(cls[name]))


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def load_function(file: BinaryIO) -> tuple[Callable[..., Any], dict[type, str]]:
    unpickler = pickle.Unpickler(file)
    function = unpickler.load()
    classes: dict[type, str] = {}
    while table := unpickler.load():
        classes |= _register(table)
    # Plain pickle, and so multiprocessing, finds a script's functions and classes by name.
    for loaded in unpickler.memo.copy().values():
        if isinstance(loaded, type | FunctionType) and loaded.__module__ == "__main__":
            setattr(sys.modules["__main__"], loaded.__qualname__, loaded)
    return function, classes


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
