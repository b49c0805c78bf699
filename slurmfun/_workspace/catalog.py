"""Finding the runs in a work directory, and their supervisors. A process has one supervisor for each run."""

import asyncio
import contextlib
import os
import re
import time
import weakref
from collections.abc import AsyncIterator, Callable, Mapping

from slurmfun._core.run.phases import FINAL, Phase
from slurmfun._errors import ConnectError, RunNotFoundError, SlurmfunError
from slurmfun._format.layout import RELATIVE, Manifest
from slurmfun._jobs.site import Site, local_link, site_here
from slurmfun._log import logger
from slurmfun._run import inspection
from slurmfun._run.arrays import ANSWER_SECONDS
from slurmfun._run.directory import RunDirectory
from slurmfun._run.results import mirror
from slurmfun._run.results.storage import Storage
from slurmfun._run.supervisor import Supervisor
from slurmfun._site import files
from slurmfun._site.link import Link

_STAMP = r"\d{8}-\d{6}-[0-9a-f]{6}"
_ID = re.compile(rf"[\w-]+-{_STAMP}", re.ASCII)
_AT_ONCE = 50  # Each request costs the helper a thread.

Chooser = Callable[[list[Manifest]], list[Manifest]]  # It is given the oldest first.

_registry: weakref.WeakValueDictionary[tuple[Link, str], Supervisor] = weakref.WeakValueDictionary()


def prefix_for(name: str) -> str:
    return (re.sub(r"[^A-Za-z0-9_]+", "-", name)[:40].strip("-") or "run") + "-"


def new_id(name: str) -> str:
    return f"{prefix_for(name)}{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


def register(supervisor: Supervisor) -> Supervisor:
    """Make this the supervisor of its run, unless the run has one. Gives the one that it has."""
    key = supervisor.site.link, supervisor.storage.directory.root
    if (known := _registry.get(key)) is None or known.phase in FINAL:
        known = _registry[key] = supervisor
    return known


class Catalog:
    def __init__(self, site: Site, workdir: str, environment: Mapping[str, str] | None) -> None:
        self.site = site
        self.workdir = workdir
        self.environment = environment

    def new_supervisor(self, root: str, manifest: Manifest, phase: Phase = Phase.IDLE) -> Supervisor:
        site, directory = self.site, RunDirectory(self.site.link, root)
        if not site.host and manifest["scheduler"] != site.scheduler.name:
            site = site_here(local=manifest["scheduler"] == "local")  # A run stays with the scheduler that it has.
        storage = Storage(directory)
        if site.host:
            storage = mirror.MirroredStorage(
                directory, f"{mirror.mirrors_of(site.host, self.workdir)}/{manifest['id']}"
            )
        supervisor = Supervisor(site, storage, manifest, phase, self.open_at)
        supervisor.arrays.use_environment(self.environment)
        return supervisor

    async def open_at(self, root: str) -> Supervisor:
        """A stage of a pipeline may be in another work directory."""
        workdir = os.path.dirname(root)
        catalog = (
            self if workdir == self.site.known_path(self.workdir) else Catalog(self.site, workdir, self.environment)
        )
        return register(catalog.new_supervisor(root, await RunDirectory(self.site.link, root).read_manifest()))

    async def ids_like(self, name: str) -> list[str]:
        workdir = await self.site.full_path(self.workdir)
        return await self.site.link.call(files.listing, workdir, -1, prefix_for(name)) or []

    async def named(self, name: str, ids: list[str]) -> AsyncIterator[Supervisor]:
        """The runs of this name among `ids`, newest first. Ids sort by time, so old manifests need not be read."""
        ids = _with_name(name, ids)
        for start in range(0, len(ids), _AT_ONCE):
            for root, manifest in await self._manifests(ids[start : start + _AT_ONCE], strict=True):
                if manifest["name"] == name.strip():
                    yield register(self.new_supervisor(root, manifest))

    async def open(self, name: str, *, drive: bool) -> Supervisor:
        """By id, or the newest of that name. A complete mirror stands in for a cluster that is out of reach."""
        if _ID.fullmatch(last := os.path.basename(name.rstrip("/"))):  # It may be a path, as a shell completes it.
            name = last
        mirrored = await self._open_mirror(name)
        if mirrored and mirrored.snapshot.id == name and mirrored.snapshot.final:
            return mirrored
        try:
            supervisor = await self._find(name)
        except (ConnectError, RunNotFoundError) as error:
            if mirrored is None:
                raise
            logger.warning("opened %s from its mirror on this machine: %s", mirrored.snapshot.id, error)
            return mirrored
        await (self.attach(supervisor) if drive else inspection.inspect([supervisor]))
        return supervisor

    async def all(self, choose: Chooser) -> list[Supervisor]:
        """Oldest first. A run that cannot be opened is left out with a warning."""
        names = await self.site.link.call(files.listing, await self.site.full_path(self.workdir))
        manifests = await self._manifests([name for name in names or () if _ID.fullmatch(name)], strict=False)
        chosen = set(map(id, choose([manifest for _, manifest in reversed(manifests)])))
        supervisors = [
            register(self.new_supervisor(root, manifest))
            for root, manifest in reversed(manifests)
            if id(manifest) in chosen
        ]
        return await inspection.inspect(supervisors, skip_damaged=True)

    async def attach(self, supervisor: Supervisor) -> None:
        """Follow the run until what is known of it is true, if the scheduler answers."""
        if supervisor.phase is Phase.IDLE:
            supervisor.arrays.use_environment(self.environment)
        if supervisor.snapshot.settings:  # This process has had it open before.
            await inspection.inspect([supervisor])
        await supervisor.next_tick(ANSWER_SECONDS if supervisor.snapshot.settings else None)
        if supervisor.following and supervisor.replica.state.unconfirmed:
            await supervisor.changes.until(lambda: not supervisor.replica.state.unconfirmed, ANSWER_SECONDS)
        # A driver often leaves before its last jobs do, and then nobody knows yet whether they ran out of memory.
        if supervisor.following and (supervisor.snapshot.live or not supervisor.snapshot.done):
            await supervisor.arrays.hear_from_scheduler()
            await supervisor.next_tick()
        supervisor.raise_error()

    async def _find(self, name: str) -> Supervisor:
        workdir = await self.site.full_path(self.workdir)
        if _ID.fullmatch(name):
            for root, manifest in await self._manifests([name], strict=True):
                return register(self.new_supervisor(root, manifest))
        async for supervisor in self.named(name, await self.ids_like(name)):
            return supervisor
        place = f"{self.site.host}:{workdir}" if self.site.host else workdir
        ids = await self.site.link.call(files.listing, workdir) or []
        similar = [id for id in ids if id.rsplit("-", 3)[0].lower() == prefix_for(name)[:-1].lower()]
        advice = f"did you mean {max(similar)}?" if similar else "`slurmfun ls` lists those there are"
        raise RunNotFoundError(f"no run in {place} has the name or id {name!r}; {advice}")

    async def _open_mirror(self, name: str) -> Supervisor | None:
        mirrors = mirror.mirrors_of(self.site.host, self.workdir) if self.site.host else ""
        ids = await asyncio.to_thread(lambda: os.listdir(mirrors) if os.path.isdir(mirrors) else []) if mirrors else []
        for id in [name] if name in ids else _with_name(name, ids):
            local = RunDirectory(local_link(), f"{mirrors}/{id}")
            try:
                if (marker := await asyncio.to_thread(mirror.read_marker, local.root)) is None:
                    return None  # An older run must not stand in for this one.
                if name in (id, (manifest := await local.read_manifest())["name"]):
                    return await self._read_mirror(self.new_supervisor(str(marker["root"]), manifest))
            except (SlurmfunError, OSError, ValueError) as error:
                logger.warning("the copy of the run in %s is damaged, so it is fetched again: %s", local.root, error)
                with contextlib.suppress(OSError):  # Without its marker, the mirror is made again.
                    await asyncio.to_thread(os.unlink, local.root + RELATIVE.mirrored)
                return None
        return None

    async def _read_mirror(self, supervisor: Supervisor) -> Supervisor | None:
        async with supervisor.inspecting():
            await supervisor.replica.read(verify=False, source=supervisor.storage.local)
        if not supervisor.snapshot.done:
            raise ValueError(f"{supervisor.storage.local.root} lacks some results")
        known = register(supervisor)
        if known.phase is not Phase.IDLE or known.replica.entries != supervisor.replica.entries:
            return None
        known.storage.go_offline()
        await known.read_reports()
        return known

    async def _manifests(self, ids: list[str], *, strict: bool) -> list[tuple[str, Manifest]]:
        """Newest first. A run that cannot be opened is an error if `strict`, and otherwise a warning."""
        workdir, found = await self.site.full_path(self.workdir), []
        for start in range(0, len(ids), _AT_ONCE):
            roots = [f"{workdir}/{id}" for id in ids[start : start + _AT_ONCE]]
            reads = (RunDirectory(self.site.link, root).read_manifest() for root in roots)
            for root, manifest in zip(roots, await asyncio.gather(*reads, return_exceptions=True), strict=True):
                if not isinstance(manifest, BaseException):
                    found.append((root, manifest))
                elif isinstance(manifest, RunNotFoundError):
                    continue  # It has been deleted since the listing.
                elif strict or isinstance(manifest, ConnectError) or not isinstance(manifest, SlurmfunError):
                    raise manifest
                else:
                    logger.warning("%s", manifest)
        return sorted(found, key=lambda entry: -entry[1]["created"])


def _with_name(name: str, ids: list[str]) -> list[str]:
    return sorted((id for id in ids if re.fullmatch(prefix_for(name) + _STAMP, id)), reverse=True)
