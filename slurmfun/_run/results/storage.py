"""Where a process gets a run's results from: straight from the run directory, or from a mirror of it."""

import asyncio
from collections.abc import Sequence

from slurmfun._core.run.snapshot import Snapshot
from slurmfun._format import nfs
from slurmfun._format.events import Location
from slurmfun._run.directory import RunDirectory
from slurmfun._run.replica import Replica
from slurmfun._site import files

DEFAULT_WORKDIR = "~/.slurmfun"


class Storage:
    """A run whose directory is on a disk of this machine. `MirroredStorage` has the same methods."""

    offline = False  # Whether all that is known of the run has come from its mirror.

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory

    @property
    def local(self) -> RunDirectory:
        """The run directory or its copy, whichever is on this machine."""
        return self.directory

    @property
    def readable(self) -> RunDirectory:
        """Where to read logs and classes from."""
        return self.local if self.offline else self.directory

    def go_offline(self) -> None:
        self.offline = True

    def go_online(self) -> None:
        self.offline = False

    async def make_local(self, locations: Sequence[Location]) -> bool:
        """See to it that `local` has these bytes. False if that cannot be done."""
        return True

    async def read(self, locations: Sequence[Location]) -> list[bytes | None]:
        """The bytes at each location, or None where the file is missing."""
        if not await self.make_local(locations):
            return await self.read_original(locations)
        # Through the helper, a large value would be copied three times more.
        root = self.local.root
        return await asyncio.to_thread(lambda: [files.read(root + path, *span) for path, *span in locations])

    async def read_original(self, locations: Sequence[Location]) -> list[bytes | None]:
        return await self.read(locations)

    async def forget(self, paths: set[str]) -> None:
        """These files did not have what was expected, so no copy or cached size of them must be trusted."""
        await self.directory.link.each(nfs.refresh, [(self.directory.root + path,) for path in paths])

    async def remove(self, known_stages: list[str]) -> bool:
        """False if a later stage other than these has marked the run as needed."""
        layout = self.directory.layout
        return await self.directory.link.call(files.remove_unless_marked, layout.root, layout.needed_by, known_stages)

    # The supervisor calls these as it follows the run, so that a mirror can keep up.

    async def begin(self) -> None: ...

    def prefetch(self, snapshot: Snapshot) -> None: ...

    async def finish(self, replica: Replica) -> None: ...
