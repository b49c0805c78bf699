"""The handle of one map: its calls, their jobs, and the directory that holds it all."""

from __future__ import annotations

import asyncio
import threading
from array import array
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Self, TypeVar, Unpack, overload

from slurmfun._api import starting
from slurmfun._api.call import Call, Calls
from slurmfun._api.completion import AsCompleted, Breather
from slurmfun._api.job import Job, Timeout, seconds
from slurmfun._api.results import Loaded, Results
from slurmfun._core import summary
from slurmfun._core.model import Verdict
from slurmfun._core.state import FINISHED, PENDING
from slurmfun._core.summary import State
from slurmfun._display.progress import RunProgress, Showing
from slurmfun._errors import OptionError, SubmitError
from slurmfun._format.ranges import Ranges
from slurmfun._log import printable
from slurmfun._loop import block, bridge, soon
from slurmfun._options import Layer, Options, normalize
from slurmfun._runs import fetching, requests, waits
from slurmfun._runs.fetching import Fetched
from slurmfun._runs.jobs import RunJob
from slurmfun._runs.tracker import Tracker

if TYPE_CHECKING:
    from slurmfun._display.report import Report

T = TypeVar("T")


def _is_done(tracker: Tracker) -> bool:
    return tracker.state.done


class Run(Generic[T]):
    """One map. Iterate over it for results in order, or await it for all of them."""

    __module__ = "slurmfun"

    def __init__(self, tracker: Tracker, options: Layer, *, created: bool = False) -> None:
        self._results = Results(tracker)
        self._progress = RunProgress(tracker, options.get("progress"))
        self._creator = tracker if created and not options.get("keep", True) else None
        self._handed_over, self._handing_over = Ranges(), threading.Lock()

    @property
    def _tracker(self) -> Tracker:
        return self._results.tracker

    @property
    def id(self) -> str:
        return self._tracker.state.manifest["id"]

    @property
    def name(self) -> str:
        return self._tracker.state.manifest["name"]

    @property
    def path(self) -> Path:
        """The run directory or, over SSH, its mirror on this machine."""
        view = self._tracker.view
        return Path(view.mirror.root if view.mirror else view.directory.root)

    @property
    def state(self) -> State:
        tracker = self._tracker
        if tracker.stillborn:
            return State.failed
        states = [state for state, count in summary.call_counts(tracker.state).items() if count]
        resubmitting = any(request.edition for request in list(tracker.requests)) and states != [State.finished]
        return summary.group_state(states + [State.queued] * (resubmitting and bool(states)))

    @property
    def calls(self) -> Sequence[Call[T]]:
        return Calls(self, range(len(self)))

    @property
    def failed(self) -> Sequence[Call[T]]:
        """Every call that has ended without a result, cancelled ones too."""
        tracker = self._tracker
        return self.calls if tracker.stillborn else Calls(self, array("I", requests.failed_calls(tracker.state)))

    @property
    def jobs(self) -> list[Job]:
        tracker = self._tracker
        return [Job(RunJob(tracker, number)) for number in list(tracker.state.jobs)]

    def done(self) -> bool:
        return self._has_come_about(_is_done)

    def __len__(self) -> int:
        return len(self._tracker.state.status)

    def __bool__(self) -> bool:
        return True

    def submitted(self) -> Self:
        """Wait until the run is stored and Slurm has accepted its first jobs, or raise `SubmitError`."""
        return block(self._submitted())

    async def submitted_async(self) -> Self:
        return await bridge(self._submitted())

    async def _submitted(self) -> Self:
        if refusal := (await waits.until_submitted(self._tracker)).state.refusal:
            raise SubmitError(printable(refusal.message))
        return self

    def wait(self, timeout: Timeout = None) -> Self:
        """Wait until every call has ended. No call's error is raised."""
        with self._showing():
            block(waits.until_done(self._tracker, seconds(timeout)))
        return self

    async def wait_async(self, timeout: Timeout = None) -> Self:
        async with self._showing():
            await bridge(waits.until_done(self._tracker, seconds(timeout)))
        return self

    @overload
    def result(self, timeout: Timeout = None, *, return_exceptions: Literal[False] = False) -> list[T]: ...
    @overload
    def result(self, timeout: Timeout = None, *, return_exceptions: bool) -> list[T | BaseException]: ...
    def result(self, timeout: Timeout = None, *, return_exceptions: bool = False) -> list[Any]:
        """Wait until every call has ended; then return all results, or raise the first failure."""
        self.wait(timeout)
        if not return_exceptions and (failure := self._first_failure()):
            failure.result()
        whole = Loaded()
        for _, loaded in self._chunks():
            whole.extend(loaded)
        return self._deliver(whole, return_exceptions, wait=True)

    @overload
    async def result_async(self, timeout: Timeout = None, *, return_exceptions: Literal[False] = False) -> list[T]: ...
    @overload
    async def result_async(self, timeout: Timeout = None, *, return_exceptions: bool) -> list[T | BaseException]: ...
    async def result_async(self, timeout: Timeout = None, *, return_exceptions: bool = False) -> list[Any]:
        await self.wait_async(timeout)
        if not return_exceptions and (failure := self._first_failure()):
            await failure
        whole = Loaded()
        async for _, loaded in self._chunks_async():
            whole.extend(loaded)
        return self._deliver(whole, return_exceptions, wait=False)

    def __await__(self) -> Generator[Any, None, list[T]]:
        return self.result_async().__await__()

    def __iter__(self) -> Iterator[T]:
        with self._showing():
            for start, loaded in self._chunks():
                good = min(loaded.failures, default=len(loaded.items))
                yield from loaded.items[: max(0, good - 1)]
                if good:
                    self._hand_over(range(start, start + good))
                    yield loaded.items[good - 1]
                if loaded.failures:
                    raise self._culprit(start + good).exception() or loaded.items[good]

    async def __aiter__(self) -> AsyncIterator[T]:
        breather = Breather()
        async with self._showing():
            async for start, loaded in self._chunks_async():
                good = min(loaded.failures, default=len(loaded.items))
                for count, item in enumerate(loaded.items[:good], 1):
                    if breather.due():
                        await asyncio.sleep(0)
                    if count == good:
                        self._hand_over(range(start, start + good), wait=False)
                    yield item
                if loaded.failures:
                    raise await self._culprit(start + good).exception_async() or loaded.items[good]

    def as_completed(self) -> AsCompleted[T]:
        """The calls as they end, for `for` and `async for`."""
        return AsCompleted(self)

    def resubmit(
        self,
        calls: Iterable[Call[T] | int] | Call[T] | None = None,
        *,
        fn: Callable[..., Any] | None = None,
        code: Literal["current", "original"] | None = None,
        **overrides: Unpack[Options],
    ) -> Self:
        """Run the failed calls again, or those of `calls` that failed, with the stored options unless overridden.

        `fn` brings a corrected function and today's modules. Without it, if the modules have changed,
        `code` must say which to run.
        """
        layer = normalize(overrides)
        self._results.classes.append(starting.resubmit(self._tracker, self._indices(calls), fn, code, layer))
        self._progress.mode = layer.get("progress", self._progress.mode)
        return self

    def cancel(self) -> None:
        """Cancel every call that has not ended. Stored results stay."""
        self._cancel(None)

    def detach(self) -> Self:
        """Let the jobs run on, even if Ctrl-C ends this script or a `with` block is left."""
        self._tracker.detached = True
        return self

    def delete(self) -> None:
        """Remove a run that has ended, with its results and logs."""
        block(waits.delete(self._tracker))

    async def delete_async(self) -> None:
        await bridge(waits.delete(self._tracker))

    def stats(self) -> Report:
        """What the jobs asked for and used. Waits a bounded time for accounting."""
        return _report(block(waits.until_accounted(self._tracker)))

    async def stats_async(self) -> Report:
        return await asyncio.to_thread(_report, await bridge(waits.until_accounted(self._tracker)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._tracker.detached:
            self.cancel()
            block(waits.settle(self._tracker))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._tracker.detached:
            self.cancel()
            await bridge(waits.settle(self._tracker))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Run cannot be sent to a job; pass its result(), or its id for attach")

    def __repr__(self) -> str:
        counts = summary.call_counts(self._tracker.state)
        return f"<Run {self.id} {self.state}{''.join(f', {n:,} {state}' for state, n in counts.items() if n)}>"

    def _repr_html_(self) -> str:
        from slurmfun._display.notebook import run_table

        return run_table(self._tracker, self.state)

    def _cancel(self, calls: Ranges | None) -> None:
        """Even if all seem to have ended: another process may have resubmitted some, or left before its scancel."""
        tracker = self._tracker
        if tracker.state.counts[FINISHED] < len(self) and not tracker.stillborn and not tracker.deleted:
            tracker.ask(requests.cancel(calls, tracker.state if tracker.view.diverged else None))

    def _has_come_about(self, condition: Callable[[Tracker], bool]) -> bool:
        tracker = self._tracker
        return tracker.stillborn or tracker.deleted or waits.holds(tracker, condition)

    def _showing(self, until: Callable[[Tracker], bool] = _is_done) -> Showing:
        return Showing(None if self._has_come_about(until) else self._progress)

    def _chunks(self) -> Iterator[tuple[int, Loaded]]:
        position = 0
        while not 0 < position == len(self) and (fetched := block(self._fetch(position))):
            loaded = self._results.load(fetched)
            del fetched
            yield position, loaded
            position += len(loaded.items)

    async def _chunks_async(self) -> AsyncIterator[tuple[int, Loaded]]:
        position = 0
        while not 0 < position == len(self) and (fetched := await bridge(self._fetch(position))):
            loaded = await asyncio.to_thread(self._results.load, fetched)
            del fetched
            yield position, loaded
            position += len(loaded.items)

    async def _fetch(self, position: int) -> list[Fetched]:
        def has_ended(tracker: Tracker) -> bool:
            return position >= len(tracker.state.status) or tracker.state.status[position] != PENDING

        fetched: list[Fetched] = []
        # A resubmission may take the call up again between the wait and the fetch.
        while not fetched:
            tracker = await waits.until(self._tracker, has_ended)
            if not len(self):
                break
            if tracker.state.done and tracker.state.counts[FINISHED] < len(self):
                await waits.settle(tracker)
            fetched = await fetching.outcomes(tracker.view, position, len(self))
        return fetched

    def _deliver(self, whole: Loaded, return_exceptions: bool, *, wait: bool) -> list[Any]:
        if not whole.failures:
            self._hand_over(range(len(whole.items)), wait=wait)
        return whole.items if return_exceptions else whole.values()

    def _hand_over(self, calls: range, *, wait: bool = True) -> None:
        """With keep=False, the last results take the run with them. So nothing may come between this and the caller."""
        if self._creator is not self._tracker:
            return
        with self._handing_over:
            self._handed_over.add(calls.start, calls.stop)
            spent = self._handed_over.edges == [0, len(self)]
        if spent and wait:
            block(waits.discard(self._tracker))
        elif spent:
            soon(self._tracker.site.errands.start, waits.discard(self._tracker))

    def _first_failure(self) -> Call[T] | None:
        failed = requests.failed_calls(self._tracker.state)
        return self._culprit(failed.edges[0]) if failed else None

    def _culprit(self, index: int) -> Call[T]:
        """A call that stop_on_error cancelled stands for the failure that caused it."""
        state = self._tracker.state
        outcome = state.outcome(index)
        because = outcome.fault.because if isinstance(outcome, Verdict) else None
        return Call(self, because if because is not None and because in requests.failed_calls(state) else index)

    def _indices(self, calls: Iterable[Call[T] | int] | Call[T] | None) -> Ranges | None:
        if calls is None:
            return None
        indices = []
        for call in [calls] if isinstance(calls, Call | int) else calls:
            index: Any = call.index if isinstance(call, Call) and call.run.id == self.id else call
            if (
                isinstance(index, bool)
                or not hasattr(index, "__index__")
                or not 0 <= (index := index.__index__()) < len(self)
            ):
                raise OptionError(f"{call!r} is neither a call of run {self.id} nor the index of one")
            indices.append(index)
        return Ranges.of(sorted(indices))


def _report(tracker: Tracker) -> Report:
    from slurmfun._display.report import Report

    return Report(tracker.state)
