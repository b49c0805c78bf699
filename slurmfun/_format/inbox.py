"""The file through which workers that are waiting hear of new batches.

A listing of a directory may be a minute old on a network file system, but opening a file makes it look afresh. Each
entry is the number of an opened batch, plus one. Its place follows from the ledger, so any driver may write it.
"""

from __future__ import annotations

import itertools
import struct

ENTRY = struct.Struct("<Q")


def entry(batch: int) -> bytes:
    return ENTRY.pack(batch + 1)


def read(path: str, known: int) -> list[int]:
    """The batches that follow the first `known` ones, as far as there is no gap."""
    try:
        with open(path, "rb") as file:
            file.seek(known * ENTRY.size)
            data = file.read()
    except FileNotFoundError:
        return []
    numbers = (number for (number,) in ENTRY.iter_unpack(data[: len(data) - len(data) % ENTRY.size]))
    return [number - 1 for number in itertools.takewhile(bool, numbers)]
