"""The ledger: what drivers have decided about a run, as numbered entries that never change.

An entry is created exclusively, so of two drivers that decide from the same state only one is
heard. Editions, batches, lanes, submissions and jobs are numbered in order of appearance.
"""

from __future__ import annotations

import dataclasses
import enum
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from slurmfun._format.ranges import Ranges
from slurmfun._format.status import JobStatus
from slurmfun._options import Resources, RetryPolicy


class Cause(enum.StrEnum):
    """Why a call ended without returning or raising."""

    OUT_OF_MEMORY = "out of memory"
    TIME_LIMIT = "time limit"
    NODE_FAILURE = "node failure"
    PREEMPTED = "preempted"
    CRASH = "crash"
    SETUP = "setup"
    CANCELLED_OUTSIDE = "cancelled from outside"
    CANCELLED = "cancelled"
    REFUSED = "refused"


@dataclass(frozen=True)
class Fault:
    cause: Cause
    message: str
    job: int | None = None
    log_tail: str = ""
    because: int | None = None  # With stop_on_error: the call whose failure cancelled this one.


@dataclass(frozen=True)
class Edition:
    """The function, code and settings of the map, or of one resubmission."""

    package: str  # The archive that carries slurmfun.
    python_version: str
    python: str
    cwd: str
    shared_disk: bool
    function: int = 0
    classes: dict[str, list[str]] = field(default_factory=dict)  # Key: module and qualified name.
    code: int | None = None
    sources: dict[str, list[str]] = field(default_factory=dict)  # Relative path: origin and digest.
    path: list[str] = field(default_factory=list)
    # The rest are the options of the same names.
    ship: list[str] | Literal[False] = field(default_factory=list)
    setup: str = ""
    env: dict[str, str] = field(default_factory=dict)
    workers: int | None = None
    chunksize: int | None = None
    max_running: int | None = None
    stop_on_error: bool = False
    retries: RetryPolicy | None = None
    launch: str | None = None
    checkpoint: int | None = None
    max_continues: int = 10
    fs_timeout: float = 120
    poll_interval: float | None = None


@dataclass(frozen=True)
class Requested:
    """A new batch: these calls are to run, once no job of the batches in `after` still can run them."""

    calls: Ranges
    edition: int
    resources: Resources
    attempt: int = 1
    retries: int = 0
    continues: int = 0
    after: list[int] = field(default_factory=list)
    reason: str = ""  # What went wrong before, for a retry.
    new_lane: bool = False


@dataclass(frozen=True)
class Opened:
    """Workers may now run these calls of the batch."""

    batch: int
    calls: Ranges
    slices: list[int]


@dataclass(frozen=True)
class Submitted:
    """An sbatch that the entry's driver, and nobody else, is about to run."""

    lane: int
    batch: int | None  # None: workers that serve the whole lane.
    calls: Ranges
    tasks: int
    throttle: int | None
    as_array: bool
    time: float


@dataclass(frozen=True)
class Accepted:
    submission: int
    array: str
    cluster: str


@dataclass(frozen=True)
class Withdrawn:
    submission: int


@dataclass(frozen=True)
class Throttled:
    submission: int
    throttle: int


@dataclass(frozen=True)
class Dismissed:
    """These workers are no longer needed, and are not to blame for how they end."""

    jobs: list[int]


@dataclass(frozen=True)
class Ended:
    """A job is over, and what that means for its calls is in the same entry. Repeated to add accounting."""

    job: int
    status: JobStatus
    fault: Fault | None = None  # Why it left work undone, if it did.
    blamed: int | None = None  # The call that a worker died in.
    lost: bool = False  # A worker that is not to be replaced.


@dataclass(frozen=True)
class Revived:
    job: int


@dataclass(frozen=True)
class Failed:
    batch: int
    calls: Ranges
    fault: Fault


Event = (
    Edition | Requested | Opened | Submitted | Accepted | Withdrawn | Throttled | Dismissed | Ended | Revived | Failed
)

_KINDS = {kind.__name__: kind for kind in get_args(Event)}
_READERS: dict[str, Any] = {
    "calls": Ranges,
    "status": lambda fields: JobStatus(**fields),
    "fault": lambda fields: fields and Fault(**fields | {"cause": Cause(fields["cause"])}),
}


def encode(events: Iterable[Event], driver: str) -> bytes:
    """The driver's name makes its entry differ from another driver's identical decision."""
    listed = [{"event": type(event).__name__, **_plain(event)} for event in events]
    return json.dumps({"driver": driver, "events": listed}, default=_plain).encode()


def decode(data: bytes) -> list[Event]:
    events = []
    for fields in json.loads(data)["events"]:
        kind = _KINDS[fields.pop("event")]
        events.append(kind(**fields | {name: _READERS[name](fields[name]) for name in _READERS.keys() & fields}))
    return events


def _plain(value: Any) -> Any:
    if isinstance(value, Ranges):
        return value.edges
    return {entry.name: getattr(value, entry.name) for entry in dataclasses.fields(value)}
