"""What a Run and all of its Calls share. The handles themselves show users only the names in the manual."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from slurmfun._api.cleanup import Cleanup
from slurmfun._api.results import Results
from slurmfun._core.run.outcomes import Aborted
from slurmfun._core.run.requests import Cancel
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._display.progress import RunProgress
from slurmfun._display.screen import ShowProgress
from slurmfun._errors import ConnectError, RunNotFoundError, SlurmfunError
from slurmfun._format.ranges import Ranges
from slurmfun._loop import block
from slurmfun._options import Layer
from slurmfun._program.inputs import Handle, Input
from slurmfun._run.results import fetching
from slurmfun._run.results.fetching import Fetched
from slurmfun._workspace.reference import Condition, RunRef
from slurmfun._workspace.stages import earlier_stages

_NEAREST_CAUSES = 4  # Of a longer chain of stages, only these and the first failure are an error's causes.


def is_done(snapshot: Snapshot) -> bool:
    return snapshot.done


def access_of(handle: Any) -> "RunAccess":
    """That of a Run or a Call."""
    access: RunAccess = handle._access  # noqa: SLF001 - This is the one way in.
    return access


class RunAccess:
    def __init__(
        self,
        ref: RunRef,
        options: Layer,
        new_handle: Callable[["RunAccess"], Any],
        *,
        classes: object = None,
        keep: bool = True,
        opened_with: str | None = None,
        inputs: Mapping[str, Handle] | None = None,
    ) -> None:
        """`new_handle` makes a Run. `inputs` are the handles of earlier stages that the user has passed."""
        self.ref = ref
        self.opened_with = opened_with  # The scheduler of the Cluster that opened it, which may not be the run's.
        self.results = Results(ref, classes, self._input_handle, self._error_of_input)
        self.progress = RunProgress(ref, options.get("progress"))
        self.cleanup = Cleanup(ref, keep=keep)
        self._options = options
        self._new_handle = new_handle
        self._inputs: dict[str, Any] = {name: getattr(each, "run", each) for name, each in (inputs or {}).items()}
        ref.run.notices.set_quiet(options.get("progress") is False)

    def cancel(self, calls: Ranges | None, *, spares_workers: bool = False) -> None:
        """Even if all seem to have ended, another process may have resubmitted some, or left before its scancel."""
        if not self.ref.snapshot.final and not self.ref.view.is_gone:
            self.ref.ask(Cancel(calls, spares_workers))

    def is_past(self, condition: Condition) -> bool:
        """Whether a wait for this would end at once."""
        return self.ref.view.is_gone or self.ref.holds(condition)

    def showing(self, until: Condition = is_done) -> ShowProgress:
        return ShowProgress(None if self.is_past(until) else self.progress)

    async def fetch_from(self, start: int, deadline: float | None = None) -> list[Fetched]:
        """The outcomes of the next few calls, once the first of them has ended."""
        fetched: list[Fetched] = []
        if start == 0:
            await self.ref.catch_up()
        while not fetched:  # A resubmission may take the call up again between the wait and the fetch.
            snapshot = await self.ref.until(lambda snapshot: start >= snapshot.size or snapshot.outcomes[start])
            if start >= snapshot.size:
                break
            if snapshot.done and not snapshot.outcomes.all_returned:
                await self.ref.settle()
            fetched = await fetching.outcomes(self.ref.run, range(start, snapshot.size), deadline)
        return fetched

    def first_failure(self) -> int | None:
        failed = self.ref.snapshot.failed
        return self.to_blame_for(failed.edges[0]) if failed else None

    def to_blame_for(self, index: int) -> int:
        """A call that stop_on_error has cancelled stands for the failure that caused it."""
        snapshot = self.ref.snapshot
        because = outcome.failure.because if isinstance(outcome := snapshot.outcomes[index], Aborted) else None
        return because if because is not None and because in snapshot.failed else index

    def input_run(self, name: str) -> Any:
        """The Run of an earlier stage, or None if it has been deleted or cannot be reached."""
        if name not in self._inputs:
            with contextlib.suppress(ConnectError):
                opened = block(earlier_stages.open_inputs(self.ref.workspace, self.ref.run))
                for each in opened.keys() - self._inputs.keys():
                    ref = RunRef(self.ref.workspace, opened[each], self.ref.allocation)
                    access = RunAccess(ref, self._options, self._new_handle, opened_with=self.opened_with)
                    self._inputs[each] = self._new_handle(access)
        return self._inputs.get(name)

    def input_result(self, name: str, call: int | None) -> Any:
        if isinstance(handle := self._input_handle(name, call), Input):
            raise RunNotFoundError(f"run {handle.run}, which this call needs, has been deleted or cannot be reached")
        return handle.result()

    def _input_handle(self, name: str, call: int | None) -> Any:
        if (run := self.input_run(name)) is None or (call or 0) >= max(1, len(run)):
            return Input(self.ref.snapshot.id_of_input(name), call)
        return run if call is None else run.calls[call]

    def _error_of_input(self, name: str, index: int) -> BaseException | None:
        """The error of an earlier stage's call, with those of the inputs that it has lacked as its causes."""
        chain, cause = self._failed_inputs(name, index), None
        for access, its_index in reversed(chain[:_NEAREST_CAUSES] + chain[_NEAREST_CAUSES:][-1:]):
            with contextlib.suppress(SlurmfunError):  # It may have been resubmitted or deleted since.
                call, deadline = range(its_index, its_index + 1), fetching.deadline_in(1)
                for item in block(fetching.outcomes(access.ref.run, call, deadline)):
                    cause = access.results.load_error(item, lambda *_, cause=cause: cause)
        return cause

    def _failed_inputs(self, name: str, index: int | None) -> list[tuple["RunAccess", int]]:
        """This call of an earlier stage, the input that it has lacked, and so on. A chain may have thousands."""
        chain: dict[tuple[RunAccess, int], None] = {}
        access = self
        while index is not None and (run := access.input_run(name)):
            access = access_of(run)
            if index not in access.ref.snapshot.failed or (access, index) in chain:
                break
            chain[access, index] = None
            outcome = access.ref.snapshot.outcomes[index]
            need = outcome.failure.need if isinstance(outcome, Aborted) else None
            name, index = (need.run, need.call_for(index)) if need else ("", None)
        return list(chain)
