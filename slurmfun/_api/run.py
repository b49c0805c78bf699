"""The handle of one map: its calls, their jobs, and the directory that holds it all."""

from __future__ import annotations

import asyncio
import contextlib
from array import array
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Self, TypeVar, Unpack, overload

from slurmfun._api import rows, stages
from slurmfun._api.call import Call, Calls
from slurmfun._api.cleanup import Cleanup
from slurmfun._api.completion import PAUSE_EVERY, AsCompleted
from slurmfun._api.job import Job, Timeout, seconds
from slurmfun._api.results import Loaded, Results
from slurmfun._core.run import summary
from slurmfun._core.run.outcomes import Aborted, State
from slurmfun._core.run.requests import Cancel, Resubmit
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._display.progress import RunProgress
from slurmfun._display.screen import ShowProgress
from slurmfun._errors import OptionError, SubmitError
from slurmfun._format.ranges import Ranges
from slurmfun._log import printable
from slurmfun._loop import block, bridge
from slurmfun._options import Layer, Options, normalize
from slurmfun._program.inputs import Handle, Input
from slurmfun._run.results import fetching
from slurmfun._run.results.fetching import Fetched
from slurmfun._workspace import resubmission
from slurmfun._workspace.reference import Condition, RunRef
from slurmfun._workspace.run_job import RunJob
from slurmfun._workspace.stages import earlier_stages

if TYPE_CHECKING:
    from slurmfun._display.report import Report

T = TypeVar("T")


def _is_done(snapshot: Snapshot) -> bool:
    return snapshot.done


class Run(Handle, Generic[T]):
    """One map. Iterate over it for results in order, or await it for all of them.

    Asking for the result of a call that has failed raises its error, and the other calls go on. To go through the
    failures instead, look at `run.wait().failed`. `resubmit` runs them again.
    """

    __module__ = "slurmfun"

    def __init__(
        self,
        ref: RunRef,
        options: Layer,
        *,
        classes: object = None,
        keep: bool = True,
        opened_with: str | None = None,
        inputs: Mapping[str, Handle] | None = None,
    ) -> None:
        self._ref = ref
        self._inputs = stages.InputRuns(ref, inputs or {}, lambda other: Run(other, options, opened_with=opened_with))
        self._results = Results(ref, classes, self._inputs)
        self._progress = RunProgress(ref, options.get("progress"))
        ref.supervisor.notices.set_quiet(options.get("progress") is False)
        self._cleanup = Cleanup(ref, keep=keep)
        self._opened_with = opened_with  # The scheduler of the Cluster that opened it, which may not be the run's.

    @property
    def id(self) -> str:
        """Its name with a time and a random part, which `attach` and the command line take."""
        return self._ref.snapshot.id

    @property
    def name(self) -> str:
        """The option `name`, or else the function's name."""
        return self._ref.snapshot.manifest["name"]

    @property
    def path(self) -> Path:
        """The run directory or, over SSH, its mirror on this machine."""
        return Path(self._ref.supervisor.storage.local.root)

    @property
    def state(self) -> State:
        """`running` or `queued` while any call is, and then `failed` or `cancelled` if any is, and else `finished`."""
        resubmitting = any(isinstance(request, Resubmit) for request in list(self._ref.supervisor.requests))
        snapshot = self._ref.snapshot
        states = [state for state, count in snapshot.counts.items() if count]
        states += [State.queued] if resubmitting and not snapshot.outcomes.all_returned else []
        return State.failed if self._ref.never_stored else summary.group_state(states)

    @property
    def calls(self) -> Sequence[Call[T]]:
        """Every call, in the order of the input."""
        return Calls(self, range(len(self)))

    @property
    def failed(self) -> Sequence[Call[T]]:
        """Every call that has ended without a result, cancelled ones too."""
        return self.calls if self._ref.never_stored else Calls(self, array("I", self._ref.snapshot.failed))

    @property
    def jobs(self) -> list[Job]:
        """The jobs that have been submitted so far, those of retries and resubmissions included."""
        supervisor = self._ref.supervisor
        return [Job(RunJob(supervisor, job)) for job in supervisor.snapshot.jobs.values()]

    def done(self) -> bool:
        """Whether every call has ended, with a result or an error. This does not wait."""
        return self._is_past(_is_done)

    def __len__(self) -> int:
        return self._ref.snapshot.size

    if TYPE_CHECKING:
        # By this alone, the signature of `map` tells a Run from other iterables.
        __sizeof__: None  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return True

    def submitted(self) -> Self:
        """Wait until the run is stored and Slurm has accepted its first jobs, or raise `SubmitError`."""
        return block(self._submitted())

    async def submitted_async(self) -> Self:
        """The same as `submitted`, without blocking the event loop."""
        return await bridge(self._submitted())

    async def _submitted(self) -> Self:
        if refusal := (await self._ref.until_submitted()).refusal:
            raise SubmitError(printable(refusal.message))
        return self

    def wait(self, timeout: Timeout = None) -> Self:
        """Wait until every call has ended. No call's error is raised."""
        with self._showing():
            block(self._ref.until_done(seconds(timeout)))
        return self

    async def wait_async(self, timeout: Timeout = None) -> Self:
        """The same as `wait`, without blocking the event loop."""
        async with self._showing():
            await bridge(self._ref.until_done(seconds(timeout)))
        return self

    @overload
    def result(self, timeout: Timeout = None, *, return_exceptions: Literal[False] = False) -> list[T]: ...
    @overload
    def result(self, timeout: Timeout = None, *, return_exceptions: bool) -> list[T | BaseException]: ...
    def result(self, timeout: Timeout = None, *, return_exceptions: bool = False) -> list[Any]:
        """Wait until every call has ended; then return all results, or raise the first failure.

        With `return_exceptions`, each error stands in its call's place instead. After `timeout`, which is seconds or
        text such as `"5m"`, this raises `WaitTimeoutError`, and the jobs go on.
        """
        if (whole := self._cleanup.undelivered(range(len(self)))) is None:
            whole, deadline = Loaded(), fetching.deadline_in(seconds(timeout))
            with self._cleanup.postponed():
                self.wait(timeout)
                if not return_exceptions and (failure := self._first_failure()):
                    failure.result()
                while len(whole.items) < len(self) and (fetched := block(self._fetch(len(whole.items), deadline))):
                    whole.extend(self._results.load(fetched))
        return self._deliver(whole, return_exceptions, wait=True)

    @overload
    async def result_async(self, timeout: Timeout = None, *, return_exceptions: Literal[False] = False) -> list[T]: ...
    @overload
    async def result_async(self, timeout: Timeout = None, *, return_exceptions: bool) -> list[T | BaseException]: ...
    async def result_async(self, timeout: Timeout = None, *, return_exceptions: bool = False) -> list[Any]:
        """The same as `result`, without blocking the event loop."""
        whole, deadline = Loaded(), fetching.deadline_in(seconds(timeout))
        with self._cleanup.postponed():
            await self.wait_async(timeout)
            if not return_exceptions and (failure := self._first_failure()):
                await failure
            while len(whole.items) < len(self) and (fetched := await bridge(self._fetch(len(whole.items), deadline))):
                whole.extend(await asyncio.to_thread(self._results.load, fetched))
        return self._deliver(whole, return_exceptions, wait=False)

    def __await__(self) -> Generator[Any, None, list[T]]:
        return self.result_async().__await__()

    def __iter__(self) -> Iterator[T]:
        start = 0
        with self._showing(), contextlib.ExitStack() as reading:
            reading.enter_context(self._cleanup.postponed())
            while start == 0 or start < len(self):
                loaded = self._cleanup.undelivered(range(start, len(self))) or self._results.load(
                    block(self._fetch(start))
                )
                yield from self._hand_out(start, loaded, reading, wait=True)
                if loaded.failures:
                    raise self._cause_of(start + loaded.failures[0]).exception() or loaded.items[loaded.failures[0]]
                start += len(loaded.items) or 1

    async def __aiter__(self) -> AsyncIterator[T]:
        start = 0
        async with self._showing(), contextlib.AsyncExitStack() as stack:
            reading = stack.enter_context(contextlib.ExitStack())
            reading.enter_context(self._cleanup.postponed())
            while start == 0 or start < len(self):
                loaded = await asyncio.to_thread(self._results.load, await bridge(self._fetch(start)))
                for count, item in enumerate(self._hand_out(start, loaded, reading, wait=False), 1):
                    yield item
                    if count % PAUSE_EVERY == 0:
                        await asyncio.sleep(0)
                if loaded.failures:
                    cause = await self._cause_of(start + loaded.failures[0]).exception_async()
                    raise cause or loaded.items[loaded.failures[0]]
                start += len(loaded.items) or 1

    def as_completed(self) -> AsCompleted[T]:
        """The calls as they end, for `for` and `async for`."""
        return AsCompleted(self)

    def rows(self) -> list[dict[str, Any]]:
        """A flat dict for each call, ready for `pandas.DataFrame`. This does not wait for the run to end.

        The keys are `index`, `state`, `cached`, each argument's name, `result`, `error`, `elapsed`, `max_rss`, `job`
        and `node`. A result that is a dict also gives keys like `result.loss`, and a report keys like `progress.epoch`.
        """
        ref, table = self._ref, []
        with self._cleanup.postponed():
            for calls in rows.pieces_of(snapshot := block(rows.current_snapshot(ref))):
                table += rows.load(ref, self._results, snapshot, block(rows.fetch(ref, snapshot, calls)))
        return table

    async def rows_async(self) -> list[dict[str, Any]]:
        """The same as `rows`, without blocking the event loop."""
        ref, table = self._ref, []
        with self._cleanup.postponed():
            for calls in rows.pieces_of(snapshot := await bridge(rows.current_snapshot(ref))):
                piece = await bridge(rows.fetch(ref, snapshot, calls))
                table += await asyncio.to_thread(rows.load, ref, self._results, snapshot, piece)
        return table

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
        `code` must say which to run. In a pipeline, the inputs that those calls lack are resubmitted first.
        """
        layer = normalize(overrides)
        resubmission.check_scheduler(self._ref.snapshot, self._opened_with)
        self._results.keep_alive(earlier_stages.resubmit(self._ref, self._indices(calls), fn, code, layer))
        self._progress.mode = layer.get("progress", self._progress.mode)
        return self

    def cancel(self) -> None:
        """Cancel every call that has not ended. Stored results stay."""
        self._cancel(None)

    def detach(self) -> Self:
        """Let the jobs run on, even if Ctrl-C ends this script or a `with` block is left. So do earlier stages."""
        stages: list[Run[Any]] = [self]
        for stage in stages:
            stage._ref.detach()
            stages += [
                run
                for run in stage._inputs.opened()
                if all(run._ref.supervisor is not each._ref.supervisor for each in stages)
            ]
        return self

    def delete(self) -> None:
        """Remove a run that has ended, with its results and logs."""
        block(self._ref.delete())

    async def delete_async(self) -> None:
        """The same as `delete`, without blocking the event loop."""
        await bridge(self._ref.delete())

    def stats(self) -> Report:
        """What the jobs asked for and used. Waits a bounded time for accounting."""
        return _report(block(self._ref.until_accounted()))

    async def stats_async(self) -> Report:
        """The same as `stats`, without blocking the event loop."""
        return await asyncio.to_thread(_report, await bridge(self._ref.until_accounted()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._ref.supervisor.detached:
            self.cancel()
            block(self._ref.settle())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._ref.supervisor.detached:
            self.cancel()
            await bridge(self._ref.settle())

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Run cannot be sent to a job. As an argument, or in a partial, it stands for the list of its results; "
            "for the handle itself, pass its id to attach"
        )

    def _as_input(self) -> Input:
        return Input(self.id, None)

    def _reference(self) -> RunRef:
        return self._ref

    def _fingerprint(self) -> object:
        return stages.fingerprint(self._ref, None)

    def __repr__(self) -> str:
        if self._ref.never_stored:
            return f"<Run {self.id} failed: {printable(str(self._ref.supervisor.error))}>"
        snapshot = self._ref.snapshot
        counts = "".join(f", {count:,} {state}" for state, count in snapshot.counts.items() if count)
        warnings = "".join(f"; warning: {printable(warning)}" for warning in snapshot.warnings())
        preparing = self._ref.supervisor.preparer.doing
        return f"<Run {self.id} {self.state}{counts}{preparing and f', waiting {preparing}'}{warnings}>"

    def _repr_html_(self) -> str:
        from slurmfun._display.notebook import run_table

        return run_table(self._ref, self.state)

    def _cancel(self, calls: Ranges | None, *, spares_workers: bool = False) -> None:
        """Even if all seem to have ended, another process may have resubmitted some, or left before its scancel."""
        if not self._ref.snapshot.final and not self._ref.is_gone:
            self._ref.ask(Cancel(calls, spares_workers))

    def _is_past(self, condition: Condition) -> bool:
        """Whether a wait for this would end at once."""
        return self._ref.is_gone or self._ref.holds(condition)

    def _showing(self, until: Condition = _is_done) -> ShowProgress:
        return ShowProgress(None if self._is_past(until) else self._progress)

    async def _fetch(self, start: int, deadline: float | None = None) -> list[Fetched]:
        """The outcomes of the next few calls, once the first of them has ended."""
        fetched: list[Fetched] = []
        if start == 0:
            await self._ref.catch_up()
        while not fetched:  # A resubmission may take the call up again between the wait and the fetch.
            snapshot = await self._ref.until(lambda snapshot: start >= snapshot.size or snapshot.outcomes[start])
            if start >= snapshot.size:
                break
            if snapshot.done and not snapshot.outcomes.all_returned:
                await self._ref.settle()
            fetched = await fetching.outcomes(self._ref, range(start, snapshot.size), deadline)
        return fetched

    def _hand_out(self, start: int, loaded: Loaded, reading: contextlib.ExitStack, *, wait: bool) -> Iterator[T]:
        """The values up to the first failure. They count as delivered before the last, as a loop may stop there."""
        values = loaded.items[: loaded.failures[0]] if loaded.failures else loaded.items
        yield from values[:-1]
        if start + len(values) == len(self):
            reading.close()
        self._cleanup.hand_over(start, values, wait=wait)
        yield from values[-1:]

    def _deliver(self, whole: Loaded, return_exceptions: bool, *, wait: bool) -> list[Any]:
        if not whole.failures:
            self._cleanup.hand_over(0, whole.items, wait=wait)
        return whole.items if return_exceptions else whole.values()

    def _first_failure(self) -> Call[T] | None:
        failed = self._ref.snapshot.failed
        return self._cause_of(failed.edges[0]) if failed else None

    def _cause_of(self, index: int) -> Call[T]:
        """A call that stop_on_error has cancelled stands for the failure that caused it."""
        snapshot = self._ref.snapshot
        because = outcome.failure.because if isinstance(outcome := snapshot.outcomes[index], Aborted) else None
        return Call(self, because if because is not None and because in snapshot.failed else index)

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


def _report(snapshot: Snapshot) -> Report:
    from slurmfun._display.report import Report

    return Report(snapshot)
