"""A job's state at one moment, as part of its run's snapshot."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from slurmfun._core.run import summary
from slurmfun._core.run.model import TrackedJob
from slurmfun._core.run.outcomes import State
from slurmfun._format.events import Cause
from slurmfun._format.owners import Owner
from slurmfun._format.status import UNKNOWN, JobStatus, Usage, memory_peaks, merge_usage
from slurmfun._options import Resources


class CurrentCall(NamedTuple):
    batch: int
    index: int  # type: ignore[assignment]
    since: float | None
    memory: int = 0  # The bytes that it was last shown to hold, if any.


class JobSnapshot(NamedTuple):
    number: int
    id: str
    cluster: str
    log: str  # Its path in the run directory.
    call: int | None  # None for a worker.
    resources: Resources
    generation: int
    submitted: float
    status: JobStatus
    cause: Cause | None
    dismissed: bool
    cancelled: bool  # Whether this process has sent an scancel for it.
    owner: Owner
    pool: int
    submission: int
    batch: int | None  # None for a worker.
    passed_on: bool
    adopted_script: str  # If an earlier run has submitted it, its batch script.
    is_busy: bool  # Whether it is in a call, perhaps one of an earlier run.
    # The rest comes from its journals.
    started: bool = False
    closed: bool = False
    failed: bool = False
    current_calls: tuple[CurrentCall, ...] = ()  # Those that it is in, or was stopped in.
    ranks: int = 1
    slots: int = 0  # On all of its nodes, if it has `slots=`.
    cpus_on_node: int = 0
    began: float = 0  # When the worker of its latest start did, by the node's clock.
    has_labels: bool = False  # Whether its log says which call has printed each line.
    calls_run: int = 0
    seconds: float = 0
    interrupted: bool = False
    measured: tuple[Usage, ...] = ()  # For each rank of its latest start.
    measured_earlier: tuple[Usage, ...] = ()  # The same for its earlier starts.
    earlier_seconds: float = 0  # How long those lasted.

    @classmethod
    def of(cls, job: TrackedJob) -> JobSnapshot:
        submission, pool = job.submission, job.submission.pool
        snapshot = cls(
            number=job.number,
            id=job.id,
            cluster=submission.cluster,
            log=job.log,
            call=job.call,
            resources=job.resources,
            generation=pool.generation,
            submitted=submission.request.time,
            status=job.status,
            cause=job.cause,
            dismissed=job.dismissed,
            cancelled=job.cancelled_at is not None,
            owner=submission.owner,
            pool=pool.id,
            submission=submission.id,
            batch=submission.request.batch,
            passed_on=job.passed_on,
            adopted_script=submission.adopted_script,
            is_busy=job.is_busy(),
        )
        if not job.journals:
            return snapshot
        latest, current = job.last_start(), job.current_calls()
        # The ranks of a job all run the same call, while a worker's nodes each run their own.
        counted = [journal for journal in job.journals if job.call is None or not journal.rank]
        earlier = [journal for journal in job.journals if journal.restart < (latest[0].restart if latest else math.inf)]
        return snapshot._replace(
            status=job.status if job.nodes() == job.status.nodes else replace(job.status, nodes=job.nodes()),
            interrupted=job.interrupted() is not None,
            started=bool(latest),
            closed=job.closed(),
            failed=any(journal.failed for journal in latest),
            current_calls=tuple(CurrentCall(it.batch.id, index, it.since, it.memory) for index, it in current.items()),
            ranks=1 if job.call is None else max(journal.ranks for journal in job.journals),
            slots=job.slots(),
            began=min((journal.began for journal in latest), default=0),
            cpus_on_node=job.journals[0].cpus,
            has_labels=job.call is None and any(journal.slots for journal in job.journals),
            calls_run=sum(journal.calls_run for journal in counted),
            seconds=sum(journal.seconds for journal in counted),
            measured=tuple(journal.usage for journal in latest),
            measured_earlier=tuple(journal.usage for journal in earlier),
            earlier_seconds=sum(journal.usage.get("elapsed") or 0 for journal in earlier if not journal.rank),
        )

    @property
    def state(self) -> State:
        """A journal shows that a job has started long before the next squeue does."""
        state = summary.status_state(self.status)
        return State.running if state is State.queued and self.started else state

    @property
    def last_known_state(self) -> State:
        """Where Slurm has not said how a job ended, or no longer knows, its last record says so."""
        if self.closed and (self.status.state == UNKNOWN or not self.status.over):
            return State.failed if self.failed else State.finished
        return self.state

    @property
    def usage(self) -> Usage:
        """Accounting merged with the job's own figures. The ranks' CPU times add up, and the rest are peaks.

        The peaks of memory are those of all its starts, and the other figures are those of the latest.
        """
        cpu_time = sum(usage.get("cpu_time") or 0 for usage in self.measured) or None
        sums: Usage = {"cpu_time": cpu_time, "earlier_elapsed": self.earlier_seconds or None}
        usage = merge_usage(self.status.usage, *self.measured, *map(memory_peaks, self.measured_earlier), sums)
        is_whole = all(each.get("needed_rss") for each in (*self.measured, *self.measured_earlier))
        return usage if is_whole else usage | {"needed_rss": None}
