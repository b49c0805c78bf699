"""Reading the bytes of results and arguments. Unpickling them is left to the caller's thread."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from slurmfun._core.model import Outcome, Raised, Stored, Verdict
from slurmfun._format import arguments
from slurmfun._runs.view import Piece, View
from slurmfun._site.channel import UnreachableError
from slurmfun._site.retry import persist

_FETCH_BYTES = 2 << 20
_FETCH_OUTCOMES = 500


@dataclass(frozen=True)
class Fetched:
    calls: range
    outcome: Outcome
    data: bytes = b""
    path: str | None = None  # Instead of `data`, for a large value: its journal on this machine.


async def outcomes(view: View, start: int, stop: int) -> list[Fetched]:
    """Of as many ended calls from `start` on as fit in a few megabytes."""
    found: list[tuple[range, Outcome]] = []
    size = 0
    while start < stop and len(found) < _FETCH_OUTCOMES and (outcome := view.state.outcome(start)):
        size += 0 if isinstance(outcome, Verdict) else outcome.stop - outcome.start
        if found and size > _FETCH_BYTES:
            break
        calls = range(start, min(stop, outcome.calls.stop) if isinstance(outcome, Stored) else start + 1)
        found.append((calls, outcome))
        start = calls.stop
    only = found[0][1] if len(found) == 1 else None
    if size > _FETCH_BYTES and isinstance(only, Stored) and len(only.calls) == 1:
        piece = view.directory.journal(only.worker), only.start, only.stop
        if near := await persist(lambda: view.bring_here([piece]), UnreachableError):
            return [Fetched(only.calls, only, path=near[0][0])]
    data = iter(await _read(view, [outcome for _, outcome in found if not isinstance(outcome, Verdict)]))
    return [Fetched(calls, outcome, b"" if isinstance(outcome, Verdict) else next(data)) for calls, outcome in found]


async def ranks(view: View, index: int) -> list[Fetched]:
    outcome = view.state.outcome(index)
    if not isinstance(outcome, Stored) or not outcome.ranks:
        return await outcomes(view, index, index + 1)
    values = await _read(view, outcome.ranks)
    return [Fetched(rank.calls, rank, data) for rank, data in zip(outcome.ranks, values, strict=True)]


async def argument_pickle(view: View, index: int) -> bytes:
    layout = view.directory.layout
    bounds = arguments.index_bounds(range(index, index + 1), view.state.manifest["calls_per_pickle"])
    [offsets] = await view.read_original([(layout.argument_index, *bounds)])
    start, stop = arguments.parse_index(offsets)
    return (await view.read_original([(layout.arguments, start, stop)]))[0]


async def _read(view: View, records: Sequence[Stored | Raised]) -> list[bytes]:
    pieces: list[Piece] = [(view.directory.journal(record.worker), record.start, record.stop) for record in records]
    return await persist(lambda: view.read(pieces), UnreachableError) if pieces else []
