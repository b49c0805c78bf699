"""An Executor. Submissions that come close together form a wave, and each wave goes out as one run."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from slurmfun._api import capture, starting
from slurmfun._api.future import CallFuture
from slurmfun._api.parcels import Constant, Packing, Parcel, call_each
from slurmfun._errors import OptionError, SerializationError, SlurmfunError
from slurmfun._loop import INTERRUPT_SECONDS, block, engine_loop
from slurmfun._runs import shutdown, waits

if TYPE_CHECKING:
    from slurmfun._api.cluster import Cluster
    from slurmfun._api.run import Run

T = TypeVar("T")
P = ParamSpec("P")

_QUIET_SECONDS, _LONGEST_GATHERING = 0.25, 5.0

_REFUSED = {
    "per_call": "make an executor for each kind of call",
    "stop_on_error": "its futures are independent; call shutdown(cancel_futures=True) when one fails",
    "if_exists": "it always starts new runs",
}


class ClusterExecutor(Executor):
    def __init__(self, cluster: Cluster) -> None:
        options = cluster._defaults
        for name, advice in _REFUSED.items():
            if options.get(name, False) is not False:
                raise OptionError(f"an executor cannot have {name}: {advice}. {name}=None unsets a default.")
        self._cluster = cluster.options(keep=options.get("keep", False), progress=options.get("progress", False))
        self._name: str | None = options.get("name")
        self._one_run_at_a_time = "max_running" in options or "workers" in options  # These limit a single run.
        self._lock = threading.Lock()
        self._gathering: _Wave | None = None
        self._waves: dict[threading.Thread, _Wave] = {}
        self._shut_down = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        starting.check_keywords(fn, kwargs)
        future: CallFuture[T] = CallFuture()
        with self._lock:
            if self._shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._gathering is None or len(self._gathering.futures) == capture.MAX_JOBS:
                self._gathering = self._new_wave(self._name or starting.name_of(fn))
            self._gathering.add(future, fn, args, kwargs)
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
            self._shut_down = True
        if cancel_futures:
            for future in self._futures():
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
        """Latest first, so that cancelling one makes no room for the next to start."""
        return [future for wave in self._waves.copy().values() for future in wave.futures][::-1]

    def _join(self) -> None:
        if threading.current_thread() not in self._waves:  # A future's callback would wait for itself.
            for thread, wave in self._waves.copy().items():
                # Not `join`, which in Python 3.11 takes the thread for dead once it has been interrupted.
                while thread.is_alive() and not wave.delivered.wait(INTERRUPT_SECONDS):
                    pass

    def _new_wave(self, name: str) -> _Wave:
        engine_loop()  # Now, since from Python 3.12 on no thread can start while the interpreter exits.
        wave = _Wave(name)
        earlier = list(self._waves) if self._one_run_at_a_time else []
        thread = threading.Thread(target=self._carry, args=(wave, earlier), name="slurmfun-executor", daemon=True)
        thread.start()
        self._waves[thread] = wave
        _busy[thread] = self
        return wave

    def _carry(self, wave: _Wave, earlier: list[threading.Thread]) -> None:
        """A wave's own thread, on which its results are unpickled and its callbacks run."""
        try:
            while earlier:
                earlier.pop().join()
            self._close(wave)
            if started := wave.start(self._cluster):
                self._deliver(*started)
        except BaseException as error:  # Whatever it is, no future may be left waiting.
            for future in wave.futures:
                future.fail(error)
        finally:
            del self._waves[threading.current_thread()], _busy[threading.current_thread()]
            wave.delivered.set()

    def _close(self, wave: _Wave) -> None:
        while True:
            with self._lock:
                if (pause := wave.closes_at - time.monotonic()) <= 0:
                    self._gathering = None if self._gathering is wave else self._gathering
                    return
            time.sleep(pause)

    def _deliver(self, run: Run[Any], futures: list[CallFuture[Any]]) -> None:
        for future, call in zip(futures, run.calls, strict=True):
            future.follow(call)
        for call in run.as_completed():
            futures[call.index].collect(call)
        block(waits.settle(run._tracker))
        only_cancelled = all(future.cancelled() or not future.exception() for future in futures)
        if only_cancelled and not self._cluster._defaults["keep"]:  # Nothing in it is worth a look.
            with contextlib.suppress(SlurmfunError):
                run.delete()


class _Wave:
    """Submissions that are gathered for a moment, and then go out together."""

    def __init__(self, name: str) -> None:
        self.futures: list[CallFuture[Any]] = []
        self.delivered = threading.Event()
        self.closes_at = self._deadline = time.monotonic() + _LONGEST_GATHERING
        self._name, self._packing = name, Packing()
        self._parcels: list[Parcel] = []

    def add(self, future: CallFuture[T], fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self._parcels.append(self._packing.pack(fn, args, kwargs))
            self.futures.append(future)
        except SerializationError as error:
            future.fail(error)
        self.closes_at = min(self._deadline, time.monotonic() + _QUIET_SECONDS)

    def start(self, cluster: Cluster) -> tuple[Run[Any], list[CallFuture[Any]]] | None:
        """The run and the future of each of its calls, unless all have been cancelled."""
        wanted = [at for at, future in enumerate(self.futures) if not future.cancelled()]
        opener, rows = self._packing.as_map([self._parcels[at] for at in wanted])
        self._packing, self._parcels = Packing(), []  # The run may last for days.
        if not wanted:
            return None
        return cluster.starmap(opener, rows, name=self._name, if_exists="new"), [self.futures[at] for at in wanted]


_busy: dict[threading.Thread, ClusterExecutor] = {}


@atexit.register  # After the engine's own handler, and so run before it.
def _finish_at_exit() -> None:
    """As with any Executor, the program waits for its futures; Ctrl-C cancels them instead."""

    def busy() -> set[ClusterExecutor]:
        return {executor for thread, executor in _busy.copy().items() if thread.is_alive()}

    with contextlib.suppress(KeyboardInterrupt):
        while not shutdown.ended_by_ctrl_c() and (executors := busy()):
            executors.pop()._join()
    for executor in busy():
        executor.abort()
