"""What can be asked of a run. A request becomes events only when its turn comes, from the run's state as it is then.

So it does not matter how old the asker's view of the run was, or what other processes have done in the meantime.
"""

import abc
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from slurmfun._core.run import decide, warm_workers
from slurmfun._core.run.actions import Plan
from slurmfun._core.run.model import Batch, Pool
from slurmfun._core.run.outcomes import Aborted, Outcome, Raised, Returned
from slurmfun._core.run.shared_workers import FUTURE_CANCELLED, cut_slices
from slurmfun._core.run.state import RunState
from slurmfun._errors import RunNotFoundError
from slurmfun._format import events
from slurmfun._format.events import Cause, Event, Failed, Failure, Held
from slurmfun._format.layout import Files
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Settings
from slurmfun._options import Layer, Resources, merge
from slurmfun._provision.prerequisites import NOTHING, Prerequisites

_CANCELLED = Failure(Cause.CANCELLED, "the call was cancelled")


class Request(abc.ABC):
    @abc.abstractmethod
    def events(self, state: RunState) -> list[Event]: ...


@dataclass
class Cancel(Request):
    calls: Ranges | None = None  # None means all of them.
    spares_workers: bool = False  # Whether a warm worker that has already begun one of them may finish it.

    def events(self, state: RunState) -> list[Event]:
        failure = FUTURE_CANCELLED if self.spares_workers else _CANCELLED
        return [*decide.cancellations(state.calls.active.values(), self.calls, failure), *self._keep_failed(state)]

    def _keep_failed(self, state: RunState) -> list[Event]:
        """Calls that have failed for want of an input keep their errors, but no longer wait for it to come back."""
        failed: dict[int, Ranges] = {}
        for span, outcome in state.calls.outcomes.failures() if state.needs else ():
            if _can_be_revived(state, outcome):
                failed.setdefault(outcome.batch, Ranges()).add(span.start, span.stop)
        new = {batch: _among(calls, self.calls) - state.calls.stay_failed for batch, calls in failed.items()}
        return [Failed(batch, calls, _CANCELLED) for batch, calls in new.items() if calls]


def _among(calls: Ranges, chosen: Ranges | None) -> Ranges:
    return calls if chosen is None else calls & chosen


@dataclass(kw_only=True, eq=False)
class RunRequest(Request):
    """A request to run calls. Its files are stored first, and it fails if the ledger cannot be written."""

    change: Callable[[Settings], Settings]  # Makes the settings for these calls from those that they would have had.
    files: Files = field(default_factory=dict)
    offsets: dict[str, int] = field(default_factory=dict)  # Where to write, in the files that grow.
    variables: Mapping[str, str] | None = None  # Those that the jobs inherit. They are never stored.
    link: Callable[[str], Awaitable[list[Event]]] | None = None  # Given the run's path, says what the calls need.
    links: list[Event] = field(default_factory=list)  # What that has given, until it is stored.
    prerequisites: Prerequisites = NOTHING
    error: BaseException | None = None  # Why it could not be served.

    @abc.abstractmethod
    def give_way_to(self, cancel: Cancel) -> bool:
        """Leave out what a later request cancels. True if nothing is left to run."""


@dataclass(eq=False)
class Resubmit(RunRequest):
    """Run failed calls again. The changes also reach those that an earlier resubmission has under way."""

    calls: Ranges | None
    resources: Layer
    has_changes: bool = False

    def events(self, state: RunState) -> list[Event]:
        plan, taken_back = Plan(), self._take_back(state) if self.has_changes else []
        changed: dict[int, Settings] = {}  # By the number of the settings that they are made from.
        numbers: dict[int, int] = {}  # The number that each of those will have.
        failures = state.calls.outcomes.failures()
        chosen = [(self._chosen(state, Ranges([span.start, span.stop]), end), end.batch) for span, end in failures]
        for calls, id in chosen + [(each.calls, each.batch) for each in taken_back]:
            if calls:
                batch = state.batches[id]
                base = state.settings_to_resubmit(batch)
                if base not in changed:
                    changed[base] = self.change(state.settings[base])
                plan.request(
                    batch,
                    calls,
                    merge(batch.pool.resources, self.resources),
                    settings=numbers.setdefault(base, len(state.settings) + len(numbers)),
                    attempt=_next_attempt(state, batch, calls.edges[0]),
                    retries=0,
                    continues=0,
                    limits={},
                    exceeded={},
                    reason="",
                    held=_held_again(state, batch, changed[base]),
                    replaces_code=_code_of(changed[base]) != _code_of(batch.pool.settings),
                )
        new = list(changed.values())
        settings = [*map(events.Configured, new[:1]), *(events.Added(0, each) for each in new[1:])]
        return [*taken_back, *settings, *plan.events]

    def give_way_to(self, cancel: Cancel) -> bool:
        if cancel.calls is None or self.calls is not None:
            self.calls = Ranges() if self.calls is None or cancel.calls is None else self.calls - cancel.calls
        return self.calls is not None and not self.calls

    def _take_back(self, state: RunState) -> list[Failed]:
        """Other code replaces even a call that is running. Other resources are not worth what that has done."""
        jobs = (job for job in state.jobs.live.values() if not job.status.over)
        running = Ranges.of(sorted(index for job in jobs for index in job.current_calls()))
        taken_back = []
        for batch in state.calls.active.values():
            calls = _among((batch.pending | batch.to_retry) & state.calls.resubmitted, self.calls)
            old, new = batch.pool, self.change(state.settings[state.settings_to_resubmit(batch)])
            if _code_of(new) == _code_of(old.settings):
                asks_for_other = new.policy != old.policy or merge(old.resources, self.resources) != old.resources
                calls = calls - running if asks_for_other else Ranges()
            taken_back += [Failed(batch.id, calls, _CANCELLED)] if calls else []
        return taken_back

    def _chosen(self, state: RunState, failed: Ranges, outcome: Raised | Aborted) -> Ranges:
        return _among(failed, self.calls)


def _held_again(state: RunState, batch: Batch, settings: Settings) -> Held | None:
    """The inputs may have moved. And a call that has failed while it waited for the cache may still be found there."""
    if state.needs or state.input_jobs:
        return Held.INPUTS
    return Held.CACHE if batch.request.held is Held.CACHE and settings.policy.cache else None


def _code_of(settings: Settings) -> object:
    """All of the settings that a result depends on, without the folders in which that is stored."""
    function, modules = settings.program
    return function.digest or function.folder, modules.sources, settings.environment


def _next_attempt(state: RunState, batch: Batch, call: int) -> int:
    jobs = state.calls.attempts.get(call)
    restarts = state.jobs[jobs[-1]].status.restarts if jobs else 0
    return batch.request.attempt + restarts + (0 if batch.request.held else 1)


class Revive(Resubmit):
    """Resubmit those of these calls that failed for want of an input, with the calls that were stopped for them."""

    def __init__(self, calls: Ranges, variables: Mapping[str, str] | None = None) -> None:
        super().__init__(calls, {}, change=lambda settings: settings, variables=variables)

    def _chosen(self, state: RunState, failed: Ranges, outcome: Raised | Aborted) -> Ranges:
        assert self.calls is not None
        if not _can_be_revived(state, outcome):
            return Ranges()
        if isinstance(outcome, Aborted) and outcome.failure.because is not None:
            return failed - state.calls.stay_failed if outcome.failure.because in self.calls else Ranges()
        return (failed & self.calls) - state.calls.stay_failed


def _can_be_revived(state: RunState, outcome: Outcome | None) -> bool:
    """Whether a call has lacked an input, or was stopped because another one has."""
    if isinstance(outcome, Aborted) and outcome.failure.because is not None:
        outcome = state.calls.outcomes[outcome.failure.because]
    if isinstance(outcome, Raised):
        return outcome.lacked_input
    return isinstance(outcome, Aborted) and outcome.failure.cause is Cause.DEPENDENCY


class Move(NamedTuple):
    batch: int
    calls: Ranges
    changes: dict[str, Any]  # How their new batch differs from this one, besides that it is not held.


@dataclass
class Release(Request):
    """Move held calls to new batches, if they are still where they were seen."""

    moves: list[Move]

    def events(self, state: RunState) -> list[Event]:
        plan = Plan()
        for batch, calls, changes in self.moves:
            if pending := _still_in(state, batch, calls):
                plan.request(state.batches[batch], pending, **changes)
        return plan.events


@dataclass
class Fail(Request):
    """End held calls, if they are still where they were seen."""

    endings: list[Failed]

    def events(self, state: RunState) -> list[Event]:
        endings = (replace(each, calls=_still_in(state, each.batch, each.calls)) for each in self.endings)
        return [each for each in endings if each.calls]


def _still_in(state: RunState, batch: int, calls: Ranges) -> Ranges:
    return state.batches[batch].pending & calls if batch in state.calls.active else Ranges()


@dataclass
class Store(Request):
    """Store a fact that holds whatever the state of the run is, such as that some files have been copied into it."""

    event: Event

    def events(self, state: RunState) -> list[Event]:
        return [self.event]


@dataclass(eq=False)
class AddCalls(RunRequest):
    calls: range
    resources: Resources
    cancelled: Ranges = field(default_factory=Ranges)  # Those whose futures were cancelled before they were sent.
    has_new_variables: bool = False
    have_needs: bool = False

    def give_way_to(self, cancel: Cancel) -> bool:
        calls = Ranges([self.calls.start, self.calls.stop])
        self.cancelled |= calls if cancel.calls is None else calls & cancel.calls
        return len(self.cancelled) == len(self.calls)

    def events(self, state: RunState) -> list[Event]:
        if state.calls.outcomes.size > self.calls.start:
            return []  # The entry has been written, although the link dropped before we heard so.
        if state.closed or state.calls.outcomes.size < self.calls.start:
            raise RunNotFoundError(f"run {state.manifest['id']} takes no more calls")
        latest = state.settings[-1]
        settings = self.change(latest)
        # Calls bring their own functions and classes, so new ones need no new workers.
        same_pools = not self.has_new_variables and settings._replace(program=latest.program) == latest
        same_pools &= settings.program.modules == latest.program.modules
        same_pools &= settings.environment.inherited == latest.environment.inherited
        changed = not same_pools or settings != latest
        pool = state.pool_for(len(state.settings) - 1, self.resources) if same_pools else None
        calls, batch = Ranges([self.calls.start, self.calls.stop]), len(state.batches)
        request = events.Requested(
            calls,
            len(state.settings) - (not changed),
            self.resources,
            new_pool=pool is not None and not _takes_new_calls(pool, state),
            held=Held.INPUTS if self.have_needs else None,
        )
        entry = [events.Added(len(self.calls), settings if changed else None, same_pools), request]
        entry += [events.Failed(batch, self.cancelled, _CANCELLED)] if self.cancelled else []
        if (wanted := calls - self.cancelled) and not self.have_needs:  # Otherwise this would take an entry of its own.
            slices = []
            if settings.policy.workers:
                slices = cut_slices(wanted, settings.policy, self.resources, can_be_given_back=True)
            entry.append(events.Opened(batch, wanted, slices))
        return entry


def _takes_new_calls(pool: Pool, state: RunState) -> bool:
    """If its workers cannot start, the calls that it has must fail, and new ones must not put that off for ever."""
    is_failing = pool.irreplaceable and not any(job.has_run_a_call() for job in pool.live.values())
    return not is_failing and (pool.inbox is None or state.open_pools[-1:] == [pool] or not pool.policy.workers)


class PassOn(Request):
    """Give up the workers that are waiting for calls, so that the executor's next run can adopt them."""

    def events(self, state: RunState) -> list[Event]:
        live = state.open_pools[-1].live.values() if state.open_pools else ()
        jobs = [job.number for job in live if warm_workers.takes_calls(job)]
        return [events.PassedOn(jobs)] if jobs else []


@dataclass(eq=False)
class Adopt(Request):
    arrays: list[warm_workers.Workers]

    def events(self, state: RunState) -> list[Event]:
        adopted = {each.adopted_script for each in state.submissions}
        return warm_workers.adoption(state, [each for each in self.arrays if each.script not in adopted])


class Close(Request):
    def events(self, state: RunState) -> list[Event]:
        return [] if state.closed else [events.Closed()]


@dataclass
class ReportLost(Request):
    """These results have not been where they should be for `fs_timeout`."""

    calls: Ranges
    outcome: Returned
    message: str

    def events(self, state: RunState) -> list[Event]:
        lost, path = Ranges(), self.outcome.locations[0].path
        for span, outcome in state.calls.outcomes.among(self.calls):
            if isinstance(outcome, Returned) and outcome.locations[0].path == path:
                lost.add(span.start, span.stop)
        return [events.Lost(lost, Failure(Cause.CRASH, self.message, self.outcome.job), path)] if lost else []


def next_request(requests: Sequence[Request]) -> tuple[Request, int]:
    """The next request, and how many it stands for. Calls that are cancelled one by one share an entry and scancel."""
    calls, count, spares_workers = Ranges(), 0, isinstance(requests[0], Cancel) and requests[0].spares_workers
    for request in requests:
        if not isinstance(request, Cancel) or request.calls is None or request.spares_workers != spares_workers:
            break
        calls |= request.calls
        count += 1
    return (Cancel(calls, spares_workers), count) if count else (requests[0], 1)
