"""An Executor. It gathers the submissions that come close together, and adds them to one run that grows.

While any future is pending it has two threads. One sends calls and unpickles results. The other runs callbacks, so
that a callback can wait for another future.
"""

import contextlib
import functools
import itertools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

from slurmfun._api.destination import Destination
from slurmfun._api.executor_run import ExecutorRun, Submitted
from slurmfun._api.future import CallFuture
from slurmfun._errors import OptionError, SlurmfunError
from slurmfun._log import logger
from slurmfun._loop import INTERRUPT_SECONDS, background_loop
from slurmfun._options import Layer
from slurmfun._program import capture
from slurmfun._program.executor_payloads import Constant, PayloadPickler, call_each
from slurmfun._runs import shutdown
from slurmfun._runs.links import Links

T = TypeVar("T")
P = ParamSpec("P")

_QUIET_SECONDS, _LONGEST_GATHERING = 0.25, 5.0

_REFUSED = {
    "per_call": "make an executor for each kind of call",
    "stop_on_error": "its futures are independent; call shutdown(cancel_futures=True) when one fails",
    "if_exists": "it always starts new runs",
    "cache": "use map, sweep or Cluster.submit, whose runs are kept",
}

_busy: dict[threading.Thread, tuple["ClusterExecutor", threading.Event]] = {}  # The event is set when the thread ends.

_executors: weakref.WeakSet["ClusterExecutor"] = weakref.WeakSet()


class ClusterExecutor(Executor):
    def __init__(self, destination: Destination, options: Layer) -> None:
        for name, advice in _REFUSED.items():
            if options.get(name, False) is not False:
                raise OptionError(f"an executor cannot have {name}: {advice}. {name}=None unsets a default.")
        self._destination = destination
        self._options = {"keep": False, "progress": False} | options
        self._is_shut_down = False
        self._reset()
        _executors.add(self)

    def _reset(self) -> None:
        """A forked child does this again, since the futures, runs and threads that it has inherited are not its own."""
        self._lock = threading.RLock()
        self._pickler = PayloadPickler(capture.initializer(self._options))
        self._gathered: list[Submitted] = []
        self._first_at = self._send_at = 0.0
        self._runs: list[ExecutorRun] = []  # Only the last can take more calls. The others are being finished.
        self._is_working = False
        self._local = threading.local()  # On our own threads, `callbacks` is their queue.

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        capture.check_keywords(fn, kwargs)
        future: CallFuture[T] = CallFuture(functools.partial(_run_callback, self._local))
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
            self._gathered.append(Submitted(future, payload, capture.name_of(fn)))
            self._first_at = self._first_at if len(self._gathered) > 1 else time.monotonic()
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
            if self._runs:  # A run that is kept has yet to be closed.
                self._start_threads()
        for future in self._futures() if cancel_futures else ():
            future.cancel()
        if wait:
            self._join()

    def abort(self) -> None:
        """Cancel every future, running or not, and wait until Slurm has been told."""
        for future in self._futures():
            future.abort()
        self._join()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(wait=kind is not KeyboardInterrupt)  # Ctrl-C must not wait for hours of jobs.

    def _futures(self) -> list[CallFuture[Any]]:
        """The latest come first, so that cancelling one makes no room for the next to start."""
        with self._lock:
            sent = [future for run in self._runs for future in run.futures.copy().values()]
            return [*sent, *(submitted.future for submitted in self._gathered)][::-1]

    def _join(self) -> None:
        # `Thread.join` will not do, since Python 3.11 takes the thread for dead once that has been interrupted.
        for thread, (executor, ended) in _busy.copy().items():
            # A callback cannot wait for itself.
            is_awaited = executor is self and not hasattr(self._local, "callbacks")
            while is_awaited and thread.is_alive() and not ended.wait(INTERRUPT_SECONDS):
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
        finished: list[ExecutorRun] = []
        while self._is_working_still():
            self._send_gathered()
            pause = min(INTERRUPT_SECONDS, self._send_at - time.monotonic()) if self._can_send() else INTERRUPT_SECONDS
            if not (busy := [run for run in self._runs if run.futures]) and self._gathered:
                time.sleep(max(0, pause))
            for run in busy:
                run.deliver(max(0, pause) if run is busy[-1] else 0)
            for run in [run for run in self._runs if not run.futures and self._is_finished_with(run)]:
                self._runs.remove(run)
                finished = [*(each for each in finished if not each.is_tidy()), run.finish()]
        for run in finished:
            run.wait_until_tidy()
        callbacks.put(None)
        _busy.pop(threading.current_thread())[1].set()

    def _is_working_still(self) -> bool:
        with self._lock:
            has_runs = any(run.futures or self._is_finished_with(run) for run in self._runs)
            self._is_working = bool(self._gathered) or has_runs
            return self._is_working

    def _is_finished_with(self, run: ExecutorRun) -> bool:
        """A run that is not kept goes whenever the executor falls idle, so that it takes no disk."""
        return not run.takes_more or (not self._gathered and (self._is_shut_down or not self._options["keep"]))

    def _can_send(self) -> bool:
        # `workers` and `max_running` limit a single run, so the next one must wait for it.
        is_limited = "max_running" in self._options or "workers" in self._options
        return bool(self._gathered) and not (is_limited and self._runs and not self._runs[-1].takes_more)

    def _send_gathered(self) -> None:
        with self._lock:
            if not self._can_send() or time.monotonic() < self._send_at:
                return
            self._gathered = [submitted for submitted in self._gathered if not submitted.future.cancelled()]
            if self._gathered and not (self._runs and self._runs[-1].takes_more):
                self._runs.append(ExecutorRun(self._destination, self._options, self._gathered[0].name))
            room = self._runs[-1].room if self._gathered else 0
            group, self._gathered = self._gathered[:room], self._gathered[room:]
            self._pickler.start_group()
            if group:
                self._runs[-1].expect(group)
        if group and (unsent := self._runs[-1].send(group)):
            with self._lock:
                self._gathered[:0] = unsent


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
            executors.pop()._join()
    for executor in busy():
        executor.abort()


def _reset_in_child() -> None:
    for executor in _executors:
        executor._reset()


shutdown.at_exit(_finish_at_exit)
os.register_at_fork(after_in_child=_reset_in_child)
