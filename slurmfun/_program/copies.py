"""A job's side of the files that were uploaded for it: finding each copy, and refusing one that has lost a part."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable

from slurmfun._errors import SlurmfunError
from slurmfun._format import inventory
from slurmfun._format.layout import COPY_FILES, Layout

_FEW_FOLDERS = 20
_TIME_PER_CHECK = 20  # The checks of more folders than those take at most one part in so many of a worker's time.


class CopiedFolder:
    """The copy of one of the user's folders. It is listed once, and after that only where it has changed."""

    def __init__(self, origin: str, copy: str, name: str) -> None:
        self._origin, self._copy = origin, copy
        if (listed := inventory.read(copy)) is None:
            raise _lost(origin, copy)
        own = f"{COPY_FILES}/{name}/"
        self._names = {path: names for path, names in listed.items() if f"{path}/".startswith(own)}
        self._changed: dict[str, int] = {}  # For each folder, its time of change when it was last seen to be whole.
        self._due = 0.0

    def check(self) -> None:
        """One with very many folders is not looked at before each of many short calls."""
        if (began := time.monotonic()) < self._due:
            return
        is_first = not self._changed
        for path, names in self._names.items():
            try:
                changed = os.stat(self._copy + path).st_ctime_ns
            except OSError:
                raise _lost(self._origin, self._copy) from None
            if changed != self._changed.get(path) and not inventory.has_all(self._copy + path, names):
                raise _lost(self._origin, self._copy)
            self._changed[path] = changed
        if len(self._names) > _FEW_FOLDERS and not is_first:
            self._due = began + _TIME_PER_CHECK * (time.monotonic() - began)


_folders: dict[str, CopiedFolder] = {}  # By path.
_found: dict[str, CopiedFolder] = {}
_names: set[str] = set()


def find(root: str, origin: str, mark: str, name: str) -> str:
    """The path of the copy that the run in `root` has noted under this mark."""
    layout = Layout(root)
    try:
        with open(layout.copy_note(mark)) as note:
            copy = f"{layout.copies}/{note.readline().strip()}"
    except FileNotFoundError:  # In format 2 a copy has its mark for a name, and is a folder without an inventory.
        copy, path = f"{layout.copies}/{mark}", f"{layout.copies}/{mark}/{name}"
    else:
        path = f"{copy}{COPY_FILES}/{name}"
    if not os.path.exists(path):
        raise _lost(origin, copy)
    _names.add(name)
    if os.path.isdir(path) and os.path.islink(copy):
        _found[path] = _folders[path] = _folders.get(path) or CopiedFolder(origin, copy, name)
        _folders[path].check()
    return path


def take_found() -> Iterable[CopiedFolder]:
    """The folders that have been found since this was last asked."""
    taken = list(_found.values())
    _found.clear()
    return taken


def take_names() -> set[str]:
    """Those of the files and folders that have been found since this was last asked."""
    taken = _names.copy()
    _names.clear()
    return taken


def _lost(origin: str, copy: str) -> SlurmfunError:
    return SlurmfunError(
        f"the cluster's copy of {origin} is gone from {copy}, or a part of it is, perhaps after a purge of old files. "
        "Resubmit the call from the machine that has the original, which uploads it again."
    )
