"""The cache's index: a folder for each name of a function, with an empty file `KEY.RUN` for each run.

It only says where to look. What is found there is checked against the run's own files, so a damaged index can cause
nothing but a miss.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from slurmfun._format import fingerprints
from slurmfun._site import files


def add_to_index(folder: str, key: str, id: str) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)
    files.write(folder, f"{folder}/{key}.{id}", b"")


def read_index(folder: str, workdir: str) -> list[tuple[str, str]]:
    """The key and id of each run that exists, newest first. The entries of deleted runs are removed."""
    found = []
    for name in files.listing(folder) or ():
        key, _, id = name.partition(".")
        with contextlib.suppress(OSError):
            is_draft = files.exists(f"{workdir}/.draft-{id}")  # It may be renamed at any moment, so this comes first.
            if id and files.exists(f"{workdir}/{id}"):
                found.append((os.stat(f"{folder}/{name}").st_mtime_ns, id, key))
            elif not is_draft:
                os.unlink(f"{folder}/{name}")
    return [(key, id) for _, id, key in sorted(found, reverse=True)]


def rank(own: str, others: Sequence[str]) -> list[int]:
    """The positions of those files of fingerprints that may share a call with ours, the most promising first."""
    ours, counts = set(fingerprints.decode(files.read(own))), [1] * len(others)
    for position, path in enumerate(others):
        with contextlib.suppress(OSError):
            counts[position] = len(ours.intersection(fingerprints.decode(files.read(path))))
            if counts[position] == len(ours):  # None can have more, so the rest are read only if it has failures.
                break
    return sorted((position for position, count in enumerate(counts) if count), key=lambda position: -counts[position])


def first_match(own: str, others: Sequence[str], wanted: Sequence[Sequence[int]]) -> tuple[int, list[list[int]]]:
    """The position of the first of these files of fingerprints that has any of the wanted calls, and its matches."""
    ours = fingerprints.decode(files.read(own))
    sought = {fingerprint for _, start, stop in wanted for fingerprint in ours[start:stop]}
    for position, path in enumerate(others):
        with contextlib.suppress(OSError):
            theirs = fingerprints.decode(files.read(path))
            if not sought.isdisjoint(theirs):
                return position, fingerprints.match(ours, theirs, wanted)
    return len(others), []
