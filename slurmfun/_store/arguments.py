"""A run's arguments: one pickle for each call, and an index of offsets so that a job reads only its own."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterator

from slurmfun._store.layout import Layout

OFFSET_BYTES = 8


def new_index() -> array[int]:
    return array("Q", [0])


def index_bounds(calls: range) -> tuple[int, int]:
    """Where in the index the offsets of these calls, and of their end, are."""
    return calls.start * OFFSET_BYTES, (calls.stop + 1) * OFFSET_BYTES


def parse_index(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // OFFSET_BYTES}Q", data)


def read(layout: Layout, calls: range) -> Iterator[bytes]:
    start, stop = index_bounds(calls)
    with open(layout.argument_index, "rb") as index, open(layout.arguments, "rb") as file:
        index.seek(start)
        offsets = parse_index(index.read(stop - start))
        file.seek(offsets[0])
        yield from map(file.read, map(int.__sub__, offsets[1:], offsets))
