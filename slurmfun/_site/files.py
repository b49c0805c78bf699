"""The helper's file operations. Each may be repeated after a dropped link without harm.

Those that read also find the files that have been folded into a run's archives.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import socket
import stat
import time
import zlib
from collections.abc import Iterator

from slurmfun._format import archive

LEASE_SECONDS = 90
_STALE_LOCK_SECONDS = 10
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)  # NFS gives the last if a file is removed while it is being read.
_UNSUPPORTED = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV, errno.EMLINK)

_workdirs_with_links: set[str] = set()


def make_private(path: str) -> None:
    os.makedirs(path, 0o700, exist_ok=True)
    check_private(path)


def make_draft(draft: str) -> None:
    """Make the folder for a new run's files, in a work directory that has all that a run needs."""
    workdir = os.path.dirname(draft)
    os.makedirs(workdir, 0o700, exist_ok=True)
    make_private(draft)
    if workdir not in _workdirs_with_links:
        _check_links(draft)
        _workdirs_with_links.add(workdir)


def _check_links(folder: str) -> None:
    """Raise if the file system lacks a kind of link. A ledger's entries are made with one, and claims are the other."""
    with _draft(folder, f"{folder}/links", b"") as original:
        for kind, make_link in (("hard", os.link), ("symbolic", os.symlink)):
            try:
                make_link(original, f"{original}-{kind}")
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                words = f"its file system has no {kind} links, which slurmfun needs; name another workdir"
                raise OSError(errno.ENOTSUP, words) from None
            os.unlink(f"{original}-{kind}")


def prepare(draft: str, packages: str, package: str) -> bool:
    """Make the directory for a new run's files, and say whether the package for its jobs is in place and whole."""
    make_draft(draft)
    make_private(packages)
    data = read(f"{packages}/{package}") or b""
    # A package ends in a comment with its checksum. The oldest ones end in an empty directory record instead.
    if data[-8:] != b"%08x" % zlib.crc32(data[:-8]) and data[-22:-18] != b"PK\5\6":
        return False
    os.utime(f"{packages}/{package}")  # Otherwise a purge of old files could take it from under a new run.
    return True


def check_private(path: str) -> None:
    """Whoever can write in a run directory can make its owner run code."""
    status = os.stat(path)
    if status.st_uid != os.getuid():
        raise PermissionError(errno.EPERM, "it belongs to another user, so its pickles cannot be trusted", path)
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(errno.EPERM, "others can write to it; if you trust them, chmod 700 it", path)


def write(root: str, path: str, data: bytes, offset: int = 0) -> None:
    """Write in a run, unless it has been deleted. A path that ends in a slash is a directory."""
    _make_folder(root, os.path.dirname(path))
    if not path.endswith("/"):
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)


def _make_folder(root: str, folder: str) -> None:
    """Unlike `os.makedirs`, this never makes `root`, which another thread may have removed a moment ago."""
    if len(folder) <= len(root):
        os.stat(folder)
    elif not os.path.isdir(folder):
        _make_folder(root, os.path.dirname(folder))
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)


@contextlib.contextmanager
def _draft(root: str, path: str, data: bytes) -> Iterator[str]:
    """A complete file beside `path`, which listings ignore."""
    draft = f"{os.path.dirname(path)}/.{os.urandom(8).hex()}"
    try:
        write(root, draft, data)
        yield draft
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def replace(root: str, path: str, data: bytes) -> None:
    if path.endswith("/"):
        write(root, path, data)
        return
    with _draft(root, path, data) as draft:
        os.replace(draft, path)


def write_if_missing(root: str, path: str, data: bytes) -> None:
    if not os.path.exists(path):
        replace(root, path, data)


def create(root: str, path: str, data: bytes) -> bool:
    """Create a file, whole and on disk, unless it exists. True if it now holds `data`."""
    with _draft(root, path, data) as draft:
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        try:
            os.link(draft, path)
        except FileExistsError:
            return read(path) == data
    if (folded := archive.read(path, fresh=True)) is not None:  # Its name was free only because it has been folded.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    return folded in (None, data)


def read(path: str, start: int = 0, stop: int | None = None) -> bytes | None:
    try:
        with open(path, "rb") as file:
            file.seek(start)
            data = file.read(-1 if stop is None else stop - start)
    except OSError as error:
        if error.errno not in _GONE:
            raise
        data = None
    # A driver that is behind can make a folded entry of the ledger again, for a moment. So its archive outranks it.
    if data is None or os.path.dirname(path).endswith("/ledger"):
        folded = archive.read(path, fresh=data is None)
        return data if folded is None else folded[start:stop]
    return data


def read_if_allowed(path: str) -> bytes | None:
    return read(path) if os.access(path, os.R_OK) else None


def read_private(directory: str, path: str) -> bytes | None:
    data = read(path)
    if data is not None:
        check_private(directory)
    return data


def listing(path: str, known: int = -1, prefix: str = "") -> list[str] | None:
    """The names in a directory; nothing if there are still `known` of them; None if it is missing."""
    try:
        # Whoever opens a run must see all of its ledger, even if another machine has only just folded it.
        found = set(os.listdir(path)) | archive.names_in(path, fresh=known < 0 and path.endswith("/ledger"))
    except FileNotFoundError:
        return None
    names = [name for name in found if name.startswith(prefix) and not name.startswith(".")]
    return [] if len(names) == known else names


def exists(path: str) -> bool:
    """Unlike `os.path.exists`, this raises if the file system cannot tell."""
    return _written_at(path) is not None or archive.has(path)


def ages(directory: str, paths: list[str]) -> list[float]:
    """Seconds since each of these files was last written, for those that exist.

    Their times come from the file server's clock, which may be minutes from this machine's. So the present is read
    from a new file in `directory`, if one can be made.
    """
    times = [written for written in map(_written_at, paths) if written is not None]
    now = time.time()
    if times:
        with contextlib.suppress(OSError), _draft(directory, f"{directory}/clock", b"") as draft:
            now = os.stat(draft).st_mtime
    return [now - written for written in times]


def _written_at(path: str) -> float | None:
    try:
        return os.stat(path).st_mtime
    except FileNotFoundError:
        return None


def size(path: str) -> int | None:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return None


def sizes(root: str) -> dict[str, int]:
    """The size of each file below a directory, by its path from there, which starts with a slash."""
    found = {}
    for directory, _, names in os.walk(root):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                path = f"{directory}/{name}"
                found[path[len(root) :]] = os.lstat(path).st_size
    return found


def sizes_in_run(root: str) -> dict[str, int]:
    """The same for a run, with its folded files."""
    return {**sizes(root), **archive.sizes(root)}


def list_tree(root: str) -> list[tuple[str, int | str | None, bool]]:
    """For each path below a folder: its size, or None for a folder, or where a link leads; and whether it can be run.

    A link's target is given from the folder, so one that leaves it starts with two dots.
    """
    found: list[tuple[str, int | str | None, bool]] = []
    for folder, folders, names in os.walk(root):
        for path in (f"{folder}/{name}" for name in sorted(folders + names)):
            if os.path.islink(path):
                found.append(
                    (path[len(root) + 1 :], os.path.relpath(os.path.realpath(path), os.path.realpath(root)), False)
                )
            elif os.path.isdir(path):
                found.append((path[len(root) + 1 :], None, False))
            elif os.path.isfile(path):
                found.append((path[len(root) + 1 :], size(path) or 0, os.access(path, os.X_OK)))
    return found


def publish(draft: str, root: str, prefix: str | None, known: int) -> bool:
    """Give a new run its name. With `prefix`, only if there are still `known` runs that start so."""
    workdir = os.path.dirname(root)
    if os.path.isdir(root):
        return True
    if prefix is None:
        os.rename(draft, root)
        return True
    lock = f"{workdir}/.{prefix}lock"
    try:
        os.mkdir(lock)
    except FileExistsError:
        if min(ages(workdir, [lock]), default=0) > _STALE_LOCK_SECONDS:
            remove(lock)
        return False
    try:
        if len(listing(workdir, prefix=prefix) or ()) != known:
            return False
        os.rename(draft, root)
        return True
    finally:
        os.rmdir(lock)


def remove(root: str) -> None:
    """Delete a directory. It vanishes in one step, so nobody can open half a run."""
    hidden = f"{os.path.dirname(root)}/.deleted-{os.urandom(8).hex()}"
    with contextlib.suppress(FileNotFoundError):
        os.rename(root, hidden)
    shutil.rmtree(hidden, ignore_errors=True)


def remove_unless_marked(root: str, marks: str, known: list[str]) -> bool:
    """Delete a run, unless the folder of its marks has a new one."""
    if not set(listing(marks) or ()).issubset(known):
        return False
    remove(root)
    return True


def leftovers(workdir: str, seconds: float) -> list[str]:
    """The hidden folders that a process which was killed has left, and that nothing has written to for so long."""
    names = os.listdir(workdir) if os.path.isdir(workdir) else []
    folders = [f"{workdir}/{name}" for name in names if name.startswith((".draft-", ".deleted-", ".script-"))]
    paths = {top: [top + path for path in ["", *sizes(top)]] for top in sorted(folders)}
    return [top for top in paths if min(ages(workdir, paths[top]), default=0) > seconds]


def is_leased(path: str, except_to: str) -> bool:
    """Whether another driver has the run, and is alive as far as can be told from here."""
    fields = (read(path) or b"").decode().split()
    if len(fields) != 3 or fields[0] == except_to:
        return False
    is_alive = fields[1] != socket.gethostname() or _is_alive(int(fields[2]))
    return is_alive and any(seconds <= LEASE_SECONDS for seconds in ages(os.path.dirname(path), [path]))


def hold_lease(root: str, path: str, driver: str) -> bool:
    """Take or renew the lease on a run, unless another driver has it."""
    if is_leased(path, driver):
        return False
    # The pid is the helper's: it outlives its driver only to finish an sbatch that is under way.
    with contextlib.suppress(OSError):  # A full disk must not leave the run undriven.
        replace(root, path, f"{driver} {socket.gethostname()} {os.getpid()}".encode())
    return True


def drop_lease(path: str, driver: str) -> None:
    if (read(path) or b"").startswith(driver.encode()):
        os.unlink(path)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    # An orphan stays a zombie in a container that has no init.
    return b") Z " not in (read(f"/proc/{pid}/stat") or b"")
