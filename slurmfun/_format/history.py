"""The history of a function: the figures of its latest runs, from which later runs learn their sizes.

It is one JSON file in the work directory. It is only a first guess, so one that is damaged counts as empty, and it
does not matter if one of two runs that end together overwrites the other.
"""

import json
import math
from typing import Any

Rows = dict[str, list[tuple[float, float, bool]]]  # By option, each figure's size and amount, and if it is a guess.

_MOST_RUNS, _ENOUGH_FIGURES = 20, 1000


def figures_in(data: bytes | None, except_of: str) -> Rows:
    """Those of all the runs but one."""
    found: Rows = {}
    for id, run in _runs_in(data).items():
        for option, rows in run["figures"].items() if id != except_of else ():
            found.setdefault(option, []).extend(rows)
    return found


def with_run(data: bytes | None, id: str, code: str, figures: Rows) -> bytes:
    """The history with this run as its latest. The runs of other code have served as its first guess, and now go."""
    runs = {id: {"code": code, "figures": figures}}
    count = len(figures["mem"])
    for other, run in reversed(_runs_in(data).items()):
        if other != id and run["code"] == code and len(runs) < _MOST_RUNS and count < _ENOUGH_FIGURES:
            runs[other] = run
            count += len(run["figures"].get("mem", ()))
    return json.dumps(dict(reversed(runs.items()))).encode()


def _runs_in(data: bytes | None) -> dict[str, dict[str, Any]]:
    try:
        return {
            id: {"code": run["code"], "figures": {name: list(map(_row, rows)) for name, rows in run["figures"].items()}}
            for id, run in json.loads(data or b"{}").items()
        }
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return {}


def _row(stored: Any) -> tuple[float, float, bool]:
    size, amount, is_guess = stored
    if not (0 <= float(size) < math.inf and 0 <= float(amount) < 1e9):
        raise ValueError("a figure is out of range")
    return float(size), float(amount), bool(is_guess)
