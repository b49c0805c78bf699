"""Loading functions, arguments, results and exceptions. `packing.py` pickles them.

cloudpickle sends a class from `__main__` by value, and loading one overwrites the live class of
the same identity. So such classes travel once, with the function, under a key; arguments and
results only name the key. Stored pickles name `class_by_key` and `Arguments` in this module, which
makes those names part of the format.
"""

from __future__ import annotations

import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from slurmfun._program import other_python, rebuilding

# Pickles of format 1 name these two modules by the places that they had then.
sys.modules.update({"slurmfun._store.values": sys.modules[__name__], "slurmfun._store.rebuilding": rebuilding})

MAX_VALUE_BYTES = 16 << 30
NUMBERS = frozenset({int, float, complex, bool, type(None)})  # Plain pickle serves, and they are never large.

_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_keys: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
received: dict[type, str] = {}  # In a job, these are the classes that its results name by key.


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
    """The class that was sent under a key, or else the one with its name, as in a script that is run again."""
    return _classes.get(key) or class_named(module, qualname)


def class_named(module: str, qualname: str) -> type | None:
    found: object = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, type) else None


def class_by_key(key: str, module: str, qualname: str) -> type:
    found = find_class(key, module, qualname)
    if found is None:
        raise UnknownClassError(f"the class {module}.{qualname} is not stored with the run")
    return found


def load_function(file: BinaryIO, *, afresh: bool = False) -> Callable[..., Any]:
    """In a job, load the function. `afresh` makes its classes anew, since an earlier function may have had them too."""
    unpickler = (_FreshUnpickler if afresh else pickle.Unpickler)(file)
    function: Callable[..., Any] = unpickler.load()
    if afresh:
        received.clear()
    while table := unpickler.load():
        _classes.update(table)
        received.update(_register(table))
    # Plain pickle, and so multiprocessing, finds a script's functions and classes by name.
    vars(sys.modules["__main__"]).update(unpickler.load())
    if any(vars(cls).get("__hash__") for cls in received):
        _rehash(unpickler.memo.copy().values())
    return function


def _rehash(loaded: Iterable[Any]) -> None:
    """A set or dict that a class's own methods use is filled before that class has its `__hash__`."""
    for container in loaded:
        # A set made from the container keeps its hashes; one made from an iterator works them out again.
        if type(container) in (set, frozenset, dict) and set(container) != set(iter(container)):
            if isinstance(container, frozenset):
                raise pickle.UnpicklingError("a class uses a frozenset of its own instances; define both in a module")
            items: Any = list(container.items() if isinstance(container, dict) else container)
            container.clear()
            container.update(dict(items) if isinstance(container, dict) else items)


def load_classes(data: bytes, pickled_by: str = other_python.THIS_VERSION) -> dict[type, str]:
    """Make stored classes known. They stay known for as long as the caller keeps them."""
    return _register(_ClassUnpickler(io.BytesIO(data), pickled_by).load())


def _register(table: dict[str, type]) -> dict[type, str]:
    for key, cls in table.items():
        _classes.setdefault(key, cls)
        _keys[cls] = key
    return {cls: key for key, cls in table.items()}


class _ClassUnpickler(other_python.Unpickler):
    """Leaves alone the classes that are already live in this process."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name == "_class_setstate":
            return lambda cls, state: cls if cls in _keys else found(cls, state)
        return found


class _FreshUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name in ("_make_skeleton_class", "_make_skeleton_enum"):  # Without the id by which cloudpickle knows it.
            return lambda *arguments: found(*arguments[:-2], None, arguments[-1])
        return found
