"""The part of a supervisor that turns the requests in its queue into entries of the ledger, one after another."""

import asyncio
from collections.abc import Callable

from slurmfun._core.run import actions
from slurmfun._core.run.observations import Done
from slurmfun._core.run.requests import AddCalls, Adopt, Cancel, Request, Resubmit, RunRequest, next_request
from slurmfun._errors import OptionError, RunNotFoundError, SetupError, SubmitError
from slurmfun._format.events import Added, Configured, Failed, Requested
from slurmfun._jobs.site import Site
from slurmfun._log import logger
from slurmfun._run.arrays import Arrays
from slurmfun._run.board import Board
from slurmfun._run.driver import Driver
from slurmfun._run.preparation import upload
from slurmfun._run.preparation.preparer import Preparer
from slurmfun._run.replica import Replica
from slurmfun._site.link import despite_outages

_CANCEL_DIRECTLY_AFTER = 5


class RequestServer:
    def __init__(
        self, site: Site, board: Board, replica: Replica, arrays: Arrays, driver: Driver, preparer: Preparer
    ) -> None:
        self.has_cancelled = False  # Then this process sees the scancel through, even if it is not the driver.
        self._site = site
        self._board = board
        self._replica = replica
        self._arrays = arrays
        self._driver = driver
        self._preparer = preparer
        self._timer: asyncio.TimerHandle | None = None

    async def serve_queue(self, on_served: Callable[[Request], None]) -> None:
        """`on_served` publishes each effect, so that other threads see either the request or that."""
        while self._board.view.requests:
            request, count = next_request(self._board.view.requests)
            if not isinstance(request, RunRequest):
                await self.serve(request)
            elif self._preparer.is_ready(self._replica, request) or await self._cancel_ahead_of(request):
                await self._serve_run_request(request)
            else:
                return
            on_served(request)
            self._board.remove_requests(count)

    async def serve(self, request: Request) -> None:
        """If another process adds an entry first, the request is worked out again."""
        while (events := request.events(self._replica.state)) and not await self._driver.commit(events):
            pass
        self.has_cancelled |= isinstance(request, Cancel)
        if isinstance(request, Adopt):
            await self._replica.directory.send_for_adopted_workers(self._replica.state)

    def fail_all(self, error: BaseException) -> None:
        self.cancel_directly()
        requests = self._board.view.requests
        for request in requests:
            if isinstance(request, RunRequest):
                request.error = error
        self._board.remove_requests(len(requests))

    def mind_cancellations(self) -> None:
        """A cancellation must reach Slurm even if the run directory hangs, is unreadable or is gone."""
        if self._board.view.requests and self._timer is None:
            self._timer = self._site.loop.call_later(_CANCEL_DIRECTLY_AFTER, self.cancel_directly)

    def cancel_directly(self) -> None:
        self._timer, view = None, self._board.view
        is_whole, calls = view.cancels_all, view.cancelling
        live = (job for job in self._replica.state.jobs.live.values() if not job.status.over and not job.cancelled_at)
        if jobs := [job for job in live if is_whole or (job.call is not None and job.call in calls)]:
            self._arrays.cancel(jobs, self._site.background_tasks)
            self._replica.observe(Done(actions.CancelJobs(jobs)))

    async def _cancel_ahead_of(self, waiting: RunRequest) -> bool:
        """Cancellations do not wait for a build or an upload. True if they leave nothing to prepare for."""
        for cancel in (each for each in self._board.view.requests if isinstance(each, Cancel)):
            if waiting.give_way_to(cancel):
                self._preparer.stop()
                return True
            await self.serve(cancel)
        return False

    async def _serve_run_request(self, request: RunRequest) -> None:
        """If this one request cannot be served, it is given the error, and the rest of the run goes on."""
        directory = self._replica.directory
        try:
            if request.error:
                raise request.error
            while request.links and not await self._replica.append(request.links):
                pass
            request.links = []
            await self._write_files(request)
            if isinstance(request, Resubmit) and request.has_changes:
                await self._replica.read()  # A result that has come meanwhile may have been used, so it must stand.
            await self._append(request)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not await directory.exists(directory.root):
                raise directory.deleted() from None
            request.error = SubmitError(f"cannot write to the run in {directory.root}: {error}")
        except (OptionError, RunNotFoundError, SetupError, SubmitError) as error:
            request.error = error
        if request.error and not isinstance(request, AddCalls):  # Those futures have the error.
            logger.error("run %s: %s", self._board.view.id, request.error)
        request.files = {}

    async def _write_files(self, request: RunRequest) -> None:
        files, replica = request.files, self._replica
        for event in request.events(replica.state):
            if isinstance(event, Added) and not event.settings and replica.state.jobs.live:
                await despite_outages(lambda: replica.directory.write(request.files, request.offsets))
            elif isinstance(event, Configured | Added):
                settings = event.settings or replica.state.settings[-1]
                await upload.add_files(self._site, replica.directory, settings, files, request.offsets)
                files = {}

    async def _append(self, request: RunRequest) -> None:
        while events := request.events(self._replica.state):
            if not any(isinstance(event, Added) and event.same_pools for event in events):
                first = min(event.settings for event in events if isinstance(event, Requested))
                earlier = {number: each for number, each in self._board.view.variables.items() if number < first}
                self._board.post(variables=earlier | {first: request.variables})
            if await self._replica.append(events):
                self.has_cancelled |= isinstance(events[0], Failed)  # A resubmission has taken calls back.
                break
