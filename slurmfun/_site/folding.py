"""The helper's part of folding: it moves the small files of a run that has ended into an archive.

Only files that can no longer change are moved. Each is removed only after it has been compared with its copy in an
archive that is on the disk. So this may be killed at any moment, and be done again, by any number of processes at once.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence

from slurmfun._format import archive, journal, nfs

_ARCHIVE_BYTES = 256 << 20  # An archive is closed at about this size, so that folding needs little free space.
_FEWEST_MEMBERS = 10  # An archive is not made for fewer files.


def fold(root: str, paths: Sequence[str], folders: Sequence[str]) -> bool:
    """Fold all the files in these folders, and these files. Paths are from the run's root.

    This makes one archive at most, and says whether it is full, so that there may be more to fold.
    """
    _remove_drafts(root)
    listed = [f"{folder}/{name}" for folder in folders for name in _names(root + folder) if not name.startswith(".")]
    present = [*listed, *_existing(root, paths)]
    # The number is chosen first. If another process makes an archive after this, ours cannot be created.
    number, folded = archive.next_number(root), archive.sizes(root)
    new = [path for path in present if path not in folded and _size(root + path) <= archive.LARGEST_FILE_BYTES]
    is_full = len(new) >= _FEWEST_MEMBERS and _add_archive(root, number, _contents(root, new))
    _sync(root + archive.FOLDER)
    folded = archive.sizes(root)
    for path in present:
        if path in folded and archive.read(root + path) == _content(root + path):
            _remove(root + path)
    return is_full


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
        is_small = data and len(data) <= archive.LARGEST_FILE_BYTES
        if data and is_small and (not path.startswith("/journals/") or journal.is_complete(data)):
            yield path, data


def _add_archive(root: str, number: int, contents: Iterator[tuple[str, bytes]]) -> bool:
    """True if the archive became full."""
    import zipfile

    folder, size = root + archive.FOLDER, 0
    draft = f"{folder}/.{os.urandom(8).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            with zipfile.ZipFile(file, "w") as members:
                for path, data in contents:
                    members.writestr(path.lstrip("/"), data)
                    if (size := size + len(data)) >= _ARCHIVE_BYTES:
                        break
            file.flush()
            os.fsync(file.fileno())
        if size:
            with contextlib.suppress(FileExistsError, FileNotFoundError):  # Another process has taken over.
                os.link(draft, f"{folder}/{number}.zip")
    finally:
        _remove(draft)
    return size >= _ARCHIVE_BYTES


def _remove_drafts(root: str) -> None:
    """A fold that was killed leaves its draft. One that is still going on loses it, and so leaves the work to us."""
    for name in _names(root + archive.FOLDER):
        if name.startswith("."):
            _remove(f"{root}{archive.FOLDER}/{name}")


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
