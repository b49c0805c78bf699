"""The list of all that a shared folder had when it was made, by which a loss is noticed.

A scratch disk's purge takes single files that nobody has read lately, and leaves the rest of their folder.
"""

from __future__ import annotations

import json
import os

NAME = ".slurmfun-inventory"

_THREADS = 8  # On a network's disk each listing is a wait for the server.


def write(root: str, *, skipped: str = "") -> None:
    """Folders with the name `skipped` are left out."""
    found = {}
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name != skipped]
        found[folder[len(root) :]] = folders + names
    with open(f"{root}/{NAME}", "w") as file:
        json.dump(found, file)


def read(root: str) -> dict[str, list[str]] | None:
    """The names in each folder, by its path from `root`. None if the list itself is lost."""
    try:
        with open(f"{root}/{NAME}") as file:
            return dict(json.load(file))
    except (FileNotFoundError, ValueError):
        return None


def has_all(folder: str, names: list[str]) -> bool:
    try:
        return set(os.listdir(folder)).issuperset(names)
    except (FileNotFoundError, NotADirectoryError):
        return False


def is_whole(root: str) -> bool:
    from concurrent.futures import ThreadPoolExecutor

    if (listed := read(root)) is None:
        return False
    folders = list(listed.items())

    def check(first: int) -> bool:
        return all(has_all(root + folder, names) for folder, names in folders[first::_THREADS])

    with ThreadPoolExecutor(_THREADS) as threads:
        return all(threads.map(check, range(_THREADS)))
