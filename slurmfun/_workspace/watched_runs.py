"""The other runs that a run is waiting for. Its driver has a tick whenever one of them has news of its calls."""

from collections.abc import Callable

from slurmfun._core.run.view import RunView
from slurmfun._run.open_run import OpenRun


class WatchedRuns:
    def __init__(self, waiting: OpenRun) -> None:
        self._waiting = waiting
        self._listeners: dict[OpenRun, Callable[[], None]] = {}

    def add(self, run: OpenRun) -> None:
        if run in self._listeners or run is self._waiting:
            return
        seen = _news_in(run.view)

        def listen() -> None:
            nonlocal seen
            news = _news_in(run.view)
            if news != seen and self._waiting.view.following:
                self._waiting.follow()
            seen = news

        self._listeners[run] = listen
        run.listeners.add(listen)
        run.waiting_runs += 1

    def clear(self) -> None:
        while self._listeners:
            run, listener = self._listeners.popitem()
            run.listeners.discard(listener)
            run.waiting_runs -= 1


def _news_in(view: RunView) -> object:
    """The news of its jobs is not among this, since that is most of it and changes nothing for others."""
    snapshot = view.snapshot
    has_failures = bool(snapshot.failed)  # Whether they are final depends on the ledger having been read to its end.
    calls = len(snapshot.endings), snapshot.outcomes.pending, snapshot.closed, bool(view.requests)
    return calls, view.following, view.is_gone, view.entries if has_failures else bool(view.entries)
