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
from slurmfun._workspace.follow_up.other_chains import OtherChains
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
        self.other_chains = OtherChains(site)
        self.left: set[str] = set()  # The paths of the runs that are followed here, but submitted by another process.
        self.submits_only_for: set[str] | None = None  # In a follow-up job, the runs whose variables it has.
        self.is_leaving = False  # Whether the process, or a `with` block, is waiting for its runs to settle.
        self._warned: dict[str, str] = {}

    def open(self, storage: Storage, manifest: Manifest, variables: Mapping[int, Variables]) -> OpenRun:
        return _Relations(self, storage, manifest, variables, self._warned).run

    async def cover(self, run: OpenRun) -> bool:
        """See to it that a follow-up job would carry the run on. False if its own jobs must wait for that one."""
        if self.keeper is None or self.keeper.has_ended:
            chain = Chain(chains.new_folder(os.path.dirname(run.view.root)), follow_ups.launch_for(run.view).resources)
            self.keeper = Keeper(self.site, self.finder, chain, self.has_variables)
        return await self.keeper.cover(run)

    def has_variables(self, root: str) -> bool:
        return root not in self.left and (self.submits_only_for is None or root in self.submits_only_for)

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
            self.left.discard(run.view.root)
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
        self._hurried_at = -1
        run.listeners.add(self._note_news)

    async def requests(self) -> AsyncIterator[Request]:
        async for request in self._held_calls.requests():
            yield request
        async for request in self._reuse.requests():
            yield request

    async def may_submit(self) -> bool:
        run, coordinator = self.run, self._coordinator
        is_unattended = follow_ups.is_needed(run.view) and not run.site.is_local
        self._may_have_follow_up |= is_unattended
        is_left = await self._is_carried_elsewhere(is_unattended=is_unattended)
        (coordinator.left.add if is_left else coordinator.left.discard)(run.view.root)
        if not coordinator.has_variables(run.view.root):
            return False
        if is_unattended and not await coordinator.cover(run):
            return False
        run.has_new_submission &= bool(run.view.requests)
        return run not in coordinator.awaiting_workers

    async def secure_resubmission(self) -> None:
        if self.run.has_new_submission and follow_ups.is_needed(self.run.view):
            await self.may_submit()

    async def _is_carried_elsewhere(self, *, is_unattended: bool) -> bool:
        """Whether the run's jobs are left to another process's follow-up job, which has the variables for them."""
        run, root, coordinator = self.run, self.run.view.root, self._coordinator
        keeper, others = coordinator.keeper, coordinator.other_chains
        was_resubmitted_here = max(run.view.variables) > 0
        has_own_calls = run.has_new_submission and (was_resubmitted_here or run.view.expects_calls)
        if has_own_calls or (keeper and root in keeper.runs):
            return False
        if is_unattended:
            [folder] = await chains.folders_of(run.site, [root])
        else:
            folder = "" if run.submitted_here or run.snapshot.done else others.folder_with(root)
        if not folder or (keeper and folder == keeper.chain.folder) or not await others.carrying(root, folder):
            return False
        # That job does not wait for what was resubmitted here, and does not know that its own process has been killed.
        # Follow-up jobs leave each other alone, or two chains would use up their rounds while neither can go on.
        is_waiting_user = run.view.phase is Phase.DRIVING and coordinator.submits_only_for is None
        is_unaware = was_resubmitted_here or (is_waiting_user and others.put_off.get(folder))
        if is_unaware and follow_ups.has_calls_to_submit(run.view):
            progress = follow_ups.progress(each.view for each in coordinator.runs)
            if progress != self._hurried_at:
                self._hurried_at = progress
                run.site.background_tasks.start(others.hurry(folder))
        return True

    def leaves_submitting(self) -> bool:
        return not self._coordinator.has_variables(self.run.view.root)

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
        # Until a tick has read the ledger, the view may lack what another process has resubmitted.
        if view.following and view.has_caught_up and self._may_have_follow_up and not run.site.is_local:
            self._release_follow_up()

    def _release_follow_up(self) -> None:
        view = self.run.view
        was_unattended = any(each.policy.unattended for each in view.snapshot.settings)
        if was_unattended and not follow_ups.is_needed(view):
            self._may_have_follow_up = False
            self._coordinator.uncover(view.root)
