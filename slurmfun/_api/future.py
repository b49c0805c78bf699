"""A `concurrent.futures.Future` that stands for a call."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import TypeVar

from slurmfun._api.call import Call
from slurmfun._core.outcomes import State

T = TypeVar("T")


class CallFuture(Future[T]):
    """To its base class it is pending until it is done; whether it runs is asked of the call."""

    def __init__(self, run_callback: Callable[[Callable[[], object]], None]) -> None:
        super().__init__()
        self._run_callback = run_callback
        self._call: Call[T] | None = None
        self._notifying = threading.Lock()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        super().add_done_callback(lambda future: self._run_callback(lambda: fn(future)))

    def running(self) -> bool:
        call = self._call
        return call is not None and call.state != State.queued and not self.done()

    def cancel(self) -> bool:
        return not self.running() and self.abort()

    def abort(self) -> bool:
        """Cancel, even if the call has started."""
        if not super().cancel():
            return False
        if self._notifying.acquire(blocking=False):
            self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`; twice is an error.
            if call := self._call:
                call.cancel()
        return True

    def follow(self, call: Call[T]) -> None:
        self._call = call
        if self.cancelled():
            call.cancel()

    def collect(self, call: Call[T]) -> None:
        """Take the outcome of a call that has ended."""
        try:
            result = call.result()
        except Exception as error:
            self.fail(error)
        else:
            with contextlib.suppress(InvalidStateError):  # It was cancelled meanwhile.
                self.set_result(result)
        self._call = None  # A future that is kept must not keep its whole run.

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.set_exception(error)
