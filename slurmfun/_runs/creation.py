"""Storing a new run, or a new edition of one, on the cluster."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from collections.abc import Awaitable
from dataclasses import dataclass
from shlex import quote

from slurmfun._errors import RunExistsError, SetupError, SubmitError
from slurmfun._format import events
from slurmfun._format.events import Edition, Event
from slurmfun._format.layout import Layout
from slurmfun._log import logger, plural
from slurmfun._program import package
from slurmfun._runs.catalog import Catalog, prefix_for
from slurmfun._runs.directory import RunDirectory
from slurmfun._runs.site import Site
from slurmfun._runs.tracker import Tracker
from slurmfun._runs.view import View
from slurmfun._site import files
from slurmfun._site.channel import UnreachableError
from slurmfun._site.retry import persist

Files = dict[str, bytes | bytearray]  # By their paths in `Layout("")`.

_NAMESAKES_CHECKED = 10
_SETUP_SECONDS = 300


@dataclass
class Draft:
    """A run as `map` has captured it."""

    files: Files
    first_entry: list[Event]
    if_exists: str


async def create(tracker: Tracker, catalog: Catalog, draft: Draft) -> None:
    site, manifest = tracker.site, tracker.state.manifest
    workdir = await site.far_path(catalog.workdir)
    tracker.view.move_to(f"{workdir}/{manifest['id']}")
    staging = RunDirectory(site.link, f"{workdir}/.draft-{manifest['id']}")
    layout = Layout("")
    draft.files[layout.manifest] = json.dumps(manifest).encode()
    draft.files[layout.entry(0)] = events.encode(draft.first_entry, "")
    try:
        await site.link.connect()
        await persist(lambda: _store(tracker, catalog, draft, staging), UnreachableError)
    except OSError as error:
        raise SubmitError(f"cannot store the run in {workdir}: {error}") from None
    finally:
        draft.files.clear()
        if not tracker.stored:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(site.link.call(files.remove, staging.root), 5)


async def _store(tracker: Tracker, catalog: Catalog, draft: Draft, staging: RunDirectory) -> None:
    root, name = tracker.view.directory.root, tracker.state.manifest["name"]
    prefix = None if draft.if_exists == "new" else prefix_for(name)
    while True:
        ids = await catalog.ids_like(name) if prefix else []
        if tracker.state.manifest["id"] not in ids and await _yield_to_namesake(tracker, catalog, draft, ids):
            return
        if draft.files:
            await upload(tracker.site, staging, tracker.state.edition, draft.files)
            draft.files.clear()
        # Only if no run of the name has appeared meanwhile: a service's workers all start at once.
        if await staging.link.call(files.publish, staging.root, root, prefix, len(ids)):
            tracker.stored = True
            tracker.site.trackers[root] = tracker
            return
        await asyncio.sleep(0.05)


async def _yield_to_namesake(tracker: Tracker, catalog: Catalog, draft: Draft, ids: list[str]) -> bool:
    name, views = tracker.state.manifest["name"], []
    async for view in catalog.named(name, ids):
        views.append(view)
        if len(views) == _NAMESAKES_CHECKED:
            break
    if views and draft.if_exists == "attach":
        found = await catalog.drive(views[0])
        found.detached |= tracker.detached
        tracker.successor = found
        if len(found.state.status) != len(tracker.state.status):
            logger.warning(
                "attached to run %s, which has %s where this map has %s",
                *(
                    found.state.manifest["id"],
                    plural(len(found.state.status), "call"),
                    len(tracker.state.status),
                ),
            )
        return True
    for other in await catalog.look(views):
        if not other.state.done:
            raise RunExistsError(
                f"the run {other.state.manifest['id']}, also named {name!r}, has not finished. Give "
                'if_exists="attach" to pick it up, or if_exists="new" to start another; or attach and cancel it.'
            )
    return False


async def add_edition(view: View, edition: Edition, new_files: Files) -> None:
    try:
        await view.site.link.connect()
        await persist(lambda: upload(view.site, view.directory, edition, new_files), UnreachableError)
    except OSError as error:
        raise SubmitError(f"cannot store the resubmission in {view.directory.root}: {error}") from None


async def upload(site: Site, directory: RunDirectory, edition: Edition, new_files: Files) -> None:
    link, packages = site.link, directory.layout.packages
    present, _ = await _together(
        link.call(files.prepare, directory.root, packages, edition.package), check_python(site, edition)
    )
    if not present and edition.package != package.name():
        raise SubmitError(f"{packages}/{edition.package}, which this run's jobs import, is gone; resubmit with fn=")
    writes = [directory.write({directory.root + path: data for path, data in new_files.items()})]
    if not present:
        archive = await asyncio.to_thread(package.build)
        writes.append(link.call(files.replace, packages, f"{packages}/{edition.package}", archive))
    await _together(*writes)


async def _together(*steps: Awaitable[object]) -> list[object]:
    """Unlike a plain gather, nothing is still writing when a failure is cleaned up after."""
    results = await asyncio.gather(*steps, return_exceptions=True)
    for error in (result for result in results if isinstance(result, BaseException)):
        raise error
    return results


async def check_python(site: Site, edition: Edition) -> None:
    """From a laptop, a wrong interpreter is the likeliest mistake, and should not cost a wait in the queue."""
    key = edition.python, edition.setup, edition.python_version
    if not site.host or key in site.checked_pythons:
        return
    host = await site.link.connect()
    probe = quote('import sys; print("slurmfun found Python %d.%d" % sys.version_info[:2])')
    script = f"{edition.setup}\nexec env {edition.python} -S -c {probe}"
    cwd = await site.far_path(edition.cwd)
    output = await site.link.run(["/bin/bash", "-c", script], host.environment | edition.env, _SETUP_SECONDS, cwd=cwd)
    advice = "Name another interpreter with python=..., or load one with setup=..."
    if not (found := re.search(r"slurmfun found Python (\S+)", output.out)):
        raise SetupError(f"cannot run {edition.python} on {site.host}: {output.err.strip()[-500:]}\n{advice}")
    if found[1] != edition.python_version:
        raise SetupError(
            f"{edition.python} on {site.host} is Python {found[1]}, but the function is pickled by Python "
            f"{edition.python_version}, and the two must match. {advice}"
        )
    site.checked_pythons.add(key)
