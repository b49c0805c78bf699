"""Uploaded files. Each content is stored once, under its SHA-256, and a copy is a tree of hard links to those."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
from typing import TYPE_CHECKING

from slurmfun._format import inventory
from slurmfun._site import files
from slurmfun._site.shared import publishing

if TYPE_CHECKING:
    Tree = dict[str, tuple[str, int] | None]  # For each path, its content's name and size. None stands for a folder.

_PIECE_BYTES = 1 << 20


def lacking(contents: str, sizes: dict[str, int]) -> dict[str, int]:
    """For each of these that is not stored, how many bytes of it an earlier upload has left."""
    files.make_private(os.path.dirname(contents))
    files.make_private(contents)
    return {
        name: files.size(f"{contents}/{name}.part") or 0
        for name in sizes
        if files.size(f"{contents}/{name}") != sizes[name]
    }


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
                found[f"{folder[len(link) :]}/{name}"] = files.size(f"{folder}/{name}")
    has_inventory = found.pop(f"/{inventory.NAME}", None) is not None
    return found == expected and has_inventory == _needs_inventory(tree)


def _needs_inventory(tree: Tree) -> bool:
    """A job sees by itself that a single file is lost. One of the folders is always ours."""
    return list(tree.values()).count(None) > 1


def assemble(contents: str, link: str, tree: Tree) -> bool:
    """Make and publish a copy, whose folders are read-only since runs share it. False if some content is gone."""
    built = f"{link}-{os.urandom(4).hex()}"
    folders = [built, *(built + path for path, content in tree.items() if not content)]
    with contextlib.suppress(FileNotFoundError), publishing.removed_on_error(built):
        files.make_private(os.path.dirname(os.path.dirname(link)))
        for folder in folders:
            os.makedirs(folder, 0o700)
        for path, content in tree.items():
            if content:
                os.utime(f"{contents}/{content[0]}")
                _link(f"{contents}/{content[0]}", built + path)
        if _needs_inventory(tree):
            inventory.write(built)
            os.chmod(f"{built}/{inventory.NAME}", 0o400)
        for folder in folders:
            os.chmod(folder, 0o500 | os.stat(folder).st_mode & stat.S_ISGID)
        publishing.publish(built, link, lambda: refresh_copy(link, tree))
        return True
    return False


def _link(stored: str, path: str) -> None:
    try:
        os.link(stored, path)
    except OSError:  # Some file systems have no links across folders, and a file can have only so many.
        shutil.copy2(stored, path)
