"""What one round of deciding comes to: events for the ledger, and actions on the world."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any

from slurmfun._core.model import Batch, JobState, Submission
from slurmfun._format.events import Event, Requested
from slurmfun._format.ranges import Ranges
from slurmfun._options import Resources


@dataclass(frozen=True)
class Circumstances:
    """All that a decision may depend on, besides the run's state."""

    now: float  # Monotonic.
    date: float  # On the cluster's clock.
    array_limit: int | None


@dataclass(frozen=True)
class Fence:
    """Make sure that no worker can start or resume these slices."""

    batch: Batch
    slices: list[int]
    dead: dict[str, int]
    unclaimed_too: bool


@dataclass
class Plan:
    events: list[Event] = field(default_factory=list)
    inspect: list[JobState] = field(default_factory=list)  # Read the end of these jobs' logs.
    fences: list[Fence] = field(default_factory=list)
    swept: dict[JobState, int] = field(default_factory=dict)  # True once those fences are up.
    publish: list[Batch] = field(default_factory=list)  # Write the files that their workers read.
    send: list[Submission] = field(default_factory=list)  # Run sbatch, or learn what became of it.
    throttle: list[Submission] = field(default_factory=list)
    kill: list[JobState] = field(default_factory=list)
    _requests: dict[str, Requested] = field(default_factory=dict)

    def request(self, batch: Batch, calls: Ranges, resources: Resources | None = None, **changes: Any) -> None:
        """Move calls to a new batch. Calls with the same future share one, and so one array."""
        request = replace(batch.request, calls=Ranges(), after=[], new_lane=False)
        request = replace(request, resources=batch.lane.resources if resources is None else resources, **changes)
        key = json.dumps(vars(request) | {"calls": None}, sort_keys=True)
        if key not in self._requests:
            self._requests[key] = request
            self.events.append(request)
        request = self._requests[key]
        request.calls.update(calls)
        # A batch that was never opened has had no workers, but those before it may have.
        earlier = [batch.id] if batch.opened else [batch.id, *batch.request.after]
        request.after.extend(id for id in earlier if id not in request.after)
