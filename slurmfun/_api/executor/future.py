"""A `concurrent.futures.Future` that stands for a call."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from typing import Any, NoReturn, TypeVar

from slurmfun._api.access import access_of
from slurmfun._api.job import Timeout
from slurmfun._api.run import Call, Run
from slurmfun._core.run.outcomes import State
from slurmfun._errors import RunNotFoundError
from slurmfun._format.ranges import Ranges
from slurmfun._program.inputs import Target

T = TypeVar("T")


class CallFuture(Future[T]):
    """What an executor's `submit` gives. It can also be awaited."""

    # To its base class it is pending until it is done. Whether it runs is asked of the call.

    def __init__(self, run_callback: Callable[[Callable[[], object]], None], send: Callable[[], object]) -> None:
        super().__init__()
        self._run_callback = run_callback
        self._send: Callable[[], object] | None = send
        self._call: Call[T] | None = None
        self._notifying = threading.Lock()

    @property
    def call(self) -> Call[T]:
        """The call in the executor's run. If there is none, as it could not be pickled or sent, this raises why."""
        if send := self._send:
            send()
        if self._call is None:
            self.result()
        assert self._call
        return _OutlivesItsRun(self._call.run, self._call.index, self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a future cannot be sent to a job. Its `call` can, and stands for its result")

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait().__await__()

    async def _wait(self) -> T:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop may have been closed.
                loop.call_soon_threadsafe(ended.set)

        super().add_done_callback(wake)  # It does not queue behind the user's callbacks.
        try:
            await ended.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self.cancelled():
            raise asyncio.CancelledError
        return self.result()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        super().add_done_callback(lambda future: self._run_callback(lambda: fn(future)))

    def running(self) -> bool:
        call = self._call
        return call is not None and call.state != State.queued and not self.done()

    def cancel(self) -> bool:
        return not self.running() and self._cancel(spares_worker=True)

    def abort(self) -> bool:
        """Cancel, even if the call has started."""
        return self._cancel(spares_worker=False)

    def _cancel(self, *, spares_worker: bool) -> bool:
        if not super().cancel():
            return False
        if self._notifying.acquire(blocking=False):
            self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`; twice is an error.
            if call := self._call:
                access_of(call).cancel(Ranges.of([call.index]), spares_workers=spares_worker)
        return True

    def follow(self, call: Call[T]) -> None:
        self._call, self._send = call, None  # A future that is kept must not keep its executor.
        if self.cancelled():
            access_of(call).cancel(Ranges.of([call.index]), spares_workers=True)

    def succeed(self, result: T) -> None:
        with contextlib.suppress(InvalidStateError):  # It was cancelled meanwhile.
            self.set_result(result)

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.set_exception(error)
        self._send = None


class _OutlivesItsRun(Call[T]):
    """An executor deletes a run once its futures have the outcomes, so then a future's call takes it from there."""

    __slots__ = ("_future",)

    def __init__(self, run: Run[T], index: int, future: Future[T]) -> None:
        super().__init__(run, index)
        self._future = future

    def result(self, timeout: Timeout = None) -> T:
        with self._unless_delivered():
            return super().result(timeout)
        return self._future.result()

    async def result_async(self, timeout: Timeout = None) -> T:
        with self._unless_delivered():
            return await super().result_async(timeout)
        return self._future.result()

    def exception(self, timeout: Timeout = None) -> BaseException | None:
        with self._unless_delivered():
            return super().exception(timeout)
        return self._future.exception()

    async def exception_async(self, timeout: Timeout = None) -> BaseException | None:
        with self._unless_delivered():
            return await super().exception_async(timeout)
        return self._future.exception()

    def _target(self) -> Target:
        future, ref = self._future, self._access.ref
        has_result = future.done() and not future.cancelled() and future.exception() is None
        is_only_here = has_result and (ref.is_discarded or ref.view.is_gone)
        return Target(ref, self._index, (future.result(),) if is_only_here else None)

    @contextlib.contextmanager
    def _unless_delivered(self) -> Generator[None]:
        try:
            yield
        except RunNotFoundError:
            if not self._future.done() or self._future.cancelled():
                raise
