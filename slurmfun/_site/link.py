"""Our end of the helper: typed calls over one channel, which is reopened if it drops."""

from __future__ import annotations

import asyncio
import functools
import itertools
import marshal
import pkgutil
import time
import zlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from slurmfun._errors import ConnectError
from slurmfun._log import Outage
from slurmfun._site import helper, processes
from slurmfun._site.channel import Channel, Opener, UnreachableError
from slurmfun._site.login import READY
from slurmfun._site.retry import retry_on

P = ParamSpec("P")
T = TypeVar("T")

_RECONNECT_SECONDS = 60
_LOGIN_SECONDS = 180  # This leaves time to find a phone and type a one-time code.

_LOADER = """\
import sys, types
sys.modules["slurmfun"] = types.ModuleType("slurmfun")
for name, source in {sources!r}:
    package = name.rpartition(".")[0]
    sys.modules.setdefault(package, types.ModuleType(package))
    sys.modules[name] = module = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
module.serve()
"""


class Host(NamedTuple):
    """The machine that the helper runs on."""

    home: str
    clock_ahead: float
    environment: dict[str, str]

    def now(self) -> float:
        return time.time() + self.clock_ahead


class Output(NamedTuple):
    code: int | None  # None if the command was stopped before it ended.
    out: str
    err: str


class Link:
    def __init__(self, opener: Opener, label: str) -> None:
        self._opener, self._label = opener, label
        self._outage = Outage(f"lost the connection to {label}; the jobs run on, and slurmfun is reconnecting")
        self._connecting: asyncio.Task[_Connection] | None = None
        self.host: Host | None = None  # It is known once there has been a connection.

    async def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run one of the helper's functions. Only positional arguments travel."""
        return (await self.each(function, [args]))[0]

    async def each(self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> list[T]:
        """Run a function on each tuple of arguments, in one round trip that is repeated if the link drops."""
        batch = list(calls)
        return await self._with_reconnection(lambda: self._request(function, batch)) if batch else []

    async def run(
        self, argv: list[str], env: dict[str, str], timeout: float, *, cwd: str = "/", stop_at: str = ""
    ) -> Output:
        """Run a command at most once: if the link drops meanwhile, nobody knows what became of it."""
        await self.connect()
        [(code, out, err)] = await self._request(processes.run, [(argv, env, cwd, timeout, stop_at.encode())])
        return Output(code, zlib.decompress(out).decode(errors="replace"), err.decode(errors="replace"))

    async def connect(self) -> Host:
        return (await self._with_reconnection(self._connection)).host

    @property
    def connected(self) -> bool:
        task = self._connecting
        return bool(task and task.done() and not (task.cancelled() or task.exception() or task.result().closed))

    def close(self) -> None:
        """Hang up. The next request connects again."""
        task, self._connecting = self._connecting, None
        if task and not task.cancel() and not task.cancelled() and not task.exception():
            task.result().close()

    async def _with_reconnection(self, action: Callable[[], Awaitable[T]]) -> T:
        if self.host is None:
            try:
                await self._connection()
            except UnreachableError as error:  # A host that has never answered is more likely a typing error.
                raise ConnectError(str(error)) from None
        result = await retry_on(action, UnreachableError, for_seconds=_RECONNECT_SECONDS, on_error=self._outage.began)
        self._outage.ended()
        return result

    async def _request(self, function: Callable[..., T], calls: list[tuple[Any, ...]]) -> list[T]:
        return await (await self._connection()).request(function, calls)

    async def _connection(self) -> _Connection:
        task = self._connecting
        if task is None or (task.done() and not self.connected):
            task = self._connecting = asyncio.create_task(self._open())
        if not task.done():
            await asyncio.wait([task])  # Callers share one attempt, and one who gives up does not end it.
        if task.cancelled():
            raise UnreachableError(f"the connection to {self._label} was closed")
        return task.result()

    async def _open(self) -> _Connection:
        channel = await self._opener()
        try:
            await asyncio.wait_for(channel.reader.readuntil(READY), _LOGIN_SECONDS)
            channel.write(_program())
            connection = _Connection(channel, self._label)
            [facts] = await connection.request(processes.hello, [()])
        except (OSError, EOFError, asyncio.LimitOverrunError) as error:
            await asyncio.sleep(0.1)  # The reason may come a moment after the end of the stream.
            explanation = channel.explain()
            channel.close()
            raise explanation from error
        except asyncio.CancelledError:
            channel.close()
            raise
        self.host = connection.host = Host(clock_ahead=facts.pop("time") - time.time(), **facts)
        return connection


async def despite_outages(action: Callable[[], Awaitable[T]]) -> T:
    """A request gives up on a dropped link after a minute. Work that must not be lost goes on trying with this."""
    return await retry_on(action, UnreachableError)


class _Connection:
    host: Host

    def __init__(self, channel: Channel, label: str) -> None:
        self._channel, self._label = channel, label
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[tuple[Any, Any] | None]] = {}
        self._listening = asyncio.create_task(self._listen())
        self.closed = False

    async def request(self, function: Callable[..., T], calls: list[tuple[Any, ...]]) -> list[T]:
        number = next(self._numbers)
        self._replies[number] = waiting = asyncio.get_running_loop().create_future()
        try:
            if not self.closed:
                self._channel.write(b"".join(helper.encode((number, *_address(function), calls))))
            reply = None if self.closed else await waiting
        finally:
            del self._replies[number]
        if reply is None:
            raise UnreachableError(f"the connection to {self._label} dropped")
        error, results = reply
        if error:
            raise (RuntimeError(f"slurmfun's helper failed:\n{error}") if isinstance(error, str) else OSError(*error))
        return list(results)

    async def _listen(self) -> None:
        reader = self._channel.reader
        try:
            while True:
                (size,) = helper.LENGTH.unpack(await reader.readexactly(helper.LENGTH.size))
                number, error, results = marshal.loads(await reader.readexactly(size))
                if (waiting := self._replies.get(number)) and not waiting.done():
                    waiting.set_result((error, results))
        except (OSError, EOFError, ValueError):
            self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._listening.cancel()
            self._channel.close()
            for waiting in self._replies.values():
                if not waiting.done():
                    waiting.set_result(None)


def _address(function: Callable[..., Any]) -> tuple[str, str]:
    return function.__module__, function.__name__


@functools.cache
def _program() -> bytes:
    paths = {name: name.removeprefix("slurmfun.").replace(".", "/") + ".py" for name in helper.MODULES}
    sources = [(name, pkgutil.get_data("slurmfun", path)) for name, path in paths.items()]
    return marshal.dumps(_LOADER.format(sources=sources), 4)
