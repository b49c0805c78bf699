"""All that a supervisor shows of its run at one moment. It never changes, so any thread may read it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from slurmfun._core.run.phases import FINAL, FOLLOWING, Phase
from slurmfun._core.run.requests import Cancel, Close, Request
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._format.layout import Layout
from slurmfun._format.ranges import Ranges
from slurmfun._format.reports import Values

REPORTS_SHOWN = 4  # The progress display has those of this many calls.

Variables = Mapping[str, str] | None  # Those that jobs inherit. None stands for those of a login on the cluster.


def variables_for(settings: int, variables: Mapping[int, Variables]) -> Variables:
    """Those of the jobs that have the settings with this number."""
    return variables[max(first for first in variables if first <= settings)]


@dataclass(frozen=True, eq=False, slots=True)
class RunView:
    root: str  # The path of the run directory, on the cluster.
    snapshot: Snapshot
    variables: Mapping[int, Variables]  # By the number of the first settings that they are for.
    phase: Phase = Phase.IDLE
    requests: tuple[Request, ...] = ()  # Those that have yet to be served.
    error: BaseException | None = None  # Why it has stopped following the run.
    entries: int = 0  # How many entries of the ledger the snapshot has.
    unsent: int = 0  # How many calls would not run if the driver left now.
    outdated: int = 0  # How many waiting jobs have yet to get the latest update.
    reports: Mapping[int, bytes] = field(default_factory=dict)  # Each call's latest, as JSON.
    names: Mapping[int, str] = field(default_factory=dict)  # Those of the calls that a display shows.
    preparing: str = ""  # The environment or the files that it waits for, in words.
    cache_source: str = ""  # The earlier runs whose results its held calls wait for, in words.
    is_ahead: bool = False  # Whether the snapshot has verdicts that are not in the ledger.
    is_limited: bool = False  # Whether the run has met a submit limit.
    is_driven_elsewhere: bool = False  # Whether another process had the lease, when that was last looked at.
    has_caught_up: bool = False  # Whether a whole tick has passed since anything last asked for one.
    is_sending: bool = False  # Whether a command for the scheduler is under way.
    expects_calls: bool = False  # Whether an executor in this process may add to the run.
    rested_at: int | None = None  # How long the ledger was when an executor's run last had nothing to do.
    folds_after_jobs: bool = False  # Whether the run will be folded as soon as its last jobs have left.
    is_folding: bool = False

    @property
    def id(self) -> str:
        return self.snapshot.id

    @property
    def following(self) -> bool:
        return self.phase in FOLLOWING

    @property
    def is_driven(self) -> bool:
        return self.following or self.is_driven_elsewhere

    @property
    def is_gone(self) -> bool:
        """Whether the run has been deleted, or was never stored."""
        return self.phase in FINAL

    @property
    def settled(self) -> bool:
        """Whether all that can be sent to the scheduler for now has been sent."""
        if self.requests or self.phase is Phase.CREATING:
            return False
        return not self.following or (self.has_caught_up and not self.is_sending)

    @property
    def resting(self) -> bool:
        """Whether the run is followed only because an executor might add to it. Then nobody need wait for it."""
        return self.rested_at == self.entries and all(isinstance(each, Close) for each in self.requests)

    @property
    def cancelling(self) -> Ranges:
        """The calls that the requests in the queue will cancel."""
        calls = Ranges()
        for request in self.requests:
            if isinstance(request, Cancel):
                calls |= Ranges([0, self.snapshot.size]) if request.calls is None else request.calls
        return calls

    @property
    def cancels_all(self) -> bool:
        """Whether a request in the queue names no calls, and so also stops the workers."""
        return any(isinstance(each, Cancel) and each.calls is None for each in self.requests)

    @property
    def is_being_cancelled(self) -> bool:
        """Whether the requests in the queue will cancel the whole run."""
        return self.cancels_all or 0 < self.snapshot.size == len(self.cancelling.within(0, self.snapshot.size))

    @property
    def requests_change_nothing(self) -> bool:
        """Closing or cancelling an ended run changes no outcome, unless another process has resubmitted some of it."""
        are_endings = all(isinstance(each, Cancel | Close) for each in self.requests)
        return bool(self.requests) and are_endings and self.snapshot.done

    @property
    def latest_variables(self) -> Variables:
        return self.variables[max(self.variables)]

    @property
    def input_roots(self) -> dict[str, str]:
        """The path of each run that this one needs, by the name that its calls use."""
        layout = Layout(self.root)
        return {name: layout.of_run(place) for name, place in self.snapshot.input_runs.items()}

    def report_of(self, index: int) -> Values:
        values: Values = json.loads(self.reports[index]) if index in self.reports else {}
        return values

    def latest_reports(self, count: int, *, running_only: bool) -> dict[int, Values]:
        """Those of at most so many calls: first of the running ones, and then of those that were last to report."""
        if not self.reports:
            return {}
        indices = sorted(index for index in self.snapshot.running if index in self.reports)[:count]
        if not running_only:
            indices += sorted(index for index in list(self.reports)[-count:] if index not in indices)
        return {index: self.report_of(index) for index in indices[:count]}
