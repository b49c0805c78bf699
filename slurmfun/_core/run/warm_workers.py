"""Decisions about an executor's workers, which wait for calls and outlive its runs."""

from typing import NamedTuple

from slurmfun._core.run.model import Pool, TrackedJob
from slurmfun._core.run.state import RunState
from slurmfun._format import events
from slurmfun._format.events import Event
from slurmfun._format.ranges import Ranges

_LEAST_SPARE_SECONDS = 15


class Workers(NamedTuple):
    """Some jobs of one array, as the next run is told of them."""

    cluster: str
    script: str
    submitted: float
    ids: list[str]
    busy: list[str]


def near_time_limit(pool: Pool, cluster_time: float) -> list[int]:
    """The workers that have too little time left to be trusted with another call."""
    longest = max((journal.longest for job in pool.live.values() for journal in job.journals), default=0)
    near = []
    for job in filter(takes_calls, pool.live.values()):
        started, limit = job.status.started, job.status.time_limit
        if started and limit and job.status.state == "RUNNING":
            spare = min(limit / 2, max(_LEAST_SPARE_SECONDS, limit / 20, 2 * longest))
            near += [job.number] if cluster_time > started + limit - spare else []
    return near


def takes_calls(job: TrackedJob) -> bool:
    return not (job.dismissed or job.retired or job.passed_on or job.status.over or job.closed())


def adoption(state: RunState, arrays: list[Workers]) -> list[Event]:
    """These look like submissions that Slurm has accepted, so the jobs are then treated as any others."""
    entry: list[Event] = []
    for id, each in enumerate(arrays if state.open_pools else (), len(state.submissions)):
        array, task_sign, _ = each.ids[0].partition("_")
        tasks = Ranges.of(sorted(int(job.partition("_")[2] or 0) for job in each.ids))
        entry += [
            events.Submitted(state.open_pools[-1].id, None, Ranges(), tasks, None, bool(task_sign), each.submitted),
            events.Accepted(id, array, each.cluster),
            events.Adopted(id, each.script, each.busy),
        ]
    return entry
