"""Reading the results of an earlier run, with the records of their dependencies."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from slurmfun._format import archive, journal
from slurmfun._format.dependencies import records
from slurmfun._site import files

if TYPE_CHECKING:
    Location = tuple[str, int, int]  # The path of a file in the run, and the start and the end of some bytes of it.


class Piece(NamedTuple):
    """Consecutive results of an earlier run that are wanted for consecutive calls of a new one."""

    first: int  # The first of the new run's calls.
    there: int  # The same call in the earlier run.
    size: int
    skipped: int  # How many records at each location come before the first one.
    numbers: Sequence[int]  # The bounds of the calls that the records at a location name.
    locations: Sequence[Location]  # There is one for each rank.

    def is_large(self, location: Location) -> bool:
        return bool(len(range(*self.numbers)) == 1 and location[2] - location[1] > archive.LARGEST_FILE_BYTES)


class StoredResults:
    """Its methods raise OSError or ValueError for what is missing or damaged."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._latest: tuple[object, Sequence[Any]] = None, ()
        self._shared: dict[str, list[records.Entry]] = {}

    def payloads(self, piece: Piece, location: Location) -> Sequence[Any]:
        if location != self._latest[0]:
            data = files.read(self.root + location[0], *location[1:]) or b""
            self._latest = location, journal.payloads(data, range(*piece.numbers))
        payloads = self._latest[1][piece.skipped : piece.skipped + piece.size]
        if not all(payloads):
            raise ValueError("a record is damaged")
        return payloads

    def records_of(self, piece: Piece, location: Location) -> list[bytes]:
        """Of a large result, only the end is read."""
        if not piece.is_large(location):
            return records.records_in(self.payloads(piece, location))
        path, end = self.root + location[0], location[2] - journal.CRC_BYTES
        size = records.size_in(files.read(path, end - records.END_BYTES, end) or b"")
        return [files.read(path, max(location[1], end - size), end) or b""]

    def shared(self, name: str) -> list[records.Entry]:
        if name not in self._shared:
            self._shared[name] = records.decode_shared(name, files.read(f"{self.root}{records.FOLDER}/{name}"))
        return self._shared[name]

    def shared_names(self, entries: Sequence[records.Entry], known: Container[str]) -> Iterator[str]:
        """The files that these entries lead to, apart from the `known` ones. Each comes after those that it names."""
        waiting = [(entry.name, False) for entry in entries if entry.kind == records.SHARED]
        while waiting:
            name, is_ready = waiting.pop()
            if is_ready:
                yield name
            elif name not in known:
                waiting.append((name, True))
                waiting += [(entry.name, False) for entry in self.shared(name) if entry.kind == records.SHARED]
