"""Reading job logs, which may be huge, missing or not text.

In the log of a job that runs many calls, each line starts with a label for the call that has printed it: `[call 7] `.
A plus sign, as in `[call 7]+ `, says that the call's own line goes on in the next one with that label.
"""

from __future__ import annotations

import os
import re

TAIL_LINES = 20
_BYTES_PER_LINE = 2048  # A progress bar can make one line of a gigabyte.
_LABEL = re.compile(rb"^\[call (\d+)\](\+?) (.*)(\n?)", re.MULTILINE)
_BLOCK_BYTES = 8 << 20
_LONGEST_PIECE = 900  # srun may put another node's output into a line of more than 1,024 bytes.


def tail(path: str, lines: int = TAIL_LINES, start: int = 0) -> str | None:
    """The last lines written at or after the offset `start`. None if there is no log."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(start, size - (lines + 8) * _BYTES_PER_LINE))
            data = file.read(max(0, size - file.tell()))
    except FileNotFoundError:
        return None
    return last_lines(data, lines).decode(errors="replace")


def last_lines(data: bytes, lines: int) -> bytes:
    return b"\n".join(data.split(b"\n")[-lines - data.endswith(b"\n") :] if lines else [])


def size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def last_words(path: str, start: int = 0) -> str | None:
    """The tail that goes with an error."""
    text = tail(path, TAIL_LINES, start)
    return text and without_overwritten(text)


def without_overwritten(text: str) -> str:
    """A progress bar writes its line again and again, after carriage returns. This keeps only its last state."""
    return "\n".join(map(_last_state, text.split("\n")))


def _last_state(line: str) -> str:
    label = re.match(r"(\[call \d+\]\+? )?", line)
    start = label.end() if label else 0
    return line[:start] + line[start:].rstrip("\r").rpartition("\r")[2]


def labelled(index: int, output: bytes) -> bytes:
    """Some output of a call, as whole lines for its job's log."""
    *whole, rest = output.split(b"\n")
    lines = []
    for line, end in [*((line, b"") for line in whole), *([(rest, b"+")] if rest else [])]:
        for start in range(0, len(line) or 1, _LONGEST_PIECE):
            stop = start + _LONGEST_PIECE
            lines.append(b"[call %d]%s %s\n" % (index, b"+" if stop < len(line) else end, line[start:stop]))
    return b"".join(lines)


def of_call(path: str, index: int, start: int) -> tuple[bytes, int]:
    """The next of a call's own output from this offset of a log on, and the offset after it. It is empty at the end."""
    own = re.compile(rb"^\[call %d\](\+?) (.*)\n" % index, re.MULTILINE)
    try:
        with open(path, "rb") as file:
            file.seek(start)
            while (block := file.read(_BLOCK_BYTES) + file.readline(2 * _LONGEST_PIECE)) and b"\n" in block:
                start = file.seek(start + block.rindex(b"\n") + 1)
                pieces = own.findall(block) if b"[call %d]" % index in block else []
                if pieces:
                    return b"".join(text if goes_on else text + b"\n" for goes_on, text in pieces), start
    except FileNotFoundError:
        pass
    return b"", start


def without_labels(text: str) -> str:
    return _LABEL.sub(_as_printed, text.encode()).decode()


def without_other_calls(text: str, index: int | None) -> str:
    """Some lines of a log, with only this call's own and those that are of no call, such as Slurm's notices."""
    return _LABEL.sub(lambda line: _as_printed(line) if int(line[1]) == index else b"", text.encode()).decode()


def _as_printed(line: re.Match[bytes]) -> bytes:
    return line[3] + (b"" if line[2] else line[4])
