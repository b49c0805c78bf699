"""Telling the user's own code and objects from those of libraries."""

from __future__ import annotations

import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CARRIED_PACKAGES = frozenset({"slurmfun", "cloudpickle", "tenacity"})  # Every job gets these from the bundle.

CACHED_FUNCTION = type(functools.cache(abs))

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_CONTAINER_MODULES = {"builtins", "collections", "functools", "types"}


def is_installed(root: str, name: str = "") -> bool:
    """Whether the module of this name in this directory is in the standard library or in an installed distribution."""
    if "-packages" in root and {"site-packages", "dist-packages"} & set(root.split("/")):
        return True
    return f"{root}/".startswith(f"{_STANDARD_LIBRARY}/") or name in _installed_in(root)


@functools.lru_cache(maxsize=64)
def _installed_in(root: str) -> frozenset[str]:
    """The top-level names that `pip install --target` has put in a directory."""
    names: set[str] = set()
    for entry in os.listdir(root) if os.path.isdir(root) else ():
        if entry.endswith(".dist-info") and os.path.isfile(record := f"{root}/{entry}/RECORD"):
            with open(record, encoding="utf-8") as file:
                names.update(line.partition("/")[0].partition(".")[0] for line in file)
    return frozenset(names)


def is_users(module: object) -> bool:
    """Whether this is the name of the script or of one of the user's own modules."""
    if (top := str(module).partition(".")[0]) == "__main__" or top not in sys.modules:
        return top == "__main__"
    names = getattr(sys.modules[top], "__dict__", {})
    return is_users_at(top, next(iter(names.get("__path__") or ()), None) or names.get("__file__"))


@functools.lru_cache(maxsize=4096)
def is_users_at(name: str, location: object) -> bool:
    """Whether the top-level module in this file or folder is the user's."""
    is_ours = name in CARRIED_PACKAGES or not isinstance(location, str) or "/" not in location
    return not is_ours and not is_installed(os.path.dirname(str(location)), name)


def script() -> dict[str, Any]:
    """The globals of the script or notebook."""
    return vars(sys.modules["__main__"])


def is_users_script() -> bool:
    """Whether the program is the user's. It is not when a tool such as pytest has imported the user's code."""
    file = script().get("__file__")
    return not isinstance(file, str) or _is_users_file(file)


@functools.cache
def _is_users_file(file: str) -> bool:
    import sysconfig

    folder = os.path.dirname(os.path.abspath(file))
    return not is_installed(folder) and folder != sysconfig.get_path("scripts")


def users_modules() -> dict[str, ModuleType]:
    """Those that have been imported, apart from the script."""
    found = (
        (name, sys.modules.get(name)) for name in _users_module_names(len(sys.modules), next(reversed(sys.modules)))
    )
    return {name: module for name, module in found if isinstance(module, ModuleType)}


@functools.lru_cache(maxsize=1)
def _users_module_names(module_count: int, latest: str) -> list[str]:
    names = list(sys.modules)
    tops = {name for name in names if "." not in name and not name.startswith("__") and is_users(name)}
    return [name for name in names if name.partition(".")[0] in tops]


def held_by_user(roots: Iterable[object]) -> dict[int, object]:
    """By id, what these lead to through containers and the user's own objects, but not through those of libraries.

    A library may have rules of its own for what it holds. Two pandas frames, for example, share their memory only
    until one of them is changed.
    """
    held: dict[int, object] = {}
    is_open: Callable[[type], bool] = functools.cache(_is_open)
    waiting = list(roots)
    while waiting:
        if id(obj := waiting.pop()) not in held:
            held[id(obj)] = obj
            if is_open(cls := type(obj)):
                waiting += [each for each in gc.get_referents(obj) if type(each) not in (int, float, str)]
                waiting += [vars(obj)] if cls.__module__ not in _CONTAINER_MODULES and hasattr(obj, "__dict__") else []
    return held


def _is_open(cls: type) -> bool:
    if issubclass(cls, type | ModuleType | FunctionType):
        return False
    return cls.__module__ in _CONTAINER_MODULES or cls.__name__ in ("Arguments", "Step") or is_users(cls.__module__)
