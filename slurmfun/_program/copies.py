"""A job's side of the files that were uploaded for it: finding each copy, and refusing one that has lost a part."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable
from typing import Any

from slurmfun._errors import SlurmfunError
from slurmfun._format import inventory
from slurmfun._format.layout import COPY_FILES, Layout

_FEW_FOLDERS = 20
_TIME_PER_CHECK = 20  # The checks of more folders than those take at most one part in so many of a worker's time.


class CopiedFolder:
    """The copy of one of the user's folders. It is listed once, and after that only where it has changed.

    A purge does not wait for a call to end. A file that is gone cannot be opened, but a listing would just be shorter,
    so each folder is also checked when it is listed. That lets very many folders be checked less often between calls.
    """

    def __init__(self, origin: str, copy: str, name: str) -> None:
        self._origin, self._copy = origin, copy
        if (listed := inventory.read(copy)) is None:
            raise _lost(origin, copy)
        own = f"{COPY_FILES}/{name}/"
        self._names = {copy + path: names for path, names in listed.items() if f"{path}/".startswith(own)}
        self._changed: dict[str, int] = {}  # For each folder, its time of change when it was last seen to be whole.
        self._due = 0.0
        self.check()
        self._due = 0.0  # The first check has taken longer than the others will.
        if not _by_path:
            sys.addaudithook(_check_listing)
        _by_path.update(dict.fromkeys(self._names, self))

    def check(self) -> None:
        if (began := time.monotonic()) < self._due:
            return
        for path in self._names:
            self.check_one(path)
        if len(self._names) > _FEW_FOLDERS:
            self._due = began + _TIME_PER_CHECK * (time.monotonic() - began)

    def check_one(self, path: str) -> None:
        try:
            changed = os.stat(path).st_ctime_ns
        except OSError:
            changed = -1
        if changed != self._changed.get(path):
            self._changed[path] = changed  # The listing below is an event too.
            if not inventory.has_all(path, self._names[path]):
                del self._changed[path]
                self._due = 0
                raise _lost(self._origin, self._copy)


def _check_listing(event: str, arguments: tuple[Any, ...]) -> None:
    is_listing = event in ("os.listdir", "os.scandir") and isinstance(arguments[0], str | os.PathLike)
    if is_listing and (path := os.path.normpath(arguments[0])) in _by_path:
        _by_path[path].check_one(path)


_by_path: dict[str, CopiedFolder] = {}  # By the path of each folder in them.
_found: dict[str, CopiedFolder] = {}
_origins: set[str] = set()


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
    _origins.add(os.path.normpath(origin))
    if os.path.isdir(path) and os.path.islink(copy):
        _found[path] = _by_path.get(path) or CopiedFolder(origin, copy, name)
    return path


def take_found() -> Iterable[CopiedFolder]:
    """The folders that have been found since this was last asked."""
    taken = list(_found.values())
    _found.clear()
    return taken


def take_origins() -> set[str]:
    """Those of the files and folders that have been found since this was last asked."""
    taken = _origins.copy()
    _origins.clear()
    return taken


def _lost(origin: str, copy: str) -> SlurmfunError:
    return SlurmfunError(
        f"the cluster's copy of {origin} is gone from {copy}, or a part of it is, perhaps after a purge of old files. "
        "Resubmit the call from the machine that has the original, which uploads it again."
    )
