"""A new run while it is being stored. It is built under a hidden name and renamed, so it exists whole or not at all."""

import asyncio
import contextlib

from slurmfun._format.events import Linked
from slurmfun._format.layout import Files
from slurmfun._jobs.site import Site
from slurmfun._provision.prerequisites import Prerequisites
from slurmfun._run.directory import RunDirectory
from slurmfun._run.preparation import upload
from slurmfun._run.preparation.preparer import Preparer
from slurmfun._run.replica import Replica
from slurmfun._site import files

_DISCARD_WITHIN = 5


class Draft:
    """Each step may be repeated after a dropped link."""

    def __init__(self, site: Site, replica: Replica, preparer: Preparer, contents: Files) -> None:
        self.directory = RunDirectory(site.link, replica.directory.layout.draft)
        self._site = site
        self._replica = replica
        self._preparer = preparer
        self._contents = contents

    @property
    def is_uploaded(self) -> bool:
        return not self._contents

    async def make_folder(self) -> None:
        await self._site.link.call(files.make_draft, self.directory.root)

    async def prepare(self, needed: Prerequisites) -> None:
        await self.make_folder()
        await self._preparer.prepare(self.directory, [self._replica.state.settings[0].environment], needed)

    @property
    def is_linked(self) -> bool:
        return self._replica.entries > 1

    def link(self, linked: Linked) -> None:
        """Add the entry that says where the runs are that this one needs."""
        self._contents.update(self._replica.start_new_run([linked]))

    async def upload(self) -> None:
        await upload.add_files(self._site, self.directory, self._replica.state.settings[0], self._contents)
        self._contents.clear()

    async def take_lease(self) -> None:
        """From the moment that the run appears, another process can then see that it has a driver."""
        draft = self.directory
        await draft.link.call(files.hold_lease, draft.root, draft.layout.lease, self._replica.name)

    async def publish(self, prefix: str | None, known: int) -> bool:
        """Give the run its name. With `prefix`, only if there are still `known` runs whose ids start so."""
        return await self._site.link.call(
            files.publish, self.directory.root, self._replica.directory.root, prefix, known
        )

    async def discard(self) -> None:
        self._contents.clear()
        if self._site.link.connected:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._site.link.call(files.remove, self.directory.root), _DISCARD_WITHIN)
