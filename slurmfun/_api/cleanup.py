"""With `keep=False`, deleting a run once the caller has all of its results, and not a moment sooner."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from slurmfun._api.results import Loaded
from slurmfun._format.ranges import Ranges
from slurmfun._loop import block
from slurmfun._workspace import deleting
from slurmfun._workspace.reference import RunRef


class Cleanup:
    def __init__(self, ref: RunRef, *, keep: bool) -> None:
        self._ref = ref
        self._keep = keep
        self._lock = threading.RLock()
        self._delivered: Ranges | None = None
        self._readers = 0
        self._caller_waits = False  # Whether the latest results went to blocking code, and not to an event loop.
        self._undelivered: tuple[int, list[Any]] | None = None

    @contextlib.contextmanager
    def postponed(self) -> Iterator[None]:
        """A loop over the run still needs its files, even if every result has by then been fetched once."""
        with self._lock:
            self._readers += 1
        wait = False  # A loop that is abandoned may be closed on any thread, so that must not wait.
        try:
            yield
            wait = self._caller_waits
        finally:
            with self._lock:
                self._readers -= 1
            self._delete_if_due(wait=wait)

    def hand_over(self, start: int, values: list[Any], *, wait: bool) -> None:
        """These results are about to reach the caller. If they are the last, they take the run with them."""
        if not self._keep:
            with self._lock:
                self._delivered = self._delivered or Ranges()
                self._delivered.add(start, start + len(values))
            self._undelivered, self._caller_waits = (start, values), wait  # After a Ctrl-C, they are found here.
            self._delete_if_due(wait=wait)
            self._undelivered = None

    def undelivered(self, calls: range) -> Loaded | None:
        start, values = self._undelivered or (0, None)
        if values is None or calls.start < start or calls.stop > start + len(values):
            return None
        return Loaded(values[calls.start - start : calls.stop - start])

    def _delete_if_due(self, *, wait: bool) -> None:
        # A run that `if_exists="attach"` has found is not ours to delete.
        if self._ref.is_replaced or self._readers or self._delivered is None:
            return
        size = self._ref.snapshot.size
        if self._delivered.edges != ([0, size] if size else []):
            return
        if wait:
            block(deleting.discard(self._ref))
        else:
            deleting.discard_in_background(self._ref)
