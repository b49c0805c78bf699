"""Objects that the script has imported from one of the user's modules, as with `from lab import TABLE`.

At home the script and the module have one such object, which the script may have changed. So it is pickled as a
reference to the module's, with its contents. The job takes over only the entries that differ from what the module has
made by itself, since the module may know the others by their identity, and may have added to them in the job.
"""

from __future__ import annotations

import collections
import importlib
import io
import pickle
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from slurmfun._modules import ownership

_CONTAINERS = (dict, list, set, collections.OrderedDict, collections.Counter, collections.defaultdict)
_ITEMS, _ATTRIBUTES = 0, 1
_ABSENT = object()

Reference = tuple[str, str, type]  # The module, the object's name there, and its class.
Contents = tuple[list[Any], dict[str, Any]]  # Its items and its attributes.


def among(objects: Iterable[object]) -> dict[int, tuple[Any, Reference]]:
    """Those that a module of the user's has a name for, by id."""
    wanted = {id(each) for each in objects if _can_be_filled(type(each))}
    found: dict[int, tuple[Any, Reference]] = {}
    for module in ownership.users_modules() if wanted else ():
        for name, value in vars(module).copy().items():
            if id(value) in wanted and name[:2] != "__":
                found.setdefault(id(value), (value, (module.__name__, name, type(value))))
    return found


def _can_be_filled(cls: Any) -> bool:
    if cls in _CONTAINERS or cls.__module__ in ("builtins", "__main__"):
        return cls in _CONTAINERS
    is_plain = cls.__new__ is object.__new__ and cls.__dictoffset__ and not hasattr(cls, "__slots__")
    return bool(is_plain) and ownership.is_users(cls.__module__) and not ownership.has_users_pickling_code(cls)


def contents_of(obj: Any) -> Contents:
    items = list(obj.items() if isinstance(obj, dict) else obj) if type(obj) in _CONTAINERS else []
    is_default_dict = type(obj) is collections.defaultdict
    return items, {"default_factory": obj.default_factory} if is_default_dict else getattr(obj, "__dict__", {}).copy()


def _find(reference: Reference) -> Any:
    """In a job. If the module does not make such an object itself, it is given an empty one."""
    module, name, cls = reference
    try:
        owner = importlib.import_module(module)
    except ImportError:  # With `ship=False` the job may lack the module, and then only the script has the object.
        return cls.__new__(cls)  # type: ignore[call-overload]
    if type(getattr(owner, name, None)) is not cls:
        setattr(owner, name, cls.__new__(cls))  # type: ignore[call-overload]
    return getattr(owner, name)


class ModuleObject:
    """One such object in a job, with what is known of the entries that it has at home."""

    def __init__(self, reference: Reference) -> None:
        self.value = _find(reference)
        self._known = [_digests(each) for each in _tables(self.value, contents_of(self.value))]
        self._replaced: list[tuple[int, Any, Any]] = []

    def update(self, contents: Contents) -> None:
        """Make the changes that the script has made, since the import or since the last update."""
        self._replaced.clear()
        for which, sent in enumerate(_tables(self.value, contents)):
            known, self._known[which] = self._known[which], _digests(sent)
            if known == self._known[which]:
                continue
            own = {_digest(key): key for key in _tables(self.value, contents_of(self.value))[which]}
            for name in known.keys() - self._known[which].keys():
                self._set(which, own.get(name, _ABSENT), _ABSENT)
            for key, value in sent.items():
                if known.get(name := _digest(key)) != self._known[which][name]:
                    self._set(which, own.get(name, key), value)

    def undo(self) -> None:
        """Take back the latest update."""
        for change in self._replaced[::-1]:
            self._set(*change)
        self._replaced.clear()

    def _set(self, which: int, key: Any, value: Any) -> None:
        obj = self.value
        if which == _ITEMS and not isinstance(obj, dict):
            self._replaced.append((which, key, list(obj)))
            obj.clear()
            (obj.extend if isinstance(obj, list) else obj.update)(value)
        elif type(obj) is collections.defaultdict and which == _ATTRIBUTES:
            self._replaced.append((which, key, obj.default_factory))
            obj.default_factory = value
        else:
            table = obj if which == _ITEMS else vars(obj)
            self._replaced.append((which, key, table.get(key, _ABSENT)))
            if value is _ABSENT:
                table.pop(key, None)
            else:
                table[key] = value


def _tables(obj: object, contents: Contents) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Its items and its attributes, by key. The items of a list or set count as one entry."""
    items, attributes = contents
    if isinstance(obj, list | set):
        return {None: items if isinstance(obj, list) else sorted(items, key=_digest)}, attributes
    return dict(items), attributes


def _digests(table: dict[Any, Any]) -> dict[int, int]:
    return {_digest(key): _digest(value) for key, value in table.items()}


def _digest(value: object) -> int:
    """It is the same for an object and its copy. It holds only within one process."""
    if type(value) in (str, int, float):
        return hash(repr(value))
    pickler = _Comparer(file := io.BytesIO())
    pickler.fast = True  # Then it does not matter which of the inner objects are shared.
    try:
        pickler.dump(value)
    except Exception:
        return id(value)
    return hash(file.getvalue())


class _Comparer(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is FunctionType:
            cells = [cell.cell_contents for cell in obj.__closure__ or ()]
            return tuple, ([obj.__qualname__, hash(obj.__code__), obj.__defaults__, cells],)
        return NotImplemented
