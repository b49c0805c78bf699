"""Reading the files that have been folded into a run's archives.

A folded file keeps its path: whoever does not find it there asks this module. A file is removed only once an archive
has it, so a reader that looks at the path first, and here second, cannot miss it.

An archive is a zip file without compression. Archives are numbered, created exclusively and never changed.
"""

from __future__ import annotations

import errno
import functools
import io
import os
import re
from collections.abc import Iterator

from slurmfun._format import nfs

FOLDER = "/archives"
LARGEST_FILE_BYTES = 1 << 20  # A larger file is never folded, so a larger result can be read straight from its journal.

_FOLDED_FOLDER = re.compile(r"(.*)(/ledger|/reports|/submissions|/inputs|/(?:claims|journals|lanes)/\d+)", re.DOTALL)
_ARCHIVE_NAME = re.compile(r"(\d+)\.zip")
_HEADER_BYTES = 30  # Each member of a zip file is a header of this size, its name, and then its content.


def read(path: str, *, fresh: bool = False) -> bytes | None:
    """The content of a folded file. With `fresh`, an archive is seen even if another machine has only just made it."""
    folder, _, name = path.rpartition("/")
    for archive, members in _archives_of(folder, fresh):
        if name in members:
            offset, size = members[name]
            with open(archive, "rb") as file:
                file.seek(offset)
                return file.read(size)
    return None


def has(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    return any(name in members for _, members in _archives_of(folder, False))


def names_in(folder: str, *, fresh: bool = False) -> set[str]:
    return {name for _, members in _archives_of(folder, fresh) for name in members}


def open_file(path: str) -> io.BufferedIOBase:
    """Open a file for reading, whether or not it has been folded."""
    try:
        return open(path, "rb")
    except FileNotFoundError:
        if (data := read(path, fresh=True)) is None:
            raise
        return io.BytesIO(data)


def sizes(root: str) -> dict[str, int]:
    """The size of each of a run's folded files, by its path from the root."""
    nfs.refresh(root + FOLDER)
    folders = (item for archive in paths(root) for item in _index(archive).items())
    return {f"{folder}/{name}": size for folder, members in folders for name, (_, size) in members.items()}


def paths(root: str) -> list[str]:
    """A run's archives, oldest first."""
    try:
        matches = filter(None, map(_ARCHIVE_NAME.fullmatch, os.listdir(root + FOLDER)))
    except (FileNotFoundError, NotADirectoryError):  # A mirror has none, and nor has a run that is never folded.
        return []
    return [f"{root}{FOLDER}/{match[0]}" for match in sorted(matches, key=lambda match: int(match[1]))]


def next_number(root: str) -> int:
    return max((int(os.path.basename(path).partition(".")[0]) + 1 for path in paths(root)), default=0)


def _archives_of(folder: str, fresh: bool) -> Iterator[tuple[str, dict[str, tuple[int, int]]]]:
    if match := _FOLDED_FOLDER.fullmatch(folder):
        root, relative = match.groups()
        for archive in (known := paths(root)):
            yield archive, _index(archive).get(relative, {})
        if fresh:  # This costs a write on NFS, which a reader that has found its file by now is spared.
            nfs.refresh(root + FOLDER)
            yield from ((each, _index(each).get(relative, {})) for each in paths(root) if each not in known)


def _index(archive: str) -> dict[str, dict[str, tuple[int, int]]]:
    """For each folder in an archive, the offset and the size of each of its files."""
    status = os.stat(archive)
    return _read_index(archive, (status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=32)
def _read_index(archive: str, version: object) -> dict[str, dict[str, tuple[int, int]]]:
    """Members are read by their offsets, and not by zipfile, so that one damaged record costs no other."""
    import zipfile

    index: dict[str, dict[str, tuple[int, int]]] = {}
    try:
        with zipfile.ZipFile(archive) as file:
            members = file.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):  # The first may also stand for an I/O error.
        raise OSError(errno.EIO, "the archive is damaged or cannot be read", archive) from None
    for member in members:
        folder, _, name = f"/{member.filename}".rpartition("/")
        offset = member.header_offset + _HEADER_BYTES + len(member.filename)
        index.setdefault(folder, {})[name] = offset, member.file_size
    return index
