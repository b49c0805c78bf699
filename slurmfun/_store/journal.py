"""Journals: append-only files of checksummed records, one file to each worker start and rank.

A record is a CRC-32, a header and a payload. A VALUE's payload is a pickle. Any other payload
begins with one line of JSON, its note, so following a run never needs unpickling. Reading stops
at the first record that is short or damaged: on a network file system that means "not yet".
"""

from __future__ import annotations

import io
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import Any
from zlib import crc32

VALUE, RAISED, SKIPPED, CONTINUE, START, BEGIN, BROKEN, EXIT = range(1, 9)

_CRC = struct.Struct("<I")
_FIELDS = struct.Struct("<BIfQQ")  # Kind, call, seconds, log offset, payload size.
_HEADER = struct.Struct("<IBIfQQ")

_READ_BYTES = 1 << 20
_SPAN_BYTES = 1 << 17


def frame(kind: int, index: int, seconds: float, log_offset: int, parts: Sequence[bytes]) -> Sequence[bytes]:
    """A record as pieces to write in order. A large payload is not copied."""
    if len(parts) == 1:
        body = _FIELDS.pack(kind, index, seconds, log_offset, len(parts[0])) + parts[0]
        return (_CRC.pack(crc32(body)) + body,)
    fields = _FIELDS.pack(kind, index, seconds, log_offset, sum(map(len, parts)))
    checksum = crc32(fields)
    for part in parts:
        checksum = crc32(part, checksum)
    return (_CRC.pack(checksum) + fields, *parts)


def records(data: bytes) -> Iterator[tuple[int, int, float, int, memoryview]]:
    """Kind, call, seconds, log offset and payload of each whole record at the start of `data`."""
    view, unpack, header = memoryview(data), _HEADER.unpack_from, _HEADER.size
    start, last = 0, len(data) - header
    while start <= last:
        checksum, kind, index, seconds, log_offset, size = unpack(data, start)
        end = start + header + size
        if end > last + header or crc32(view[start + 4 : end]) != checksum:
            return
        yield kind, index, seconds, log_offset, view[start + header : end]
        start = end


def scan(path: str, offset: int, verify: bool = True) -> tuple[list[list[Any]], bool] | None:
    """Summarise the records from `offset` on, and say whether more may be waiting.

    Each summary is `[kind, first call, start, end, log offset, seconds, note]`. Values of
    consecutive calls share one, and `seconds` holds a float32 for each call. Without `verify`, a
    large record is believed if it has its full length. None: the file cannot be seen yet.
    """
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            data = file.read(_READ_BYTES)
            summaries = _summarise(data, offset)
            if not summaries and len(data) == _READ_BYTES:
                summaries = _summarise_large(file, data, offset, verify)
    except FileNotFoundError:
        return None
    for summary in summaries:
        summary[5] = summary[5].tobytes()
    return summaries, bool(summaries) and len(data) == _READ_BYTES


def _summarise(data: bytes, offset: int) -> list[list[Any]]:
    summaries: list[list[Any]] = []
    span: list[Any] = []
    follower, limit, header = -1, 0, _HEADER.size
    for kind, index, seconds, log_offset, payload in records(data):
        end = offset + header + len(payload)
        if index == follower and kind == VALUE and end < limit:
            span[3], span[4] = end, log_offset
            span[5].append(seconds)
        else:
            span = [kind, index, offset, end, log_offset, array("f", [seconds]), _note(kind, payload)]
            summaries.append(span)
            limit = offset + _SPAN_BYTES if kind == VALUE else 0
        follower, offset = index + 1, end
    return summaries


def _summarise_large(file: io.BufferedReader, head: bytes, offset: int, verify: bool) -> list[list[Any]]:
    expected, kind, index, seconds, log_offset, size = _HEADER.unpack_from(head)
    end = offset + _HEADER.size + size
    if end <= offset + len(head) or end > os.fstat(file.fileno()).st_size:
        return []
    if verify:
        checksum = crc32(head[4:])
        while chunk := file.read(min(_READ_BYTES, end - file.tell())):
            checksum = crc32(chunk, checksum)
        if checksum != expected:
            return []
    note = _note(kind, memoryview(head)[_HEADER.size :])
    return [[kind, index, offset, end, log_offset, array("f", [seconds]), note]]


def _note(kind: int, payload: memoryview) -> bytes:
    return b"" if kind == VALUE else bytes(payload).partition(b"\n")[0]
