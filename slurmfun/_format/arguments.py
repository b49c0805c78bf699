"""A run's arguments: pickles, and an index of their offsets so that a job reads only its own.

A pickle holds the tuple of one call. If `calls_per_pickle` is above 1, it holds a list of that many tuples. In an
executor's run both files grow, and each pickle follows two offsets in the file of functions: that of the script's
state, and that of the call's function.

A large piece of a pickle, such as an array's data, is stored only where it first comes. A later call's record has a
gap there, and starts with a list of its gaps.
"""

from __future__ import annotations

import itertools
import os
import pickle
import struct
from collections.abc import Iterator
from typing import Any

from slurmfun._format import nfs
from slurmfun._format.layout import Layout

OFFSET = struct.Struct("<Q")
FUNCTION_OFFSETS = struct.Struct("<QQ")

LARGE_PIECE = 64 << 10  # From this size on, pickle writes a buffer apart from what surrounds it.
_LARGEST_READ = 0x7FFFF000  # The system gives no more at once.
_HAS_GAPS = b"\xff" * 8  # Neither a pickle nor an offset starts like this. The number of gaps follows.
_GAP = struct.Struct("<QQQ")  # Its place in the rest of the record, and the bounds in the file of what fills it.


def index_bounds(calls: range, calls_per_pickle: int) -> tuple[int, int]:
    """Where in the index the offsets of these calls' pickles, and of their end, are."""
    return calls[0] // calls_per_pickle * OFFSET.size, (calls[-1] // calls_per_pickle + 2) * OFFSET.size


def parse_index(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // OFFSET.size}Q", data)


def split_function(data: bytes | memoryview) -> tuple[tuple[int, ...], memoryview]:
    """For a call of an executor, the offsets of its script's state and of its function, and its arguments' pickle."""
    return FUNCTION_OFFSETS.unpack_from(data), memoryview(data)[FUNCTION_OFFSETS.size :]


def with_gaps(gaps: list[tuple[int, int, int]]) -> bytes:
    """The start of a record that has these gaps."""
    return _HAS_GAPS + OFFSET.pack(len(gaps)) + b"".join(_GAP.pack(*gap) for gap in gaps)


def parts_of(record: bytes) -> list[bytes | range]:
    """In order, a record's own bytes and the places in the file that fill its gaps."""
    if not record.startswith(_HAS_GAPS):
        return [record]
    start = len(_HAS_GAPS) + OFFSET.size
    body = start + OFFSET.unpack_from(record, len(_HAS_GAPS))[0] * _GAP.size
    parts: list[bytes | range] = []
    done = body
    for place, first, stop in _GAP.iter_unpack(record[start:body]):
        parts += [record[done : body + place], range(first, stop)]
        done = body + place
    return [*parts, record[done:]]


def refresh(layout: Layout) -> None:
    """A node may have cached the sizes that these files had before an executor added to them."""
    for path in (layout.argument_index, layout.arguments, layout.call_functions):
        nfs.refresh(path)


class Reader:
    """A worker's way to the arguments. It keeps the files open, as each opening is a request to a shared disk."""

    def __init__(self, layout: Layout, calls_per_pickle: int) -> None:
        self._layout, self._calls_per_pickle = layout, calls_per_pickle
        self._files: list[int] = []

    def read(self, calls: range) -> Iterator[bytes | tuple[Any, ...]]:
        """For each call its tuple or, where loading that may fail the call, its pickle."""
        paths = self._layout.argument_index, self._layout.arguments
        self._files = self._files or [os.open(path, os.O_RDONLY) for path in paths]
        index, file = self._files
        offsets = parse_index(_read(index, range(*index_bounds(calls, self._calls_per_pickle))))
        pickles = (_read(file, place) for place in map(range, offsets, offsets[1:]))
        if self._calls_per_pickle == 1:
            return (_filled(file, each) if each.startswith(_HAS_GAPS) else each for each in pickles)
        rows, skipped = itertools.chain.from_iterable(map(pickle.loads, pickles)), calls.start % self._calls_per_pickle
        return itertools.islice(rows, skipped, skipped + len(calls))

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())


def _filled(file: int, record: bytes) -> bytes:
    return b"".join(_read(file, part) if isinstance(part, range) else part for part in parts_of(record))


def _read(file: int, place: range) -> bytes:
    data = os.pread(file, min(len(place), _LARGEST_READ), place.start)
    return data + _read(file, place[len(data) :]) if 0 < len(data) < len(place) else data
