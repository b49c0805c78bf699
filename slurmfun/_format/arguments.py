"""A run's arguments: pickles, and an index of their offsets so that a job reads only its own.

A pickle holds the tuple of one call. If `calls_per_pickle` is above 1, it holds a list of that many tuples. In an
executor's run both files grow, and each pickle follows two offsets in the file of functions: that of the script's
state, and that of the call's function.
"""

from __future__ import annotations

import itertools
import pickle
import struct
from collections.abc import Iterator
from typing import Any

from slurmfun._format import journal
from slurmfun._format.layout import Layout

OFFSET = struct.Struct("<Q")
FUNCTION_OFFSETS = struct.Struct("<QQ")


def index_bounds(calls: range, calls_per_pickle: int) -> tuple[int, int]:
    """Where in the index the offsets of these calls' pickles, and of their end, are."""
    return calls[0] // calls_per_pickle * OFFSET.size, (calls[-1] // calls_per_pickle + 2) * OFFSET.size


def parse_index(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // OFFSET.size}Q", data)


def split_function(data: bytes | memoryview) -> tuple[tuple[int, ...], memoryview]:
    """For a call of an executor, the offsets of its script's state and of its function, and its arguments' pickle."""
    return FUNCTION_OFFSETS.unpack_from(data), memoryview(data)[FUNCTION_OFFSETS.size :]


def refresh(layout: Layout) -> None:
    """A node may have cached the sizes that these files had before an executor added to them."""
    for path in (layout.argument_index, layout.arguments, layout.call_functions):
        journal.refresh(path)


def read(layout: Layout, calls: range, calls_per_pickle: int) -> Iterator[bytes | tuple[Any, ...]]:
    """For each call its tuple or, where loading that may fail the call, its pickle."""
    start, stop = index_bounds(calls, calls_per_pickle)
    with open(layout.argument_index, "rb") as index, open(layout.arguments, "rb") as file:
        index.seek(start)
        offsets = parse_index(index.read(stop - start))
        file.seek(offsets[0])
        pickles = map(file.read, map(int.__sub__, offsets[1:], offsets))
        if calls_per_pickle == 1:
            yield from pickles
        else:
            rows, skipped = itertools.chain.from_iterable(map(pickle.loads, pickles)), calls.start % calls_per_pickle
            yield from itertools.islice(rows, skipped, skipped + len(calls))
