"""Noticing when the import of a module begins and ends.

Python sets `_initializing` on a module's spec while it runs the module's code. The finder here lets the other finders
do their work, and gives the spec a class that reports this. So no loader is replaced, and no traceback gets a frame.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec

from slurmfun._modules import history, ownership

_waiting: dict[str, list[Callable[[], None]]] = {}  # By the name of a module.
_entered: dict[str, contextlib.ExitStack] = {}

# In a job, this gives the conditions under which one of the user's modules is to be imported.
conditions_for: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


class _WatchedSpec(ModuleSpec):
    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name != "_initializing":
            return
        if value:  # The module is not yet in `sys.modules`.
            location = next(iter(self.submodule_search_locations or ()), self.origin)
            if ownership.is_users(self.name) if "." in self.name else ownership.is_users_at(self.name, location):
                _entered[self.name] = stack = contextlib.ExitStack()
                stack.enter_context(conditions_for(self.name))
                history.begin_import(self.name)
            return
        self.__class__ = ModuleSpec  # type: ignore[assignment]
        with _entered.pop(self.name, contextlib.nullcontext()):
            history.end_import(self.name)
        if self.name in sys.modules:  # Otherwise the import has failed.
            for action in _waiting.pop(self.name, ()):
                action()


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if target is not None:  # The module is being reloaded, which Python does not report.
            history.forget(name)
            return None
        if "." in name and name not in _waiting and not ownership.is_users(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(_FINDER) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, None)):
                _watch(spec)
                return spec
        return None


_FINDER = _Finder()


def _watch(spec: object) -> None:
    if type(spec) is ModuleSpec:
        spec.__class__ = _WatchedSpec


def install() -> None:
    """Start watching, and take note of the user's modules that are there already."""
    sys.meta_path.insert(0, _FINDER)
    modules = ownership.users_modules().values()
    running = [each for each in modules if is_being_imported(each)]
    history.start([each for each in modules if each not in running])
    for module in running:
        _watch(module.__spec__)
        history.begin_import(module.__name__)


def add_finder(finder: object) -> None:
    """Put a finder in front of all the others that find modules."""
    sys.meta_path.insert(sys.meta_path.index(_FINDER) + 1, finder)  # type: ignore[arg-type]


def is_being_imported(module: object) -> bool:
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Do something as soon as a module has been imported, which may be now or never."""
    if name in sys.modules:
        action()
    else:
        _waiting.setdefault(name, []).append(action)
