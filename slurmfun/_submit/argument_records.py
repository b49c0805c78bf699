"""Making the records of a run's arguments, so that a large piece which several calls have is stored once.

Pieces are compared by their content, as it is when each call is pickled. So an array that changes between two calls is
stored again, and a job still unpickles a copy of its own for each call.
"""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from slurmfun._format import arguments


class ArgumentPiece(NamedTuple):
    data: bytes | memoryview
    digest: bytes | None  # Only a large piece has one.


def identify(data: bytes | memoryview) -> ArgumentPiece:
    return ArgumentPiece(data, hashlib.sha256(data).digest() if len(data) >= arguments.LARGE_PIECE else None)


class RecordWriter:
    """Adds to the file of one run's arguments."""

    def __init__(self) -> None:
        self.data = bytearray()  # What has been added since the last `take`.
        self._taken = 0
        self._stored_at: dict[bytes, int] = {}  # By digest.

    def add(self, pieces: Iterable[ArgumentPiece]) -> int:
        """Add a call's record. This gives the size of the file after it."""
        own, gaps, size = [], [], 0
        for piece in pieces:
            if piece.digest and (start := self._stored_at.get(piece.digest)) is not None:
                gaps.append((size, start, start + len(piece.data)))
            else:
                own.append(piece)
                size += len(piece.data)
        if gaps:
            self.data += arguments.with_gaps(gaps)
        for piece in own:
            if piece.digest:
                self._stored_at[piece.digest] = self._taken + len(self.data)
            self.data += piece.data
        return self._taken + len(self.data)

    def add_pickle(self, parts: list[bytes | memoryview]) -> int:
        """This is quick for a small pickle, since a map may have millions."""
        if len(parts) > 1:
            return self.add(map(identify, parts))
        self.data += parts[0]
        return self._taken + len(self.data)

    def take(self) -> bytearray:
        data, self.data = self.data, bytearray()
        self._taken += len(data)
        return data
