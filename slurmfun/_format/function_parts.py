"""A large function that is stored in parts, so that the runs of a growing sweep can share its data.

Two pickles of the same function differ in a few random keys. Each part is named after its content, so most are the
same in both. The function's own file then has only a mark and the names.
"""

from __future__ import annotations

import io
import os

SMALLEST_PART_BYTES = 1 << 20

_MARK = b"parts\n"
_MOST_PARTS = 128


def split(path: str, pickles: tuple[bytes, ...]) -> dict[str, bytes]:
    """The files that hold these pickles. Each pickle starts a part, so that a change in one leaves the others alone."""
    import hashlib

    size = sum(map(len, pickles))
    if size < 2 * SMALLEST_PART_BYTES:
        return {path: b"".join(pickles)}
    step = max(SMALLEST_PART_BYTES, 1 << (size // _MOST_PARTS).bit_length())
    parts = [each[start : start + step] for each in pickles for start in range(0, len(each), step)]
    names = [hashlib.sha256(part).hexdigest()[:16] for part in parts]
    index = _MARK + "\n".join(names).encode()
    return {path: index} | {f"{path}-{name}": part for name, part in zip(names, parts, strict=True)}


def open_function(path: str) -> io.BufferedReader:
    with open(path, "rb") as file:
        names = file.read().decode().split() if file.read(len(_MARK)) == _MARK else None
    return open(path, "rb") if names is None else io.BufferedReader(_Joined([f"{path}-{name}" for name in names]))


class _Joined(io.RawIOBase):
    """Several files that are read as one, from start to end."""

    def __init__(self, paths: list[str]) -> None:
        self._paths, self._offset = paths, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        while self._paths:
            with open(self._paths[0], "rb", buffering=0) as file:
                file.seek(self._offset, os.SEEK_SET)
                if count := file.readinto(buffer):
                    self._offset += count
                    return count
            self._paths, self._offset = self._paths[1:], 0
        return 0
