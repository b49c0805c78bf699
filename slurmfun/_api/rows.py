"""Gathering what `Run.rows()` gives: each call's arguments and result, beside how it stands."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from slurmfun._api.results import Results
from slurmfun._core.run.outcomes import Returned
from slurmfun._core.run.phases import Phase
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._display.call_rows import Row, RowMaker, result_columns
from slurmfun._errors import SerializationError
from slurmfun._format.descriptions import Description, by_parameter
from slurmfun._run.open_run import inspect
from slurmfun._run.results import fetching
from slurmfun._run.results.fetching import Fetched
from slurmfun._submit import describing
from slurmfun._workspace.reference import RunRef

_CALLS_AT_ONCE = 4096
_MOST_SHARED_BYTES = 256 << 20  # Each row would have a copy of its own of an array that the calls share.


class Piece(NamedTuple):
    """The bytes that the rows of some consecutive calls are made from."""

    calls: range
    pickles: list[bytes]
    descriptions: dict[int, Description]
    results: list[Fetched]


async def current_snapshot(ref: RunRef) -> Snapshot:
    """A run that nobody follows here is only looked at, since a wait for it would also submit its calls."""
    ref.run.check_process()
    if ref.view.phase not in (Phase.IDLE, Phase.INSPECTING):
        await ref.stored()
    elif not ref.snapshot.final and not ref.run.storage.offline:
        await inspect([ref.run])
    return ref.snapshot


def pieces_of(snapshot: Snapshot) -> Iterator[range]:
    return (
        range(start, min(start + _CALLS_AT_ONCE, snapshot.size)) for start in range(0, snapshot.size, _CALLS_AT_ONCE)
    )


async def fetch(ref: RunRef, snapshot: Snapshot, calls: range) -> Piece:
    stretches: list[range] = []
    for span, outcome in snapshot.outcomes.spans(calls):
        if isinstance(outcome, Returned):
            joins = stretches and stretches[-1].stop == span.start
            stretches.append(range(stretches.pop().start if joins else span.start, span.stop))
    results: list[Fetched] = []
    for rest in stretches:
        while rest and (fetched := await fetching.outcomes(ref.run, rest)):
            results += fetched
            rest = range(fetched[-1].calls.stop, rest.stop)
    descriptions = await ref.run.names.descriptions(calls)
    return Piece(calls, await fetching.argument_pickles(ref.run, calls, _MOST_SHARED_BYTES), descriptions, results)


def load(ref: RunRef, results: Results, snapshot: Snapshot, piece: Piece) -> list[Row]:
    """This unpickles, so it is for the caller's thread."""
    values: dict[int, Any] = {}
    errors: dict[int, str] = {}
    for item in piece.results:
        loaded = results.load([item])
        values.update(zip(item.calls, loaded.items, strict=True))
        errors |= {item.calls[position]: str(values.pop(item.calls[position])) for position in loaded.failures}
    maker, view, rows = RowMaker(snapshot, ref.run.site.now()), ref.view, []
    for index, arguments in zip(piece.calls, _arguments(results, snapshot, piece), strict=True):
        rows.append(maker.row(index, arguments, result_columns(values.get(index)), view.report_of(index)))
        if index in errors:
            rows[-1]["error"] = errors[index]
    return rows


def _arguments(results: Results, snapshot: Snapshot, piece: Piece) -> Iterator[dict[str, Any]]:
    """Where they cannot be loaded, as without the user's modules, their descriptions take their place."""
    parameters, sharing = snapshot.manifest["parameters"], snapshot.manifest["calls_per_pickle"]

    def described(calls: range) -> Iterator[dict[str, Any]]:
        for index in calls:
            named = by_parameter(parameters, *piece.descriptions.get(index, Description((), {})))
            yield {name: describing.shown(each) for name, each in named.items()}

    if not piece.pickles:
        yield from described(piece.calls)
    for number, data in enumerate(piece.pickles):
        calls = piece.calls[number * sharing : (number + 1) * sharing]
        try:
            rows = results.load_arguments(data, calls)
        except SerializationError:
            yield from described(calls)
        else:
            yield from (by_parameter(parameters, row, row.kwargs) for row in rows)
