"""slurmfun's own thread and event loop, and the ways for other threads and event loops to use it."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import queue
import selectors
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from slurmfun._errors import SlurmfunError

T = TypeVar("T")

# A signal that lands on another thread, or just before a wait begins, does not end that wait. So waits are short.
INTERRUPT_SECONDS = 0.25

_loop: asyncio.AbstractEventLoop | None = None
_starting = threading.Lock()
_inherited: list[object] = []
_waiting_on: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, int] = weakref.WeakKeyDictionary()


def background_loop() -> asyncio.AbstractEventLoop:
    """One loop serves the whole process. It keeps watching between notebook cells, and still runs in atexit."""
    global _loop
    with _starting:
        if _loop is None:
            # This uses poll, because a forked child would share the state of epoll or kqueue.
            _loop = asyncio.SelectorEventLoop(selectors.PollSelector())
            _loop.set_default_executor(_Threads())
            threading.Thread(target=_loop.run_forever, name="slurmfun-loop", daemon=True).start()
        return _loop


def _forget_in_child() -> None:
    global _loop, _starting
    _inherited.append(_loop)  # It is kept alive, because closing it would disturb the parent's sockets.
    _loop, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)


def soon(function: Callable[..., object], *args: object) -> None:
    # The context is empty, so that our tasks do not keep the caller's variables alive.
    background_loop().call_soon_threadsafe(function, *args, context=contextvars.Context())


def block(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on our loop, and wait for it on this thread. An interrupt ends the wait."""
    if threading.current_thread().name == "slurmfun-loop":
        work.close()
        raise SlurmfunError("a log handler cannot wait for slurmfun, since it runs on slurmfun's own thread")
    # A concurrent Future will not do, since an interrupt could leave its lock held and block our loop.
    started: list[asyncio.Task[T]] = []
    ended: queue.SimpleQueue[asyncio.Task[T]] = queue.SimpleQueue()

    def start() -> None:
        started.append(asyncio.create_task(work))
        started[0].add_done_callback(ended.put)

    try:
        soon(start)
        while True:
            with contextlib.suppress(queue.Empty):
                task = ended.get(timeout=INTERRUPT_SECONDS)
                break
    except BaseException:
        soon(lambda: started and started[0].cancel())
        raise
    return task.result()


def in_background(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, background_loop())


async def bridge(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on our loop, and wait for it on the application's."""
    future = asyncio.wrap_future(in_background(work))
    if (loop := future.get_loop()) not in _waiting_on:
        loop.call_later(INTERRUPT_SECONDS, _keep_waking, loop)
    _waiting_on[loop] = _waiting_on.get(loop, 0) + 1
    try:
        return await future
    finally:
        _waiting_on[loop] -= 1
        future.cancel()


def _keep_waking(loop: asyncio.AbstractEventLoop) -> None:
    """An event loop, ipykernel's above all, may act on an interrupt only when it next wakes."""
    if _waiting_on[loop]:
        loop.call_later(INTERRUPT_SECONDS, _keep_waking, loop)
    else:
        del _waiting_on[loop]


async def wait_for_event(event: asyncio.Event, at_most: float | None) -> None:
    """Python 3.11's own `wait_for` swallows a cancellation that comes together with the event."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(at_most):
            await event.wait()


class _Threads(concurrent.futures.ThreadPoolExecutor):
    """Unlike the standard pool, this still works while the interpreter exits, and never delays that."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        try:
            threading.Thread(target=work, name="slurmfun-io", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread in atexit.
            work()
        return future


class Changes:
    """Lets coroutines on our loop wait until something has become true."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def next(self, at_most: float | None = None) -> None:
        await wait_for_event(self._changed, at_most)

    async def until(self, condition: Callable[[], object], at_most: float | None = None) -> bool:
        try:
            async with asyncio.timeout(at_most):
                while not condition():
                    await self._changed.wait()
        except TimeoutError:
            return bool(condition())
        return True


class Background:
    """Tasks that nobody awaits. This keeps them alive, and is true while any is running."""

    def __init__(self, on_done: Callable[[BaseException | None], None]) -> None:
        self._tasks: set[asyncio.Task[object]] = set()
        self._on_done = on_done

    def start(self, work: Coroutine[Any, Any, object]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._finished)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _finished(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        self._on_done(None if task.cancelled() else task.exception())

    def __bool__(self) -> bool:
        return bool(self._tasks)
