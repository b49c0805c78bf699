"""The copy of a run that a driver keeps on its own disk when the cluster is behind SSH.

Only bytes that the far helper has verified are copied, each once. The mirror is never the truth:
if it cannot be written, results are read from the cluster instead.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
from collections.abc import Iterable, Iterator

from slurmfun._format.layout import Layout
from slurmfun._log import logger
from slurmfun._runs.directory import RunDirectory
from slurmfun._site import files
from slurmfun._site.channel import UnreachableError

_PIECE_BYTES = 1 << 20
_REQUESTS_AT_ONCE = 8
_LOG_BYTES = 8 << 20  # Of a longer log, the end is kept.


class Mirror:
    def __init__(self, far: RunDirectory, root: str) -> None:
        self.root, self._far = root, far
        self._marker = Layout(root).mirrored
        self._wanted: dict[str, int] = {}  # By far path, as the rest.
        self._have: dict[str, int] = {}
        self._copying = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None
        self._broken = self._warned = False

    def near(self, path: str) -> str:
        return self.root + path.removeprefix(self._far.root)

    async def begin(self) -> None:
        """Even an empty mirror shows that an older run of the name is not the newest."""
        with self._guard():
            await asyncio.to_thread(files.make_private, self.root)

    def want(self, sizes: dict[str, int]) -> None:
        """Have these files copied, up to these sizes, in the background."""
        self._wanted |= {path: size for path, size in sizes.items() if size > self._have.get(path, 0)}
        if self._wanted and not self._broken and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._catch_up())

    async def reach(self, sizes: dict[str, int]) -> bool:
        """Copy these first. False if the mirror cannot serve them."""
        while not self._broken and (short := [path for path, size in sizes.items() if self._have.get(path, 0) < size]):
            for path in short:
                self._wanted[path] = max(sizes[path], self._wanted.get(path, 0))
            await self._copy_some(short)
        return not self._broken

    async def holds(self, sizes: dict[str, int]) -> bool:
        """Whether what has been copied is still there."""
        return await asyncio.to_thread(lambda: all(_size(self.near(path)) >= size for path, size in sizes.items()))

    async def finish(self, entries: int) -> None:
        """The last mirror, after which the run opens without a connection. It is made once."""
        record = json.dumps({"root": self._far.root, "entries": entries}).encode()
        if await asyncio.to_thread(files.read, self._marker) == record:
            return
        self._broken = False
        sizes = await self._far.link.call(files.sizes, self._far.root)
        small = ("manifest.json", "ledger/", "editions/")
        names = [name for name in sizes if name.startswith(small) and "/." not in name]
        names = [name for name in names if not name.startswith("editions/") or name.split("/")[2] == "classes"]
        logs = {name: size for name, size in sizes.items() if name.startswith("logs/")}
        whole = {name: sizes[name] for name in names} | {
            name: size for name, size in logs.items() if size <= _LOG_BYTES
        }
        if not await self.reach(self._wanted | {f"{self._far.root}/{name}": size for name, size in whole.items()}):
            return
        with self._guard():
            for name in logs.keys() - whole.keys():
                path, start = f"{self._far.root}/{name}", logs[name] - _LOG_BYTES
                tail = await self._far.link.call(files.read, path, start, logs[name])
                await asyncio.to_thread(files.replace, self.root, self.near(path), tail or b"")
            await asyncio.to_thread(files.replace, self.root, self._marker, record)

    async def remove(self) -> None:
        self._broken = True
        async with self._copying:
            await asyncio.to_thread(files.remove, self.root)

    async def _catch_up(self) -> None:
        with contextlib.suppress(UnreachableError):  # The next `want` starts again.
            while self._wanted and not self._broken:
                await self._copy_some(list(self._wanted))

    async def _copy_some(self, paths: list[str]) -> None:
        async with self._copying:
            with self._guard():
                if unknown := [path for path in paths if path not in self._have]:
                    self._have |= await asyncio.to_thread(self._sizes_here, unknown)
                requests = self._requests(paths)
                reads = [asyncio.ensure_future(self._far.link.each(files.read, pieces)) for pieces in requests]
                try:
                    for pieces, read in zip(requests, reads, strict=True):
                        await asyncio.to_thread(self._store, pieces, await read)
                        self._have |= {path: stop for path, _, stop in pieces}
                finally:
                    await asyncio.gather(*reads, return_exceptions=True)
                for path in paths:
                    if self._have[path] >= self._wanted.get(path, 0):
                        self._wanted.pop(path, None)

    def _requests(self, paths: Iterable[str]) -> list[list[tuple[str, int, int]]]:
        requests: list[list[tuple[str, int, int]]] = [[]]
        size = 0
        for path in paths:
            for start in range(self._have[path], self._wanted.get(path, 0), _PIECE_BYTES):
                if size >= _PIECE_BYTES:
                    if len(requests) == _REQUESTS_AT_ONCE:
                        return requests
                    requests.append([])
                    size = 0
                requests[-1].append((path, start, stop := min(start + _PIECE_BYTES, self._wanted[path])))
                size += stop - start
        return requests

    def _sizes_here(self, paths: list[str]) -> dict[str, int]:
        files.make_private(self.root)
        return {path: _size(self.near(path)) for path in paths}

    def _store(self, pieces: list[tuple[str, int, int]], contents: list[bytes | None]) -> None:
        for (path, start, stop), data in zip(pieces, contents, strict=True):
            if data is None or len(data) != stop - start:
                raise OSError(f"{path} has been cut short or removed on the cluster")
            if _size(self.near(path)) < start:
                raise OSError(f"{self.near(path)} has been cut short or removed")
            files.write(self.root, self.near(path), data, start)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                logger.warning("cannot mirror the run to %s, so its results stay on the cluster: %s", self.root, error)
            self._broken = self._warned = True


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0
