"""The one object in a process that looks after a run. It offers `view`, `ask` and `until`, and nothing else.

It does one thing at a time, in one task on slurmfun's own loop: it stores the run, follows it, inspects it or deletes
it. `_core/run/phases.py` has the steps between those.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from slurmfun._core.run.phases import Phase
from slurmfun._core.run.requests import Close, Request
from slurmfun._core.run.view import RunView, Variables
from slurmfun._errors import RunNotFoundError, SlurmfunError
from slurmfun._format.layout import Manifest
from slurmfun._jobs.site import Site
from slurmfun._log import logger
from slurmfun._loop import soon
from slurmfun._run import orders
from slurmfun._run.arrays import Arrays
from slurmfun._run.board import Board
from slurmfun._run.call_names import CallNames
from slurmfun._run.draft import Draft
from slurmfun._run.follower import Follower, Neighbours
from slurmfun._run.notices import Notices
from slurmfun._run.pacing import LONGEST_PAUSE
from slurmfun._run.reader import Reader
from slurmfun._run.replica import Replica
from slurmfun._run.results.storage import Storage


class Supervisor:
    def __init__(
        self,
        site: Site,
        storage: Storage,
        names: CallNames,
        notices: Notices,
        neighbours: Neighbours,
        on_news: Callable[[], None],
        *,
        manifest: Manifest,
        variables: Mapping[int, Variables],
    ) -> None:
        self._site = site
        self._storage = storage
        self._notices = notices
        self._replica = replica = Replica(storage.directory, manifest)
        self._board = board = Board(RunView(storage.directory.root, replica.snapshot(), variables), site, on_news)
        self._arrays = arrays = Arrays(site, replica, self._command_done, lambda: board.view.variables)
        self._reader = Reader(site, storage, names, board, replica, arrays)
        self._follower = Follower(site, storage, notices, neighbours, board, replica, arrays, self._reader)
        self._task: asyncio.Task[None] | None = None

    @property
    def view(self) -> RunView:
        """How the run stands. Any thread may read it."""
        return self._board.view

    def ask(self, request: Request | orders.Order) -> None:
        """Any thread may ask a request. The view has it at once, so no wait returns with what held before it."""
        match request:
            case Request():
                self._board.add_request(request)
                if isinstance(request, Close):
                    self._board.post(expects_calls=False)
                soon(self._follow)
            case orders.Create():
                self._create(request)
            case orders.Follow(expects_calls):
                if expects_calls:
                    self._board.post(expects_calls=True)
                self._follow()
            case orders.UseVariables(variables):
                self._board.post(variables=variables)
            case orders.ShowCacheSource(words):
                self._board.post(cache_source=words)
            case orders.HurryAccounting(job):
                self._arrays.hurry_accounting(job)
            case orders.Inspect():
                self._start(Phase.INSPECTING, self._inspect(request))
            case orders.Stop():
                self._site.background_tasks.start(self._stop(request))
            case orders.Delete():
                self._start(Phase.DELETING, self._delete(request))

    async def until(self, condition: Callable[[RunView], object], at_most: float | None = None) -> bool:
        """Wait until the condition is true of the view, and say whether it is. This only looks."""
        return await self._board.changes.until(lambda: condition(self._board.view), at_most)

    def _start(self, phase: Phase, work: Coroutine[Any, Any, None]) -> None:
        self._board.enter(phase)
        self._task = asyncio.create_task(work)
        self._task.add_done_callback(self._task_done)

    def _task_done(self, _: object) -> None:
        self._task = None
        self._arrays.stop()
        self._follower.preparer.stop()
        if not self.view.is_gone:
            self._board.enter(Phase.IDLE)
        if self.view.requests:
            self._follow()

    def _create(self, order: orders.Create) -> None:
        """This runs on the caller's thread, so that the view has the run's calls when `map` returns."""
        order.files.update(self._replica.start_new_run(order.entry))
        self._reader.publish()
        self._board.enter(Phase.CREATING, expects_calls=self._replica.state.manifest["executor"])
        context = contextvars.copy_context()
        if order.refusal:
            self._refuse(order.refusal, context)
        else:
            soon(self._start, Phase.CREATING, self._store(order, context))

    async def _store(self, order: orders.Create, context: contextvars.Context) -> None:
        try:
            # Over SSH, the full path is known only once the home directory on the cluster is.
            self._storage.directory.move_to(root := await self._site.full_path(self.view.root))
            self._board.post(root=root)
            is_stored = await order.store(Draft(self._site, self._replica, self._follower.preparer, order.files))
        except Exception as error:
            return self._refuse(error, context)
        self._reader.publish()
        self._board.enter(Phase.WATCHING if is_stored else Phase.REPLACED)
        return await self._follow_to_the_end(is_new=True) if is_stored else None

    def _refuse(self, error: Exception, context: contextvars.Context) -> None:
        """A notebook shows what is logged in the cell that the context belongs to."""
        context.run(logger.error, "run %s was not started: %s", self.view.id, error, exc_info=_trace_of(error))
        self._board.enter(Phase.CREATE_FAILED, error=error, requests=())

    def _follow(self) -> None:
        if self.view.phase is Phase.IDLE:
            self._board.post(error=None, has_caught_up=False)
            self._start(Phase.WATCHING, self._follow_to_the_end(is_new=False))
        elif self.view.is_gone:
            self._board.post(requests=())
            self._board.announce()
        self._follower.server.mind_cancellations()
        self._follower.wake()

    async def _follow_to_the_end(self, *, is_new: bool) -> None:
        try:
            await self._follower.follow(is_new=is_new)
        except Exception as error:  # Whatever it is, it must reach those who wait.
            self._fail(error)

    def _command_done(self, error: BaseException | None) -> None:
        self._board.post(is_sending=bool(self._arrays.commands))
        self._follower.wake()
        if error and self._task:
            self._fail(error)
            self._task.cancel()

    def _fail(self, error: BaseException) -> None:
        logger.error("run %s: %s", self.view.id, error, exc_info=_trace_of(error))
        # The results of a run that has ended can still be read, from the mirror perhaps, so no wait need fail.
        self._board.post(error=None if self.view.requests_change_nothing else error)
        self._site.background_tasks.start(self._reader.lease.drop())
        self._follower.server.fail_all(error)

    async def _inspect(self, order: orders.Inspect) -> None:
        try:
            await self._reader.inspect(order.depth)
        except Exception as error:
            order.error = error
        self._notices.pass_over(self.view.snapshot)

    async def _stop(self, order: orders.Stop) -> None:
        with contextlib.suppress(TimeoutError):  # An entry that is being written is given a moment to finish.
            async with asyncio.timeout(LONGEST_PAUSE), self._follower.recording:
                pass
        if self._task and self.view.following:
            self._task.cancel()
            await asyncio.wait([self._task])
            await self._reader.lease.drop()
        order.is_done = True
        self._board.announce()

    async def _delete(self, order: orders.Delete) -> None:
        try:
            if await self._storage.remove(order.known_stages):
                error = RunNotFoundError(f"run {self.view.id} has been deleted")
                self._board.enter(Phase.DELETED, error=error, requests=())
        except Exception as error:
            order.error = error


def _trace_of(error: BaseException) -> BaseException | None:
    """Our own errors say all that there is to say. Any other is a bug."""
    return None if isinstance(error, SlurmfunError) else error
