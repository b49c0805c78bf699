"""The helper's side of what runs share in a work directory: uploaded files, and environments.

The content of a file is stored once, under its SHA-256. The copy that a job sees is a tree of hard links to those. A
run names what it uses before it looks for it, so that nothing is removed from under it.

A copy or an environment is built in a folder of its own, and is then published by a symbolic link. It is never changed
after that. If it loses a file, a new one is built, and the link is replaced.
"""

from __future__ import annotations

import contextlib
import csv
import errno
import glob
import hashlib
import os
import shutil
import stat
from typing import TYPE_CHECKING

from slurmfun._format import inventory
from slurmfun._site import files

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    Tree = dict[str, tuple[str, int] | None]  # For each path, its content's name and size. None stands for a folder.

_PIECE_BYTES = 1 << 20


def lacking(contents: str, sizes: dict[str, int]) -> dict[str, int]:
    """For each of these that is not stored, how many bytes of it an earlier upload has left."""
    files.make_private(os.path.dirname(contents))
    files.make_private(contents)
    return {name: _size(f"{contents}/{name}.part") or 0 for name in sizes if _size(f"{contents}/{name}") != sizes[name]}


def finish(contents: str, name: str) -> None:
    """Store what has been uploaded if it has the digest in its name, and otherwise throw it away."""
    path, digest = f"{contents}/{name}", hashlib.sha256()
    with contextlib.suppress(FileNotFoundError):  # Another process has finished the same upload.
        with open(f"{path}.part", "rb") as file:
            for piece in iter(lambda: file.read(_PIECE_BYTES), b""):
                digest.update(piece)
        if not name.startswith(digest.hexdigest()):
            return os.unlink(f"{path}.part")
        os.rename(f"{path}.part", path)
        os.chmod(path, 0o500 if name.endswith(".x") else 0o400)
    return None


def refresh_copy(link: str, tree: Tree) -> bool:
    """Whether a copy has all of these and nothing else. A purge of old files is told that they are in use."""
    expected = {path: content and content[1] for path, content in tree.items()}
    found: dict[str, int | None] = {}
    with contextlib.suppress(FileNotFoundError):
        for folder, folders, names in os.walk(link):
            found.update({f"{folder[len(link) :]}/{name}": None for name in folders})
            for name in names:
                os.utime(f"{folder}/{name}")
                found[f"{folder[len(link) :]}/{name}"] = _size(f"{folder}/{name}")
    return found.pop(f"/{inventory.NAME}", None) is not None and found == expected


def assemble(contents: str, link: str, tree: Tree) -> bool:
    """Make and publish a copy, whose folders are read-only since runs share it. False if some content is gone."""
    built = f"{link}-{os.urandom(4).hex()}"
    folders = [built, *(built + path for path, content in tree.items() if not content)]
    with contextlib.suppress(FileNotFoundError), _removed_on_error(built):
        files.make_private(os.path.dirname(os.path.dirname(link)))
        for folder in folders:
            os.makedirs(folder, 0o700)
        for path, content in tree.items():
            if content:
                os.utime(f"{contents}/{content[0]}")
                _link(f"{contents}/{content[0]}", built + path)
        inventory.write(built)
        os.chmod(f"{built}/{inventory.NAME}", 0o400)
        for folder in folders:
            os.chmod(folder, 0o500 | os.stat(folder).st_mode & stat.S_ISGID)
        _publish(built, link, lambda: refresh_copy(link, tree))
        return True
    return False


def _link(stored: str, path: str) -> None:
    try:
        os.link(stored, path)
    except OSError:  # Some file systems have no links across folders, and a file can have only so many.
        shutil.copy2(stored, path)


def _publish(built: str, link: str, is_whole: Callable[[], bool]) -> None:
    """Of two whole builds, the first is kept. One that is replaced stays for the jobs that have its files open."""
    with contextlib.suppress(FileExistsError):
        return os.symlink(os.path.basename(built), link)
    if os.path.realpath(link) == os.path.realpath(built):
        return None
    if is_whole():
        return _remove(built)
    with contextlib.suppress(FileNotFoundError):
        os.utime(link)
    draft = f"{os.path.dirname(link)}/.{os.urandom(8).hex()}"
    os.symlink(os.path.basename(built), draft)
    return os.replace(draft, link)


@contextlib.contextmanager
def _removed_on_error(built: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        _remove(built)
        raise


def give_up(workdir: str, note: str, copies: list[str], contents: list[str]) -> None:
    """Give back the room that a failed upload has taken. `note` is its run's note that it uses the copies."""
    for path in [note, *(f"{each}.part" for each in contents)]:
        _remove(path)
    used = _used(workdir, [])
    _remove_unless_used(workdir, [path for path in copies if os.path.basename(path) not in used])
    _remove_unlinked(contents)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if os.path.islink(path) or not os.path.isdir(path):
            return os.unlink(path)
        for folder, _, _ in os.walk(path):
            os.chmod(folder, 0o700)
    return shutil.rmtree(path, ignore_errors=True)


def descriptions_in(prefix: str) -> list[str]:
    """The folders that describe the installed packages. Some systems keep compiled ones in lib64."""
    return sorted(set(map(os.path.realpath, glob.glob(f"{glob.escape(prefix)}/lib*/*/site-packages/*.dist-info"))))


def has_listed_files(prefix: str) -> bool:
    """Whether each installed package has the files that it lists."""
    for description in descriptions_in(prefix):
        rows = csv.reader(os.fsdecode(files.read(f"{description}/RECORD") or b"RECORD").splitlines())
        if not all(os.path.exists(f"{description}/../{row[0]}") for row in rows if row and "__pycache__" not in row[0]):
            return False
    return True


def publish_environment(built: str, link: str, count: int) -> None:
    """It must have `count` packages. The address that one came from is removed, since it may have a token."""
    if os.path.realpath(link) == os.path.realpath(built):  # This is being repeated after a dropped link.
        return
    with _removed_on_error(built):
        if len(descriptions := descriptions_in(built)) != count:
            raise OSError(errno.EIO, f"uv has installed {len(descriptions)} of {count} packages", built)
        for path in (f"{each}/direct_url.json" for each in descriptions):
            if b"archive_info" in (files.read(path) or b""):
                os.unlink(path)
        inventory.write(built, skipped="__pycache__")
        _publish(built, link, lambda: is_environment(link))


def is_environment(link: str) -> bool:
    """Whether it is whole, and its base interpreter is still there. In format 2 it has a lock, and no inventory."""
    files.make_private(os.path.dirname(link))
    if not (os.path.exists(f"{link}/bin/python") and os.path.exists(f"{link}/pyvenv.cfg")):
        return False
    return has_listed_files(link) if os.path.exists(f"{link}/lock.txt") else inventory.is_whole(link)


def unused(workdir: str, except_by: list[str], build_seconds: float) -> dict[str, int]:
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
        path: sum(files.sizes(path).values()) if os.path.isdir(path) else _size(path) or 0 for path in sorted(found)
    }


def remove_unused(workdir: str, paths: list[str]) -> None:
    _remove_unless_used(workdir, paths)
    stored = glob.glob(f"{glob.escape(workdir)}/.uploads/contents/*")
    _remove_unlinked([path for path in stored if not path.endswith(".part")])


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
        _remove(os.path.realpath(aside))
        _remove(aside)


def _remove_unlinked(contents: list[str]) -> None:
    for path in contents:
        with contextlib.suppress(FileNotFoundError):
            if os.stat(path).st_nlink == 1:
                os.unlink(path)


def _used(workdir: str, except_by: list[str]) -> set[str]:
    runs = set(os.listdir(workdir) if os.path.isdir(workdir) else ()) - set(except_by)
    lists = (path for run in runs for path in glob.glob(f"{glob.escape(f'{workdir}/{run}')}/uses/*"))
    return {os.path.basename(os.fsdecode(line)) for path in lists for line in (files.read(path) or b"").splitlines()}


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
                found.append((path[len(root) + 1 :], _size(path) or 0, os.access(path, os.X_OK)))
    return found


def _size(path: str) -> int | None:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return None
