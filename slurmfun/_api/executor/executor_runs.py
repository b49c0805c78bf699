"""The runs that an executor has, one after another: which takes new calls, and when the others are deleted."""

import contextlib
import time
from collections.abc import Callable

from slurmfun._api.destination import Destination
from slurmfun._api.executor.executor_run import ExecutorRun, Predecessor, UnsentCall
from slurmfun._core.run.requests import Close
from slurmfun._format.settings import idle_seconds
from slurmfun._loop import block, in_background
from slurmfun._options import Layer
from slurmfun._workspace.hand_over import take_over

_FAILED_RUNS_KEPT = 3  # With warm workers. A service's requests fail now and then, and its disk must not fill up.


class ExecutorRuns:
    def __init__(self, destination: Destination, options: Layer, wake: Callable[[], None]) -> None:
        self.open: list[ExecutorRun] = []  # Only the last can take more calls. The others are being finished.
        self.is_warm = "workers" in options
        self.inherited: Predecessor | None = None  # What an earlier process has left, until a new run follows it.
        self._destination = destination
        self._options = options
        self._wake = wake
        self._idle = idle_seconds(options.get("idle"), is_executor=True) if self.is_warm else 0
        self._busy_at = 0.0
        self._closing: list[ExecutorRun] = []
        self._failed: list[ExecutorRun] = []
        self._to_delete: list[ExecutorRun] = []

    def take_over(self) -> None:
        catalog = self._destination.catalog(self._options, to_run=True)
        self.inherited = in_background(take_over(catalog, self._options["name"].strip()))

    @property
    def has_futures(self) -> bool:
        return any(run.futures for run in self.open.copy())

    @property
    def are_workers_waiting(self) -> bool:
        return bool(self.open) and time.monotonic() < self._busy_at + self._idle

    @property
    def can_send(self) -> bool:
        """Calls gather while the group before them is being stored."""
        latest = self.open[-1] if self.open else None
        # `max_running` limits a single run, so the next one must wait for it.
        must_end = latest and "max_running" in self._options and latest.futures and not latest.takes_more
        return not (must_end or (latest and latest.is_storing))

    def send(self, calls: list[UnsentCall]) -> None:
        while calls:
            if not (self.open and (self.open[-1].takes_more or self._is_held_open(self.open[-1]))):
                self.open.append(self._new_run(calls[0].name))
            room = self.open[-1].room
            self.open[-1].send(calls[:room])
            if self.open[-1].has_started:
                self.inherited = None
            calls, self._busy_at = calls[room:], time.monotonic()

    def _is_held_open(self, run: ExecutorRun) -> bool:
        return "max_running" in self._options and bool(run.futures) and run.room > 0 and not run.is_broken

    def _new_run(self, name: str) -> ExecutorRun:
        predecessor, modules = self.inherited, None
        if self.is_warm and self.open and (latest := self.open[-1]).has_started:
            predecessor = Predecessor()
            predecessor.set_result(latest.growing.ref)
            name, modules = latest.name, latest.growing.modules
        name = self._options.get("name", name)
        return ExecutorRun(self._destination, self._options, name, self._wake, predecessor, modules)

    def deliver(self) -> None:
        for run in self.open.copy():
            if run.futures:
                run.deliver()
                self._busy_at = time.monotonic()

    def finish(self, *, expects_calls: bool, is_shut_down: bool, may_wait: bool) -> None:
        """Close the runs that have had their last call. One that is not kept goes when the executor falls idle."""
        is_idle = not expects_calls and not (may_wait and self.are_workers_waiting)
        is_over = is_idle and (is_shut_down or not self._options["keep"])
        for run, following in zip(self.open.copy(), [*self.open[1:], None], strict=False):
            has_no_more = not following.is_adopting if following else is_over or run.is_broken
            if has_no_more and not run.futures and not run.is_storing:
                self.open.remove(run)
                run.close()
                self._closing = [*self._closing[-1:], run]
                if not self._options["keep"]:
                    self._drop(run)

    def delete_finished(self) -> None:
        self._to_delete = [run for run in self._to_delete if not run.delete_soon()]

    def _drop(self, run: ExecutorRun) -> None:
        if not run.has_failures:
            self._to_delete.append(run)
        elif self.is_warm:  # Its logs may help.
            self._failed.append(run)
            self._to_delete += self._failed[:-_FAILED_RUNS_KEPT]
            del self._failed[:-_FAILED_RUNS_KEPT]

    def take_leftovers(self) -> Callable[[], None]:
        """Gives a function that waits until the runs which have been finished so far are closed or deleted."""
        closing, to_delete, self._closing, self._to_delete = self._closing, self._to_delete, [], []

        def wait() -> None:
            for run in closing:
                run.wait_until_settled()
            for run in reversed(to_delete):
                run.wait_until_deleted()

        return wait

    def close_inherited(self) -> None:
        """No new run has adopted its workers, so they leave."""
        inherited, self.inherited = self.inherited, None
        with contextlib.suppress(Exception):
            if inherited and (ref := inherited.result()):
                ref.ask(Close())
                block(ref.settle())
