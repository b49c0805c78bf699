"""What slurmfun asks of a scheduler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple, Protocol

from slurmfun._format.owners import Owner
from slurmfun._format.ranges import Ranges
from slurmfun._format.slots import Slots
from slurmfun._format.status import JobStatus, Refusal

if TYPE_CHECKING:
    from slurmfun._core.run.limits import Limits
    from slurmfun._options import Options, Resources


class UnavailableError(Exception):
    """The scheduler did not answer. That says nothing about any job."""


class AccountingOffError(Exception):
    """The site keeps no accounting."""


class RefusedError(Exception):
    def __init__(self, kind: Refusal, words: str) -> None:
        super().__init__(words)
        self.kind = kind


class JobRequest(NamedTuple):
    script: str
    resources: Resources
    cwd: str
    environment: Mapping[str, str] | None  # None means the variables of a login on the cluster.
    arguments: Sequence[str] = ()
    tasks: Ranges | None = None  # The indices of an array, or None for a plain job.
    throttle: int | None = None
    logs: str | None = None  # A directory for JOB.log. None leaves the output to the script.
    warn_before: int | None = None
    slots: Slots | None = None


@dataclass(frozen=True)
class Listing:
    """One array, or one plain job, as the scheduler lists it."""

    name: str = ""
    script: str = ""
    log_pattern: str = ""
    error_pattern: str = ""  # Where standard error goes. Without --error, that is empty or is the log's pattern.
    cwd: str = ""
    user: str = ""
    jobs: dict[str, JobStatus] = field(default_factory=dict)
    first_submitted: dict[str, float] = field(default_factory=dict)  # Only accounting has these times.

    def belongs_to(self, owner: Owner) -> bool:
        """Whether this listing from the queue shows the owner's job, and not another that has got its id."""
        if owner.paths:
            return any(path in self.script or path in self.log_pattern for path in owner.paths)
        if times := self.submit_times():
            return owner.may_date_from(min(times))
        return owner.script in ("", self.script)

    def submit_times(self) -> list[float]:
        """Those of the tasks that have never been requeued, since a requeue gives a task a new one."""
        return [status.submitted for status in self.jobs.values() if status.submitted and not status.restarts]


@dataclass(frozen=True)
class Estimate:
    """Whether, when and where a job would run."""

    __module__ = "slurmfun"

    runnable: bool
    options: Options
    start: datetime | None = None
    cpus: int | None = None
    nodes: str | None = None
    partition: str | None = None
    preempts: tuple[str, ...] = ()
    reason: str | None = None


class Scheduler(Protocol):
    """`cluster` is "" for the default one. Any method may raise UnavailableError."""

    name: str
    shortest_interval: float  # Seconds between two calls of `queue`, however many people ask.
    array_limit: int | None  # The most tasks in one array, once known; 0 where there are no arrays.

    async def submit(self, request: JobRequest) -> tuple[str, str]:
        """Give the array's id and its cluster, or raise RefusedError."""

    async def queue(self, cluster: str, others: Sequence[str] = ()) -> dict[str, Listing]:
        """The user's jobs, and the arrays in `others` whoever owns them, by array id."""

    async def account(self, cluster: str, jobs: Sequence[str]) -> dict[str, Listing]:
        """The complete records of those of these jobs that have one, by array id."""

    async def forgets_after(self, cluster: str) -> float:
        """For how many seconds, at least, `queue` goes on listing a job that has ended."""

    async def cancel(self, cluster: str, jobs: Sequence[str]) -> None: ...

    async def throttle(self, cluster: str, array: str, running: int) -> None: ...

    async def exclude(self, cluster: str, array: str, nodes: str) -> None:
        """Replace the list of nodes that the array's waiting jobs must not get."""

    async def change(self, cluster: str, jobs: Sequence[str], before: Resources, after: Resources) -> bool:
        """Give waiting jobs other resources. False if that cannot be done, or not in full."""

    async def limits(self, resources: Resources) -> Limits:
        """How much memory and time a job with these other options may ask for."""

    async def refusal(self, resources: Resources) -> RefusedError | None:
        """Why such a job would be refused."""

    async def estimate(self, resources: Resources, options: Options) -> Estimate: ...


def cpus_of_job(resources: Resources, slots: Slots | None) -> int | None:
    """The CPUs that a worker's process has been asked for with. With slots, None means all that its node has."""
    if slots and resources.get("exclusive"):
        return None
    return int(resources.get("cpus_per_task", 0)) or (slots if isinstance(slots, int) else None)


def first_cluster(resources: Resources) -> str:
    return str(resources.get("clusters", "")).partition(",")[0]


def array_of(job: str) -> str:
    return job.partition("_")[0]


def listed_as(id: str, queue: Mapping[str, Listing]) -> str:
    """The id under which the queue lists a job. An array task's $SLURM_JOB_ID is a plain number of its own."""
    if array_of(id) in queue:
        return id
    return next((job for each in queue.values() for job, status in each.jobs.items() if status.raw_id == id), id)
