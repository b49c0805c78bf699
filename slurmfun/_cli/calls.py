"""slurmfun calls"""

from collections.abc import Iterator
from typing import Annotated

from typer import Option

from slurmfun._api.inspection import InspectedRun, Inspector
from slurmfun._cli.arguments import Json, RunName
from slurmfun._cli.output import Exit, finite, say_json, tell, write
from slurmfun._display.call_rows import Row, RowMaker
from slurmfun._display.tables import Table, as_csv
from slurmfun._errors import OptionError
from slurmfun._options import format_duration

_CALLS_AT_ONCE = 10_000
_LONGEST_ERROR = 100


def calls(
    inspector: Inspector,
    name: RunName,
    failed: Annotated[bool, Option("--failed", help="Only the calls that have ended without a result.")] = False,
    csv: Annotated[bool, Option("--csv", help="Print CSV, with a column for each argument.")] = False,
    json: Json = False,
) -> Exit:
    """List a run's calls, with their arguments and how they stand."""
    if csv and json:
        raise OptionError("--csv and --json exclude each other. Keep one.")
    inspected = inspector.open(name)
    listed = _named_rows(inspected, failed=failed)
    if json:
        say_json([finite(row) for _, row in listed])
    elif csv:
        rows = [row for _, row in listed]
        write(as_csv(_columns(rows or [RowMaker(inspected.snapshot, 0).row(0, {}, {}, {})]), rows))
    elif lines := [_line(call, row) for call, row in listed]:
        write(Table(["INDEX", "STATE", "ELAPSED", "JOB", "CALL", "ERROR"], lines).text() + "\n")
    else:
        tell("no call has failed" if failed else "the run has no calls")
    return Exit.OK


def _named_rows(inspected: InspectedRun, *, failed: bool) -> Iterator[tuple[str, Row]]:
    snapshot = inspected.snapshot
    maker, indices = RowMaker(snapshot, inspected.now()), list(snapshot.failed) if failed else range(snapshot.size)
    for start in range(0, len(indices), _CALLS_AT_ONCE):
        for index, (name, arguments) in inspected.describe(indices[start : start + _CALLS_AT_ONCE]).items():
            yield name, maker.row(index, arguments, {}, inspected.run.calls[index].progress)


def _columns(rows: list[Row]) -> list[str]:
    """Rows may have different arguments and reports. A new column goes after the one that it follows in its row."""
    columns: list[str] = []
    for keys in dict.fromkeys(map(tuple, rows)):
        position = 0
        for key in keys:
            if key not in columns:
                columns.insert(position, key)
            position = columns.index(key) + 1
    return columns


def _line(call: str, row: Row) -> list[str]:
    elapsed, error = "-" if row["elapsed"] is None else format_duration(row["elapsed"]), row["error"] or ""
    error = error if len(error) <= _LONGEST_ERROR else f"{error[: _LONGEST_ERROR - 3]}..."
    return [str(row["index"]), row["state"], elapsed, "cached" if row["cached"] else row["job"] or "-", call, error]
