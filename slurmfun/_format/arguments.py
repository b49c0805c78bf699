"""A run's arguments: pickles, and an index of their offsets so that a job reads only its own.

A pickle holds the tuple of one call. If `calls_per_pickle` is above 1, it holds a list of that many tuples. In an
executor's run both files grow, and each pickle follows two offsets in the file of functions: that of the script's
state, and that of the call's function.

A large piece of a pickle, such as an array's data, is stored only where it first comes. A later call's record has a
gap there, and starts with a list of its gaps.
"""

from __future__ import annotations

import itertools
import pickle
import struct
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from slurmfun._format import nfs
from slurmfun._format.layout import Layout

OFFSET = struct.Struct("<Q")
FUNCTION_OFFSETS = struct.Struct("<QQ")

LARGE_PIECE = 64 << 10  # From this size on, pickle writes a buffer apart from what surrounds it.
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


def _filled(path: str, records: Iterable[bytes]) -> Iterator[bytes]:
    for record in records:
        if record.startswith(_HAS_GAPS):
            with open(path, "rb") as file:
                record = b"".join(_read(file, part) if isinstance(part, range) else part for part in parts_of(record))
        yield record


def _read(file: BinaryIO, place: range) -> bytes:
    file.seek(place.start)
    return file.read(len(place))


def refresh(layout: Layout) -> None:
    """A node may have cached the sizes that these files had before an executor added to them."""
    for path in (layout.argument_index, layout.arguments, layout.call_functions):
        nfs.refresh(path)


def read(layout: Layout, calls: range, calls_per_pickle: int) -> Iterator[bytes | tuple[Any, ...]]:
    """For each call its tuple or, where loading that may fail the call, its pickle."""
    start, stop = index_bounds(calls, calls_per_pickle)
    with open(layout.argument_index, "rb") as index, open(layout.arguments, "rb") as file:
        index.seek(start)
        offsets = parse_index(index.read(stop - start))
        file.seek(offsets[0])
        pickles = map(file.read, map(int.__sub__, offsets[1:], offsets))
        if calls_per_pickle == 1:
            yield from _filled(layout.arguments, pickles)
        else:
            rows, skipped = itertools.chain.from_iterable(map(pickle.loads, pickles)), calls.start % calls_per_pickle
            yield from itertools.islice(rows, skipped, skipped + len(calls))
