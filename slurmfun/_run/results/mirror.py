"""The storage of a run behind SSH, of which the driver keeps a copy on its own disk.

Only bytes that the helper on the cluster has seen are copied, each of them once. The mirror is never the truth. If it
cannot be written, results are read from the cluster, and whatever is damaged in it is copied again.
"""

import asyncio
import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence

from slurmfun._core.run.snapshot import Snapshot
from slurmfun._format.events import Location
from slurmfun._format.layout import RELATIVE
from slurmfun._jobs.site import local_link
from slurmfun._log import logger
from slurmfun._run.directory import RunDirectory
from slurmfun._run.replica import Replica
from slurmfun._run.results.storage import DEFAULT_WORKDIR, Storage
from slurmfun._site import files, transfer
from slurmfun._site.channel import UnreachableError

_BYTES_IN_A_TURN = 8 << 20
_LOG_BYTES = 8 << 20  # Of a longer log, the end is kept.
# The files that describe a run. The mirror has one checksum for them, as journals have their own.
_DESCRIPTION = re.compile(r"/(manifest\.json|ledger/\d+\.json|editions/\d+/classes|reused/\w+\.classes)")


def mirrors_of(host: str, workdir: str) -> str:
    """Where this machine keeps its copies of the runs in a work directory on a cluster."""
    name = re.sub(r"[^\w@.-]", "_", host) + f"-{zlib.crc32(os.fsencode(workdir)):08x}"
    return os.path.expanduser(f"{DEFAULT_WORKDIR}/.mirrors/{name}")


def read_marker(root: str) -> dict[str, object] | None:
    """What a complete mirror says about itself. Raises ValueError if the mirror is not as it was then."""
    if (data := files.read(root + RELATIVE.mirrored)) is None:
        return None
    marker = json.loads(data)
    if not isinstance(marker, dict) or "root" not in marker or marker.get("crc") not in (None, _checksum(root)):
        raise ValueError(f"{root} is damaged")
    return marker


def _checksum(root: str) -> int:
    checksum = 0
    for path in sorted(filter(_DESCRIPTION.fullmatch, files.sizes(root))):
        checksum = zlib.crc32(files.read(root + path) or b"", checksum)
    return checksum


class MirroredStorage(Storage):
    def __init__(self, directory: RunDirectory, root: str) -> None:
        super().__init__(directory)
        self._local = RunDirectory(local_link(), root)
        self._wanted: dict[str, int] = {}  # For each file, how many bytes should be copied.
        self._have: dict[str, int] = {}
        self._copying = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None
        self._prefetched: Snapshot | None = None
        self._broken = False
        self._warned = False
        self._is_wanted = True

    @property
    def local(self) -> RunDirectory:
        return self._local

    async def begin(self) -> None:
        """Even an empty mirror shows that an older run of the same name is not the newest."""
        with self._guard():
            await asyncio.to_thread(files.make_private, self.local.root)

    def prefetch(self, snapshot: Snapshot) -> None:
        self._is_wanted = snapshot.settings[-1].policy.mirror
        if not self._is_wanted:
            return
        for _, outcome in (
            each for calls in snapshot.endings_since(self._prefetched) for each in snapshot.outcomes.spans(calls)
        ):
            self._want({path: stop for path, _, stop in (outcome.locations if outcome else ())})
        self._prefetched = snapshot
        if self._wanted and not self._broken and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._copy_in_background())

    async def make_local(self, locations: Sequence[Location]) -> bool:
        return self._is_wanted and await self._copy(dict(sorted((path, stop) for path, _, stop in locations)))

    async def read_original(self, locations: Sequence[Location]) -> list[bytes | None]:
        return await transfer.read(self.directory.link, self.directory.root, locations)

    async def forget(self, paths: set[str]) -> None:
        async with self._copying:
            for path in paths:
                self._wanted[path] = max(self._have.pop(path, 0), self._wanted.get(path, 0))
                self._have[path] = 0  # It is written over, so what is intact in it survives if the cluster is gone.

    async def finish(self, replica: Replica) -> None:
        """Complete the mirror, so that the run opens without a connection."""
        if not replica.state.policy.mirror:
            return
        root, entries, marker = self.local.root, replica.entries, None
        with contextlib.suppress(ValueError):
            if (marker := await asyncio.to_thread(read_marker, root)) and marker["entries"] == entries:
                return
        self._broken = False
        sizes = await self.directory.link.call(files.sizes_in_run, self.directory.root)
        description = {path: size for path, size in sizes.items() if _DESCRIPTION.fullmatch(path)}
        logs = {path: size for path, size in sizes.items() if path.startswith("/logs/")}
        extras = {path: size for path, size in sizes.items() if path.startswith(RELATIVE.reports(""))}
        # With these, errors name their calls even without a connection.
        if sizes.get(RELATIVE.descriptions, _LOG_BYTES) < _LOG_BYTES:
            extras |= {path: sizes.get(path, 0) for path in (RELATIVE.descriptions, RELATIVE.description_index)}
        if not (marker and "crc" in marker):  # The new checksum must not vouch for a copy that was damaged earlier.
            await self.forget(set(description))
        self._want({each.path: each.offset for job in replica.state.jobs.values() for each in job.journals})
        self._want(
            dict(sorted((path, stop) for _, end in replica.snapshot().reused for path, _, stop in end.locations))
        )
        if not await self._copy(
            self._wanted | description | extras | {p: size for p, size in logs.items() if size <= _LOG_BYTES}
        ):
            return
        with self._guard():
            for path in (path for path, size in logs.items() if size > _LOG_BYTES):
                [tail] = await self.read_original([Location(path, logs[path] - _LOG_BYTES, logs[path])])
                await asyncio.to_thread(files.replace, root, root + path, tail or b"")
            marker = {"root": self.directory.root, "entries": entries, "crc": await asyncio.to_thread(_checksum, root)}
            await asyncio.to_thread(files.replace, root, root + RELATIVE.mirrored, json.dumps(marker).encode())

    async def remove(self, known_stages: list[str]) -> bool:
        if is_removed := await super().remove(known_stages):
            self._broken = True
            async with self._copying:
                await asyncio.to_thread(files.remove, self.local.root)
        return is_removed

    def _want(self, sizes: dict[str, int]) -> None:
        for path, size in sizes.items():
            if size > self._have.get(path, 0):
                self._wanted[path] = max(size, self._wanted.get(path, 0))

    async def _copy(self, sizes: dict[str, int]) -> bool:
        """Copy these before anything else. False if the mirror cannot have them all."""
        self._want(sizes)
        while short := [path for path in sizes if path in self._wanted and self._have.get(path, 0) < sizes[path]]:
            if self._broken:
                return False
            await self._copy_some(short)
        return all(self._have.get(path, 0) >= size for path, size in sizes.items())

    async def _copy_in_background(self) -> None:
        with contextlib.suppress(UnreachableError):  # The next `prefetch` starts again.
            while self._wanted and not self._broken:
                await self._copy_some(list(self._wanted))

    async def _copy_some(self, paths: list[str]) -> None:
        async with self._copying:
            with self._guard():
                if unknown := [path for path in paths if path not in self._have]:
                    self._have |= await asyncio.to_thread(self._sizes_here, unknown)
                await transfer.move(self._next_spans(paths), self.read_original, self._store)
                for path in paths:
                    if self._have[path] >= self._wanted.get(path, 0):
                        self._wanted.pop(path, None)

    def _next_spans(self, paths: Iterable[str]) -> list[Location]:
        """They are few, so that a result which somebody waits for need not wait long for its turn."""
        spans, room = [], _BYTES_IN_A_TURN
        for path in paths:
            start = self._have[path]
            if (size := min(room, self._wanted.get(path, 0) - start)) > 0:
                spans.append(Location(path, start, start + size))
                room -= size
        return spans

    def _sizes_here(self, paths: list[str]) -> dict[str, int]:
        files.make_private(root := self.local.root)
        return {path: os.path.getsize(root + path) if os.path.exists(root + path) else 0 for path in paths}

    async def _store(self, pieces: list[Location], contents: list[bytes | None]) -> None:
        root, writes = self.local.root, []
        sizes: dict[str, int] = {}
        for (path, start, stop), data in zip(pieces, contents, strict=True):
            if data is None or len(data) != stop - start:
                self._wanted.pop(path, None)  # It is missing on the cluster too. A later read tries again.
            elif start == sizes.get(path, self._have[path]):
                writes.append((root, root + path, data, start))
                sizes[path] = stop

        def write() -> None:
            files.make_private(root)
            for arguments in writes:
                files.write(*arguments)

        await asyncio.to_thread(write)
        self._have |= sizes

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                words = "cannot mirror the run to %s, so its results stay on the cluster: %s"
                logger.warning(words, self.local.root, error)
            self._broken = self._warned = True
