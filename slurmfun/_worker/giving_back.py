"""An executor's worker gives back the rest of a slice that is slow, so that no short call waits behind a long one.

A thread does that, while the long call is still running. The driver then hands those calls to the other workers.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

_SLOW_SECONDS = 0.1


class SliceTimer:
    def __init__(self, give_back: Callable[[int, int], None]) -> None:
        """`give_back` gets the bounds of the calls that this worker will not run after all."""
        self._give_back = give_back
        self._lock = threading.Lock()
        self._begun = threading.Event()
        self._due = 0.0
        self._next = self._stop = 0  # The calls of the slice that have not been started lie between these.
        threading.Thread(target=self._keep_timing, name="slurmfun-slices", daemon=True).start()

    def begin(self, first: int, stop: int) -> None:
        with self._lock:
            self._next, self._stop, self._due = first + 1, stop, time.monotonic() + _SLOW_SECONDS
        if stop > first + 1:
            self._begun.set()

    def may_start(self, index: int) -> bool:
        with self._lock:
            self._next = index + 1
            return index < self._stop

    def end(self) -> None:
        with self._lock:
            self._stop = 0

    def _keep_timing(self) -> None:
        while self._begun.wait():
            time.sleep(max(0, self._due - time.monotonic()))
            with self._lock:
                if time.monotonic() >= self._due:
                    self._begun.clear()
                    if self._next < self._stop:
                        self._give_back(self._next, self._stop)
                        self._stop = self._next
