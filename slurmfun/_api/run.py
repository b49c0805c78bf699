"""The handle of one map: its calls, their jobs, and the directory that holds it all."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from array import array
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Self, SupportsIndex, TypeVar, Unpack, overload

from slurmfun._api import allocation, rows
from slurmfun._api.access import RunAccess, access_of, is_done
from slurmfun._api.call import CallMethods
from slurmfun._api.calls import Calls
from slurmfun._api.completion import PAUSE_EVERY, AsCompleted
from slurmfun._api.job import Job, Timeout, seconds
from slurmfun._api.results import Loaded
from slurmfun._core.run import summary
from slurmfun._core.run.outcomes import State
from slurmfun._core.run.requests import Resubmit
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._errors import OptionError, SubmitError
from slurmfun._format.ranges import Ranges
from slurmfun._log import printable
from slurmfun._loop import block, bridge
from slurmfun._options import Options, normalize
from slurmfun._program.inputs import Handle, Target
from slurmfun._run.results import fetching
from slurmfun._workspace import deleting, resubmission, updating
from slurmfun._workspace.reference import RunRef
from slurmfun._workspace.run_job import RunJob
from slurmfun._workspace.stages import earlier_stages

if TYPE_CHECKING:
    from slurmfun._display.report import Report

T = TypeVar("T")


class Run(Handle, Generic[T]):
    """One map. Iterate over it for results in order, or await it for all of them.

    Asking for the result of a call that has failed raises its error, and the other calls go on. To go through the
    failures instead, look at `run.wait().failed`. `resubmit` runs them again.
    """

    __module__ = "slurmfun"

    def __init__(self, access: RunAccess) -> None:
        self._access = access
        self._ref = access.ref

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
        return Path(self._ref.run.storage.local.root)

    @property
    def state(self) -> State:
        """`running` or `queued` while any call is, and then `failed` or `cancelled` if any is, and else `finished`."""
        snapshot, requests = (view := self._ref.view).snapshot, view.requests
        resubmitting = any(isinstance(request, Resubmit) for request in requests)
        states = [state for state, count in snapshot.counts.items() if count]
        states += [State.queued] if resubmitting and not snapshot.outcomes.all_returned else []
        return State.failed if self._ref.never_stored else summary.group_state(states)

    @property
    def calls(self) -> Sequence[Call[T]]:
        """Every call, in the order of the input."""
        return Calls(self._access, functools.partial(Call, self), range(len(self)))

    @property
    def failed(self) -> Sequence[Call[T]]:
        """Every call that has ended without a result, cancelled ones too."""
        return (
            self.calls
            if self._ref.never_stored
            else Calls(self._access, functools.partial(Call, self), array("I", self._ref.snapshot.failed))
        )

    @property
    def jobs(self) -> list[Job]:
        """The jobs that have been submitted so far, those of retries and resubmissions included."""
        run = self._ref.run
        return [Job(RunJob(run, job)) for job in run.snapshot.jobs.values()]

    def done(self) -> bool:
        """Whether every call has ended, with a result or an error. This does not wait."""
        return self._access.is_past(is_done)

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
        with self._access.showing():
            block(self._ref.until_done(seconds(timeout)))
        return self

    async def wait_async(self, timeout: Timeout = None) -> Self:
        """The same as `wait`, without blocking the event loop."""
        async with self._access.showing():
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
        if (whole := self._access.cleanup.undelivered(range(len(self)))) is None:
            whole, deadline = Loaded(), fetching.deadline_in(seconds(timeout))
            with self._access.cleanup.postponed():
                self.wait(timeout)
                if not return_exceptions and (index := self._access.first_failure()) is not None:
                    Call(self, index).result()
                while len(whole.items) < len(self) and (
                    fetched := block(self._access.fetch_from(len(whole.items), deadline))
                ):
                    whole.extend(self._access.results.load(fetched))
        return self._deliver(whole, return_exceptions, wait=True)

    @overload
    async def result_async(self, timeout: Timeout = None, *, return_exceptions: Literal[False] = False) -> list[T]: ...
    @overload
    async def result_async(self, timeout: Timeout = None, *, return_exceptions: bool) -> list[T | BaseException]: ...
    async def result_async(self, timeout: Timeout = None, *, return_exceptions: bool = False) -> list[Any]:
        """The same as `result`, without blocking the event loop."""
        whole, deadline = Loaded(), fetching.deadline_in(seconds(timeout))
        with self._access.cleanup.postponed():
            await self.wait_async(timeout)
            if not return_exceptions and (index := self._access.first_failure()) is not None:
                await Call(self, index)
            while len(whole.items) < len(self) and (
                fetched := await bridge(self._access.fetch_from(len(whole.items), deadline))
            ):
                whole.extend(await asyncio.to_thread(self._access.results.load, fetched))
        return self._deliver(whole, return_exceptions, wait=False)

    def __await__(self) -> Generator[Any, None, list[T]]:
        return self.result_async().__await__()

    def __iter__(self) -> Iterator[T]:
        start = 0
        with self._access.showing(), contextlib.ExitStack() as reading:
            reading.enter_context(self._access.cleanup.postponed())
            while start == 0 or start < len(self):
                loaded = self._access.cleanup.undelivered(range(start, len(self))) or self._access.results.load(
                    block(self._access.fetch_from(start))
                )
                yield from self._hand_out(start, loaded, reading, wait=True)
                if loaded.failures:
                    raise self._cause_of(start + loaded.failures[0]).exception() or loaded.items[loaded.failures[0]]
                start += len(loaded.items) or 1

    async def __aiter__(self) -> AsyncIterator[T]:
        start = 0
        async with self._access.showing(), contextlib.AsyncExitStack() as stack:
            reading = stack.enter_context(contextlib.ExitStack())
            reading.enter_context(self._access.cleanup.postponed())
            while start == 0 or start < len(self):
                loaded = await asyncio.to_thread(
                    self._access.results.load, await bridge(self._access.fetch_from(start))
                )
                for count, item in enumerate(self._hand_out(start, loaded, reading, wait=False), 1):
                    yield item
                    if count % PAUSE_EVERY == 0:
                        await asyncio.sleep(0)
                if loaded.failures:
                    cause = await self._cause_of(start + loaded.failures[0]).exception_async()
                    raise cause or loaded.items[loaded.failures[0]]
                start += len(loaded.items) or 1

    def as_completed(self) -> AsCompleted[Call[T]]:
        """The calls as they end, for `for` and `async for`."""
        return AsCompleted(self._access, functools.partial(Call, self))

    def rows(self) -> list[dict[str, Any]]:
        """A flat dict for each call, ready for `pandas.DataFrame`. This does not wait for the run to end.

        The keys are `index`, `state`, `cached`, each argument's name, `result`, `error`, `elapsed`, `max_rss`, `job`
        and `node`. A result that is a dict also gives keys like `result.loss`, and a report keys like `progress.epoch`.
        """
        ref, table = self._ref, []
        with self._access.cleanup.postponed():
            for calls in rows.pieces_of(snapshot := block(rows.current_snapshot(ref))):
                table += rows.load(ref, self._access.results, snapshot, block(rows.fetch(ref, snapshot, calls)))
        return table

    async def rows_async(self) -> list[dict[str, Any]]:
        """The same as `rows`, without blocking the event loop."""
        ref, table = self._ref, []
        with self._access.cleanup.postponed():
            for calls in rows.pieces_of(snapshot := await bridge(rows.current_snapshot(ref))):
                piece = await bridge(rows.fetch(ref, snapshot, calls))
                table += await asyncio.to_thread(rows.load, ref, self._access.results, snapshot, piece)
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
        `code` must say which to run. Changes also reach what an earlier resubmission has under way.
        In a pipeline, the inputs that those calls lack are resubmitted first.
        """
        layer = normalize(overrides)
        if self._ref.allocation:
            allocation.check(layer)
        resubmission.check_scheduler(self._ref.snapshot, self._access.opened_with)
        self._access.results.keep_alive(earlier_stages.resubmit(self._ref, self._indices(calls), fn, code, layer))
        self._access.progress.mode = layer.get("progress", self._access.progress.mode)
        return self

    def update(self, **options: Unpack[Options]) -> Self:
        """Change Slurm's options, such as `mem`, `time` or `partition`, for every job that has not started.

        Jobs keep their place in the queue where Slurm allows that, and are otherwise submitted again. Later retries
        get the change too. If Slurm refuses it, this raises `SubmitError`, and the run is as it was.
        """
        block(updating.update(self._ref, normalize(options)))
        return self

    async def update_async(self, **options: Unpack[Options]) -> Self:
        """The same as `update`, without blocking the event loop."""
        await bridge(updating.update(self._ref, normalize(options)))
        return self

    def cancel(self) -> None:
        """Cancel every call that has not ended. Stored results stay."""
        self._access.cancel(None)

    def detach(self) -> Self:
        """Let the jobs run on, even if Ctrl-C ends this script or a `with` block is left. So do earlier stages."""
        self._ref.detach()
        return self

    def delete(self) -> None:
        """Remove a run that has ended, with its results and logs."""
        block(deleting.delete(self._ref))

    async def delete_async(self) -> None:
        """The same as `delete`, without blocking the event loop."""
        await bridge(deleting.delete(self._ref))

    def stats(self) -> Report:
        """What the jobs asked for and used. Waits a bounded time for accounting."""
        return _report(block(self._ref.until_accounted()), self._ref)

    async def stats_async(self) -> Report:
        """The same as `stats`, without blocking the event loop."""
        return await asyncio.to_thread(_report, await bridge(self._ref.until_accounted()), self._ref)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._ref.run.detached:
            self.cancel()
            block(self._ref.settle())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._ref.run.detached:
            self.cancel()
            await bridge(self._ref.settle())

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Run cannot be sent to a job. As an argument, or in a partial, it stands for the list of its results; "
            "for the handle itself, pass its id to attach"
        )

    def _target(self) -> Target:
        return Target(self._ref, None)

    def __repr__(self) -> str:
        if self._ref.never_stored:
            return f"<Run {self.id} failed: {printable(str(self._ref.run.error))}>"
        snapshot = self._ref.snapshot
        counts = "".join(f", {count:,} {state}" for state, count in snapshot.counts.items() if count)
        warnings = "".join(f"; warning: {printable(warning)}" for warning in snapshot.warnings())
        preparing = self._ref.view.preparing
        return f"<Run {self.id} {self.state}{counts}{preparing and f', waiting {preparing}'}{warnings}>"

    def _repr_html_(self) -> str:
        from slurmfun._display.notebook import run_table

        return run_table(self._ref, self.state)

    def _hand_out(self, start: int, loaded: Loaded, reading: contextlib.ExitStack, *, wait: bool) -> Iterator[T]:
        """The values up to the first failure. They count as delivered before the last, as a loop may stop there."""
        values = loaded.items[: loaded.failures[0]] if loaded.failures else loaded.items
        yield from values[:-1]
        if start + len(values) == len(self):
            reading.close()
        self._access.cleanup.hand_over(start, values, wait=wait)
        yield from values[-1:]

    def _deliver(self, whole: Loaded, return_exceptions: bool, *, wait: bool) -> list[Any]:
        if not whole.failures:
            self._access.cleanup.hand_over(0, whole.items, wait=wait)
        return whole.items if return_exceptions else whole.values()

    def _cause_of(self, index: int) -> Call[T]:
        return Call(self, self._access.to_blame_for(index))

    def _indices(self, calls: Iterable[Call[T] | int] | Call[T] | None) -> Ranges | None:
        if calls is None:
            return None
        listed = [calls] if isinstance(calls, Call | int) else calls
        return Ranges.of(sorted(map(self._index_of, listed)))

    def _index_of(self, call: Any) -> int:
        index = call.index if isinstance(call, Call) and call.run.id == self.id else call
        if isinstance(index, bool) or not isinstance(index, SupportsIndex) or not 0 <= int(index) < len(self):
            raise OptionError(f"{call!r} is neither a call of run {self.id} nor the index of one")
        return int(index)


class Call(CallMethods[T]):
    """One call of a run. Awaiting it gives its result."""

    __module__ = "slurmfun"
    __slots__ = ("_run",)

    def __init__(self, run: Run[T], index: int) -> None:
        self._run, self._access, self._index = run, access_of(run), index

    @property
    def run(self) -> Run[T]:
        """The run that it belongs to."""
        return self._run

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and (self._index, self._run.id) == (other.index, other.run.id)

    def __hash__(self) -> int:
        return hash((self._run.name, self._index))


def _report(snapshot: Snapshot, ref: RunRef) -> Report:
    from slurmfun._display.report import Report

    return Report(snapshot, ref.run.site.now())
