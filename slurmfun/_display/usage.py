"""What each job of a run asked for and used, as plain values."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from slurmfun._core.run import measures, summary
from slurmfun._core.run.job_snapshot import JobSnapshot
from slurmfun._core.run.outcomes import State
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._format.events import Cause
from slurmfun._format.status import UNKNOWN
from slurmfun._options import count_gpus

_SHORTEST_FOR_CPU_USE = 1.0  # Python's start-up is in a worker's CPU time, and not in its elapsed time.


@dataclass(frozen=True)
class JobRow:
    """Durations are seconds, and sizes are bytes. What is not known is None."""

    run: str
    job: str
    call: int | None  # None for a worker, which runs many.
    calls_run: int
    state: str
    slurm_state: str | None
    cause: str | None  # Why it was stopped, such as "out of memory".
    nodes: str | None
    submitted: datetime | None
    started: datetime | None
    ended: datetime | None
    queue_wait: float | None
    elapsed: float | None
    time_limit: int | None
    cpus: int | None
    cpu_time: float | None
    cpus_used: float | None
    mem: int | None
    max_rss: int | None
    max_vmsize: int | None
    disk_read: int | None
    disk_write: int | None
    exit_code: int | None
    signal: int | None
    gpus: int | None
    gpu_hours: float | None  # Over all of its starts.
    gpu_mem: int | None
    gpu_util: float | None  # As a percentage of one GPU.
    slots: int | None  # On all of its nodes.
    slots_busy: float | None  # The share of their time that they have spent in calls, from 0 to 1.


def rows_of(snapshot: Snapshot, now: float) -> list[JobRow]:
    return [_row(snapshot, job, now) for job in snapshot.jobs.values()]


def _row(snapshot: Snapshot, job: JobSnapshot, now: float) -> JobRow:
    status, state, usage = job.status, job.last_known_state, job.usage
    stats = summary.stats_of(status, usage)
    elapsed, cpu_time = _seconds(stats.elapsed), _seconds(stats.cpu_time)
    mem = status.mem or _requested(job, "mem")
    gpus = (count_gpus(job.resources) if status.gpus is None else status.gpus) or None
    all_starts = (elapsed or 0) + (usage.get("earlier_elapsed") or 0)
    cause = Cause.OUT_OF_MEMORY if snapshot.is_kept_despite_memory(job) else job.cause
    heard_of = status.over or status.submitted is not None
    return JobRow(
        run=snapshot.manifest["name"],
        job=job.id,
        call=job.call,
        calls_run=job.calls_run,
        state=state.value,
        slurm_state=status.state if heard_of and status.state != UNKNOWN else None,
        cause=cause.value if cause else None,
        nodes=status.nodes or None,
        submitted=summary.local_time(status.submitted or job.submitted),
        started=None if summary.status_state(status) is State.queued else summary.local_time(status.started),
        ended=summary.local_time(status.ended),
        queue_wait=_seconds(stats.queue_wait),
        elapsed=elapsed,
        time_limit=status.time_limit or _requested(job, "time"),
        cpus=status.cpus or _requested(job, "cpus_per_task"),
        cpu_time=cpu_time,
        cpus_used=cpu_time / elapsed if cpu_time and elapsed and elapsed >= _SHORTEST_FOR_CPU_USE else None,
        mem=mem and mem << 20,
        max_rss=stats.max_rss,
        max_vmsize=stats.max_vmsize,
        disk_read=stats.disk_read,
        disk_write=stats.disk_write,
        exit_code=stats.exit_code,
        signal=stats.signal,
        gpus=gpus,
        gpu_hours=gpus * all_starts / 3600 if gpus and all_starts else None,
        gpu_mem=int(usage.get("gpu_mem") or 0) or None,
        gpu_util=usage.get("gpu_util"),
        slots=job.slots or None,
        slots_busy=measures.busy_share([job], now),
    )


def _requested(job: JobSnapshot, option: str) -> int | None:
    """Zero asks for all there is, which is not a figure."""
    return int(job.resources.get(option, 0)) or None


def _seconds(duration: timedelta | None) -> float | None:
    return None if duration is None else duration.total_seconds()
