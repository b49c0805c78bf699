"""Journals: append-only files of checksummed records, one file to each worker start and rank.

A record is a header, a payload and a CRC-32. A VALUE's payload is a pickle, and VALUEs that follow
each other are of consecutive calls. Any other payload begins with one line of JSON, its note, so
following a run never needs unpickling. Reading stops at the first record that is short or damaged:
on a network file system that means "not yet".

A record's mark is the offset in the job's log. A slot does not know that, and has the call's peak memory there instead.
"""

from __future__ import annotations

import io
import itertools
import json
import os
import struct
from collections.abc import Sequence
from typing import Any
from zlib import crc32

from slurmfun._format import archive

VALUE, RAISED, SKIPPED, CONTINUE, START, BEGIN, BROKEN, EXIT, REPORTING, GIVEN_BACK, WARNING, STOPPED = range(1, 13)

_HEADER = struct.Struct("<BIfQQ")  # Kind, call, seconds, mark, payload size.
PAYLOAD_AT = _HEADER.size
_SECONDS_AT, _PEAK_AT, _SIZE_AT = 5, 13, 17
_SIZE = struct.Struct(f"<{_SIZE_AT}xQ")
_CRC = struct.Struct("<I")
CRC_BYTES = _CRC.size
_pack_header, _pack_crc = _HEADER.pack, _CRC.pack
_OVERHEAD = _HEADER.size + _CRC.size
# Any bytes followed by their own CRC-32 have this CRC-32. Each record's starts from it, and so ends
# at it, which lets one pass verify any number of records.
_INTACT = 0x2144DF1C

_SPAN_BYTES = 1 << 17
_SPANS_PER_SCAN = 32


def frame(kind: int, index: int, seconds: float, mark: int, payload: bytes) -> bytes:
    body = _pack_header(kind, index, seconds, mark, len(payload)) + payload
    return body + _pack_crc(crc32(body, _INTACT))


def frame_parts(kind: int, index: int, seconds: float, mark: int, parts: Sequence[bytes]) -> list[bytes]:
    """The same record, as pieces to write in order, so that a large payload is not copied."""
    pieces, checksum = [_HEADER.pack(kind, index, seconds, mark, sum(map(len, parts))), *parts], _INTACT
    for piece in pieces:
        checksum = crc32(piece, checksum)
    return [*pieces, _CRC.pack(checksum)]


def note(fields: dict[str, object]) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def peak_mark(peak: int) -> int:
    """The mark for a peak of so many bytes: its upper half has the KiB."""
    return min(peak >> 10, 0xFFFFFFFF) << 32


def count_intact(data: bytes) -> int | None:
    """How many records these bytes are, or None if they are not all whole and undamaged."""
    bounds = _bounds(data)
    return len(bounds) - 1 if bounds[-1] == len(data) and crc32(data, _INTACT) == _INTACT else None


def payloads(data: bytes, calls: range) -> Sequence[bytes | memoryview | None]:
    """The payload of each of these calls, whose records `data` should be. It is None where a record is damaged."""
    bounds, head, tail = _bounds(data), _HEADER.size, _CRC.size
    source = memoryview(data) if len(bounds) == 2 else data  # A view spares a copy, but costs more than a small one.
    damaged, pairs = set(_damaged(data, bounds)), zip(bounds, bounds[1:])  # noqa: B905, RUF007
    if not damaged and len(bounds) == len(calls) + 1 and _HEADER.unpack_from(data)[1] == calls.start:
        if isinstance(bounds, range) and len(calls) > 1:
            layout = f"{head}x{bounds.step - _OVERHEAD}s{tail}x"
            return [payload for (payload,) in struct.iter_unpack(layout, data[: bounds[-1]])]
        return [source[start + head : end - tail] for start, end in pairs]
    # After damage, the position of a record no longer says which call it is of.
    intact = {
        _HEADER.unpack_from(data, at)[1]: source[at + head : end - tail] for at, end in pairs if at not in damaged
    }
    return [intact.get(index) for index in calls]


def is_complete(data: bytes) -> bool:
    """Whether these bytes are a whole journal, undamaged, whose worker has left."""
    bounds = _bounds(data)
    return len(bounds) > 1 and bounds[-1] == len(data) and data[bounds[-2]] == EXIT and not _damaged(data, bounds)


def scan(path: str, offset: int, verify: bool = True) -> tuple[list[list[Any]], bool] | None:
    """Summarise the records from `offset` on, and say whether more may be waiting.

    Each summary has the fields of `events.Record`, and neighbouring values share one. Without `verify`, a large
    record is believed if it has its full length. The answer is None if the file cannot be seen yet.
    """
    summaries: list[list[Any]] = []
    try:
        with archive.open_file(path) as file:
            for _ in range(_SPANS_PER_SCAN):
                file.seek(offset)
                data = file.read(_SPAN_BYTES)
                full = len(data) == _SPAN_BYTES
                found = _summarise(data, offset) or (_summarise_large(file, data, offset, verify) if full else [])
                summaries += found
                if not found or not full:
                    return summaries, False
                offset = found[-1][3]
    except FileNotFoundError:
        return None
    return summaries, True


def _bounds(data: bytes) -> Sequence[int]:
    """Where each whole record starts, and where the last ends. It is a range if they are all of one size."""
    even, size_at, last = _evenly_spaced(data), _SIZE.unpack_from, len(data) - _OVERHEAD
    if (end := even[-1]) > last or end + _OVERHEAD + size_at(data, end)[0] > len(data):
        return even
    bounds = list(even)
    while end <= last:
        bounds.append(end := end + _OVERHEAD + size_at(data, end)[0])
    if end > len(data):
        bounds.pop()
    return bounds


def _damaged(data: bytes, bounds: Sequence[int]) -> list[int]:
    """Where each record with a wrong checksum starts."""
    if crc32(memoryview(data)[: bounds[-1]], _INTACT) == _INTACT:
        return []
    return [start for at, start in enumerate(bounds[:-1]) if crc32(data[start : bounds[at + 1]], _INTACT) != _INTACT]


def _evenly_spaced(data: bytes) -> range:
    """The bounds of the leading whole records of one size, as numbers make, found without a loop over them."""
    if len(data) < _OVERHEAD:
        return range(1)
    step = _OVERHEAD + _SIZE.unpack_from(data)[0]
    columns = (data[at::step] for at in range(_SIZE_AT, _HEADER.size))
    alike = min(len(column) - len(column.lstrip(column[:1])) for column in columns)
    return range(0, min(alike * step, len(data)) + 1, step)


def _summarise(data: bytes, offset: int) -> list[list[Any]]:
    bounds, summaries, first = _bounds(data), [], 0
    if damaged := _damaged(data, bounds):
        bounds = bounds[: bounds.index(damaged[0]) + 1]
    for kind, group in itertools.groupby(map(data.__getitem__, bounds[:-1])):
        count = len(list(group))
        for stop in [first + count] if kind == VALUE else range(first + 1, first + count + 1):
            start, end = bounds[first], bounds[stop]
            index, log_offset = _HEADER.unpack_from(data, start)[1], _HEADER.unpack_from(data, bounds[stop - 1])[3]
            seconds, peaks = _columns(data, bounds[first : stop + 1])
            words = _note(kind, data, start, end - _CRC.size)
            summaries.append([kind, index, offset + start, offset + end, log_offset, seconds, words, _in_short(peaks)])
            first = stop
    return summaries


def _columns(data: bytes, bounds: Sequence[int]) -> list[bytes]:
    """The durations and the peaks of these records. Those of one size, as numbers make, are gathered without a loop."""
    start, end, step = bounds[0], bounds[-1], bounds[1] - bounds[0]
    if len(bounds) == 2 or list(bounds) != list(range(start, end + 1, step)):
        return [
            b"".join([data[at + place : at + place + 4] for at in bounds[:-1]]) for place in (_SECONDS_AT, _PEAK_AT)
        ]
    columns = []
    for place in (_SECONDS_AT, _PEAK_AT):
        column = bytearray(4 * (len(bounds) - 1))
        for byte in range(4):
            column[byte::4] = data[start + place + byte : end : step]
        columns.append(bytes(column))
    return columns


def _in_short(peaks: bytes) -> bytes:
    """Peaks that are all the same are kept once, and those that are zero not at all."""
    first = peaks[:4]
    return (first if any(first) else b"") if peaks == first * (len(peaks) // 4) else peaks


def _summarise_large(file: io.BufferedIOBase, head: bytes, offset: int, verify: bool) -> list[list[Any]]:
    kind, index, _, log_offset, size = _HEADER.unpack_from(head)
    end = offset + _OVERHEAD + size
    if end <= offset + len(head) or end > file.seek(0, os.SEEK_END):
        return []
    if verify and not is_intact(file, offset, end):
        return []
    seconds, peaks = _columns(head, [0, len(head)])
    return [[kind, index, offset, end, log_offset, seconds, _note(kind, head, 0, len(head)), _in_short(peaks)]]


def is_intact(file: io.BufferedIOBase, start: int, end: int) -> bool:
    file.seek(start)
    checksum = _INTACT
    while chunk := file.read(min(1 << 20, end - file.tell())):
        checksum = crc32(chunk, checksum)
    return checksum == _INTACT and file.tell() == end


def is_intact_in(path: str, start: int, end: int) -> bool:
    try:
        with archive.open_file(path) as file:
            return is_intact(file, start, end)
    except FileNotFoundError:
        return False


def _note(kind: int, data: bytes, start: int, stop: int) -> bytes:
    return b"" if kind == VALUE else data[start + _HEADER.size : stop].partition(b"\n")[0]
