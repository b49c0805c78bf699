"""Fetching all that one call needs, for `run_here`."""

import asyncio
import atexit
import shutil
import tempfile

from slurmfun._core.run.snapshot import Snapshot
from slurmfun._format.events import Location
from slurmfun._format.layout import RELATIVE, Layout
from slurmfun._format.settings import Settings
from slurmfun._run.open_run import OpenRun
from slurmfun._run.results import fetching
from slurmfun._site import files, transfer
from slurmfun._worker.here import StoredCall


async def fetch(run: OpenRun, index: int) -> StoredCall:
    snapshot = run.snapshot
    settings = settings_of(snapshot, index)
    pickled = await fetching.argument_pickle(run, index)
    layout = await _download(run, settings) if run.site.host else run.storage.directory.layout
    return StoredCall(snapshot.manifest, settings, index, layout, pickled)


def settings_of(snapshot: Snapshot, index: int) -> Settings:
    """Those of the call's latest attempt."""
    if outcome := snapshot.outcomes[index]:
        return snapshot.settings[snapshot.batches[outcome.batch].settings]
    batch = next((batch for batch in reversed(snapshot.batches) if index in batch.calls), None)
    return snapshot.settings[batch.settings if batch else -1]


async def _download(run: OpenRun, settings: Settings) -> Layout:
    """The copy is kept until the process ends, since a debugger reads the modules' source after the call."""
    storage, (function, modules) = run.storage, settings.program
    wanted = {RELATIVE.call_functions, RELATIVE.function(function.folder)}
    wanted |= {RELATIVE.classes(each.program.function.folder) for each in run.snapshot.settings}
    wanted |= {f"{RELATIVE.code(modules.folder or 0)}/{path}" for path in modules.sources}
    sizes = await storage.directory.link.call(files.sizes, storage.directory.root)
    wanted |= {path for path in sizes if path.startswith(f"{RELATIVE.function(function.folder)}-")}
    atexit.register(shutil.rmtree, root := tempfile.mkdtemp(prefix="slurmfun-run-"), ignore_errors=True)

    async def write(pieces: list[Location], contents: list[bytes | None]) -> None:
        for (path, start, _), data in zip(pieces, contents, strict=True):
            await asyncio.to_thread(files.write, root, root + path, data or b"", start)

    files.write(root, f"{root}{RELATIVE.programs}/", b"")
    await transfer.move(
        (Location(path, 0, sizes[path]) for path in wanted & sizes.keys()), storage.read_original, write
    )
    return Layout(root)
