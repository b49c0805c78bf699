"""What joins a slot to its parent: shared memory for results and figures, and a pipe for messages.

A result is in the shared memory before the next call begins, so it outlives a crash of the slot.
"""

from __future__ import annotations

import marshal
import mmap
import os
import select
import struct
import threading
from collections.abc import Iterator
from typing import Any

from slurmfun._worker.outlet import FIGURES, SAMPLED, SAMPLED_CALL

# What a slot says. A parent sends only a task, None for "leave", and its answer to OUTPUT.
READY = "ready"  # It has no task. Its usage may follow.
RECORD = "record"  # So many bytes follow, which are one record that ends a call.
NOTE = "note"  # The kind and the fields of a record that ends no call.
OUTPUT = "output"  # It waits until its output is in the log, and is told the last lines of it.
LEFT = "left"  # It runs no more calls. Its exit code and its usage follow.

RESULT_BYTES = 1 << 20
_PIECE_BYTES = 1 << 20
_LENGTH = struct.Struct("<I")


class Board:
    """The memory that a slot shares with its parent."""

    def __init__(self) -> None:
        self.figures: Any = memoryview(mmap.mmap(-1, 8 * FIGURES)).cast("d")
        self.results = mmap.mmap(-1, RESULT_BYTES)

    def sampled(self, call: int) -> int:
        """The most bytes that the parent has seen this call hold, with the processes that it has started."""
        return int(self.figures[SAMPLED]) if self.figures[SAMPLED_CALL] == call else 0


class Pipe:
    """One end of the pipe. Whatever reads from it raises EOFError once the other end has gone."""

    def __init__(self, descriptor: int, output: int) -> None:
        """`output` is the reading end of the slot's standard output."""
        self.descriptor, self.output = descriptor, output
        self._sending = threading.Lock()
        self._messages, self._printed = select.poll(), select.poll()
        self._messages.register(descriptor, select.POLLIN)
        self._printed.register(output, select.POLLIN)

    def send(self, message: object, *pieces: bytes) -> None:
        body = marshal.dumps(message)  # type: ignore[arg-type]
        with self._sending:
            for piece in (_LENGTH.pack(len(body)) + body, *pieces):
                write_all(self.descriptor, piece)

    def receive(self) -> Any:
        (size,) = _LENGTH.unpack(b"".join(self.pieces(_LENGTH.size)))
        return marshal.loads(b"".join(self.pieces(size)))

    def pieces(self, size: int) -> Iterator[bytes]:
        """The next so many bytes, as they arrive."""
        while size:
            try:
                piece = os.read(self.descriptor, min(size, _PIECE_BYTES))
            except ConnectionError:
                piece = b""
            if not piece:
                raise EOFError
            size -= len(piece)
            yield piece

    def has_message(self) -> bool:
        return bool(self._messages.poll(0))

    def has_output(self) -> bool:
        ready = self._printed.poll(0)
        return bool(ready and ready[0][1] & select.POLLIN)

    def read_output(self) -> bytes:
        """All that the slot has printed and nobody has read."""
        return os.read(self.output, _PIECE_BYTES) if self.has_output() else b""

    def close(self) -> None:
        os.close(self.descriptor)
        os.close(self.output)


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data).cast("B")
    while rest:
        rest = rest[os.write(descriptor, rest) :]
