"""Which of an executor's warm workers move from one of its runs to the next, and when.

A run's files and state grow with every call. So an executor that does not keep its results moves on to a new run now
and then, and deletes the old one. The old run *passes on* its workers and the new one *adopts* them, which spares them
the queue and the initializer. A service that is restarted gets its workers back in the same way.
"""

from slurmfun._core.run.job_snapshot import JobSnapshot
from slurmfun._core.run.requests import Adopt
from slurmfun._core.run.view import RunView
from slurmfun._core.run.warm_workers import Workers
from slurmfun._format.layout import Layout
from slurmfun._format.settings import Settings


def needs_its_workers(run: RunView) -> bool:
    """Whether the run has calls that are ready, or about to be, and that no worker has begun."""
    active = run.snapshot.active
    waiting = sum(len(batch.pending) + len(batch.to_retry) for batch in active.values() if not batch.request.held)
    current = [call for job in run.snapshot.live_jobs if not job.status.over for call in job.current_calls]
    return waiting > sum(batch in active and index in active[batch].pending for batch, index, *_ in current)


def can_adopt(later: RunView, earlier: RunView) -> bool:
    new, old = later.snapshot.open_pool, earlier.snapshot.open_pool
    if not (new and old) or later.snapshot.manifest["inputs"] != earlier.snapshot.manifest["inputs"]:
        return False
    has_same_variables = later.latest_variables == earlier.latest_variables
    return has_same_variables and new.resources == old.resources and _start_alike(old.settings, new.settings)


def _start_alike(earlier: Settings, later: Settings) -> bool:
    """Whether a worker that was started with the earlier settings is as good as one with the later."""
    (function, modules), (later_function, later_modules) = earlier.program, later.program
    return (
        (earlier.environment, earlier.policy) == (later.environment, later.policy)
        and (function.package, modules.path) == (later_function.package, later_modules.path)
        and all(modules.sources.get(path) == source for path, source in later_modules.sources.items())
    )


def adoption(earlier: RunView) -> Adopt:
    """The request with which the next run takes the workers that this one has passed on."""
    arrays: dict[int, list[JobSnapshot]] = {}
    for job in earlier.snapshot.live_jobs:
        if job.passed_on and not (job.status.over or job.closed or job.dismissed):
            arrays.setdefault(job.submission, []).append(job)
    return Adopt([_workers(Layout(earlier.root), jobs) for jobs in arrays.values()])


def _workers(layout: Layout, jobs: list[JobSnapshot]) -> Workers:
    first = jobs[0]
    script = first.adopted_script or layout.script(first.submission)
    busy = [job.id for job in jobs if job.is_busy]
    return Workers(first.cluster, script, first.submitted, [job.id for job in jobs], busy)


def is_left_unfinished(run: RunView) -> bool:
    """Whether a restarted service must drive this run. Even a closed one may have yet to tell its workers so."""
    snapshot = run.snapshot
    return not (snapshot.closed and snapshot.done) or any(not job.closed for job in snapshot.live_jobs)
