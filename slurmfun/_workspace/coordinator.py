"""The one object for each site that carries out what is decided between runs.

It reads the runs' views, gives those to the functions of `_core/between`, and hands back the requests that they make.
A driver asks for them in each of its ticks, so that they are served between its reading and its own decisions.
"""

import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Mapping

from slurmfun._core.between import follow_ups
from slurmfun._core.run.phases import Phase
from slurmfun._core.run.requests import Request
from slurmfun._core.run.view import Variables
from slurmfun._format.layout import Manifest
from slurmfun._jobs.site import Site
from slurmfun._run.open_run import OpenRun, is_at_work
from slurmfun._run.results.storage import Storage
from slurmfun._site.link import despite_outages
from slurmfun._workspace.cache.reuse import Reuse
from slurmfun._workspace.finder import Finder
from slurmfun._workspace.follow_up import chains
from slurmfun._workspace.follow_up.chains import Chain
from slurmfun._workspace.follow_up.keeper import Keeper
from slurmfun._workspace.stages.held_calls import HeldCalls

_at_work: set["Coordinator"] = set()  # A run goes on even if the user has let go of it, and of its Cluster.


class Coordinator:
    def __init__(self, site: Site, finder: Finder) -> None:
        self.site = site
        self.finder = finder
        self.runs: weakref.WeakSet[OpenRun] = weakref.WeakSet()
        self.busy: set[OpenRun] = set()  # Those that are being stored or followed.
        self.awaiting_workers: set[OpenRun] = set()  # They submit none yet, as they may adopt an earlier run's.
        self.keeper: Keeper | None = None  # There is one while any run is unattended.
        self.is_leaving = False  # Whether the process, or a `with` block, is waiting for its runs to settle.
        self._warned: dict[str, str] = {}

    def open(self, storage: Storage, manifest: Manifest, variables: Mapping[int, Variables]) -> OpenRun:
        return _Relations(self, storage, manifest, variables, self._warned).run

    async def cover(self, run: OpenRun) -> bool:
        """See to it that a follow-up job would carry the run on. False if its own jobs must wait for that one."""
        if self.keeper is None or self.keeper.has_ended:
            chain = Chain(chains.new_folder(os.path.dirname(run.view.root)), follow_ups.launch_for(run.view).resources)
            self.keeper = Keeper(self.site, self.finder, chain)
        return await self.keeper.cover(run)

    def uncover(self, root: str) -> None:
        """The run has ended, or is no longer unattended. Its chain may be that of another process."""

        async def leave_chain() -> None:
            with contextlib.suppress(OSError):
                if not (self.keeper and root in self.keeper.runs):
                    await chains.move_run(self.site, root, "")

        if self.keeper:
            self.keeper.forget(root)
        self.site.background_tasks.start(despite_outages(leave_chain))

    def note_phase(self, run: OpenRun) -> None:
        self.runs.add(run)
        if is_at_work(run.view):
            self.busy.add(run)
            _at_work.add(self)
        elif run in self.busy:
            self.busy.remove(run)
            for key in [key for key, id in self._warned.items() if id == run.view.id]:
                del self._warned[key]  # Another run may now say it again.
            if not self.busy:
                _at_work.discard(self)


class _Relations:
    """How one run stands to the others. This is what its supervisor has as its `Neighbours`."""

    def __init__(
        self,
        coordinator: Coordinator,
        storage: Storage,
        manifest: Manifest,
        variables: Mapping[int, Variables],
        warned: dict[str, str],
    ) -> None:
        self.run = run = OpenRun(coordinator.site, storage, manifest, variables, self, warned)
        self._coordinator = coordinator
        self._held_calls = HeldCalls(run, coordinator.finder)
        self._reuse = Reuse(run, coordinator.finder)
        self._may_have_follow_up = True
        run.listeners.add(self._note_news)

    async def requests(self) -> AsyncIterator[Request]:
        async for request in self._held_calls.requests():
            yield request
        async for request in self._reuse.requests():
            yield request

    async def may_submit(self) -> bool:
        run, coordinator = self.run, self._coordinator
        if follow_ups.is_needed(run.view) and not run.site.is_local:
            self._may_have_follow_up = True
            if not await coordinator.cover(run):
                return False
        return run not in coordinator.awaiting_workers

    def is_awaited(self) -> bool:
        return bool(self.run.waiting_runs)

    def count_followed(self) -> int:
        return len(self._coordinator.busy)

    def skips_accounting(self) -> bool:
        return self._coordinator.is_leaving and bool(self.run.site.host)

    def _note_news(self) -> None:
        run, view = self.run, self.run.view
        self._coordinator.note_phase(run)
        if view.phase is not Phase.DRIVING or not view.snapshot.awaiting_inputs:
            self._held_calls.stop()
        if view.phase is not Phase.DRIVING or not view.snapshot.held:
            self._reuse.stop()
        if view.following and self._may_have_follow_up and not run.site.is_local:
            self._release_follow_up()

    def _release_follow_up(self) -> None:
        view = self.run.view
        was_unattended = any(each.policy.unattended for each in view.snapshot.settings)
        if was_unattended and not follow_ups.is_needed(view):
            self._may_have_follow_up = False
            self._coordinator.uncover(view.root)
