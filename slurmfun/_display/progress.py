"""What the progress display says, and when there is one: while somebody waits, and can see it."""

import abc
import asyncio
import sys
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future

from slurmfun._core.run import summary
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
    if view.preparing:
        reasons = Counter({view.preparing: snapshot.counts.get(State.queued) or len(snapshot.failed) or 1})
    return Progress(snapshot.manifest["name"], snapshot.counts, began, reasons, start, stale, reports, view.names)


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


def in_notebook() -> bool:
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class ShowProgress:
    """Shows a source's progress for the length of a `with` or `async with` block."""

    def __init__(self, source: ProgressSource | None) -> None:
        visible = in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
        self._source = source if source and (visible if source.mode is None else source.mode) else None

    def __enter__(self) -> None:
        if self._source:
            from slurmfun._display import screen

            screen.show(self._source)

    def __exit__(self, *exception: object) -> None:
        self._hide().result()

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        if self._source:
            await asyncio.shield(asyncio.wrap_future(self._hide()))

    def _hide(self) -> Future[None]:
        """Done once the last frame is drawn, so that it cannot land among what the caller prints next."""
        if self._source and not sys.is_finalizing():
            return sys.modules["slurmfun._display.screen"].hide(self._source)  # type: ignore[no-any-return]
        drawn: Future[None] = Future()
        drawn.set_result(None)
        return drawn
