"""The lease says which process drives a run. It only saves effort, since the ledger makes two drivers harmless."""

import asyncio
import contextlib
import time

from slurmfun._errors import ConnectError
from slurmfun._run.directory import RunDirectory
from slurmfun._site import files

_RENEW_AFTER, _ASK_AGAIN_AFTER = files.LEASE_SECONDS / 4, 2.0
_DROP_WITHIN = 3


class Lease:
    def __init__(self, directory: RunDirectory, name: str) -> None:
        self._directory = directory
        self._name = name
        self._held = False
        self._due = 0.0

    async def take(self, *, keep_free: bool = False) -> bool:
        """Take or renew it, unless another process has it. With `keep_free`, only say whether it could be taken."""
        if keep_free:
            if self._held:
                await self.drop()
            return not await self.is_taken_by_another()
        if time.monotonic() >= self._due:
            link, layout = self._directory.link, self._directory.layout
            self._held = await link.call(files.hold_lease, layout.root, layout.lease, self._name)
            self._due = time.monotonic() + (_RENEW_AFTER if self._held else _ASK_AGAIN_AFTER)
        return self._held

    async def drop(self) -> None:
        held, self._held, self._due = self._held, False, 0
        with contextlib.suppress(ConnectError, OSError):  # That includes the timeout. The lease then runs out.
            async with asyncio.timeout(_DROP_WITHIN):
                if held:
                    await self._directory.link.call(files.drop_lease, self._directory.layout.lease, self._name)

    async def is_taken_by_another(self) -> bool:
        return await self._directory.link.call(files.is_leased, self._directory.layout.lease, self._name)
