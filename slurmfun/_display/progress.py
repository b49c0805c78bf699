"""What the progress display says, and when there is one: while somebody waits, and can see it."""

from __future__ import annotations

import abc
import asyncio
import sys
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace

from slurmfun._core import summary
from slurmfun._core.summary import JobStats, Progress
from slurmfun._runs import waits
from slurmfun._runs.groups import Group
from slurmfun._runs.tracker import Tracker


class Subject(abc.ABC):
    """Something whose progress can be shown. It is read from the display's thread."""

    def __init__(self, mode: bool | None) -> None:
        self.mode = mode  # The `progress` option.

    @abc.abstractmethod
    def progress(self) -> Progress: ...

    @abc.abstractmethod
    def ending(self) -> tuple[Iterable[JobStats], float] | None:
        """Once it has ended: its jobs' statistics, and the seconds that its work would take in sequence."""


def progress_of(tracker: Tracker) -> Progress:
    state = tracker.state
    waiting = summary.waiting(job.status for job in state.live_jobs() if not job.workers)
    began = state.first_submitted or (time.time() if len(state.editions) > 1 else state.manifest["created"])
    stale = tracker.site.monitor.outage.ongoing
    return Progress(state.manifest["name"], summary.call_counts(state), began, *waiting, stale)


class RunProgress(Subject):
    def __init__(self, tracker: Tracker, mode: bool | None) -> None:
        super().__init__(mode)
        self._tracker = tracker
        self._latest: tuple[object, Progress] | None = None
        tracker.notices.quiet = mode is False

    def progress(self) -> Progress:
        tracker = waits.latest(self._tracker)
        version = tracker.state, tracker.news
        if self._latest is None or self._latest[0] != version:
            self._latest = version, progress_of(tracker)
        return replace(self._latest[1], stale=tracker.site.monitor.outage.ongoing)

    def ending(self) -> tuple[Iterable[JobStats], float] | None:
        tracker = waits.latest(self._tracker)
        if not waits.holds(tracker, lambda tracker: tracker.state.done):
            return None
        state = tracker.state
        jobs = [job for job in list(state.jobs.values()) if job.submission.lane.edition is state.edition]
        stats = [summary.stats_of(job.status, summary.job_usage(job)) for job in jobs]
        return stats, sum(worker.seconds for job in jobs for worker in job.workers if not worker.rank)


class GroupProgress(Subject):
    def __init__(self, group: Group, mode: bool | None) -> None:
        super().__init__(mode)
        self._group = group

    def progress(self) -> Progress:
        # The jobs may be much older than the wait, and the speed-up must count all of their time.
        progress = self._group.progress()
        submitted = (status.submitted for _, _, status in self._group.tasks() if status.submitted)
        return replace(progress, began=min(submitted, default=progress.began))

    def ending(self) -> tuple[Iterable[JobStats], float] | None:
        if not self._group.ended():
            return None
        stats = [summary.stats_of(status, status.usage) for _, _, status in self._group.tasks()]
        return stats, sum(job.elapsed.total_seconds() for job in stats if job.elapsed)


def in_notebook() -> bool:
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class Showing:
    """Shows a subject's progress for the length of a `with` or `async with` block."""

    def __init__(self, subject: Subject | None) -> None:
        visible = in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
        self._subject = subject if subject and (visible if subject.mode is None else subject.mode) else None

    def __enter__(self) -> None:
        if self._subject:
            from slurmfun._display import screen

            screen.show(self._subject)

    def __exit__(self, *exception: object) -> None:
        self._hide().result()

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        if self._subject:
            await asyncio.shield(asyncio.wrap_future(self._hide()))

    def _hide(self) -> Future[None]:
        """Done once the last frame is drawn, so that it cannot land among what the caller prints next."""
        if self._subject and not sys.is_finalizing():
            return sys.modules["slurmfun._display.screen"].hide(self._subject)  # type: ignore[no-any-return]
        drawn: Future[None] = Future()
        drawn.set_result(None)
        return drawn
