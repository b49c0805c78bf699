"""The helper's side of what runs share in a work directory: uploaded files, and environments.

The content of a file is stored once, under its SHA-256. The copy that a job sees is a tree of hard links to those. A
run names what it uses before it looks for it, so that nothing is removed from under it.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import shutil

from slurmfun._site import files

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


def assemble(contents: str, copy: str, tree: dict[str, str | None]) -> bool:
    """Give each path below `copy` its content, or make it a folder. False if some content is gone.

    Runs share the copy, so its folders are read-only, and what has got into them nevertheless is removed.
    """
    folders = ["", *(path for path, name in tree.items() if not name)]
    for folder in folders:
        os.makedirs(copy + folder, exist_ok=True)
        os.chmod(copy + folder, 0o700)
        for name in os.listdir(copy + folder):
            if f"{folder}/{name}" not in tree:
                _remove(f"{copy}{folder}/{name}")
    for path, content in tree.items():
        if content:
            stored = f"{contents}/{content}"
            try:
                os.utime(stored)  # Otherwise a purge of old files could take it from under a new run.
                if os.path.exists(copy + path) and not os.path.samefile(stored, copy + path):
                    os.unlink(copy + path)
                _link(stored, copy + path)
            except FileNotFoundError:
                return False
    for folder in folders:
        os.chmod(copy + folder, 0o500)
    return True


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if os.path.islink(path) or not os.path.isdir(path):
            return os.unlink(path)
        for folder, _, _ in os.walk(path):
            os.chmod(folder, 0o700)
    return shutil.rmtree(path, ignore_errors=True)


def _link(stored: str, path: str) -> None:
    try:
        os.link(stored, path)
    except FileExistsError:
        pass
    except OSError:  # A file can have only so many links, and a folder may hold more equal files than that.
        shutil.copy2(stored, path)


def publish_environment(built: str, link: str) -> None:
    """An environment cannot be moved, so a link to it says that it is complete. Of two builds, the first is kept."""
    if os.path.islink(link) and not is_environment(link):
        os.unlink(link)
    with contextlib.suppress(FileExistsError):
        os.symlink(os.path.basename(built), link)
    if os.readlink(link) != os.path.basename(built):
        files.remove(built)


def is_environment(link: str) -> bool:
    files.make_private(os.path.dirname(link))
    return os.path.exists(f"{link}/bin/python") and os.path.exists(f"{link}/pyvenv.cfg")


def unused(workdir: str, except_by: list[str], build_seconds: float) -> dict[str, int]:
    """With their sizes, the environments and copies that no run names, apart from these runs.

    What a killed process has left counts too, once nothing has been added to it for `build_seconds`.
    """
    used, top = _used(workdir, except_by), glob.escape(workdir)
    links = [path for path in glob.glob(f"{top}/.environments/*") if os.path.islink(path)]
    found = [path for path in links + glob.glob(f"{top}/.uploads/copies/*") if os.path.basename(path) not in used]
    complete = set(map(os.path.realpath, links))
    builds = [path for path in glob.glob(f"{top}/.environments/*-*") if os.path.realpath(path) not in complete]
    for path in builds + glob.glob(f"{top}/.uploads/contents/*.part"):
        found += [path] if min(files.ages(workdir, [path]), default=0) > build_seconds else []
    return {
        path: sum(files.sizes(path).values()) if os.path.isdir(path) else _size(path) or 0 for path in sorted(found)
    }


def remove_unused(workdir: str, paths: list[str]) -> None:
    """Each is hidden first. A run that has begun to use it by then is seen afterwards, and it is put back."""
    hidden = {path: f"{os.path.dirname(path)}/.deleted-{os.urandom(8).hex()}" for path in paths}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.rename(path, hidden[path])
    used = _used(workdir, [])
    for path, aside in hidden.items():
        if os.path.basename(path) in used:
            with contextlib.suppress(OSError):  # The run has made it again.
                os.rename(aside, path)
                continue
        _remove(os.path.realpath(aside))
        _remove(aside)
    for path in glob.glob(f"{glob.escape(workdir)}/.uploads/contents/*"):
        with contextlib.suppress(FileNotFoundError):
            if not path.endswith(".part") and os.stat(path).st_nlink == 1:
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
