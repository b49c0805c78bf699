"""The paths that the function's data and code name. Each call may hand any of them to compiled code."""

from __future__ import annotations

import os

from slurmfun._modules import ownership
from slurmfun._worker.dependencies import names
from slurmfun._worker.dependencies.observer import Observer
from slurmfun._worker.dependencies.sightings import IN_CODE, IN_DATA


class FunctionNames:
    FEW = 16  # More paths than this are looked at once for all of a worker's calls, and not for each.

    def __init__(self, observer: Observer) -> None:
        self.has_paths = False
        self._observer = observer
        self._roots: dict[int, object] = {}
        self._found = names.Found([], [], [])
        self._modules = 0  # How many of the user's there were when the paths were found.
        self._noted_once: set[str] = set()

    def add(self, *roots: object) -> None:
        """Add the function, or classes of which the arguments have instances."""
        if any(id(root) not in self._roots for root in roots):
            self._roots |= {id(root): root for root in roots}
            self._find()

    def look_again(self) -> None:
        """The call may have imported a module, which names more."""
        if len(ownership.users_modules()) != self._modules:
            self._find()

    def _find(self) -> None:
        self._found, self._modules = names.reached_by(list(self._roots.values())), len(ownership.users_modules())
        self.has_paths = bool(self._found.in_data or self._found.in_code)

    def note(self, may_have_unseen_code: bool) -> None:
        """Python's own events tell which of many paths, or of those in the code, its code has used."""
        for how, paths in (IN_DATA, self._found.in_data), (IN_CODE, self._found.in_code):
            if len(paths) <= self.FEW and (how == IN_DATA or may_have_unseen_code):
                for path in paths:
                    self._observer.name(how, path)
            elif self._observer.has_unseen_code and not self._noted_once.issuperset(paths):
                for path in filter(os.path.isfile, set(paths) - self._noted_once):
                    self._observer.name(how, path, is_lasting=True)
                self._noted_once.update(paths)
