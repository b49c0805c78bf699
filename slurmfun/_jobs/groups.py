"""Waiting for several jobs at once, telling of their failures as they are seen."""

import contextlib
import posixpath
import time
from collections.abc import Iterator
from typing import NamedTuple

from slurmfun._core.run import summary
from slurmfun._core.run.diagnosis import CANNOT_OPEN_LOG, diagnose, how_it_ended, job_on
from slurmfun._core.run.outcomes import State
from slurmfun._core.run.summary import Progress
from slurmfun._errors import SubmitError
from slurmfun._format import logs
from slurmfun._format.events import Cause, Failure
from slurmfun._format.status import JobStatus
from slurmfun._jobs.external import JobSource
from slurmfun._jobs.listings import OwnedJob
from slurmfun._jobs.monitor import ACCOUNTING_SECONDS
from slurmfun._jobs.site import Site
from slurmfun._jobs.slurm.replies import stuck_warning
from slurmfun._log import FAILURES_IN_FULL, logger, quote_log
from slurmfun._site import files


class FailedJob(NamedTuple):
    source: JobSource
    failure: Failure
    quoted_logs: str  # The name and the end of each of its logs.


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

    async def wait(self, *, stop_on_error: bool) -> FailedJob | None:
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
            finished, failed = self.ended(), await self._tell()
            if failed and stop_on_error:
                await self._cancel_the_rest()
                return failed
            if finished:
                break
            await self._site.changes.next(at_most=1)  # A run's job may belong to another site.
        self._site.monitor.ask_within(1)
        await self._site.changes.until(lambda: all(source.accounted() for source in self._sources), ACCOUNTING_SECONDS)
        return None

    async def _tell(self) -> FailedJob | None:
        first = None
        for source, job, status in list(self.tasks()):
            if status.reason not in self._warned and (words := stuck_warning(job, status)):
                self._warned.add(status.reason)
                logger.warning("%s", words)
            state = summary.status_state(status)
            if job in self._told or state in (State.queued, State.running, State.finished):
                continue
            if state is State.unknown:
                if status.accounted:
                    self._told.add(job)
                    logger.warning("job %s is unknown: neither squeue nor sacct has it, so check the id", job)
                continue
            self._told.add(job)
            if first is None or len(self._told) <= FAILURES_IN_FULL:
                failed = await _explain(source, job, status)
                first = first or failed
                if len(self._told) <= FAILURES_IN_FULL:
                    logger.error("%s", f"{failed.failure.message}\n{failed.quoted_logs}".rstrip())
        return first

    async def _cancel_the_rest(self) -> None:
        to_cancel: dict[tuple[Site, str], list[OwnedJob]] = {}
        for source in self._sources:
            if source.id and not source.ended():
                to_cancel.setdefault((source.site, source.cluster), []).append((source.id, source.owner))
            elif not source.id:
                source.cancel()
        for (site, cluster), ids in to_cancel.items():
            site.background_tasks.start(site.cancel(cluster, ids))
        await self._site.changes.until(lambda: not self._site.background_tasks, 3)


async def _explain(source: JobSource, job: str, status: JobStatus) -> FailedJob:
    """Why a job has failed, from its status and from what it has written."""
    who = job_on(job, status.nodes)
    log, errors = source.log_path(job), source.error_path(job)
    if status.signal == CANNOT_OPEN_LOG:
        words = await _why_not_opened(source.site, [log, errors])
        return FailedJob(source, Failure(Cause.SETUP, f"{who} did not start, because {words}"), "")
    tail = ""
    with contextlib.suppress(OSError):  # It may be another user's.
        tail = logs.without_overwritten(await source.log(logs.TAIL_LINES, job))
    quoted = quote_log(log, tail)
    if errors != log:
        error_tail = None
        with contextlib.suppress(OSError):
            error_tail = await source.site.link.call(logs.last_words, errors)
        quoted += "\n" + quote_log(errors, error_tail or "", "error file")
        tail += error_tail or ""
    cause, words = diagnose(status, tail)
    if cause in (Cause.CRASH, Cause.SETUP):  # For these, `diagnose` would speak of a function.
        words = how_it_ended(status)
    return FailedJob(source, Failure(cause, f"{who} {words}", log_tail=tail), quoted)


async def _why_not_opened(site: Site, paths: list[str]) -> str:
    """Slurm tells only that it could not open one of the job's files."""
    for path in paths:
        folder = posixpath.dirname(path)
        with contextlib.suppress(OSError):
            if not await site.link.call(files.exists, folder):
                return f"Slurm could not create {path}: the folder {folder} does not exist. Make it first."
    names = " or ".join(dict.fromkeys(paths))
    return f"Slurm could not open {names}, or the file that --input names. Can the node write there, and read that?"
