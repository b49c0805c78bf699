"""A `concurrent.futures.Future` that stands for a call."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from slurmfun._api.call import Call
from slurmfun._api.run import Run
from slurmfun._engine import requests
from slurmfun._engine.state import RunState
from slurmfun._engine.summary import State
from slurmfun._engine.tracker import Request
from slurmfun._store.events import Event
from slurmfun._store.ranges import Ranges

T = TypeVar("T")


class Cancellations:
    """Futures are cancelled one at a time, but thousands of them must not cost a ledger entry and an scancel each."""

    def __init__(self, run: Run[Any]) -> None:
        self._run = run
        self._indices: list[int] = []
        self._asked = False

    def add(self, call: Call[Any]) -> None:
        self._indices.append(call.index)
        if not self._asked:
            self._asked = True
            self._run._tracker.ask(Request(self._events))

    def _events(self, state: RunState) -> Sequence[Event]:
        self._asked = False  # Before the list is read, so that a later addition asks again.
        return requests.cancel(Ranges.of(sorted(self._indices))).events(state)


class CallFuture(Future[T]):
    """To its base class it is pending until it is done; whether it runs is asked of the call."""

    def __init__(self) -> None:
        super().__init__()
        self._call: Call[T] | None = None
        self._cancellations: Cancellations | None = None
        self._announcement = threading.Lock()

    def running(self) -> bool:
        call = self._call
        return call is not None and call.state != State.queued and not self.done()

    def cancel(self) -> bool:
        return not self.running() and self.abort()

    def abort(self) -> bool:
        """Cancel, even if the call has started."""
        if not super().cancel():
            return False
        if self._announcement.acquire(blocking=False):
            self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`; twice is an error.
            if (call := self._call) and (cancellations := self._cancellations):
                cancellations.add(call)
        return True

    def follow(self, call: Call[T], cancellations: Cancellations) -> None:
        self._call, self._cancellations = call, cancellations
        if self.cancelled():
            cancellations.add(call)

    def collect(self, call: Call[T]) -> None:
        """Take the outcome of a call that has ended."""
        try:
            result = call.result()
        except Exception as error:
            self.fail(error)
        else:
            with contextlib.suppress(InvalidStateError):  # It was cancelled meanwhile.
                self.set_result(result)
        self._call = self._cancellations = None  # A future that is kept must not keep its whole run.

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.set_exception(error)
