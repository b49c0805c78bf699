"""Giving a run its own copy of what an earlier run has stored.

A large file is not copied. It gets a second name, which outlasts the first and takes no more space.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from slurmfun._format import archive, journal
from slurmfun._format.dependencies import path_states, records
from slurmfun._site import files
from slurmfun._site.cache import checking, relocation
from slurmfun._site.cache.stored import Piece, StoredResults

if TYPE_CHECKING:
    from slurmfun._site.cache.stored import Location

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # These are about the new run, and not about the earlier one.


def copy_results(root: str, folder: str, source: str, pieces: Sequence[Any]) -> list[Any]:
    """For each piece this gives its new locations and the number in its first record, or None if it is damaged."""
    copier, copied = _Copier(root, folder, StoredResults(source)), []
    for piece in pieces:
        try:
            copied.append(copier.copy(Piece(*piece)))
        except (OSError, ValueError, TypeError) as error:
            if getattr(error, "errno", None) in NO_ROOM:
                raise
            copied.append(None)
    if copier.data:
        files.create(root, root + copier.path, bytes(copier.data))
    return copied


class _Copier:
    def __init__(self, root: str, folder: str, stored: StoredResults) -> None:
        self.path, self.data = f"{folder}/{os.urandom(8).hex()}", bytearray()  # The file for the small results.
        self._root, self._folder, self._stored = root, folder, stored
        self._shared: set[str] = set()
        self._without_files: set[bytes] = set()  # The records that need nothing more to be copied.

    def copy(self, piece: Piece) -> Any:
        # A linked record keeps its number, and all ranks must agree.
        number = piece.numbers[0] if any(map(piece.is_large, piece.locations)) else piece.first
        return [self._copy_rank(piece, location, number) for location in piece.locations], number

    def _copy_rank(self, piece: Piece, location: Location, number: int) -> Location:
        if piece.is_large(location):
            folder = self._copy_files(self._stored.records_of(piece, location)[0], piece.first, piece.there)
            if not (folder and _contains(self._stored.root + location[0], *location[1:], relocation.sign_of(folder))):
                return self._link_record(*location)
        start = len(self.data)
        payloads = self._stored.payloads(piece, location)
        for offset, (payload, record) in enumerate(zip(map(bytes, payloads), records.records_in(payloads))):  # noqa: B905
            old = record not in self._without_files and self._copy_files(
                record, piece.first + offset, piece.there + offset
            )
            if old and relocation.names(payload, old):
                payload = relocation.relocate(payload, old, f"{self._root}/calls/{piece.first + offset}")
            self.data += journal.frame(journal.VALUE, number + offset, 0, 0, payload)
        return self.path, start, len(self.data)

    def _copy_files(self, record: bytes, index: int, there: int) -> str | None:
        """Copy the entries that the record shares with others, and the call's folder. Gives that, if it has one."""
        entries = records.decode(record)
        for name in self._stored.shared_names(entries, self._shared):
            path = f"{records.FOLDER}/{name}"
            files.replace(self._root, self._root + path, files.read(self._stored.root + path) or b"")
            self._shared.add(name)
        if not (own := [entry for entry in entries if entry.kind == records.OWN]):
            self._without_files.add(record)
            return None
        old, new = f"{self._stored.root}/calls/{there}", f"{self._root}/calls/{index}"
        try:
            for _, name, state in own:
                self._copy_own(old, new, name, state)
        except (OSError, ValueError):
            shutil.rmtree(new, ignore_errors=True)  # The call may now run, and must not find half of these.
            raise
        return old

    def _copy_own(self, old: str, new: str, name: str, state: str) -> None:
        """A later stage may write to its input. So a small file is copied, and a linked one is made read-only."""
        if state == path_states.FOLDER:
            return files.write(self._root, f"{new}{name}/", b"")
        with contextlib.suppress(FileNotFoundError):  # An earlier try may have been cut short.
            os.unlink(new + name)
        if state == records.ANY_LINK:
            return os.symlink(relocation.relocate_text(os.readlink(old + name), old, new), new + name)
        if (status := os.stat(old + name)).st_size <= archive.LARGEST_FILE_BYTES:
            shutil.copy(old + name, new + name)
        else:
            os.chmod(old + name, stat.S_IMODE(status.st_mode) & ~0o222)
            _link(old + name, new + name)
        if not checking.own_file_holds(new + name, state):
            raise ValueError(f"{old}{name} has changed")
        return None

    def _link_record(self, path: str, start: int, stop: int) -> Location:
        name = f"{self._folder}/{hashlib.sha256(os.fsencode(self._stored.root + path)).hexdigest()[:16]}"
        files.write(self._root, f"{self._root}{self._folder}/", b"")
        _link(self._stored.root + path, self._root + name)
        if not journal.is_intact_in(self._root + name, start, stop):
            raise ValueError("the record is damaged")
        return name, start, stop


def _contains(path: str, start: int, stop: int, text: bytes) -> bool:
    step = 1 << 20
    return any(
        text in (files.read(path, at, min(stop, at + step + len(text))) or b"") for at in range(start, stop, step)
    )


def _link(old: str, new: str) -> None:
    """Sites purge old files, so it is also made younger. That is done by whole days, which its stamp overlooks."""
    try:
        os.link(old, new)
    except FileExistsError:
        pass
    except OSError as error:  # Some file systems, such as BeeGFS, link only within a directory.
        if error.errno == errno.ENOENT:
            raise
        draft = f"{os.path.dirname(new)}/.{os.urandom(8).hex()}"
        try:
            os.replace(shutil.copy2(old, draft), new)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
    now, modified = int(time.time() * 10**9), os.stat(new).st_mtime_ns
    os.utime(new, ns=(now, now - (now - modified) % path_states.DAY_NANOSECONDS if modified < now else modified))


def link_equal_files(root: str, others: Sequence[str], digests: Sequence[Sequence[str]]) -> list[str]:
    """Give a new run those of these files that another run has under the same path. This gives their paths."""
    linked = []
    for path, digest in digests:
        for other in others:
            with contextlib.suppress(OSError):
                if _digest_of(other + path) == digest:
                    files.write(root, f"{os.path.dirname(root + path)}/", b"")
                    _link(other + path, root + path)
                    linked.append(path)
                    break
    return linked


def _digest_of(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def copy_classes(root: str, folder: str, paths: Sequence[str]) -> list[str]:
    """Each file is named after its content, so a run has it once."""
    names = []
    for path in paths:
        with open(path, "rb") as file:
            data = file.read()
        names.append(f"{folder}/{hashlib.sha256(data).hexdigest()[:16]}.classes")
        files.create(root, root + names[-1], data)
    return names
