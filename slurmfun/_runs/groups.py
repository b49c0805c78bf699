"""Waiting for several jobs at once, telling of their failures as they are seen."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from slurmfun._core import summary
from slurmfun._core.diagnosis import diagnose, how_it_ended
from slurmfun._core.summary import Progress, State
from slurmfun._errors import SubmitError
from slurmfun._format import logs
from slurmfun._format.events import Cause, Fault
from slurmfun._format.status import JobStatus
from slurmfun._log import logger
from slurmfun._runs.jobs import JobSource
from slurmfun._runs.notices import FAILURES_IN_FULL, quote_log, warn_if_stuck
from slurmfun._runs.site import Site
from slurmfun._runs.waits import ACCOUNTING_SECONDS


@dataclass(frozen=True)
class Casualty:
    source: JobSource
    fault: Fault
    log_path: str


class Group:
    def __init__(self, site: Site, sources: list[JobSource]) -> None:
        self._site, self._sources = site, sources
        self._began = time.time()
        self._told: set[str] = set()
        self._warned: set[str] = set()

    def tasks(self) -> Iterator[tuple[JobSource, str, JobStatus]]:
        return ((source, job, status) for source in self._sources for job, status in source.statuses().items())

    def ended(self) -> bool:
        return all(source.ended() for source in self._sources)

    def progress(self) -> Progress:
        statuses = [status for _, _, status in self.tasks()]
        counts = dict.fromkeys(State, 0)
        for status in statuses:
            counts[summary.status_state(status)] += 1
        return Progress("jobs", counts, self._began, *summary.waiting(statuses), self._site.monitor.outage.ongoing)

    async def wait(self, *, stop_on_error: bool) -> Casualty | None:
        """Until all have ended; or, with `stop_on_error`, until one fails, which cancels the rest."""
        while True:
            ended = all(status.over for _, _, status in self.tasks())
            try:
                for source in self._sources:
                    source.follow(eager=ended and bool(source.statuses()))
            except SubmitError:
                if stop_on_error:
                    await self._cancel_the_rest()
                raise
            finished, casualty = self.ended(), await self._tell()
            if casualty and stop_on_error:
                await self._cancel_the_rest()
                return casualty
            if finished:
                break
            await self._site.changes.next(at_most=1)  # A run's job may belong to another site.
        self._site.monitor.ask_within(1)
        await self._site.changes.until(lambda: all(source.accounted() for source in self._sources), ACCOUNTING_SECONDS)
        return None

    async def _tell(self) -> Casualty | None:
        first = None
        for source, job, status in list(self.tasks()):
            warn_if_stuck("", job, status, self._warned)
            state = summary.status_state(status)
            if job in self._told or state in (State.queued, State.running, State.finished):
                continue
            if state is State.unknown:
                if status.accounted:
                    self._told.add(job)
                    logger.warning("job %s is unknown: neither the queue nor accounting has it", job)
                continue
            self._told.add(job)
            if first is None or len(self._told) <= FAILURES_IN_FULL:
                tail = ""
                with contextlib.suppress(OSError):  # It may be another user's.
                    tail = await source.log(logs.TAIL_LINES, job)
                cause, words = diagnose(status, tail)
                words = how_it_ended(status) if cause in (Cause.CRASH, Cause.SETUP) else words
                casualty = Casualty(source, Fault(cause, f"job {job} {words}", log_tail=tail), source.log_path(job))
                first = first or casualty
                if len(self._told) <= FAILURES_IN_FULL:
                    logger.error("%s\n%s", casualty.fault.message, quote_log(casualty.log_path, tail))
        return first

    async def _cancel_the_rest(self) -> None:
        doomed: dict[tuple[Site, str], list[str]] = {}
        for source in self._sources:
            if source.id and not source.ended():
                doomed.setdefault((source.site, source.cluster), []).append(source.id)
            elif not source.id:
                source.cancel()
        for (site, cluster), ids in doomed.items():
            site.errands.start(site.cancel(cluster, ids))
        await self._site.changes.until(lambda: not self._site.errands, 3)
