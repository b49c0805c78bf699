"""The file through which a pool's workers get messages from the driver.

A listing of a directory may be a minute old on a network file system, but opening a file makes it look afresh. Each
message is a line of a fixed length. Its place follows from the ledger, so any driver may write it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

BATCH = "batch"  # The batch with this number has been opened.
RETIRE = "retire"  # The job with this id is to take no more calls.
END = "end"  # No more calls will come.

LINE_BYTES = 32
_LINES_PER_READ = 2048

Message = tuple[str, str]


def encode(messages: Iterable[Message]) -> bytes:
    return b"".join(f"{kind} {about}".ljust(LINE_BYTES - 1).encode() + b"\n" for kind, about in messages)


def read(path: str, known: int) -> list[Message]:
    """The messages that follow the first `known` ones, as far as there is no gap. This takes three system calls."""
    try:
        file = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return []
    try:
        data = b""
        while len(piece := os.pread(file, _LINES_PER_READ * LINE_BYTES, known * LINE_BYTES + len(data))):
            data += piece
            if len(piece) < _LINES_PER_READ * LINE_BYTES:
                break
    finally:
        os.close(file)
    lines = data.partition(b"\0")[0].decode().split("\n")[:-1]
    return [(kind, about.strip()) for kind, _, about in (line.partition(" ") for line in lines)]
