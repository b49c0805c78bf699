"""The part of a supervisor that learns how its run stands, and posts that as a view."""

import contextlib

from slurmfun._core.run import decide, waiting_jobs
from slurmfun._core.run.observations import Reopened
from slurmfun._core.run.view import REPORTS_SHOWN
from slurmfun._jobs.site import Site
from slurmfun._run.arrays import Arrays
from slurmfun._run.board import Board
from slurmfun._run.call_names import CallNames
from slurmfun._run.lease import Lease
from slurmfun._run.orders import Depth
from slurmfun._run.replica import Replica
from slurmfun._run.reports import Reports
from slurmfun._run.results.storage import Storage


class Reader:
    def __init__(
        self, site: Site, storage: Storage, names: CallNames, board: Board, replica: Replica, arrays: Arrays
    ) -> None:
        self.lease = Lease(storage.directory, replica.name)
        self._site = site
        self._storage = storage
        self._names = names
        self._board = board
        self._replica = replica
        self._arrays = arrays
        self._reports = Reports()

    def publish(self) -> bool:
        """Post what the replica has. False if that is nothing new."""
        replica, view = self._replica, self._board.view
        snapshot, reports = replica.snapshot(), self._reports.latest()
        is_limited = replica.state.has_submit_limit
        if is_new := snapshot is not view.snapshot or replica.entries != view.entries:
            unsent = decide.count_unsent(replica.state)
            self._board.post(snapshot=snapshot, entries=replica.entries, unsent=unsent, reports=reports)
        if (outdated := waiting_jobs.count_outdated(replica.state)) != view.outdated:
            self._board.post(outdated=outdated)
        if reports is not view.reports or (replica.is_ahead, is_limited) != (view.is_ahead, view.is_limited):
            self._board.post(reports=reports, is_ahead=replica.is_ahead, is_limited=is_limited)
        return is_new

    async def read_reports(self) -> None:
        """This comes between reading the journals and publishing their news, so a result never precedes a report."""
        with contextlib.suppress(OSError):  # A run must not fail for want of its reports.
            await self._reports.read(self._storage.readable, self._replica.state)

    async def learn_names(self) -> None:
        view = self._board.view
        names = await self._names.learn(view.snapshot, view.latest_reports(REPORTS_SHOWN, running_only=True))
        if names is not view.names:
            self._board.post(names=names)

    async def inspect(self, depth: Depth) -> None:
        """This is the one way in which a run is read without being driven."""
        try:
            if depth is Depth.MIRROR:
                await self._replica.read(verify=False, source=self._storage.local)
                self._storage.go_offline()
            elif depth is Depth.DIRECTORY:
                await self._read_directory()
            else:
                await self._ask_scheduler()
            await self.read_reports()
        finally:
            self._arrays.stop()
            self.publish()
        await self.learn_names()

    async def _read_directory(self) -> None:
        replica = self._replica
        replica.observe(Reopened())
        await replica.read(verify=False)
        self._storage.go_online()
        if replica.state.unconfirmed:
            await replica.find_arrays()
            await replica.read(verify=False)
        is_at_rest = replica.state.done and replica.state.closed and not replica.state.jobs.live
        self._board.post(is_driven_elsewhere=not is_at_rest and await self.lease.is_taken_by_another())

    async def _ask_scheduler(self) -> None:
        is_local = self._replica.state.manifest["scheduler"] == "local"
        if is_local and (self._site.host or await self.lease.is_taken_by_another()):
            return  # Local jobs are known only to the process that started them.
        self._arrays.watch(lambda: None, within=0.05)
        self._arrays.hurry_accounting()
        await self._arrays.hear_from_scheduler()
        self._arrays.take_statuses()
        await self._replica.judge()
