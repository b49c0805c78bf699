"""What `decide` can ask a driver to do."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from slurmfun._core.run.limits import Question
from slurmfun._core.run.model import Batch, Change, Pool, Submission, TrackedJob
from slurmfun._format.events import Event, Requested
from slurmfun._format.ranges import Ranges
from slurmfun._options import Resources


class AppendEntry(NamedTuple):
    """Add these events to the ledger, and then decide again."""

    events: list[Event]


class ReadLogs(NamedTuple):
    """Read the ends of these jobs' logs, which may say why they died."""

    jobs: list[TrackedJob]


class Slices(NamedTuple):
    batch: Batch
    firsts: list[int]
    unclaimed_too: bool  # Whether to take those that no job has claimed yet, or to leave them for a worker.


class FenceSlices(NamedTuple):
    """Claim slices for the driver, so that no job can start or resume them."""

    slices: list[Slices]
    dead: dict[str, int]  # For each job, the last of its starts that can write no more.
    because_of: Sequence[TrackedJob] = ()


class WriteBatches(NamedTuple):
    """Write the files that tell jobs which calls these batches have and which to skip, and then these inboxes."""

    batches: list[Batch]
    pools: list[Pool]


class Submit(NamedTuple):
    """Run sbatch or, if another driver may have done so, find out what became of that."""

    submission: Submission
    bad_nodes: tuple[str, ...] = ()


class ExcludeNodes(NamedTuple):
    """Keep the jobs of an array that are still waiting from these nodes, and from no others that we have named."""

    submission: Submission
    bad_nodes: tuple[str, ...]


class ReadLimits(NamedTuple):
    """Ask Slurm what it allows a job with these options."""

    question: Question


@dataclass(frozen=True)
class ReadHistory:
    """Read the figures of the function's earlier runs."""


class ChangeJobs(NamedTuple):
    changes: list[Change]


class ClaimStarts(NamedTuple):
    """Try to take the claim to one start of each of these jobs, before the job does."""

    restarts: dict[TrackedJob, int]


class Throttle(NamedTuple):
    submission: Submission


class CancelJobs(NamedTuple):
    jobs: list[TrackedJob]


Action = (
    AppendEntry
    | ReadLogs
    | FenceSlices
    | WriteBatches
    | Submit
    | ExcludeNodes
    | ReadLimits
    | ReadHistory
    | ChangeJobs
    | ClaimStarts
    | Throttle
    | CancelJobs
)


def note_done(action: Action, now: float) -> None:
    """Mark the jobs or the submission of an action that has been carried out, so that it is not asked for again."""
    match action:
        case Throttle(submission):
            submission.throttle_sent = submission.throttle
        case ExcludeNodes(submission, nodes) | Submit(submission, nodes):
            submission.excluded, submission.excluded_at = nodes, now
        case CancelJobs(jobs):
            for job in jobs:
                job.cancelled_at = now
        case FenceSlices(dead=dead, because_of=because_of):
            for job in because_of:
                job.fenced_through = dead[job.id]


@dataclass
class Plan:
    """Collects what one decision comes to."""

    events: list[Event] = field(default_factory=list)
    logs_to_read: list[TrackedJob] = field(default_factory=list)
    other_actions: list[Action] = field(default_factory=list)
    _requests: dict[str, Requested] = field(default_factory=dict)

    def request(self, batch: Batch, calls: Ranges, resources: Resources | None = None, **changes: Any) -> None:
        """Move calls to a new batch. Calls that get the same changes share one, and so share an array."""
        request = replace(
            batch.request, calls=Ranges(), after=[], new_pool=False, held=None, replaces_code=False, miss=None
        )
        request = replace(request, resources=batch.pool.resources if resources is None else resources, **changes)
        key = json.dumps(vars(request) | {"calls": None}, sort_keys=True)
        if key not in self._requests:
            self._requests[key] = request
            self.events.append(request)
        request = self._requests[key]
        request.calls.update(calls)
        # A batch that was never opened has had no jobs, but those before it may have.
        earlier = [batch.id] if batch.opened else [batch.id, *batch.request.after]
        request.after.extend(id for id in earlier if id not in request.after)

    def ask(self, action: ReadLimits | ReadHistory) -> None:
        if action not in self.other_actions:
            self.other_actions.append(action)

    def actions(self) -> list[Action]:
        """Events come alone, because they change the state that the other actions were chosen for."""
        if self.events:
            return [AppendEntry(self.events)]
        return [*([ReadLogs(self.logs_to_read)] if self.logs_to_read else []), *self.other_actions]
