"""Which follow-up job some unattended runs need, and when it should start."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from slurmfun._core.between import needs
from slurmfun._core.run.outcomes import State
from slurmfun._core.run.view import RunView
from slurmfun._format.settings import Environment
from slurmfun._format.status import ACTIVE, UNKNOWN, JobStatus
from slurmfun._options import Resources, merge

MOST_ROUNDS_WITHOUT_PROGRESS = 8

# Without `requeue`, some sites would not let a job that finds no room for its successor come back itself.
_RESOURCES: Resources = {"job_name": "slurmfun-follow-up", "cpus_per_task": 1, "mem": 500, "time": 300, "requeue": True}
INHERITED = ("account", "qos", "partition", "clusters", "reservation", "constraint", "exclude")

_MOST_JOBS_NAMED = 32
_LONGEST_MINUTES_OF_A_WORKER = 30
_SHORTEST_DELAY, _LONGEST_DELAY = 5, 300


class Launch(NamedTuple):
    """Where a follow-up job runs and how it starts Python, which is as the jobs of one of its runs do."""

    resources: Resources
    environment: Environment
    python_version: str


def launch_for(run: RunView) -> Launch:
    theirs, settings = run.snapshot.resources, run.snapshot.settings[-1]
    inherited = {name: theirs[name] for name in INHERITED if name in theirs}
    given = settings.policy.unattended if isinstance(settings.policy.unattended, dict) else {}
    resources = merge(_RESOURCES, inherited, given)
    return Launch(resources, settings.environment, settings.program.function.python_version)


def choose_launch(runs: Iterable[RunView], queued: Launch | None, refused: list[Resources]) -> Launch | None:
    """It must be that of a run which has not ended, as the environment of any other may be removed."""
    usable = [launch for launch in map(launch_for, runs) if launch.resources not in refused]
    return queued if queued in usable else next(iter(usable), None)


def is_needed(run: RunView) -> bool:
    """Whether the run should be carried on by follow-up jobs."""
    snapshot = run.snapshot
    return bool(snapshot.settings[-1].policy.unattended) and not snapshot.done


def has_work_now(run: RunView, inputs: Mapping[str, RunView]) -> bool:
    """Whether a run needs its driver again, even if no more jobs end. `inputs` are by the names that its calls use."""
    if not run.settled or any(job.status.over for job in run.snapshot.live_jobs):
        return True
    if run.is_limited or run.snapshot.input_jobs:
        return False
    read = {name: each.snapshot for name, each in inputs.items() if each.snapshot.settings}
    sources = {name: needs.Source(name, read.get(name)) for name in run.snapshot.input_runs}
    return any(verdict.ready for verdict in needs.judge(run.snapshot, sources))


def has_calls_to_submit(run: RunView) -> bool:
    return bool(run.unsent) and any(batch.opened for batch in run.snapshot.active.values())


def progress(runs: Iterable[RunView]) -> int:
    """A count that grows whenever a call ends, or a job is submitted or ends."""
    snapshots = [run.snapshot for run in runs]
    return sum(each.size - each.outcomes.pending + 2 * len(each.jobs) - len(each.live) for each in snapshots)


def has_running_calls(runs: Iterable[RunView]) -> bool:
    return any(run.snapshot.counts[State.running] for run in runs)


class Start(NamedTuple):
    """A job starts when both of these allow it."""

    delay: int  # In seconds from now.
    dependency: str = ""


def any_end(jobs: Mapping[str, JobStatus]) -> str:
    """A dependency that is met when one of these jobs ends. Of many, it names those that should be first to end.

    One that has left the queue has ended already. Its id may by now be that of someone else's job.
    """
    if any(status.state == UNKNOWN for status in jobs.values()):
        return ""
    running_first = sorted(jobs, key=lambda id: (jobs[id].state not in ACTIVE, len(id), id))
    arrays = dict.fromkeys(id.partition("_")[0] for id in running_first[_MOST_JOBS_NAMED:])
    named = [*running_first[:_MOST_JOBS_NAMED], *list(arrays)[:_MOST_JOBS_NAMED]]
    return "?".join(f"afterany:{id}" for id in named)


def after_driver_leaves(runs: Collection[RunView], jobs: Mapping[str, JobStatus], *, now: float, rounds: int) -> Start:
    """`jobs` are those whose end gives a driver something to do. There are none if it has something to do already.

    A shared worker's results and failures come long before its end. So if a later stage or `stop_on_error` waits for
    those, a job also starts when the first such worker has run for a while longer.
    """
    if not any_end(jobs):
        return Start(60 << (rounds - 1) if rounds else _SHORTEST_DELAY)
    awaited = {root for run in runs if run.snapshot.awaiting_inputs for root in run.input_roots.values()}
    eager = [run for run in runs if run.root in awaited or run.snapshot.settings[-1].policy.stop_on_error]
    workers = [job for run in eager for job in run.snapshot.live_jobs if job.call is None and job.id in jobs]
    age = now - max(run.snapshot.manifest["created"] for run in runs)
    conditions = [any_end(jobs)]
    for worker in sorted(workers, key=lambda job: job.status.state not in ACTIVE)[:1]:
        minutes = int(now - (worker.status.started or now)) // 60 if worker.status.state in ACTIVE else 0
        conditions.append(f"after:{worker.id}+{minutes + min(_LONGEST_MINUTES_OF_A_WORKER, max(2, minutes // 4))}")
    return Start(int(min(_LONGEST_DELAY, max(_SHORTEST_DELAY, age / 20))), "?".join(conditions))
