"""When the next follow-up job of some unattended runs should start."""

from collections.abc import Mapping
from typing import NamedTuple

from slurmfun._core.run.snapshot import JobSnapshot
from slurmfun._format.status import ACTIVE, JobStatus

MOST_ROUNDS_WITHOUT_PROGRESS = 8

_MOST_JOBS_NAMED = 32
_LONGEST_MINUTES_OF_A_WORKER = 30
_SHORTEST_DELAY, _LONGEST_DELAY = 5, 300


class Start(NamedTuple):
    """A job starts when both of these allow it."""

    delay: int  # In seconds from now.
    dependency: str = ""


def any_end(jobs: Mapping[str, JobStatus]) -> str:
    """A dependency that is met when one of these jobs ends. Of many, it names those that should be first to end."""
    running_first = sorted(jobs, key=lambda id: (jobs[id].state not in ACTIVE, len(id), id))
    arrays = dict.fromkeys(id.partition("_")[0] for id in running_first[_MOST_JOBS_NAMED:])
    named = [*running_first[:_MOST_JOBS_NAMED], *list(arrays)[:_MOST_JOBS_NAMED]]
    return "?".join(f"afterany:{id}" for id in named)


def after_driver_leaves(
    jobs: Mapping[str, JobStatus], workers: list[JobSnapshot], *, now: float, age: float, rounds: int
) -> Start:
    """`jobs` are those whose end gives a driver something to do. There are none if it has something to do already.

    A packed worker's results and failures come long before its end. So if any run is waiting for those of `workers`, a
    job also starts when the first of them has run for a while longer.
    """
    if not jobs:
        return Start(60 << (rounds - 1) if rounds else _SHORTEST_DELAY)
    conditions = [any_end(jobs)]
    for worker in sorted(workers, key=lambda job: job.status.state not in ACTIVE)[:1]:
        minutes = int(now - (worker.status.started or now)) // 60 if worker.status.state in ACTIVE else 0
        conditions.append(f"after:{worker.id}+{minutes + min(_LONGEST_MINUTES_OF_A_WORKER, max(2, minutes // 4))}")
    return Start(int(min(_LONGEST_DELAY, max(_SHORTEST_DELAY, age / 20))), "?".join(conditions))
