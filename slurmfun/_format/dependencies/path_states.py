"""The state of what is at a path, as a short text.

That of a file has its size, a stamp and a digest of its content. If the stamp is as it was, the file is too, and need
not be read. Otherwise the digest decides, so a file that was only touched is the same. A large file has no digest.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import glob
import hashlib
import os
import stat
import time
from collections.abc import Iterable, Iterator

from slurmfun._format import nfs

MISSING, FOLDER, PIPE, UNREADABLE = "", "folder", "pipe", "unreadable"
LARGEST_HASHED_BYTES = 64 << 20
DAY_NANOSECONDS = 86_400 * 10**9

# A file that is written twice within one tick of its file system's clock keeps its time of change.
_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0
_TOO_RECENT = "?"  # This follows a stamp that a later change may leave as it is.
_NO_DIGEST = "-"


def of_path(path: str, *, is_own: bool = False, most_hashed: int = LARGEST_HASHED_BYTES) -> str:
    """Links are followed. `is_own` is for a file in a call's own folder."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return FOLDER if stat.S_ISDIR(status.st_mode) else PIPE
        size, stamp = status.st_size, _stamp(status, is_own=is_own)
        if size > most_hashed or is_open(status):
            time.sleep(min(_TICK_SECONDS, max(0, status.st_ctime + _TICK_SECONDS - time.time())))
            return f"{size} {stamp} {_NO_DIGEST}"
        return f"{size} {stamp}{_TOO_RECENT if _is_recent(status) else ''} {_digest_for(path, status)}"
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return MISSING
    except OSError as error:
        if error.errno is None:  # A signal handler has raised it.
            raise
        return UNREADABLE


def is_open(status: os.stat_result) -> bool:
    """To close any descriptor of a file gives up all of the process's locks on it, such as those of SQLite."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.stat(descriptor)):
                return True
    return False


def still_holds(path: str, state: str, *, is_own: bool = False) -> bool:
    """Whether the path has the same content as it had in this state."""
    try:
        status = _fresh_status(path)
        if not stat.S_ISREG(status.st_mode):
            return state == FOLDER and stat.S_ISDIR(status.st_mode)
        if not state.startswith(f"{status.st_size} "):
            return False
        _, stamp, digest = state.split()
        return stamp == _stamp(status, is_own=is_own) or (digest != _NO_DIGEST and digest == _digest_for(path, status))
    except OSError:
        return state == of_path(path)


def _fresh_status(path: str) -> os.stat_result:
    """NFS asks its server about a file that is opened, and otherwise answers from memory for up to a minute."""
    nfs.forget_missing(path)
    if stat.S_ISREG(os.stat(path).st_mode):
        os.close(os.open(path, os.O_RDONLY))
    return os.stat(path)


def is_file(state: str) -> bool:
    return state[:1].isdigit()


def hashed_bytes(state: str) -> int:
    return int(state.split()[0]) if is_file(state) and not state.endswith(_NO_DIGEST) else 0


def is_untouched(before: str, after: str) -> bool:
    """Whether nothing has written to the path between these two states, even to put back what was there."""
    if not (is_file(before) and is_file(after)):
        return before == after
    (*old, old_digest), (*new, new_digest) = (each.replace(_TOO_RECENT, "").split() for each in (before, after))
    return old == new and (old_digest == new_digest or _NO_DIGEST in (old_digest, new_digest))


def have_same_content(before: str, after: str) -> bool:
    if is_file(before) and is_file(after) and before.split()[2] == after.split()[2] != _NO_DIGEST:
        return True
    return is_untouched(before, after)


def was_made_since(state: str, moment: float) -> bool:
    """Whether this is the state of a file that was last changed after that moment."""
    return is_file(state) and int(state.split(":")[1], 16) > moment * 10**9


def of_listing(folder: str) -> str:
    try:
        return of_names(os.listdir(folder))
    except (OSError, ValueError):
        return MISSING


def matches_of(pattern: str, directory: str) -> Iterator[str]:
    """The paths that a pattern matches. After `**`, they are all below that have a matching name."""
    prefix = "" if os.path.isabs(pattern) else f"{directory}/"
    start, stars, rest = pattern.partition("**")
    if not stars:
        yield from (path[len(prefix) :] for path in glob.iglob(glob.escape(prefix) + pattern))
    for top in glob.iglob(f"{glob.escape(prefix)}{os.path.dirname(start) or '.'}/") if stars else ():
        for folder, _, names in os.walk(top):  # Unlike glob, this does not follow links round and round.
            matches = fnmatch.filter(names, os.path.basename(rest) or "*")
            yield from (os.path.join(folder, name)[len(prefix) :] for name in matches)


def program_for(name: str, search_path: str, directory: str) -> str:
    """Where a command of this name is found on a PATH, or nothing."""
    paths = (os.path.join(directory, folder, name) for folder in search_path.split(os.pathsep))
    return next(filter(os.path.isfile, paths), MISSING)


def of_names(names: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(sorted(names)))).hexdigest()[:24]


def of_link(path: str) -> str:
    try:
        return os.readlink(path)
    except (OSError, ValueError):
        return MISSING


def _stamp(status: os.stat_result, *, is_own: bool) -> str:
    """Reuse links a call's own file and makes it younger by whole days, and neither must count as a change."""
    if is_own:
        return f"{status.st_mtime_ns % DAY_NANOSECONDS:x}"
    return f"{status.st_mtime_ns:x}:{status.st_ctime_ns:x}:{status.st_ino:x}"


def _is_recent(status: os.stat_result) -> bool:
    return status.st_ctime + (_TICK_SECONDS if status.st_ctime_ns % 10**9 else _COARSE_TICK_SECONDS) > time.time()


def _digest_for(path: str, status: os.stat_result) -> str:
    return _digest_of(path) if _is_recent(status) else _remembered_digest(path, _stamp(status, is_own=False))


@functools.lru_cache(maxsize=4096)
def _remembered_digest(path: str, stamp: str) -> str:
    return _digest_of(path)


def _digest_of(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(1 << 18):
            digest.update(piece)
    return digest.hexdigest()[:24]
