"""One row for each call, as `Run.rows()` and `slurmfun calls` give them."""

from collections.abc import Mapping
from typing import Any

from slurmfun._core.run import measures
from slurmfun._core.run.outcomes import Aborted, Raised
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._format.reports import Values

_OWN_COLUMNS = {"index", "state", "result", "error", "elapsed", "max_rss", "job", "node", "cached"}
_OWN_PREFIXES = ("result.", "progress.", "argument.")

Row = dict[str, Any]


class RowMaker:
    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._snapshot, self._now = snapshot, now

    def row(self, index: int, arguments: Mapping[str, Any], result: Row, progress: Values) -> Row:
        """`result` has the columns of the call's result, if they are wanted."""
        snapshot = self._snapshot
        return {
            "index": index,
            **{argument_column(name): value for name, value in arguments.items()},
            "state": snapshot.call_state(index).value,
            **result,
            "error": self._error(index),
            "elapsed": measures.elapsed(snapshot, index, self._now),
            "max_rss": measures.peak(snapshot, index),
            **self._job_columns(index),
            "cached": snapshot.is_cached(index),
            **{f"progress.{name}": value for name, value in progress.items()},
        }

    def _error(self, index: int) -> str | None:
        if isinstance(outcome := self._snapshot.outcomes[index], Raised):
            return f"{outcome.type_name}: {outcome.text}" if outcome.text else outcome.type_name
        return outcome.failure.message if isinstance(outcome, Aborted) else None

    def _job_columns(self, index: int) -> Row:
        if not (jobs := self._snapshot.jobs_of(index)):
            return {"job": None, "node": None}
        return {"job": jobs[-1].id, "node": jobs[-1].status.nodes or None}


def argument_column(name: str) -> str:
    return f"argument.{name}" if name in _OWN_COLUMNS or name.startswith(_OWN_PREFIXES) else name


def result_columns(value: object) -> Row:
    items = value.items() if isinstance(value, Mapping) else ()
    return {"result": value, **{f"result.{key}": each for key, each in items}}
