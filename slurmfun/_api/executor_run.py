"""One run of an executor, with the futures of its calls."""

import contextlib
from typing import Any, NamedTuple, Self

from slurmfun._api import stages
from slurmfun._api.call import Call
from slurmfun._api.completion import Endings
from slurmfun._api.destination import Destination
from slurmfun._api.future import CallFuture
from slurmfun._api.run import Run
from slurmfun._errors import RunNotFoundError, WaitTimeoutError
from slurmfun._loop import block
from slurmfun._options import Layer
from slurmfun._program import capture
from slurmfun._program.executor_payloads import Payload
from slurmfun._runs.growth import GrowingRun

# An executor that is never idle moves on to a new run after this many groups, so that the old one can be deleted.
_GROUPS_IF_NOT_KEPT = 100


class Submitted(NamedTuple):
    future: CallFuture[Any]
    payload: Payload
    name: str


class ExecutorRun:
    def __init__(self, destination: Destination, options: Layer, name: str) -> None:
        self.futures: dict[int, CallFuture[Any]] = {}  # Those of the calls that have not been delivered.
        self._destination = destination
        self._options = options
        self._growing = GrowingRun(options.get("name", name), options)
        self._run: Run[Any] | None = None
        self._groups = 0
        self._display = contextlib.ExitStack()
        self._is_broken = False
        self._is_kept = options["keep"]

    @property
    def room(self) -> int:
        return (capture.MAX_CALLS if "workers" in self._options else capture.MAX_JOBS) - self._growing.size

    @property
    def takes_more(self) -> bool:
        return not self._is_broken and self.room > 0 and (self._options["keep"] or self._groups < _GROUPS_IF_NOT_KEPT)

    def expect(self, group: list[Submitted]) -> None:
        self.futures.update(enumerate((submitted.future for submitted in group), self._growing.size))

    def send(self, group: list[Submitted]) -> list[Submitted]:
        """Add calls to the run, and wait until they are stored. Gives them back if they need another run."""
        first, had_calls = self._growing.size, self._run is not None
        try:
            catalog = self._destination.catalog(self._options, to_run=True)
            self._growing.add(
                catalog, [submitted.payload for submitted in group], stages.after(catalog.site, self._options)
            )
            if self._run is None:
                self._run = Run(self._growing.ref, self._options, classes=self._growing.definitions)
                self._endings = Endings(self._growing.ref)
            block(self._growing.ref.until(lambda snapshot: snapshot.size >= self._growing.size))
        except BaseException as error:  # Whatever it is, no future may be left waiting.
            self._is_broken = True
            futures = [self.futures.pop(index) for index in range(first, first + len(group))]
            if had_calls and isinstance(error, RunNotFoundError):  # It was deleted while the executor was idle.
                return group
            for future in futures:
                future.fail(error)
            return []
        self._groups += 1
        if len(self.futures) == len(group):
            self._display.enter_context(self._run._showing())
        for index, submitted in enumerate(group, first):
            submitted.future.follow(Call(self._run, index))
        return []

    def deliver(self, timeout: float) -> None:
        """Wait at most this long for calls to end, and give their futures their outcomes."""
        assert self._run
        try:
            with contextlib.suppress(WaitTimeoutError):
                block(self._endings.wait(timeout))
            for index in self._endings.take():
                if future := self.futures.get(index):
                    future.collect(Call(self._run, index))
                    self._is_kept |= not future.cancelled() and future.exception() is not None  # Its log may help.
                    del self.futures[index]
        except BaseException as error:
            self._is_broken = self._is_kept = True
            while self.futures:
                self.futures.popitem()[1].fail(error)
        if not self.futures:
            self._display.close()

    def finish(self) -> Self:
        """Close the run and, unless it is kept, delete it. That goes on in the background."""
        if self._run and not (ref := self._growing.ref).is_gone:
            self._growing.close()
            if not self._is_kept:
                ref.discard_in_background()
        return self

    def is_tidy(self) -> bool:
        return (
            self._run is None or self._growing.ref.is_gone or (self._is_kept and self._growing.ref.supervisor.settled)
        )

    def wait_until_tidy(self) -> None:
        if not self.is_tidy():
            block(self._growing.ref.settle() if self._is_kept else self._growing.ref.discard())
