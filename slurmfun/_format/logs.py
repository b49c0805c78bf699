"""Reading job logs, which may be huge, missing or not text."""

from __future__ import annotations

import os

TAIL_LINES = 20
_BYTES_PER_LINE = 2048  # A progress bar can make one line of a gigabyte.


def tail(path: str, lines: int = TAIL_LINES, start: int = 0) -> str | None:
    """The last lines written at or after the offset `start`. None if there is no log."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(start, size - (lines + 8) * _BYTES_PER_LINE))
            data = file.read(max(0, size - file.tell()))
    except FileNotFoundError:
        return None
    kept = data.split(b"\n")[-lines - data.endswith(b"\n") :] if lines else []
    return b"\n".join(kept).decode(errors="replace")


def size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def last_words(path: str, start: int = 0) -> str | None:
    """The tail that goes with an error."""
    text = tail(path, TAIL_LINES, start)
    return text and without_overwritten(text)


def without_overwritten(text: str) -> str:
    """A progress bar writes its line again and again, after carriage returns. This keeps only its last state."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
