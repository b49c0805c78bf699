"""What the progress display says."""

import abc
import time
from collections import Counter
from collections.abc import Iterable

from slurmfun._core.run import measures, summary
from slurmfun._core.run.outcomes import State
from slurmfun._core.run.summary import JobStats, Progress
from slurmfun._core.run.view import REPORTS_SHOWN
from slurmfun._jobs.groups import Group
from slurmfun._workspace.reference import RunRef


class ProgressSource(abc.ABC):
    """Something whose progress can be shown. It is read from the display's thread."""

    def __init__(self, mode: bool | None) -> None:
        self.mode = mode  # This is the `progress` option.

    @abc.abstractmethod
    def progress(self) -> Progress: ...

    @abc.abstractmethod
    def ending(self) -> tuple[Iterable[JobStats], float] | None:
        """Once it has ended: its jobs' statistics, and the seconds that its work would take in sequence."""


def progress_of(ref: RunRef) -> Progress:
    view, stale = ref.view, ref.run.site.monitor.outage.ongoing
    snapshot = view.snapshot
    began = snapshot.first_submitted or (time.time() if snapshot.generation else snapshot.manifest["created"])
    reports = view.latest_reports(REPORTS_SHOWN, running_only=True)
    reasons, start = snapshot.waiting
    inputs = ", ".join(ref.awaited()) if snapshot.awaiting_inputs else ""
    reasons = reasons + Counter({f"for {inputs or 'submission'}": len(snapshot.awaiting_inputs)})
    reasons += Counter({f"for {view.cache_source or 'the cache'}": snapshot.held})
    if view.preparing:
        reasons = Counter({view.preparing: snapshot.counts.get(State.queued) or len(snapshot.failed) or 1})
    progress = Progress(snapshot.manifest["name"], snapshot.counts, began, reasons, start, stale, reports, view.names)
    if not snapshot.settings or not snapshot.settings[-1].policy.slots:
        return progress
    slots = sum(job.slots for job in snapshot.live_jobs if not (job.status.over or job.closed))
    return progress._replace(slots=slots, slots_busy=measures.busy_share(snapshot.jobs.values(), ref.run.site.now()))


class RunProgress(ProgressSource):
    def __init__(self, ref: RunRef, mode: bool | None) -> None:
        super().__init__(mode)
        self._ref = ref

    def progress(self) -> Progress:
        return progress_of(self._ref)

    def ending(self) -> tuple[Iterable[JobStats], float] | None:
        if not self._ref.holds(lambda snapshot: snapshot.done):
            return None
        snapshot = self._ref.snapshot
        jobs = [job for job in snapshot.jobs.values() if job.generation == snapshot.generation]
        return [summary.stats_of(job.status, job.usage) for job in jobs], sum(job.seconds for job in jobs)


class GroupProgress(ProgressSource):
    def __init__(self, group: Group, mode: bool | None) -> None:
        super().__init__(mode)
        self._group = group

    def progress(self) -> Progress:
        # The jobs may be much older than the wait, and the speed-up must count all of their time.
        progress = self._group.progress()
        submitted = (status.submitted for _, _, status in self._group.tasks() if status.submitted)
        return progress._replace(began=min(submitted, default=progress.began))

    def ending(self) -> tuple[Iterable[JobStats], float] | None:
        if not self._group.ended():
            return None
        stats = [summary.stats_of(status, status.usage) for _, _, status in self._group.tasks()]
        return stats, sum(job.elapsed.total_seconds() for job in stats if job.elapsed)
