"""Finding the runs in a work directory, by their ids or names."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import AsyncIterator, Callable

from slurmfun._core.run.phases import Phase
from slurmfun._core.run.view import Variables
from slurmfun._errors import ConnectError, RunNotFoundError, SlurmfunError
from slurmfun._format.layout import ALLOCATION_VARIABLE, RELATIVE, Manifest
from slurmfun._jobs.monitor import ANSWER_SECONDS
from slurmfun._jobs.site import Site, local_link
from slurmfun._log import logger
from slurmfun._run.directory import RunDirectory
from slurmfun._run.open_run import AT_ONCE, OpenRun, inspect
from slurmfun._run.orders import Depth, UseVariables
from slurmfun._run.results import mirror
from slurmfun._site import files
from slurmfun._workspace.workspace import Workspace

_STAMP = r"\d{8}-\d{6}-[0-9a-f]{6}"
_ID = re.compile(rf"[\w-]+-{_STAMP}", re.ASCII)

Chooser = Callable[[list[Manifest]], list[Manifest]]  # It is given the oldest first.


def prefix_for(name: str) -> str:
    return (re.sub(r"[^A-Za-z0-9_]+", "-", name)[:40].strip("-") or "run") + "-"


def new_id(name: str) -> str:
    return f"{prefix_for(name)}{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


class Catalog:
    def __init__(self, workspace: Workspace, site: Site, workdir: str, variables: Variables) -> None:
        self.workspace = workspace
        self.site = site
        self.workdir = workdir
        self.variables = variables
        self.allocation = (variables or {}).get(ALLOCATION_VARIABLE, "")

    def new_run(self, root: str, manifest: Manifest) -> OpenRun:
        return self.workspace.new_run(self.site, self.workdir, root, manifest, {0: self.variables})

    def _run_at(self, root: str, manifest: Manifest) -> OpenRun:
        return self.workspace.register(self.new_run(root, manifest))

    async def ids_like(self, name: str) -> list[str]:
        workdir = await self.site.full_path(self.workdir)
        return await self.site.link.call(files.listing, workdir, -1, prefix_for(name)) or []

    async def named(self, name: str, ids: list[str], *, strict: bool = True) -> AsyncIterator[OpenRun]:
        """The runs of this name among `ids`, newest first. Ids sort by time, so old manifests need not be read."""
        ids = _with_name(name, ids)
        for start in range(0, len(ids), AT_ONCE):
            for root, manifest in await self._manifests(ids[start : start + AT_ONCE], strict=strict):
                if manifest["name"] == name.strip():
                    yield self._run_at(root, manifest)

    async def open(self, name: str, *, drive: bool) -> OpenRun:
        """By id, or the newest of that name. A complete mirror stands in for a cluster that is out of reach."""
        name = _without_folders(name)
        mirrored = await self._open_mirror(name)
        if mirrored and mirrored.view.id == name and mirrored.snapshot.final:
            return mirrored
        try:
            run = await self.find(name)
        except (ConnectError, RunNotFoundError) as error:
            if mirrored is None:
                raise
            logger.warning("opened %s from its mirror on this machine: %s", mirrored.view.id, error)
            return mirrored
        await (self.attach(run) if drive else inspect([run]))
        return run

    async def all(self, choose: Chooser) -> list[OpenRun]:
        """Oldest first. A run that cannot be opened is left out with a warning."""
        names = await self.site.link.call(files.listing, await self.site.full_path(self.workdir))
        found = await self._manifests([name for name in names or () if _ID.fullmatch(name)], strict=False)
        found.reverse()
        chosen = set(map(id, choose([manifest for _, manifest in found])))
        runs = [self._run_at(root, manifest) for root, manifest in found if id(manifest) in chosen]
        return await inspect(runs, skip_damaged=True)

    async def attach(self, run: OpenRun) -> None:
        """Follow the run, and wait until what is known of it is true, if the scheduler answers."""
        if run.view.phase is Phase.IDLE:
            run.ask(UseVariables({0: self.variables}))
        was_open = bool(run.view.entries)
        if was_open:
            await inspect([run])
        await run.next_tick(ANSWER_SECONDS if was_open else None)
        await run.until(lambda view: not (view.following and view.snapshot.is_submitting), ANSWER_SECONDS)
        # A driver often leaves before its last jobs do, and then nobody knows yet whether they ran out of memory.
        if run.view.following and run.snapshot.live:
            await run.site.monitor.hear_about({job.cluster for job in run.snapshot.live_jobs})
            await run.next_tick()
        run.raise_error(None if run.view.entries else run.view.error)  # Another thread may have had the error too.
        if not run.view.entries:  # It would pass for a finished run with no calls.
            raise ConnectError(f"run {run.view.id} could not be read before this process stopped following it")

    async def find(self, name: str) -> OpenRun:
        """By id, or the newest of that name. Only its manifest is read."""
        name = _without_folders(name)
        workdir = await self.site.full_path(self.workdir)
        if _ID.fullmatch(name):
            for root, manifest in await self._manifests([name], strict=True):
                return self._run_at(root, manifest)
        async for run in self.named(name, await self.ids_like(name)):
            return run
        place = f"{self.site.host}:{workdir}" if self.site.host else workdir
        ids = await self.site.link.call(files.listing, workdir) or []
        similar = [id for id in ids if id.rsplit("-", 3)[0].lower() == prefix_for(name)[:-1].lower()]
        advice = f"did you mean {max(similar)}?" if similar else "`slurmfun ls` lists those there are"
        raise RunNotFoundError(f"no run in {place} has the name or id {name!r}; {advice}")

    async def _open_mirror(self, name: str) -> OpenRun | None:
        mirrors = mirror.mirrors_of(self.site.host, self.workdir) if self.site.host else ""
        ids = await asyncio.to_thread(lambda: os.listdir(mirrors) if os.path.isdir(mirrors) else []) if mirrors else []
        for id in [name] if name in ids else _with_name(name, ids):
            local = RunDirectory(local_link(), f"{mirrors}/{id}")
            try:
                if (marker := await asyncio.to_thread(mirror.read_marker, local.root)) is None:
                    return None  # An older run must not stand in for this one.
                if name in (id, (manifest := await local.read_manifest())["name"]):
                    return await self._read_mirror(self.new_run(str(marker["root"]), manifest))
            except (SlurmfunError, OSError, ValueError) as error:
                logger.warning("the copy of the run in %s is damaged, so it is fetched again: %s", local.root, error)
                with contextlib.suppress(OSError):  # Without its marker, the mirror is made again.
                    await asyncio.to_thread(os.unlink, local.root + RELATIVE.mirrored)
                return None
        return None

    async def _read_mirror(self, run: OpenRun) -> OpenRun | None:
        await run.inspect(Depth.MIRROR)
        if not run.snapshot.done:
            raise ValueError(f"{run.storage.local.root} lacks some results")
        known = self.workspace.register(run)
        if known.view.phase is not Phase.IDLE or known.view.entries != run.view.entries:
            return None
        known.storage.go_offline()
        return known

    async def _manifests(self, ids: list[str], *, strict: bool) -> list[tuple[str, Manifest]]:
        """Newest first. A run that cannot be opened is an error if `strict`, and otherwise a warning."""
        workdir, found = await self.site.full_path(self.workdir), []
        for start in range(0, len(ids), AT_ONCE):
            roots = [f"{workdir}/{id}" for id in ids[start : start + AT_ONCE]]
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


def _without_folders(name: str) -> str:
    """An id may be given as a path, since a shell completes it so."""
    last = os.path.basename(name.rstrip("/"))
    return last if _ID.fullmatch(last) else name


def _with_name(name: str, ids: list[str]) -> list[str]:
    return sorted((id for id in ids if re.fullmatch(prefix_for(name) + _STAMP, id)), reverse=True)
