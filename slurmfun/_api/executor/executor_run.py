"""One run of an executor, with the futures of its calls."""

import asyncio
import concurrent.futures
import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from slurmfun._api.access import RunAccess, access_of
from slurmfun._api.after import named_by_after
from slurmfun._api.destination import Destination
from slurmfun._api.executor.future import CallFuture
from slurmfun._api.run import Call, Run
from slurmfun._core.between.deletion import has_lent_jobs
from slurmfun._core.run.requests import AddCalls
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._errors import RunNotFoundError, WaitTimeoutError
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Modules
from slurmfun._loop import block, in_background
from slurmfun._options import Layer
from slurmfun._run.results import fetching
from slurmfun._submit import capture
from slurmfun._submit.executor_payloads import Payload
from slurmfun._workspace import deleting
from slurmfun._workspace.growth import GrowingRun
from slurmfun._workspace.hand_over import hand_over
from slurmfun._workspace.reference import RunRef

# An executor moves on to a new run after any of these, so that the old one can be deleted.
_GROUPS_IF_NOT_KEPT = 200
_CALLS_IF_NOT_KEPT = 2000
_BYTES_IF_NOT_KEPT = 256 << 20

_JOBS_END_SECONDS = 30

Predecessor = concurrent.futures.Future[RunRef | None]


class UnsentCall(NamedTuple):
    future: CallFuture[Any]
    payload: Payload
    name: str


class ExecutorRun:
    """Any thread may `send`, one at a time. The rest is for the executor's own thread."""

    def __init__(
        self,
        destination: Destination,
        options: Layer,
        name: str,
        wake: Callable[[], None],
        predecessor: Predecessor | None,
        modules: Modules | None,
    ) -> None:
        """`predecessor` gives the run whose workers this one may adopt, and `modules` are those that they have."""
        self.futures: dict[int, CallFuture[Any]] = {}  # Those of the calls that have not been delivered.
        self.growing = GrowingRun(name, options, modules, awaits_workers=predecessor is not None)
        self.name = name
        self.has_failures = False
        self.is_broken = False
        self._destination = destination
        self._options = options
        self._wake = wake
        self._predecessor = predecessor
        self._handing_over: concurrent.futures.Future[None] | None = None
        self._run: Run[Any] | None = None
        self._unstored: deque[tuple[AddCalls, list[UnsentCall]]] = deque()
        self._seen: Snapshot | None = None
        self._ended = Ranges()
        self._groups = self._result_bytes = 0
        self._display: contextlib.ExitStack | None = None
        self._delete_at = 0.0

    @property
    def has_started(self) -> bool:
        return self._run is not None

    @property
    def is_storing(self) -> bool:
        return bool(self._unstored)

    @property
    def is_adopting(self) -> bool:
        return self._handing_over is not None and not self._handing_over.done()

    @property
    def room(self) -> int:
        return (capture.MAX_CALLS if "workers" in self._options else capture.MAX_JOBS) - self.growing.size

    @property
    def takes_more(self) -> bool:
        if self.is_broken or self.room <= 0:
            return False
        # Calls that wait for their inputs will need the workers that it has.
        keeps_workers = "workers" in self._options and self.has_started and self.growing.ref.snapshot.awaiting_inputs
        is_full = (
            self._groups >= _GROUPS_IF_NOT_KEPT
            or self.growing.size >= _CALLS_IF_NOT_KEPT
            or self.growing.stored_bytes + self._result_bytes >= _BYTES_IF_NOT_KEPT
        )
        return bool(self._options["keep"] or self.is_adopting or keeps_workers or not is_full)

    def send(self, group: list[UnsentCall]) -> None:
        """Add calls to the run. They are stored in the background."""
        first = self.growing.size
        cancelled = [index for index, each in enumerate(group, first) if each.future.cancelled()]
        try:
            catalog = self._destination.catalog(self._options, to_run=True)
            after = named_by_after(catalog.site, self._options)
            request = self.growing.add(catalog, [each.payload for each in group], cancelled, after)
        except BaseException as error:  # Whatever it is, no future may be left waiting.
            self.is_broken = True
            for submitted in group:
                submitted.future.fail(error)
            if not isinstance(error, Exception):
                raise
            return
        run = self._run or self._start()
        self._groups += 1
        for index, submitted in enumerate(group, first):
            self.futures[index] = submitted.future
            submitted.future.follow(Call(run, index))
        self._unstored.append((request, group))
        self._wake()

    def _start(self) -> Run[Any]:
        ref = self.growing.ref
        self._run = Run(RunAccess(ref, self._options, Run, classes=self.growing.definitions))
        ref.run.listeners.add(self._wake)
        if predecessor := self._predecessor:

            async def earlier() -> RunRef | None:
                return await asyncio.wrap_future(predecessor)

            self._predecessor, self._handing_over = None, in_background(hand_over(earlier(), ref))
        return self._run

    def take_unstored(self) -> list[UnsentCall]:
        """Fail the calls that could not be stored. Those that only need another run are given back."""
        unsent = []
        while self._unstored and self._unstored[0][0] not in self.growing.ref.view.requests:
            (request, group), view = self._unstored.popleft(), self.growing.ref.view
            if view.snapshot.size < request.calls.stop:
                self.is_broken, error = True, request.error or view.error
                for index in request.calls:
                    self.futures.pop(index, None)
                if error and not (isinstance(error, RunNotFoundError) and request.calls.start):
                    for submitted in group:
                        submitted.future.fail(error)
                else:  # The run was deleted or closed by someone else.
                    unsent += group
        return unsent

    def deliver(self) -> None:
        """Give the futures of the calls that have ended their outcomes."""
        if not (self._run and self.futures):
            return
        if self._display is None:
            self._display = contextlib.ExitStack()
            self._display.enter_context(access_of(self._run).showing())
        ref, stored = self.growing.ref, self._unstored[0][0].calls.start if self._unstored else self.growing.size
        try:
            snapshot = ref.snapshot
            for calls in snapshot.endings_since(self._seen):
                self._ended.add(calls.start, calls.stop)
            self._seen = snapshot
            for calls in self._ended.within(0, stored).spans():
                self._deliver(self._run, calls)
            if self.futures and not self._unstored and not ref.view.following:
                with contextlib.suppress(WaitTimeoutError):  # This raises what has stopped it, or starts it again.
                    block(ref.until(lambda later: later is not snapshot, 0))
        except BaseException as error:
            self.is_broken = self.has_failures = True
            for index in [index for index in list(self.futures) if index < stored]:
                self.futures.pop(index).fail(error)
        if not self.futures:
            self._display = self._display.close()  # type: ignore[func-returns-value]

    def _deliver(self, run: Run[Any], calls: range) -> None:
        self._ended.remove(calls.start, calls.stop)
        while calls:
            fetched = block(fetching.outcomes(self.growing.ref.run, calls))
            self._result_bytes += sum(each.location.stop - each.location.start for each in fetched if each.location)
            loaded = access_of(run).results.load(fetched)
            failures = set(loaded.failures)
            for position, item in enumerate(loaded.items):
                if future := self.futures.get(calls[position]):
                    self.has_failures |= position in failures and not future.cancelled()
                    future.fail(item) if position in failures else future.succeed(item)
                    del self.futures[calls[position]]
            calls = calls[len(loaded.items) or 1 :]  # One that has been resubmitted is left for its next ending.

    def close(self) -> None:
        if self._run and not self.growing.ref.view.is_gone:
            self.growing.close()

    def delete_soon(self) -> bool:
        """True once it is gone. That must wait for the workers that it has passed on, and for calls that need it."""
        if self._run and time.monotonic() > self._delete_at and not has_lent_jobs(self.growing.ref.view):
            self._delete_at = time.monotonic() + _JOBS_END_SECONDS
            deleting.discard_in_background(self.growing.ref)
        return self._run is None or self.growing.ref.view.is_gone

    def wait_until_settled(self) -> None:
        if self._run:
            block(self.growing.ref.settle())

    def wait_until_deleted(self) -> None:
        async def delete(ref: RunRef) -> None:
            for _ in range(_JOBS_END_SECONDS):
                if has_lent_jobs(ref.view):
                    ref.run.site.monitor.ask_within(1)
                    await ref.run.until(lambda view: not has_lent_jobs(view), 1)
            await deleting.discard(ref)

        if self._run and not self.growing.ref.view.is_gone:
            block(delete(self.growing.ref))
