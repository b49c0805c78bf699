"""The helper's part of folding: it moves the small files of a run that has ended into an archive.

Only files that can no longer change are moved. Each is removed only after it has been compared with its copy in an
archive that is on the disk. So this may be killed at any moment, and be done again, by any number of processes at once.
"""

from __future__ import annotations

import contextlib
import fnmatch
import os
import shutil
from collections.abc import Iterator, Sequence

from slurmfun._format import archive, journal, nfs

# A larger file is not worth copying. Whatever reads a larger result straight from its journal relies on this.
_LARGEST_BYTES = 1 << 20
_FEWEST_FILES = 10  # An archive is not made for fewer.


def fold(root: str, paths: Sequence[str], claim_folders: Sequence[str]) -> None:
    """Fold these files, and all the claims in these folders. Paths are from the run's root."""
    claims = [f"{folder}/{name}" for folder in claim_folders for name in _names(root + folder)]
    small = [path for path in [*_existing(root, paths), *claims] if _size(root + path) <= _LARGEST_BYTES]
    # The number is chosen first. If another process makes an archive after this, ours cannot be created.
    number, folded = len(archive.paths(root)), archive.sizes(root)
    new = [path for path in small if path not in folded]
    if len(new) >= _FEWEST_FILES:
        _add_archive(root, number, _contents(root, new))
    _remove_abandoned_drafts(root)
    _sync(root + archive.FOLDER)
    for path in small:
        if (copy := archive.read(root + path)) is not None and copy == _content(root + path):
            _remove(root + path)


def remove_unneeded(root: str, logs: Sequence[str], signal_folders: Sequence[str]) -> None:
    """Remove those of these logs that are empty, since a missing log reads the same, and these folders."""
    for log in _existing(root, logs):
        if not _size(root + log):
            nfs.refresh(root + log)
            if not _size(root + log):
                _remove(root + log)
    for folder in _existing(root, signal_folders):
        shutil.rmtree(root + folder, ignore_errors=True)


def _existing(root: str, paths: Sequence[str]) -> list[str]:
    """Those that are still in their folders. For a run that has been folded, this costs only a few listings."""
    folders = {path.rpartition("/")[0] for path in paths}
    present = {f"{folder}/{name}" for folder in folders for name in _names(root + folder)}
    return [path for path in paths if path in present]


def _names(folder: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        return os.listdir(folder)
    return []


def _size(path: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        return os.lstat(path).st_size
    return 0


def _content(path: str) -> bytes | None:
    """That of a claim is its holder."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.islink(path):
            return os.fsencode(os.readlink(path))
        with open(path, "rb") as file:
            return file.read()
    return None


def _contents(root: str, paths: list[str]) -> Iterator[tuple[str, bytes]]:
    """A damaged journal is left where it is, for whoever looks into it."""
    for path in paths:
        nfs.refresh(root + path)
        data = _content(root + path)
        if data and len(data) <= _LARGEST_BYTES and (not path.startswith("/journals/") or journal.is_complete(data)):
            yield path, data


def _add_archive(root: str, number: int, contents: Iterator[tuple[str, bytes]]) -> None:
    import zipfile

    folder = root + archive.FOLDER
    draft = f"{folder}/.{number}-{os.urandom(8).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            with zipfile.ZipFile(file, "w") as members:
                for path, data in contents:
                    members.writestr(path.lstrip("/"), data)
            file.flush()
            os.fsync(file.fileno())
        if members.filelist:
            with contextlib.suppress(FileExistsError, FileNotFoundError):  # Another process has come first.
                os.link(draft, f"{folder}/{number}.zip")
    finally:
        _remove(draft)


def _remove_abandoned_drafts(root: str) -> None:
    """A draft is of no more use once the archive with its number exists, even if its process is still alive."""
    folder, archives = root + archive.FOLDER, len(archive.paths(root))
    for number in range(archives):
        for name in fnmatch.filter(os.listdir(folder), f".{number}-*"):
            _remove(f"{folder}/{name}")


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _sync(folder: str) -> None:
    """The name of an archive must be on the disk before any of its files is removed."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
