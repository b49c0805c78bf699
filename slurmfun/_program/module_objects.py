"""Objects that the script has imported from one of the user's modules, as with `from lab import TABLE`.

At home the script and the module have one such object, which the script may have changed. So it is pickled as a
reference to the module's, and the job gives that the contents which it had at home.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import pickle
from collections.abc import Iterable
from typing import Any

from slurmfun._program import ownership

_CONTAINERS = (dict, list, set, collections.OrderedDict, collections.Counter, collections.defaultdict)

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


def has_contents(obj: Any, earlier: Contents) -> bool:
    """Whether it holds the very same objects as it did."""

    def ids(contents: Contents) -> list[int]:
        items = [each for pair in contents[0] for each in pair] if isinstance(obj, dict) else contents[0]
        return list(map(id, [*items, *contents[1], *contents[1].values()]))

    return ids(contents_of(obj)) == ids(earlier)


def find(reference: Reference) -> Any:
    """In a job. If the module does not make such an object itself, it is given an empty one."""
    module, name, cls = reference
    try:
        owner = importlib.import_module(module)
    except ImportError:  # With `ship=False` the job may lack the module, and then only the script has the object.
        return cls.__new__(cls)  # type: ignore[call-overload]
    if type(getattr(owner, name, None)) is not cls:
        setattr(owner, name, cls.__new__(cls))  # type: ignore[call-overload]
    return getattr(owner, name)


def is_like(obj: Any, contents: Contents) -> bool:
    """If so it is left alone, since the module may know the objects in it by their identity."""
    with contextlib.suppress(Exception):
        return pickle.dumps(contents_of(obj)) == pickle.dumps(contents)
    return False


def fill(obj: Any, contents: Contents) -> None:
    items, attributes = contents
    if type(obj) in _CONTAINERS:
        obj.clear()
        if isinstance(obj, dict):
            for key, value in items:
                obj[key] = value
        else:
            (obj.extend if isinstance(obj, list) else obj.update)(items)
    getattr(obj, "__dict__", {}).clear()
    for name, value in attributes.items():
        object.__setattr__(obj, name, value)
