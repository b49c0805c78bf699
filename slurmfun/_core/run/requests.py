"""What a user can ask of a run. A request becomes events only when its turn comes, from the run's state as it is then.

So it does not matter how old the handle's idea of the run was, or what other processes have done in the meantime.
"""

import abc
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from slurmfun._core.run import decide, warm_workers
from slurmfun._core.run.actions import Plan
from slurmfun._core.run.model import Job, Pool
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
        return decide.cancellations(state.calls.active.values(), self.calls, failure)


@dataclass(kw_only=True, eq=False)
class RunRequest(Request):
    """A request to run calls. Its files are stored first, and it fails if the ledger cannot be written."""

    change: Callable[[Settings], Settings]  # Makes the settings for these calls from those that they would have had.
    files: Files = field(default_factory=dict)
    offsets: dict[str, int] = field(default_factory=dict)  # Where to write, in the files that grow.
    environment: Mapping[str, str] | None = None  # The variables that the jobs inherit. They are never stored.
    link: Callable[[str], Awaitable[list[Event]]] | None = None  # Given the run's path, says what the calls need.
    prerequisites: Prerequisites = NOTHING
    error: BaseException | None = None  # Why it could not be served.

    @abc.abstractmethod
    def give_way_to(self, cancel: Cancel) -> bool:
        """Leave out what a later request cancels. True if nothing is left to run."""


@dataclass(eq=False)
class Resubmit(RunRequest):
    calls: Ranges | None
    resources: Layer
    is_automatic: bool = False  # Whether it goes along with the resubmission of another stage.
    changes_something: bool = (
        False  # Then it also applies to calls that were resubmitted automatically, and still wait.
    )
    too_late_for: int = 0  # Once it has been served, how many of those were already running.

    def events(self, state: RunState) -> list[Event]:
        plan, taken_back = Plan(), self._take_back(state) if self.changes_something else []
        bases: dict[int, int] = {}  # For each of the settings that are changed, the number that the result will have.
        failures = state.calls.outcomes.failures()
        chosen = [(self._chosen(state, Ranges([span.start, span.stop]), end), end.batch) for span, end in failures]
        for calls, id in chosen + [(each.calls, each.batch) for each in taken_back]:
            if calls:
                batch = state.batches[id]
                jobs, base = state.calls.attempts.get(calls.edges[0]), state.settings_to_resubmit(batch)
                has_had_a_try = not batch.request.held
                plan.request(
                    batch,
                    calls,
                    merge(batch.pool.resources, self.resources),
                    settings=bases.setdefault(base, len(state.settings) + len(bases)),
                    attempt=batch.request.attempt
                    + has_had_a_try
                    + (state.jobs[jobs[-1]].status.restarts if jobs else 0),
                    retries=0,
                    continues=0,
                    reason="",
                    is_automatic=self.is_automatic,
                    held=Held.INPUTS if state.needs or state.input_jobs else None,  # The inputs may have moved.
                )
        changed = [self.change(state.settings[base]) for base in bases]
        settings = [*map(events.Configured, changed[:1]), *(events.Added(0, each) for each in changed[1:])]
        return [*taken_back, *settings, *plan.events]

    def give_way_to(self, cancel: Cancel) -> bool:
        if cancel.calls is None or self.calls is not None:
            self.calls = Ranges() if self.calls is None or cancel.calls is None else self.calls - cancel.calls
        return self.calls is not None and not self.calls

    def _take_back(self, state: RunState) -> list[Failed]:
        running = Ranges.of(sorted(index for _, index in filter(None, map(Job.current_call, state.jobs.live.values()))))
        automatic = [batch for batch in state.calls.active.values() if batch.request.is_automatic]
        named = {batch.id: batch.pending if self.calls is None else batch.pending & self.calls for batch in automatic}
        self.too_late_for = sum(len(calls & running) for calls in named.values())
        return [events.Failed(id, calls - running, _CANCELLED) for id, calls in named.items() if calls - running]

    def _chosen(self, state: RunState, failed: Ranges, outcome: Raised | Aborted) -> Ranges:
        return failed if self.calls is None else failed & self.calls


class Revive(Resubmit):
    """Resubmit those of these calls that failed for want of an input, with the calls that were stopped for them."""

    def __init__(self, calls: Ranges, environment: Mapping[str, str] | None = None) -> None:
        super().__init__(calls, {}, change=lambda settings: settings, environment=environment, is_automatic=True)

    def _chosen(self, state: RunState, failed: Ranges, outcome: Raised | Aborted) -> Ranges:
        assert self.calls is not None
        if isinstance(outcome, Aborted) and (index := outcome.failure.because) is not None:
            return failed if index in self.calls and _lacks_input(state.calls.outcomes[index]) else Ranges()
        return failed & self.calls if _lacks_input(outcome) else Ranges()


def _lacks_input(outcome: Outcome | None) -> bool:
    if isinstance(outcome, Raised):
        return outcome.lacked_input
    return isinstance(outcome, Aborted) and outcome.failure.cause is Cause.DEPENDENCY


@dataclass(eq=False)
class AddCalls(RunRequest):
    calls: range
    resources: Resources
    cancelled: Ranges = field(default_factory=Ranges)  # Those whose futures were cancelled before they were sent.
    has_new_environment: bool = False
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
        same_pools = not self.has_new_environment and settings._replace(program=latest.program) == latest
        same_pools &= settings.program.modules == latest.program.modules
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
            slices = cut_slices(wanted, settings.policy, can_be_given_back=True) if settings.policy.workers else []
            entry.append(events.Opened(batch, wanted, slices))
        return entry


def _takes_new_calls(pool: Pool, state: RunState) -> bool:
    """If its workers cannot start, the calls that it has must fail, and new ones must not put that off for ever."""
    is_failing = pool.irreplaceable and not any(job.has_run_a_call() for job in pool.live.values())
    return not is_failing and (pool.inbox is None or state.open_pools[-1:] == [pool] or not pool.policy.workers)


@dataclass(eq=False)
class PassOn(Request):
    """Give up the workers that are waiting for calls, so that the executor's next run can adopt them."""

    jobs: list[Job] = field(default_factory=list)  # Once it has been served, those that it has given up.

    def events(self, state: RunState) -> list[Event]:
        live = state.open_pools[-1].live.values() if state.open_pools else ()
        self.jobs = list(filter(warm_workers.takes_calls, live))
        return [events.PassedOn([job.number for job in self.jobs])] if self.jobs else []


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


def next_request(requests: list[Request]) -> tuple[Request, int]:
    """The next request, and how many it stands for. Calls that are cancelled one by one share an entry and scancel."""
    calls, count, spares_workers = Ranges(), 0, isinstance(requests[0], Cancel) and requests[0].spares_workers
    for request in requests:
        if not isinstance(request, Cancel) or request.calls is None or request.spares_workers != spares_workers:
            break
        calls |= request.calls
        count += 1
    return (Cancel(calls, spares_workers), count) if count else (requests[0], 1)
