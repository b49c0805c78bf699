"""The paths that the function's data and code name. Each call may hand any of them to compiled code."""

from __future__ import annotations

import os

from slurmfun._modules import ownership
from slurmfun._worker.dependencies import names
from slurmfun._worker.dependencies.observer import Observer
from slurmfun._worker.dependencies.sightings import IN_CODE, IN_DATA


class FunctionNames:
    def __init__(self, observer: Observer) -> None:
        self.has_paths = False
        self._observer = observer
        self._roots: dict[int, object] = {}
        self._found = names.Found([], [], [])
        self._folders_in_code: list[str] = []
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
        self._folders_in_code = list(filter(os.path.isdir, self._found.in_code))
        self.has_paths = bool(self._found.in_data or self._found.in_code)

    def note(self, may_have_unseen_code: bool) -> None:
        """Many files are looked at once for all of a worker's calls, and only if compiled code is in use."""
        in_code = self._found.in_code if may_have_unseen_code else []
        for how, paths in (IN_DATA, self._found.in_data), (IN_CODE, in_code):
            for path in paths if len(paths) <= names.FEW else ():
                self._observer.name(how, path)
            if len(paths) > names.FEW and self._observer.has_unseen_code and not self._noted_once.issuperset(paths):
                for path in filter(os.path.isfile, set(paths) - self._noted_once):
                    self._observer.name(how, path, is_lasting=True)
                self._noted_once.update(paths)
        for folder in self._folders_in_code if may_have_unseen_code else ():
            self._observer.name(IN_CODE, folder)
