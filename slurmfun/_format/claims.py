"""Claims decide, by one atomic create, who gets a piece of work.

A claim is a symbolic link whose target names its holder: unlike a file, it is created together with
its content, on NFS too. The attempts at a slice form a chain, `FIRST.0`, `FIRST.1` and so on. Only a
later start of the same job, or a driver that knows the holder to be dead, takes the next one.

A claim holds for ever. Once it has been folded, its link can be made again, so the archive outranks it.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Callable

from slurmfun._format import archive

DRIVER = "driver"

_EMPTY_SECONDS = 30


def start_name(job: str, restart: int) -> str:
    """One start of a job. A requeued job keeps its id, and starts again."""
    return f"{job}.{restart}"


def parse_start(name: str) -> tuple[str, int]:
    job, restart = name.split(".")[:2]
    return job, int(restart)


def claim(path: str, name: str) -> str:
    """Try to take a claim, and say who holds it."""
    return _claim(path, name, fresh=not os.path.islink(path))


def _claim(path: str, name: str, *, fresh: bool) -> str:
    holder = ""
    if not archive.has(path):
        with contextlib.suppress(FileNotFoundError):  # It may be folded just as it is read.
            holder = _link(path, name)
    folded = archive.read(path, fresh=fresh)
    return folded.decode() if folded else holder or _link(path, name)


def _link(path: str, name: str) -> str:
    try:
        os.symlink(name, path)
    except FileExistsError:
        return _read(path)
    return name


def holder_of(path: str) -> str:
    holder = ""
    with contextlib.suppress(FileNotFoundError):
        holder = _read(path)
    return (archive.read(path, fresh=not holder) or b"").decode() or holder


def _read(path: str) -> str:
    """On BeeGFS, a link that has just been made can be read as empty for a moment."""
    deadline = time.monotonic() + _EMPTY_SECONDS
    while not (holder := os.readlink(path)):
        if time.monotonic() > deadline:
            raise OSError(errno.EIO, "the claim is still empty", path)
        time.sleep(0.05)
    return holder


def take(directory: str, first: int, name: str, is_dead: Callable[[str, int], bool]) -> list[str] | None:
    """Take the next attempt at a slice. Gives the earlier holders, or None if the slice is another's."""
    earlier: list[str] = []
    # Claims are folded only when no job is still to start, so a job's first start can trust what NFS has cached.
    fresh = name == DRIVER or parse_start(name)[1] > 0
    while (holder := _claim(f"{directory}/{first}.{len(earlier)}", name, fresh=fresh)) != name:
        if holder == DRIVER or not is_dead(*parse_start(holder)):
            return None
        earlier.append(holder)
    return earlier


def fence(directory: str, slices: list[int], dead: dict[str, int], unclaimed_too: bool) -> dict[int, str]:
    """Take slices for the driver, so that no worker can start or resume them.

    `dead` gives each job's last start that is known to be over. The answer has the slices that are
    now fenced, each with its last worker, if it had one.
    """
    for folder in os.path.dirname(directory), directory:  # Not the run's own, which may have been deleted.
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
    names = set(os.listdir(directory)) | archive.names_in(directory, fresh=True)
    fenced = {}
    for first in slices:
        if unclaimed_too or f"{first}.0" in names:
            earlier = take(directory, first, DRIVER, lambda job, restart: restart <= dead.get(job, -1))
            if earlier is not None:
                fenced[first] = earlier[-1] if earlier else ""
    return fenced
