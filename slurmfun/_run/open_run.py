"""A run as one process has it open: its supervisor, the files that results are read from, and the usual waits."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Mapping

from slurmfun._core.run.phases import Phase
from slurmfun._core.run.requests import Request, Revive, RunRequest
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._core.run.view import RunView, Variables
from slurmfun._errors import RunNotFoundError, SlurmfunError
from slurmfun._format.layout import Manifest
from slurmfun._jobs.site import Site
from slurmfun._log import logger
from slurmfun._loop import background_loop
from slurmfun._run.call_names import CallNames
from slurmfun._run.follower import Neighbours
from slurmfun._run.notices import Notices
from slurmfun._run.orders import Depth, Follow, Inspect, Order, Stop
from slurmfun._run.pacing import LONGEST_PAUSE
from slurmfun._run.results.storage import Storage
from slurmfun._run.supervisor import Supervisor

SETTLE_SECONDS = 3
AT_ONCE = 50  # How many runs are read together. Each request costs the helper a thread.


class OpenRun:
    """All of a run's handles in this process share one."""

    def __init__(
        self,
        site: Site,
        storage: Storage,
        manifest: Manifest,
        variables: Mapping[int, Variables],
        neighbours: Neighbours,
        warned: dict[str, str],
    ) -> None:
        self.site = site
        self.storage = storage
        self.names = CallNames(storage, manifest)
        self.notices = Notices(storage, self.names, manifest["id"], warned)
        self.submitted_here = False  # Then Ctrl-C cancels the run, unless it is detached.
        self.has_new_submission = False  # Then this process takes an unattended run over from any other.
        self.detached = False
        self.later_stages: weakref.WeakSet[OpenRun] = weakref.WeakSet()  # Those that this process has started.
        self.listeners: set[Callable[[], None]] = set()  # They are called whenever the view may have changed.
        self.waiting_runs = 0  # How many other runs are listening for its results.
        self._raised: BaseException | None = None
        self._supervisor = Supervisor(
            site,
            storage,
            self.names,
            self.notices,
            neighbours,
            self._tell_listeners,
            manifest=manifest,
            variables=variables,
        )
        self.until = self._supervisor.until

    @property
    def view(self) -> RunView:
        return self._supervisor.view

    @property
    def snapshot(self) -> Snapshot:
        return self._supervisor.view.snapshot

    @property
    def error(self) -> BaseException | None:
        """Why the run is no longer followed, unless a wait has raised that already and the run still exists."""
        view = self.view
        return view.error if view.is_gone or view.error is not self._raised else None

    def ask(self, request: Request | Order) -> None:
        self.check_process()
        if isinstance(request, RunRequest) and not isinstance(request, Revive):
            self.submitted_here = self.has_new_submission = True
        self._supervisor.ask(request)

    def check_process(self) -> None:
        if self.site.loop is not background_loop():
            raise SlurmfunError(
                f"this run belongs to the parent process. In a child, get it with attach({self.view.id!r})."
            )

    def raise_error(self, error: BaseException | None = None) -> None:
        """An error is raised once, and the next wait tries again."""
        if error := error or self.error:
            self._raised = error if error is self.view.error else self._raised
            raise error

    def follow(self) -> None:
        """Drive the run if nobody else does, and have a tick soon."""
        if self.view.phase is Phase.IDLE:
            self._raised = None
        self._supervisor.ask(Follow())

    async def next_tick(self, at_most: float | None = LONGEST_PAUSE) -> None:
        """Wait for a whole tick that begins after now."""
        await self.until(lambda view: view.phase is not Phase.INSPECTING)
        self.follow()
        await self.until(lambda view: view.has_caught_up or not is_at_work(view), at_most)

    async def serve(self, *requests: Request) -> None:
        """Ask, and wait until the view has the effect."""
        for request in requests:
            self.ask(request)
        await self.until(lambda view: not requests or all(each is not requests[-1] for each in view.requests))
        self.raise_error()

    async def settle(self, at_most: float = SETTLE_SECONDS) -> None:
        """Let the last scancel go out, and the last failure be logged, before the caller acts on the end."""
        await self.until(lambda view: view.settled, at_most)

    async def stop(self) -> None:
        self._supervisor.ask(order := Stop())
        await self.until(lambda _: order.is_done)

    async def is_behind(self) -> bool:
        """Whether the ledger has an entry that the view lacks."""
        return await self.storage.directory.has_entry(self.view.entries)

    async def inspect(self, depth: Depth = Depth.DIRECTORY) -> None:
        """Bring the view up to date without driving the run. That of a run which is being followed already is."""
        await self.until(lambda view: view.phase is not Phase.INSPECTING and (view.entries or not view.following))
        if self.view.phase is Phase.IDLE:
            self._supervisor.ask(order := Inspect(depth))
            await self.until(lambda view: view.phase is not Phase.INSPECTING)
            if order.error:
                raise order.error

    def _tell_listeners(self) -> None:
        for listener in list(self.listeners):
            listener()


def is_at_work(view: RunView) -> bool:
    """Whether the run is being stored or followed, so that a process which exits must see to it."""
    return view.following or view.phase is Phase.CREATING


async def inspect(runs: list[OpenRun], *, skip_damaged: bool = False) -> list[OpenRun]:
    """Inspect these runs and their jobs, with one query of the scheduler for all. Gives those that could be read."""
    readable = []
    for start in range(0, len(runs), AT_ONCE):
        group = runs[start : start + AT_ONCE]
        errors = await asyncio.gather(*(run.inspect() for run in group), return_exceptions=True)
        for run, error in zip(group, errors, strict=True):
            if error is None:
                readable.append(run)
            elif not (skip_damaged and isinstance(error, SlurmfunError | OSError)):
                raise error
            elif not isinstance(error, RunNotFoundError):  # Otherwise it has been deleted since the listing.
                logger.warning("%s", error)
    # What an earlier inspection has found may no longer hold, as Slurm can requeue a job that has ended.
    uncertain = [run for run in readable if not run.snapshot.done or run.view.is_ahead]
    await asyncio.gather(*(run.inspect(Depth.SCHEDULER) for run in uncertain))
    return readable
