"""The history of a function: the figures of its latest runs, from which later runs learn their sizes.

It is one JSON file in the work directory. It is only a first guess, so one that is damaged counts as empty, and it
does not matter if one of two runs that end together overwrites the other.
"""

import json
import math
from typing import Any, NamedTuple

Rows = dict[str, list[tuple[float, float, bool]]]  # By option, each figure's size and amount, and if it is a guess.

_MOST_RUNS, _ENOUGH_FIGURES = 20, 1000


class Run(NamedTuple):
    created: float
    code: str  # A digest of the function's.
    figures: Rows


def figures_in(data: bytes | None, except_of: str) -> Rows:
    """Those of all the runs but one."""
    found: Rows = {}
    for id, run in _runs_in(data).items():
        for option, rows in run.figures.items() if id != except_of else ():
            found.setdefault(option, []).extend(rows)
    return found


def with_run(data: bytes | None, id: str, run: Run) -> bytes:
    """The history with this run. Runs of other code than the newest have served as its first guess, and now go."""
    newest_first = sorted((_runs_in(data) | {id: run}).items(), key=lambda item: item[1].created, reverse=True)
    kept: dict[str, Run] = {}
    for its_id, each in newest_first[:_MOST_RUNS]:
        count = sum(len(newer.figures.get("mem", ())) for newer in kept.values())
        if each.code == newest_first[0][1].code and count < _ENOUGH_FIGURES:
            kept[its_id] = each
    return json.dumps(kept).encode()


def _runs_in(data: bytes | None) -> dict[str, Run]:
    try:
        return {
            id: Run(float(created), code, {option: list(map(_row, rows)) for option, rows in figures.items()})
            for id, (created, code, figures) in json.loads(data or b"{}").items()
        }
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return {}


def _row(stored: Any) -> tuple[float, float, bool]:
    size, amount, is_guess = stored
    if not (0 <= float(size) < math.inf and 0 <= float(amount) < 1e9):
        raise ValueError("a figure is out of range")
    return float(size), float(amount), bool(is_guess)
