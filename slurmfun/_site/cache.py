"""The helper's part of the cache: its index, and the copying of results from one run to another.

The index is a folder for each name of a function, with an empty file `KEY.RUN` for each run. It only says where to
look. What is found there is checked against the run's own files, so a damaged index can cause nothing but a miss.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Sequence
from typing import Any

from slurmfun._format import archive, fingerprints, journal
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


def copy_results(root: str, folder: str, source: str, pieces: Sequence[Sequence[Any]]) -> list[Any]:
    """Give a run its own copy of some results of the run `source`.

    A piece is `(first, chosen, stored, locations)`. The records at each location are numbered as the range `stored`,
    and those in the range `chosen` become the results of the calls from `first` on. For each piece this gives its new
    locations and the number in its first record, or None if a record is damaged.
    """
    path, data = f"{folder}/{os.urandom(8).hex()}", bytearray()

    @functools.lru_cache(maxsize=None)  # noqa: UP033
    def read(location: tuple[str, int, int], stored: range) -> Sequence[Any]:
        return journal.payloads(files.read(source + location[0], *location[1:]) or b"", stored)

    def copy(first: int, chosen: range, stored: range, locations: Sequence[Any]) -> Any:
        large = [each for each in locations if len(stored) == 1 and each[2] - each[1] > archive.LARGEST_FILE_BYTES]
        first = stored.start if large else first  # A linked record keeps its number, and all ranks must agree.
        copies = []
        for location in locations:
            if location in large:
                copies.append(_link_record(root, folder, source, *location))
                continue
            payloads, start = (
                read(location, stored)[chosen.start - stored.start : chosen.stop - stored.start],
                len(data),
            )
            if not all(payloads):
                raise ValueError("a record is damaged")
            for index, payload in enumerate(payloads, first):
                data.extend(journal.frame(journal.VALUE, index, 0, 0, bytes(payload)))
            copies.append((path, start, len(data)))
        return copies, first

    copied = []
    for first, chosen, stored, locations in pieces:
        try:
            copied.append(copy(first, range(*chosen), range(*stored), locations))
        except (OSError, ValueError):
            copied.append(None)
    if data:
        files.create(root, root + path, bytes(data))
    return copied


def _link_record(root: str, folder: str, source: str, path: str, start: int, stop: int) -> tuple[str, int, int]:
    """A large result is not copied. Its file gets a second name, which outlasts the first."""
    name = f"{folder}/{hashlib.sha256(os.fsencode(source + path)).hexdigest()[:16]}"
    files.write(root, f"{root}{folder}/", b"")
    _link(source + path, root + name)
    with open(root + name, "rb") as file:
        if not journal.is_intact(file, start, stop):
            raise ValueError("the record is damaged")
    return name, start, stop


def _link(old: str, new: str) -> None:
    try:
        os.link(old, new)
    except FileExistsError:
        pass
    except OSError:  # Some file systems, such as BeeGFS, link only within a directory.
        shutil.copyfile(old, new)


def copy_classes(root: str, folder: str, paths: Sequence[str]) -> list[str]:
    """Each file is named after its content, so a run has it once."""
    names = []
    for path in paths:
        with open(path, "rb") as file:
            data = file.read()
        names.append(f"{folder}/{hashlib.sha256(data).hexdigest()[:16]}.classes")
        files.create(root, root + names[-1], data)
    return names


def link_call_folders(own: str, source: str, stretches: Sequence[Sequence[int]]) -> None:
    """Take over what calls have put in `current().dir`. A stretch is `(start, stop, start in the source)`."""
    present = set(files.listing(source) or ())
    for start, stop, there in stretches if present else ():
        for index, name in enumerate(map(str, range(there, there + stop - start)), start):
            if name in present:
                shutil.rmtree(f"{own}/{index}", ignore_errors=True)  # An earlier try may have been cut short.
                shutil.copytree(f"{source}/{name}", f"{own}/{index}", symlinks=True, copy_function=_link)
