"""Files and folders on the driver's machine, as arguments. A job imports this module if its call has one.

A `File` in an argument is pickled as a call of `path_of`, which makes that name part of the format.
"""

from __future__ import annotations

import functools
import hashlib
import os
import pathlib
import stat
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from slurmfun._errors import OptionError, SlurmfunError
from slurmfun._format.layout import RUN_VARIABLE
from slurmfun._program import copies, values

# A file that is written twice within one tick of its file system's clock keeps its time of change.
_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0
_MANY_FILES = 100

# Over SSH a job gets a copy. On a shared disk it gets the file itself, which under `cache=` must not have changed.
Route = Literal["copy", "unchanged", "as it is"]


class File:
    """Marks a file or a folder, anywhere inside an argument. The function gets a `pathlib.Path` in its place.

    On a shared disk that is the same path. Over SSH it is that of a read-only copy, which is uploaded only once.
    """

    __module__ = "slurmfun"
    __slots__ = ("path",)

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)) or "\0" in text:
            raise OptionError(f"File takes the path of a file or a folder, not {path!r}")
        self.path = pathlib.Path(os.path.expanduser(text)).absolute()

    def __init_subclass__(cls) -> None:
        raise TypeError("File cannot be subclassed. Keep a File in an attribute of your own class instead.")

    def __fspath__(self) -> str:
        return str(self.path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return File, (str(self.path),)

    def __repr__(self) -> str:
        return f"File({str(self.path)!r})"


class Entry(NamedTuple):
    """One file, as far as can be told without reading it."""

    size: int
    modified: int
    is_executable: bool
    changed: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> Entry:
        return cls(status.st_size, status.st_mtime_ns, bool(status.st_mode & 0o100), status.st_ctime_ns, status.st_ino)


class FileTree(NamedTuple):
    """A file or a folder at one moment."""

    origin: str
    entries: dict[str, Entry | None]  # By the rest of the path after `origin`. None stands for a folder.

    @property
    def name(self) -> str:
        return _name_of(self.origin)

    def stamp(self) -> str:
        """This is the same on every machine that shares the disk."""
        return digest_of([(path, entry and entry[:2]) for path, entry in self.entries.items()])


def list_files(origin: str) -> FileTree:
    """Links are followed. Any later change to one of the files will show in its entry."""
    try:
        listing = FileTree(origin, dict(_walk(origin, "", ())))
    except OSError as error:
        raise OptionError(f"File({origin!r}) cannot be sent: {error.filename}: {error.strerror}") from None
    newest = max((entry.changed for entry in listing.entries.values() if entry), default=0)
    tick = _TICK_SECONDS if newest % 10**9 else _COARSE_TICK_SECONDS
    time.sleep(min(tick, max(0, newest / 1e9 + tick - time.time())))
    return listing


def _walk(origin: str, path: str, above: tuple[tuple[int, int], ...]) -> Iterator[tuple[str, Entry | None]]:
    status = os.stat(origin + path)
    if stat.S_ISREG(status.st_mode):
        yield path, Entry.of(status)
    elif not stat.S_ISDIR(status.st_mode):
        raise OSError(0, "It is neither a file nor a folder", origin + path)
    elif (identity := (status.st_dev, status.st_ino)) in above:
        raise OSError(0, "It is a link to a folder that holds it", origin + path)
    else:
        yield path, None
        for name in sorted(os.listdir(origin + path)):
            yield from _walk(origin, f"{path}/{name}", (*above, identity))


def _name_of(origin: str) -> str:
    return os.path.basename(os.path.normpath(origin)) or "root"


def digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


_is_only_shown = ContextVar("is_only_shown", default=False)
# Within this, the arguments that are loaded have each File as the user gave it.
as_given = functools.partial(values.assigned, _is_only_shown, True)


def path_of(origin: str, mark: str, stamp: str) -> object:
    if _is_only_shown.get():
        return File(origin)
    if (root := os.environ.get(RUN_VARIABLE)) is None:  # The call is being run in the driver's process.
        return pathlib.Path(origin)
    if stamp:
        check(origin, stamp)
        _stamps[os.path.normpath(origin)] = stamp
    return pathlib.Path(copies.find(root, origin, mark, _name_of(origin)) if mark else origin)


_stamps: dict[str, str] = {}
_latest: dict[str, tuple[FileTree, str, float]] = {}  # A large folder's listing, its stamp, and when that is too old.


def take_stamps() -> dict[str, str]:
    """Those of the files that have been loaded since this was last asked, and that must stay as they are."""
    taken = _stamps.copy()
    _stamps.clear()
    return taken


def check(origin: str, stamp: str) -> None:
    if not is_as_stamped(origin, stamp):
        raise SlurmfunError(
            f"{origin} has changed since the call was submitted, and the cache would take the result for that of the "
            "earlier content. Start the map again."
        )


def is_as_stamped(origin: str, stamp: str, inside: str = "") -> bool:
    """A large folder is listed only so often that this takes little time. The file `inside` is always looked at."""
    try:
        listing, found, expiry = _latest.get(origin, (FileTree(origin, {}), "", 0))
        if (began := time.monotonic()) > expiry:
            found = (listing := list_files(origin)).stamp()
            if len(listing.entries) > _MANY_FILES:
                _latest[origin] = listing, found, began + 10 * (time.monotonic() - began)
        entry = listing.entries.get(inside)
        return found == stamp and (entry is None or Entry.of(os.stat(origin + inside)) == entry)
    except (OptionError, OSError):
        return False
