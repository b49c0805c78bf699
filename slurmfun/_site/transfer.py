"""Moving the bytes of files over a link, in pieces so small that its other requests need not wait long."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

from slurmfun._format.events import Location
from slurmfun._site import files
from slurmfun._site.link import Link

T = TypeVar("T")

_PIECE_BYTES = 1 << 20
_FILES_IN_A_REQUEST = 256
_REQUESTS_AT_ONCE = 8
BYTES_UNDER_WAY = _PIECE_BYTES * (_REQUESTS_AT_ONCE + 1)  # A transfer that is cut may leave gaps this near its end.


async def move(
    spans: Iterable[Location],
    request: Callable[[list[Location]], Awaitable[T]],
    on_done: Callable[[list[Location], T], Awaitable[None]] | None = None,
) -> None:
    """Make a request for each megabyte or so of these, several at a time. `on_done` gets the answers in order."""
    under_way: deque[tuple[list[Location], asyncio.Future[T]]] = deque()

    async def finish_one() -> None:
        pieces, answer = under_way[0][0], await under_way[0][1]
        under_way.popleft()
        if on_done:
            await on_done(pieces, answer)

    try:
        for pieces in _in_requests(spans):
            under_way.append((pieces, asyncio.ensure_future(request(pieces))))
            if len(under_way) == _REQUESTS_AT_ONCE:
                await finish_one()
        while under_way:
            await finish_one()
    finally:
        for _, answer in under_way:
            answer.cancel()
        await asyncio.gather(*(answer for _, answer in under_way), return_exceptions=True)


async def read(link: Link, root: str, pieces: Iterable[Location]) -> list[bytes | None]:
    """The bytes of each piece of a file below `root`, or None where the file is missing."""
    return await link.each(files.read, [(root + path, start, stop) for path, start, stop in pieces])


def _in_requests(spans: Iterable[Location]) -> Iterator[list[Location]]:
    """An empty file gets a piece too."""
    pieces, size = [], 0
    for path, first, end in spans:
        for start in range(first, end or 1, _PIECE_BYTES):
            pieces.append(piece := Location(path, start, min(start + _PIECE_BYTES, end)))
            size += piece.stop - piece.start
            if size >= _PIECE_BYTES or len(pieces) == _FILES_IN_A_REQUEST:
                yield pieces
                pieces, size = [], 0
    if pieces:
        yield pieces
