"""An Executor. It gathers the submissions that come close together, and adds them to one run that grows.

While it is in use it has two threads. One sends calls and unpickles results. The other runs callbacks, so
that a callback can wait for another future.
"""

import asyncio
import contextlib
import functools
import itertools
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Container, Coroutine, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any, ParamSpec, Self, TypeVar, overload

from slurmfun._api.destination import Destination
from slurmfun._api.executor.executor_run import UnsentCall
from slurmfun._api.executor.executor_runs import ExecutorRuns
from slurmfun._api.executor.future import CallFuture
from slurmfun._errors import OptionError, SlurmfunError
from slurmfun._log import logger
from slurmfun._loop import INTERRUPT_SECONDS, background_loop, bridge
from slurmfun._options import Layer, rules
from slurmfun._program.executor_map import Constant, call_each
from slurmfun._program.pickling.definitions import short_name
from slurmfun._submit import capture
from slurmfun._submit.executor_payloads import PayloadPickler
from slurmfun._workspace import shutdown
from slurmfun._workspace.stages.links import Links

T = TypeVar("T")
P = ParamSpec("P")

_QUIET_SECONDS, _LONGEST_GATHERING = 0.25, 5.0

_busy: dict[threading.Thread, tuple["ClusterExecutor", threading.Event]] = {}  # The event is set when the thread ends.

_executors: weakref.WeakSet["ClusterExecutor"] = weakref.WeakSet()


class ClusterExecutor(Executor):
    def __init__(self, destination: Destination, options: Layer) -> None:
        if options.get("if_exists") == "error":
            raise OptionError('an executor cannot have if_exists="error", as it has many runs; give "attach" or None')
        rules.check_for_executor(options)
        self._destination = destination
        self._options = {"keep": False, "progress": False} | options
        if {"workers", "max_running"} <= options.keys():  # For warm workers the two mean the same.
            self._options["workers"] = min(options["workers"], self._options.pop("max_running"))
        self._is_shut_down = self._is_exiting = False
        self.start_afresh()
        if options.get("if_exists") == "attach":
            self._runs.take_over()
        _executors.add(self)

    def start_afresh(self) -> None:
        """A forked child does this again, since the futures, runs and threads that it has inherited are not its own."""
        self._lock = threading.RLock()
        self._sending = threading.RLock()  # This is never taken while the other lock is held.
        self._woken = threading.Event()
        self._pickler = PayloadPickler(
            capture.initializer(self._options), "copy" if self._destination.host else "as it is"
        )
        self._gathered: list[UnsentCall] = []
        self._in_transit: list[UnsentCall] = []
        self._first_at = self._send_at = 0.0
        self._runs = ExecutorRuns(self._destination, self._options, self._woken.set)
        self._is_working = False
        self._local = threading.local()  # On our own threads, `callbacks` is their queue.

    @overload
    def submit(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> CallFuture[T]: ...
    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> CallFuture[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CallFuture[Any]:
        capture.check_keywords(fn, kwargs)
        future: CallFuture[Any] = CallFuture(functools.partial(_run_callback, self._local), self._send_gathered)
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            try:
                payload = self._pickler.pack(fn, args, kwargs)
                if payload.inputs:  # A bad one must not fail the calls that would go out with it.
                    Links(self._destination.site(self._options)).add_call(0, payload.inputs)
            except SlurmfunError as error:
                future.fail(error)
                return future
            self._gathered.append(UnsentCall(future, payload, short_name(fn)))
            if len(self._gathered) == 1:
                self._first_at = time.monotonic()
                self._woken.set()
            if not self._runs.is_warm:  # Each group costs an sbatch.
                self._send_at = min(self._first_at + _LONGEST_GATHERING, time.monotonic() + _QUIET_SECONDS)
            self._start_threads()
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **newer: Any,
    ) -> Iterator[T]:
        """As in a process pool, `chunksize` items make one call. `newer` is for what later Pythons add."""
        if chunksize < 1:
            raise OptionError(f"chunksize must be at least 1, not {chunksize}")
        if chunksize == 1:
            return super().map(Constant(fn), *iterables, timeout=timeout, **newer)
        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(rows, chunksize)), [])
        results = super().map(Constant(call_each, fn), chunks, timeout=timeout, **newer)
        return (result for chunk in results for result in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
            if self._runs.open or self._runs.inherited:  # They have yet to be closed.
                self._start_threads()
            self._woken.set()
        for future in self._futures() if cancel_futures else ():
            future.cancel()
        if wait:
            self.join()

    def abort(self, only: Container[Any] | None = None) -> None:
        """Cancel every future, running or not, and wait until Slurm has been told."""
        for future in (future for future in self._futures() if only is None or future in only):
            future.abort()
        self._woken.set()
        if self._runs.is_warm and not self._is_exiting:  # Its threads go on for as long as its workers wait.
            self._send_gathered()
            for run in self._runs.open.copy():
                run.wait_until_settled()
        else:
            self.join()

    def stop_waiting_for_calls(self) -> None:
        """The process is ending, so the workers are not kept warm. Callbacks may still submit."""
        self._is_exiting = True
        self._woken.set()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(wait=kind is not KeyboardInterrupt)  # Ctrl-C must not wait for hours of jobs.

    async def __aenter__(self) -> Self:
        if inherited := self._runs.inherited:
            await asyncio.shield(asyncio.wrap_future(inherited))
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A task that is being cancelled must not wait for hours of jobs either."""
        self.shutdown(wait=False)
        if kind not in (KeyboardInterrupt, asyncio.CancelledError):
            await bridge(asyncio.to_thread(self.join))

    def _futures(self) -> list[CallFuture[Any]]:
        """The latest come first, so that cancelling one makes no room for the next to start."""
        with self._lock:
            unsent = [submitted.future for submitted in (*self._in_transit, *self._gathered)]
            sent = [future for run in self._runs.open.copy() for future in run.futures.copy().values()]
            return [*sent, *unsent][::-1]

    def join(self, at_most: float = math.inf) -> None:
        """Wait until the executor's threads have nothing more to do."""
        deadline = time.monotonic() + at_most
        # `Thread.join` will not do, since Python 3.11 takes the thread for dead once that has been interrupted.
        for thread, (executor, ended) in _busy.copy().items():
            # A callback cannot wait for itself.
            is_awaited = executor is self and not hasattr(self._local, "callbacks")
            while (
                is_awaited and thread.is_alive() and time.monotonic() < deadline and not ended.wait(INTERRUPT_SECONDS)
            ):
                pass

    def _start_threads(self) -> None:
        """They are all started now, since from Python 3.12 on no thread can start while the interpreter exits."""
        if not self._is_working:
            background_loop()
            shutdown.prepare_child_process()
            callbacks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
            for work in (self._run_callbacks, self._send_and_deliver):
                thread = threading.Thread(target=work, args=[callbacks], name="slurmfun-executor", daemon=True)
                _busy[thread] = self, threading.Event()
                thread.start()
            self._is_working = True

    def _run_callbacks(self, callbacks: queue.SimpleQueue[Callable[[], object] | None]) -> None:
        self._local.callbacks = None
        while callback := callbacks.get():
            try:
                callback()
            except BaseException:
                logger.exception("a future's callback has failed")
        _busy.pop(threading.current_thread())[1].set()

    def _send_and_deliver(self, callbacks: queue.SimpleQueue[Callable[[], object] | None]) -> None:
        self._local.callbacks = callbacks
        try:
            wait_for_leftovers = self._work_until_idle()
        except BaseException as error:  # Whatever it is, no future may be left waiting.
            logger.exception("an executor has failed, and so do its futures")
            wait_for_leftovers = self._fail_all(error)
        try:
            wait_for_leftovers()
            if self._is_shut_down:
                self._runs.close_inherited()
        except Exception:  # Any future that there is by now belongs to the next pair of threads.
            logger.exception("an executor could not tidy up after its runs")
        callbacks.put(None)
        _busy.pop(threading.current_thread())[1].set()

    def _fail_all(self, error: BaseException) -> Callable[[], None]:
        """Their calls go on, and their runs are kept. The next submission starts new threads and a new run."""
        with self._sending, self._lock:
            futures, runs, self._gathered = self._futures(), self._runs.open, []
            self._runs.open, self._is_working, wait_for_leftovers = [], False, self._runs.take_leftovers()
        for future in futures:
            future.fail(error)
        for run in runs:
            with contextlib.suppress(Exception):
                run.close()
        return wait_for_leftovers

    def _work_until_idle(self) -> Callable[[], None]:
        while not (wait_for_leftovers := self._stop_if_idle()):
            is_due_in = self._send_at - time.monotonic() if self._gathered and self._runs.can_send else math.inf
            self._woken.wait(max(0, min(INTERRUPT_SECONDS, is_due_in)))
            self._woken.clear()
            with self._sending:
                unsent = [each for run in self._runs.open for each in run.take_unstored()]
                with self._lock:
                    self._gathered[:0] = unsent
                if self._runs.can_send and time.monotonic() >= self._send_at:
                    self._send_gathered()
            self._runs.deliver()
        return wait_for_leftovers

    def _stop_if_idle(self) -> Callable[[], None] | None:
        with self._sending, self._lock:
            runs, may_wait = self._runs, not (self._is_shut_down or self._is_exiting)
            runs.finish(expects_calls=bool(self._gathered), is_shut_down=self._is_shut_down, may_wait=may_wait)
            if not any(each.payload.inputs for each in self._gathered):  # They may come from one of those runs.
                runs.delete_finished()
            is_kept_open = self._options["keep"] and len(runs.open) == 1 and not self._is_shut_down
            self._is_working = bool(self._gathered or runs.has_futures or (runs.open and not is_kept_open))
            return None if self._is_working else runs.take_leftovers()

    def _send_gathered(self) -> None:
        with self._sending:
            with self._lock:
                self._in_transit, self._gathered = self._gathered, []
                if self._in_transit:
                    self._pickler.start_group()
            try:
                self._runs.send(self._in_transit)
            except BaseException as error:
                for submitted in self._in_transit:
                    submitted.future.fail(error)
                raise
            finally:
                self._in_transit = []


def _run_callback(local: threading.local, callback: Callable[[], object]) -> None:
    """This is no method, since a future that is kept must not keep its executor, and with it a run, open."""
    if getattr(local, "callbacks", None):
        local.callbacks.put(callback)
    else:
        callback()


def _finish_at_exit() -> None:
    """As with any Executor, the program waits for its futures. Ctrl-C cancels them instead."""

    def busy() -> set[ClusterExecutor]:
        return {executor for thread, (executor, _) in _busy.copy().items() if thread.is_alive()}

    with contextlib.suppress(KeyboardInterrupt):
        while not shutdown.ended_by_ctrl_c() and (executors := busy()):
            (executor := executors.pop()).stop_waiting_for_calls()
            executor.join()
    for executor in busy():
        executor.stop_waiting_for_calls()
        executor.abort()


def _reset_in_child() -> None:
    for executor in _executors:
        executor.start_afresh()


shutdown.at_exit(_finish_at_exit)
os.register_at_fork(after_in_child=_reset_in_child)
