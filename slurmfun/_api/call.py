"""All of a Call but the way back to its Run, which `run.py` adds."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Generator
from datetime import timedelta
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar, cast

from slurmfun._api.access import RunAccess
from slurmfun._api.job import Job, Timeout, check_tail, seconds
from slurmfun._api.results import Loaded
from slurmfun._core.run import measures
from slurmfun._core.run.outcomes import Returned, State
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._errors import OptionError
from slurmfun._format.ranges import Ranges
from slurmfun._log import logger
from slurmfun._loop import block, bridge
from slurmfun._modules import modules
from slurmfun._program.inputs import Handle, Target, resolved_by
from slurmfun._program.values import Arguments
from slurmfun._run import call_logs
from slurmfun._run.results import fetching
from slurmfun._run.results.fetching import Fetched
from slurmfun._workspace.run_job import RunJob

T = TypeVar("T")


class CallMethods(Handle, Generic[T]):
    __slots__ = ("_access", "_index")
    _access: RunAccess
    _index: int

    @property
    def index(self) -> int:
        """Its position in the run's input, from 0."""
        return self._index

    @property
    def state(self) -> State:
        """As far as it is known. A call that waits for its inputs, or for a retry, is `queued`."""
        return State.failed if self._access.ref.never_stored else self._access.ref.snapshot.call_state(self._index)

    @property
    def attempts(self) -> list[Job]:
        """The jobs that have carried the call, oldest first."""
        run = self._access.ref.run
        return [Job(RunJob(run, job)) for job in run.snapshot.jobs_of(self._index)]

    @property
    def job(self) -> Job | None:
        """The latest of them."""
        return next(reversed(self.attempts), None)

    @property
    def elapsed(self) -> timedelta | None:
        """How long the function has been running, or ran until it returned, raised or was killed."""
        ref = self._access.ref
        took = measures.elapsed(ref.snapshot, self._index, ref.run.site.now())
        return None if took is None else timedelta(seconds=took)

    @property
    def progress(self) -> dict[str, Any]:
        """The latest values that the call has given to `current().report`, as far as they have been seen."""
        return self._access.ref.view.report_of(self._index)

    @property
    def cached(self) -> bool:
        """Whether its result was reused from another run, by `cache=`."""
        return self._access.ref.snapshot.is_cached(self._index)

    def done(self) -> bool:
        """Whether it has ended, with a result or an error. This does not wait."""
        return self._access.is_past(self._ended)

    def result(self, timeout: Timeout = None) -> T:
        """Wait for the call, and return its value or raise its error."""
        values: list[T] = (self._at_hand() or self._load(timeout)).values()
        self._access.cleanup.hand_over(self._index, values, wait=True)
        return values[0]

    async def result_async(self, timeout: Timeout = None) -> T:
        """The same as `result`, without blocking the event loop."""
        values: list[T] = (self._at_hand() or await self._load_async(timeout)).values()
        self._access.cleanup.hand_over(self._index, values, wait=False)
        return values[0]

    def __await__(self) -> Generator[Any, None, T]:
        return self.result_async().__await__()

    def exception(self, timeout: Timeout = None) -> BaseException | None:
        """Wait for the call, and return its error, if it has one."""
        if self.state is State.finished:
            return None
        return next(iter(self._load(timeout, values=False).items), None)

    async def exception_async(self, timeout: Timeout = None) -> BaseException | None:
        """The same as `exception`, without blocking the event loop."""
        return next(iter((await self._load_async(timeout, values=False)).items), None)

    def by_rank(self) -> list[T]:
        """With `launch="srun"`, the value of every rank."""
        return self._load(None, ranks=True).values()

    async def by_rank_async(self) -> list[T]:
        """The same as `by_rank`, without blocking the event loop."""
        return (await self._load_async(None, ranks=True)).values()

    def arguments(self) -> Arguments:
        """The positional arguments, as a tuple whose `kwargs` has those given by keyword."""
        return self._load_arguments(block(self._fetch_arguments()))

    async def arguments_async(self) -> Arguments:
        """The same as `arguments`, without blocking the event loop."""
        return await asyncio.to_thread(self._load_arguments, await bridge(self._fetch_arguments()))

    def log(self, tail: int | None = None) -> str:
        """The call's own output in its latest job, or its last `tail` lines. Empty while there is none."""
        return block(self._log(check_tail(tail)))

    async def log_async(self, tail: int | None = None) -> str:
        """The same as `log`, without blocking the event loop."""
        return await bridge(self._log(check_tail(tail)))

    async def _log(self, lines: int | None) -> str:
        run = self._access.ref.run
        if not (jobs := run.snapshot.jobs_of(self._index)):
            return ""
        if jobs[-1].call is not None:
            return await RunJob(run, jobs[-1]).log(lines)
        return await call_logs.read_shared(run.storage.readable, jobs[-1], self._index, lines)

    def download(self, to: str | os.PathLike[str] | None = None) -> Path:
        """Copy what is now in the call's own directory, `current().dir`, into the folder `to`, and give that folder.

        Without `to`, it is the directory itself on a shared disk, and a folder in the run's mirror over SSH.
        """
        return block(self._download(_absolute(to)))

    async def download_async(self, to: str | os.PathLike[str] | None = None) -> Path:
        """The same as `download`, without blocking the event loop."""
        return await bridge(self._download(_absolute(to)))

    async def _download(self, to: Path | None) -> Path:
        from slurmfun._run.results.download import download

        return await download(await self._access.ref.stored(), self._index, to)

    def run_here(self, fn: Callable[..., Any] | None = None) -> T:
        """Run the call in this process, so that a debugger works. It returns or raises, and nothing is stored.

        `fn` takes the place of the stored function, which is how a correction can be tried.
        """
        from slurmfun._run.results import stored_calls
        from slurmfun._worker import here

        if fn is not None and not callable(fn):
            raise OptionError(f"run_here takes a function or nothing, not a {type(fn).__name__}")
        call = block(stored_calls.fetch(block(self._access.ref.stored()), self._index))
        if changed := modules.changed(call.settings.program.modules.sources):
            logger.warning(
                "%s changed after the run was submitted, and here the call uses what is there now", changed[0]
            )
        results, calls = self._access.results, range(self._index, self._index + 1)
        with resolved_by(self._access.input_result):
            if fn is None:
                return cast(T, here.run_stored(call))
            initializer = results.load_initializer(call.settings)
            return cast(T, here.run_other(call, fn, initializer, lambda: results.load_rows(call.arguments, calls)[0]))

    def cancel(self) -> None:
        """Cancel the call unless it has ended. If it is running, its job or slot is stopped. The other calls go on."""
        self._access.cancel(Ranges.of([self._index]))

    def _ended(self, snapshot: Snapshot) -> bool:
        if self._index >= snapshot.size:  # `if_exists="attach"` has found a shorter run.
            raise IndexError(f"run {snapshot.id} has no call {self._index}")
        return snapshot.outcomes[self._index] is not None

    def _at_hand(self) -> Loaded | None:
        undelivered = self._access.cleanup.undelivered(range(self._index, self._index + 1))
        return undelivered or self._access.results.load_cached(self._index)

    def _load(self, timeout: Timeout, **what: bool) -> Loaded:
        with self._access.showing(self._ended):
            fetched = block(self._fetch(seconds(timeout), **what))
        return self._access.results.load(fetched)

    async def _load_async(self, timeout: Timeout, **what: bool) -> Loaded:
        async with self._access.showing(self._ended):
            fetched = await bridge(self._fetch(seconds(timeout), **what))
        return await asyncio.to_thread(self._access.results.load, fetched)

    async def _fetch(self, timeout: float | None, *, values: bool = True, ranks: bool = False) -> list[Fetched]:
        ref, call, deadline = self._access.ref, range(self._index, self._index + 1), fetching.deadline_in(timeout)
        if self.state is not State.finished:
            await ref.catch_up()
        fetched: list[Fetched] = []
        while not fetched:  # A resubmission may take the call up again between the wait and the fetch.
            outcome = (await ref.until(self._ended, timeout)).outcomes[self._index]
            if isinstance(outcome, Returned) and not values:
                break
            for rank in range(len(outcome.locations) if ranks and isinstance(outcome, Returned) else 1):
                fetched += await fetching.outcomes(ref.run, call, deadline, rank)
        return fetched

    async def _fetch_arguments(self) -> bytes | memoryview:
        return await fetching.argument_pickle(await self._access.ref.stored(), self._index)

    def _load_arguments(self, data: bytes | memoryview) -> Arguments:
        return self._access.results.load_arguments(data, range(self._index, self._index + 1))[0]

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Call cannot be sent to a job. As an argument, or in a partial, it stands for its result")

    def _target(self) -> Target:
        return Target(self._access.ref, self._index)

    def __repr__(self) -> str:
        awaited = ", ".join(self._access.ref.awaited(self._index))
        return f"<Call {self._index} of {self._access.ref.id} {self.state}{awaited and f', waiting for {awaited}'}>"


def _absolute(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path).expanduser().absolute()
