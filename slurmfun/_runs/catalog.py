"""Finding runs in a work directory, and opening them: to look, or to drive."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import time
from collections.abc import AsyncIterator, Mapping

from slurmfun._core.state import FINISHED, RunState
from slurmfun._errors import ConnectError, RunNotFoundError, SlurmfunError
from slurmfun._format.layout import Manifest
from slurmfun._log import logger
from slurmfun._runs import looking
from slurmfun._runs.directory import RunDirectory
from slurmfun._runs.site import Site, near_link, site_here
from slurmfun._runs.tracker import Tracker
from slurmfun._runs.view import ANSWER_SECONDS, View
from slurmfun._site import files
from slurmfun._site.link import Link

_STAMP = r"\d{8}-\d{6}-[0-9a-f]{6}"
_ID = re.compile(rf"[\w-]+-{_STAMP}", re.ASCII)
_AT_ONCE = 50


def prefix_for(name: str) -> str:
    return (re.sub(r"[^A-Za-z0-9_]+", "-", name)[:40].strip("-") or "run") + "-"


def new_id(name: str) -> str:
    return f"{prefix_for(name)}{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


class Catalog:
    def __init__(self, site: Site, workdir: str, environment: Mapping[str, str] | None) -> None:
        self.site, self.workdir, self.environment = site, workdir, environment

    def view(self, root: str, manifest: Manifest) -> View:
        site = self.site
        if not site.host and manifest["scheduler"] != site.scheduler.name:
            site = site_here(local=manifest["scheduler"] == "local")
        mirror = f"{site.mirror_directory(self.workdir)}/{manifest['id']}" if site.host else None
        return View(site, RunDirectory(site.link, root), RunState(manifest), mirror)

    async def named(self, name: str, ids: list[str]) -> AsyncIterator[View]:
        """The runs of this name among `ids`, newest first, not yet read."""
        async for root, manifest in _named(self.site.link, await self.site.far_path(self.workdir), name, ids):
            yield self.view(root, manifest)

    async def ids_like(self, name: str) -> list[str]:
        workdir = await self.site.far_path(self.workdir)
        return await self.site.link.call(files.listing, workdir, -1, prefix_for(name)) or []

    async def open(self, name: str, *, drive: bool) -> Tracker:
        """By id, or the newest of that name. A finished mirror stands in for a cluster that is out of reach."""
        if _ID.fullmatch(last := os.path.basename(name.rstrip("/"))):  # As a shell completes it.
            name = last
        try:
            mirrored = await self._mirrored(name)
        except (SlurmfunError, OSError, ValueError) as error:
            mirrored = None
            logger.warning("passing over a mirror on this machine: %s", error)
        if (
            mirrored
            and mirrored.state.manifest["id"] == name
            and mirrored.state.counts[FINISHED] == len(mirrored.state.status)
        ):
            return mirrored  # It can never change again.
        try:
            view = await self._find(name)
        except (ConnectError, RunNotFoundError) as error:
            if mirrored is None:
                raise
            logger.warning("opened %s from its mirror on this machine: %s", mirrored.state.manifest["id"], error)
            return mirrored
        return await self.drive(view) if drive else (await self.look([view]))[0]

    async def all(self) -> list[Tracker]:
        workdir = await self.site.far_path(self.workdir)
        ids = [id for id in await self.site.link.call(files.listing, workdir) or () if _ID.fullmatch(id)]
        views = [self.view(root, manifest) for root, manifest in await _manifests(self.site.link, workdir, ids)]
        return await self.look(views[::-1], skip_damaged=True)

    async def drive(self, view: View) -> Tracker:
        def adopted() -> bool:
            return not tracker.running or not any(each.inherited for each in tracker.state.unconfirmed.values())

        tracker = view.site.trackers.get(view.directory.root) or Tracker(view, self.environment)
        ticks = tracker.ticks
        tracker.start()
        await tracker.changes.until(lambda: tracker.ticks > ticks or not tracker.running)
        if not adopted():
            await tracker.changes.until(adopted, ANSWER_SECONDS)
            await tracker.next_tick()
        if tracker.error:
            raise tracker.error
        if not tracker.state.done and any(not watch.checked for watch in tracker.view.watches.values()):
            # So that `failed` and `state` are true from the start, if Slurm answers.
            await tracker.view.hear_from_scheduler()
            await tracker.next_tick()
        return tracker

    async def look(self, views: list[View], *, skip_damaged: bool = False) -> list[Tracker]:
        """Read runs and ask the scheduler once. Nothing is written, submitted or cancelled."""
        trackers = []
        for view in views:
            if (tracker := view.site.trackers.get(view.directory.root)) is None or not tracker.running:
                tracker = Tracker(view, self.environment)
            trackers.append(tracker)
        fresh = [tracker for tracker in trackers if not tracker.running]
        errors: list[BaseException | None] = []
        for start in range(0, len(fresh), _AT_ONCE):  # Each costs the helper a thread.
            reads = (looking.read(tracker.view) for tracker in fresh[start : start + _AT_ONCE])
            errors += await asyncio.gather(*reads, return_exceptions=True)
        for tracker, error in zip(fresh.copy(), errors, strict=True):
            if error and not (skip_damaged and isinstance(error, SlurmfunError | OSError)):
                raise error
            if error:
                logger.warning("%s", error)
                trackers.remove(tracker)
                fresh.remove(tracker)
        await asyncio.gather(*(looking.observe(tracker.view) for tracker in fresh if not tracker.state.done))
        return trackers

    async def _find(self, name: str) -> View:
        workdir = await self.site.far_path(self.workdir)
        if _ID.fullmatch(name):
            with contextlib.suppress(RunNotFoundError):
                root = f"{workdir}/{name}"
                return self.view(root, await RunDirectory(self.site.link, root).read_manifest())
        async for view in self.named(name, await self.ids_like(name)):
            return view
        place = f"{self.site.host}:{workdir}" if self.site.host else workdir
        raise RunNotFoundError(f"no run in {place} has the name or id {name!r}; `slurmfun ls` lists those there are")

    async def _mirrored(self, name: str) -> Tracker | None:
        if not self.site.host:
            return None
        link, mirrors = near_link(), self.site.mirror_directory(self.workdir)
        if not await asyncio.to_thread(os.path.isdir, mirrors):
            return None
        ids = await link.call(files.listing, mirrors) or []
        ids = [name] if name in ids else sorted(id for id in ids if re.fullmatch(prefix_for(name) + _STAMP, id))
        for id in reversed(ids):
            near = RunDirectory(link, f"{mirrors}/{id}")
            if not (record := await link.call(files.read, near.layout.mirrored)):
                return None  # An older run must not stand in for this one.
            if name in (id, (manifest := await near.read_manifest())["name"]):
                view = self.view(json.loads(record)["root"], manifest)
                view.offline = near
                await view.refresh(verify=False)
                return Tracker(view, self.environment)
        return None


async def _named(link: Link, workdir: str, name: str, ids: list[str]) -> AsyncIterator[tuple[str, Manifest]]:
    """Ids sort by time, so the manifests of old runs need not be read."""
    ids = sorted((id for id in ids if re.fullmatch(prefix_for(name) + _STAMP, id)), reverse=True)
    for start in range(0, len(ids), _AT_ONCE):
        for root, manifest in await _manifests(link, workdir, ids[start : start + _AT_ONCE], strict=True):
            if manifest["name"] == name.strip():
                yield root, manifest


async def _manifests(link: Link, workdir: str, ids: list[str], *, strict: bool = False) -> list[tuple[str, Manifest]]:
    """Newest first. A run that cannot be opened is an error if `strict`, and otherwise a warning."""
    found = []
    for start in range(0, len(ids), _AT_ONCE):
        roots = [f"{workdir}/{id}" for id in ids[start : start + _AT_ONCE]]
        reads = (RunDirectory(link, root).read_manifest() for root in roots)
        for root, manifest in zip(roots, await asyncio.gather(*reads, return_exceptions=True), strict=True):
            if not isinstance(manifest, BaseException):
                found.append((root, manifest))
            elif isinstance(manifest, RunNotFoundError):
                continue  # Deleted since the listing.
            elif strict or isinstance(manifest, ConnectError) or not isinstance(manifest, SlurmfunError):
                raise manifest
            else:
                logger.warning("%s", manifest)
    return sorted(found, key=lambda entry: -entry[1]["created"])
