"""The file in which a job publishes what its calls report: one line for each call that has reported.

The line of the call that is running comes last, and is written over in place, so the file does not grow however often
a call reports. A reader may catch that line half written, and so each line has a checksum.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from zlib import crc32

Values = dict[str, int | float | str | None]

MAX_NAMES = 32
MAX_TEXT = 200  # Characters, in a name or a value.
MAX_LINE_BYTES = 1 << 18


def line(index: int, attempt: int, values: Values, at_least: int) -> bytes:
    """It is padded to cover the line that it replaces."""
    body = b"%d %d %s" % (index, attempt, json.dumps(values).encode())
    return (b"%08x %s" % (crc32(body), body)).ljust(at_least - 1) + b"\n"


def parse(data: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """For each whole line: where it starts, its call, the call's attempt, and the values as JSON."""
    start = 0
    for each in data.split(b"\n")[:-1]:
        if each[:8] == b"%08x" % crc32(body := each[9:].rstrip()) and body:
            index, attempt, values = body.split(b" ", 2)
            yield start, int(index), int(attempt), values
        start += len(each) + 1
