"""Removing the copies and environments that no run uses.

A run names what it uses before it looks for it, so that nothing is removed from under it.
"""

from __future__ import annotations

import contextlib
import glob
import os

from slurmfun._site import files
from slurmfun._site.shared import publishing


def find(workdir: str, except_by: list[str], build_seconds: float) -> dict[str, int]:
    """With their sizes, the environments and copies that no run names, apart from these runs.

    What a killed process has left counts too, once nothing has been added to it for `build_seconds`.
    """
    used, top = _used(workdir, except_by), glob.escape(workdir)
    paths = glob.glob(f"{top}/.environments/*") + glob.glob(f"{top}/.uploads/copies/*")
    published = {path for path in paths if "-" not in os.path.basename(path)}
    found = [path for path in published if os.path.basename(path) not in used]
    complete = set(map(os.path.realpath, published))
    builds = [path for path in paths if path not in published and os.path.realpath(path) not in complete]
    for path in builds + glob.glob(f"{top}/.uploads/contents/*.part"):
        found += [path] if min(files.ages(workdir, [path]), default=0) > build_seconds else []
    return {
        path: sum(files.sizes(path).values()) if os.path.isdir(path) else files.size(path) or 0
        for path in sorted(found)
    }


def remove(workdir: str, paths: list[str]) -> None:
    _remove_unless_used(workdir, paths)
    stored = glob.glob(f"{glob.escape(workdir)}/.uploads/contents/*")
    _remove_unlinked([path for path in stored if not path.endswith(".part")])


def give_up(workdir: str, note: str, copies: list[str], contents: list[str]) -> None:
    """Give back the room that a failed upload has taken. `note` is its run's note that it uses the copies."""
    for path in [note, *(f"{each}.part" for each in contents)]:
        publishing.remove(path)
    used = _used(workdir, [])
    _remove_unless_used(workdir, [path for path in copies if os.path.basename(path) not in used])
    _remove_unlinked(contents)


def _remove_unless_used(workdir: str, paths: list[str]) -> None:
    """Each is hidden first. A run that has begun to use it by then is seen afterwards, and it is put back."""
    hidden = {path: f"{os.path.dirname(path)}/.deleted-{os.urandom(8).hex()}" for path in paths}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.rename(path, hidden[path])
    used = _used(workdir, [])
    for path, aside in hidden.items():
        if os.path.basename(path) in used and not os.path.lexists(path):  # Otherwise the run has made it again.
            with contextlib.suppress(OSError):
                os.rename(aside, path)
                continue
        publishing.remove(os.path.realpath(aside))
        publishing.remove(aside)


def _remove_unlinked(contents: list[str]) -> None:
    for path in contents:
        with contextlib.suppress(FileNotFoundError):
            if os.stat(path).st_nlink == 1:
                os.unlink(path)


def _used(workdir: str, except_by: list[str]) -> set[str]:
    runs = set(os.listdir(workdir) if os.path.isdir(workdir) else ()) - set(except_by)
    lists = (path for run in runs for path in glob.glob(f"{glob.escape(f'{workdir}/{run}')}/uses/*"))
    return {os.path.basename(os.fsdecode(line)) for path in lists for line in (files.read(path) or b"").splitlines()}
