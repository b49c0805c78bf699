"""Decisions about an executor's workers, which wait for calls and outlive its runs.

A run's files and state grow with every call. So an executor that does not keep its results moves on to a new run now
and then, and deletes the old one. The old run *passes on* its workers and the new one *adopts* them, which spares them
the queue and the initializer. A service that is restarted gets its workers back in the same way.
"""

import json
from typing import NamedTuple

from slurmfun._core.run.model import Job, Pool
from slurmfun._core.run.state import RunState
from slurmfun._format import events
from slurmfun._format.events import Event
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Settings

_LEAST_SPARE_SECONDS = 15


class Workers(NamedTuple):
    """Some jobs of one array, as the next run is told of them."""

    array: str
    cluster: str
    script: str
    request: events.Submitted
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


def takes_calls(job: Job) -> bool:
    return not (job.dismissed or job.retired or job.passed_on or job.status.over or job.closed())


def needs_its_workers(state: RunState) -> bool:
    """Whether the run has calls that are ready, or about to be, and that no worker has begun."""
    waiting = sum(
        len(batch.pending) + len(batch.to_retry) for batch in state.calls.active.values() if not batch.request.held
    )
    in_calls = filter(None, (job.current_call() for job in state.jobs.live.values() if not job.status.over))
    return waiting > sum(index in batch.pending for batch, index in in_calls)


def start_alike(earlier: Settings, later: Settings) -> bool:
    """Whether a worker that was started with the earlier settings is as good as one with the later."""
    (function, modules), (later_function, later_modules) = earlier.program, later.program
    return (
        (earlier.environment, earlier.policy) == (later.environment, later.policy)
        and (function.package, modules.path) == (later_function.package, later_modules.path)
        and all(modules.sources.get(path) == source for path, source in later_modules.sources.items())
    )


def can_adopt(later: RunState, earlier: RunState) -> bool:
    if not (later.open_pools and earlier.open_pools) or later.manifest["inputs"] != earlier.manifest["inputs"]:
        return False
    pools = earlier.open_pools[-1], later.open_pools[-1]
    have_same_resources = len({json.dumps(pool.resources, sort_keys=True) for pool in pools}) == 1
    return have_same_resources and start_alike(pools[0].settings, pools[1].settings)


def adoption(state: RunState, arrays: list[Workers]) -> list[Event]:
    """These look like submissions that Slurm has accepted, so the jobs are then treated as any others."""
    entry: list[Event] = []
    for id, each in enumerate(arrays if state.open_pools else (), len(state.submissions)):
        tasks = Ranges.of(sorted(int(job.partition("_")[2] or 0) for job in each.ids))
        entry += [
            events.Submitted(
                state.open_pools[-1].id, None, Ranges(), tasks, None, each.request.as_array, each.request.time
            ),
            events.Accepted(id, each.array, each.cluster),
            events.Adopted(id, each.script, each.busy),
        ]
    return entry
