"""The events in a run's ledger. Settings, batches, pools, submissions and jobs are numbered as they appear."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from slurmfun._format.owners import Owner
from slurmfun._format.ranges import Ranges
from slurmfun._format.reports import Values
from slurmfun._format.settings import Settings
from slurmfun._format.stage_inputs import Need
from slurmfun._format.status import JobStatus
from slurmfun._options import Layer, Resources


class Cause(enum.StrEnum):
    """Why a call ended without returning or raising. The values are stored."""

    OUT_OF_MEMORY = "out of memory"
    TIME_LIMIT = "time limit"
    NODE_FAILURE = "node failure"
    PREEMPTED = "preempted"
    CRASH = "crash"
    SETUP = "setup"
    CANCELLED_OUTSIDE = "cancelled from outside"
    CANCELLED = "cancelled"
    REFUSED = "refused"
    DEPENDENCY = "failed input"


class Held(enum.StrEnum):
    """What the calls of a batch that is never opened are waiting for. They move to another batch to be run."""

    INPUTS = "inputs"
    CACHE = "cache"


class Failure(NamedTuple):
    cause: Cause
    message: str
    job: int | None = None
    log_tail: str = ""
    because: int | None = None  # With stop_on_error, the call whose failure cancelled this one.
    need: Need | None = None  # Which calls of another run have failed, if that is the cause.
    origin: str = ""  # If those have lacked an input too, the first failure of the chain, in words.


class Record(NamedTuple):
    """What `journal.scan` says about one record, or about the values of several consecutive calls."""

    kind: int
    first: int  # The first call.
    start: int  # The bytes of the journal.
    stop: int
    log_offset: int
    seconds: bytes  # A float32 for each call.
    note: bytes
    peaks: bytes = b""  # In a slot's journal, the KiB of each call or of all alike, as 32-bit numbers.


class Location(NamedTuple):
    """Some bytes of a file, by its path in the run directory."""

    path: str
    start: int
    stop: int


class Origin(NamedTuple):
    """The run that computed some reused results, and what it takes to unpickle them."""

    run: str
    python_version: str
    classes: dict[str, list[str]]  # For the key of each class, its module and qualified name.
    class_files: list[str]  # Their paths in the run that reuses the results.
    generation: int = 0  # How often that run had been resubmitted by then.


class Copy(NamedTuple):
    """Where the reused results of some consecutive calls lie."""

    batch: int
    first: int  # The first call.
    seconds: bytes  # A float32 for each call.
    locations: list[Location]  # There is one for each rank.
    first_number: int  # The call that the first record names. In a linked file, that is a call of the other run.


class Event:
    """Something that a driver has decided, or has seen. Each entry of the ledger is a list of these."""


@dataclass
class Configured(Event):
    """The settings of the map, or of a resubmission."""

    settings: Settings


@dataclass
class Added(Event):
    """The run has this many more calls. It may also have new settings, which do not count as a resubmission."""

    count: int
    settings: Settings | None = None
    same_pools: bool = False  # Whether the jobs of the settings before these can run their calls too.


@dataclass
class Closed(Event):
    """No more calls will be added."""


@dataclass
class Requested(Event):
    """A new batch. Its calls wait until no job of the batches in `after` can still run them."""

    calls: Ranges
    settings: int
    resources: Resources
    attempt: int = 1
    retries: int = 0
    continues: int = 0
    after: list[int] = field(default_factory=list)
    reason: str = ""  # For a retry, what went wrong before.
    new_pool: bool = False
    held: Held | None = None
    inputs: dict[str, str] | None = None  # Once they are ready: for each run, the file that says where its results lie.
    lineage: str = ""  # With `cache=`, a digest of where those results were computed.
    replaces_code: bool = False  # Then no result that an earlier batch has yet to show counts for these calls.
    limits: dict[str, float] = field(default_factory=dict)  # A call's "time" and "mem", where a retry has raised them.
    size: float = 0  # With `size=`, the largest in the class that its calls are of.
    exceeded: dict[str, int] = field(default_factory=dict)  # The learned "mem" and "time" that were too little.
    miss: tuple[int, list[str]] | None = None  # How many of them have earlier results that no longer hold, and why.


@dataclass
class Opened(Event):
    """These calls of the batch are ready, so jobs may run them."""

    batch: int
    calls: Ranges
    slices: list[int]


@dataclass
class Submitted(Event):
    """The driver that wrote this, and no other, is about to run sbatch."""

    pool: int
    batch: int | None  # None for workers, which serve every batch of the pool.
    calls: Ranges
    tasks: Ranges  # The array's indices. The nth of them runs the nth of the calls.
    throttle: int | None
    as_array: bool
    time: float
    resources: Resources | None = None  # What its jobs ask for, if that is not simply what the pool has.
    is_recorded: bool = True  # Whether its jobs' records go into the ledger. Only `upgrades.py` ever says no.


@dataclass
class Accepted(Event):
    submission: int
    array: str
    cluster: str
    time: float | None = None  # The array existed by then.


@dataclass
class Withdrawn(Event):
    """The submission has made no array."""

    submission: int


@dataclass
class Throttled(Event):
    """The array's share of `max_running` has grown."""

    submission: int
    throttle: int


@dataclass
class Measured(Event):
    """What the run's figures are of, and so which other runs they are of use to."""

    function: str  # The name of the function's history.
    code: str  # A digest that changes when the function is edited.
    sizes: bytes  # With `size=`, a float64 for each call.


@dataclass
class Updated(Event):
    """The user has changed these options, for every job that has not started. None unsets one."""

    changes: Layer


@dataclass
class Changed(Event):
    """These jobs of a submission were waiting, and Slurm has given them other resources."""

    submission: int
    jobs: list[int]
    resources: Resources
    updates: int  # Those have this many of the run's updates.


@dataclass
class Recalled(Event):
    """Slurm would not change these jobs of a submission, so others take the place of those that have not started."""

    submission: int
    starts: list[tuple[int, int]]  # Each job, and how often it had been requeued.


@dataclass
class Dismissed(Event):
    """These jobs are no longer needed, so it is not a failure when they are cancelled."""

    jobs: list[int]


@dataclass
class Retired(Event):
    """These workers are near their time limit, so they take no more calls."""

    jobs: list[int]


@dataclass
class PoolClosed(Event):
    """No more calls will come to this pool, so its workers need not wait for any."""

    pool: int


@dataclass
class PassedOn(Event):
    """These workers move to their executor's next run once they have finished here."""

    jobs: list[int]


@dataclass
class Adopted(Event):
    """The jobs of this submission come from an earlier run of the executor, and no sbatch was run for it."""

    submission: int
    script: str  # The batch script that they were submitted with.
    busy: list[str]  # Those of them that were still in a call of an earlier run.


@dataclass
class Ended(Event):
    """A job is over. What that means for its calls is in the same entry. It is repeated to add accounting."""

    job: int
    status: JobStatus
    failure: Failure | None = None  # Why it left work undone, if it did.
    blamed: int | None = None  # The call that a worker died in.
    irreplaceable: bool = False  # Another worker would end in the same way, so none takes its place.


@dataclass
class Confirmed(Event):
    """Slurm did not end this job, so the interrupted exception in this journal is the call's own."""

    job: int
    journal: str


@dataclass
class Requeued(Event):
    """Slurm has put a job that had ended back in the queue."""

    job: int


@dataclass
class Failed(Event):
    batch: int
    calls: Ranges
    failure: Failure


@dataclass
class Recorded(Event):
    """The next records of a journal. They say where results lie, so that no later process need read it."""

    job: int
    journal: str
    records: list[Record]


@dataclass
class Lost(Event):
    """The results of these calls are no longer where they were recorded to be."""

    calls: Ranges
    failure: Failure
    path: str = ""  # The file that should have them. An entry without one means whichever file that is.


@dataclass
class Reused(Event):
    """These calls have the results of the same calls in an earlier run."""

    origin: Origin
    copies: list[Copy]
    reports: list[tuple[int, Values]]  # The last report of each call that has one.


@dataclass
class Needs(Event):
    """Calls need these results of other runs."""

    needs: list[Need]


@dataclass
class Linked(Event):
    """Which runs those are, and the jobs that all calls come after."""

    runs: dict[str, str]  # By the name that the needs use, the run's id or, in another work directory, its path.
    jobs: list[tuple[str, str]]  # The id and cluster of each.
    owners: dict[str, Owner] = field(default_factory=dict)  # For each of those ids, which job it means.


@dataclass
class ClassesCopied(Event):
    """The run has these copies of other runs' classes."""

    files: dict[str, str]  # For each path, the version of Python that pickled it.
