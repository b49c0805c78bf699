"""What a `Job` handle reads from, and the kind of it for any Slurm job or array that is not part of a run."""

from __future__ import annotations

import abc
import asyncio
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace

from slurmfun._core.run import summary
from slurmfun._core.run.outcomes import State
from slurmfun._errors import WaitTimeoutError
from slurmfun._format import logs
from slurmfun._format.owners import Owner
from slurmfun._format.status import UNKNOWN, JobStatus, Usage, merge_usage
from slurmfun._jobs.monitor import ACCOUNTING_SECONDS
from slurmfun._jobs.scheduler import array_of
from slurmfun._jobs.site import Site
from slurmfun._jobs.slurm.parsers import expand_log_pattern
from slurmfun._jobs.watch import Watch
from slurmfun._loop import soon
from slurmfun._site import files
from slurmfun._site.link import Link

_live_jobs: weakref.WeakValueDictionary[Hashable, ExternalJob] = weakref.WeakValueDictionary()
_submitted: weakref.WeakValueDictionary[tuple[str | None, str], _Token] = weakref.WeakValueDictionary()


class _Token:
    """Stands for a job from before sbatch has given its id, so that its hash is known at once and never changes."""


class JobSource(abc.ABC):
    """The methods that are not async may run on any thread, apart from `follow`."""

    site: Site
    cluster = ""
    identity: Hashable  # It is equal for all handles of one job.

    @property
    @abc.abstractmethod
    def id(self) -> str: ...

    @property
    @abc.abstractmethod
    def owner(self) -> Owner:
        """What tells it from another job with the same id. It can be asked for once there is an id."""

    @abc.abstractmethod
    def statuses(self) -> dict[str, JobStatus]:
        """One for each task. Empty until anything is known."""

    @abc.abstractmethod
    def log_path(self, job: str) -> str: ...

    def error_path(self, job: str) -> str:
        """Where the job's standard error goes. That is its log, unless a script has asked for a file of its own."""
        return self.log_path(job)

    @abc.abstractmethod
    def follow(self, *, eager: bool) -> None:
        """Make sure that it is being watched, or raise why it cannot be."""

    @abc.abstractmethod
    def cancel(self) -> None: ...

    def state(self) -> State:
        return summary.group_state(map(summary.status_state, self.statuses().values()))

    def usage(self) -> Usage:
        return merge_usage(*(status.usage for status in self.statuses().values()))

    def representative(self) -> tuple[str, JobStatus]:
        """Of an array, the first task that is in the state of the whole."""
        statuses = sorted(self.statuses().items(), key=lambda item: (len(item[0]), item[0]))
        state = self.state()
        matching = (item for item in statuses if summary.status_state(item[1]) is state)
        return next(matching, statuses[0] if statuses else (self.id, JobStatus(UNKNOWN)))

    def ended(self) -> bool:
        """A job that has left the queue has not ended until accounting has had its say."""
        statuses = self.statuses().values()
        return bool(statuses) and all(
            status.over and (status.accounted or status.state != UNKNOWN) for status in statuses
        )

    def accounted(self) -> bool:
        return all(status.accounted for status in self.statuses().values())

    async def wait(self, timeout: float | None) -> None:
        try:
            async with asyncio.timeout(timeout):
                while not self.ended():
                    self.follow(eager=True)
                    await self.site.changes.next()
        except TimeoutError:
            raise WaitTimeoutError(
                f"job {self.id} has not ended after {timeout:g} s. Only the wait has ended; the job goes on."
            ) from None
        if not self.accounted():
            self.follow(eager=True)
            await self.site.changes.until(self.accounted, ACCOUNTING_SECONDS)

    async def log(self, lines: int | None, job: str | None = None) -> str:
        link, path = await self._locate_log(job)
        if lines is None:
            return (await link.call(files.read, path) or b"").decode(errors="replace")
        return await link.call(logs.tail, path, lines) or ""

    async def _locate_log(self, job: str | None) -> tuple[Link, str]:
        return self.site.link, self.log_path(job or self.representative()[0])

    def _scancel(self) -> None:
        self.site.background_tasks.start(self.site.cancel(self.cluster, [(self.id, self.owner)]))


class ExternalJob(JobSource):
    """Its id may come later, from sbatch."""

    def __init__(self, site: Site, cluster: str, interval: float | None) -> None:
        self.site, self.cluster, self._interval = site, cluster, interval
        self.error: BaseException | None = None
        self.listeners: set[Callable[[], None]] = set()
        self._id = ""
        self._watch: Watch | None = None
        self.identity = _Token()
        self._ours = False  # Whether this process submitted it.
        self._cancel_wanted = False
        self._must_watch_again = False

    @classmethod
    def with_id(
        cls, site: Site, cluster: str, id: str, interval: float | None, owner: Owner | None = None
    ) -> ExternalJob:
        """The handles of a live job share one watch. With no `owner`, the id means the job that has it now."""
        if (job := _live_jobs.get((site, cluster, id, owner))) is None or job.ended():
            job = _live_jobs[site, cluster, id, owner] = cls(site, cluster, interval)
            job.identity = _submitted.get((site.host, id)) or (site.host, id)
            job.identify(id, owner=owner)
        return job

    @property
    def id(self) -> str:
        return self._id

    @property
    def owner(self) -> Owner:
        assert self._watch
        return self._watch.owner

    def identify(self, id: str, *, submitted: float | None = None, owner: Owner | None = None) -> None:
        """`submitted` is when this process began to submit the job, if it did."""
        owner = owner or Owner()
        self._id, self._ours = id, submitted is not None
        if isinstance(self.identity, _Token):
            _submitted[self.site.host, id] = self.identity
        self._watch = Watch(
            array_of(id),
            self.cluster,
            {id: JobStatus()},
            self._changed,
            owner.since(submitted) if submitted else owner,
            discover="_" not in id,
            interval=self._interval,
        )
        soon(self._begin)

    def _begin(self) -> None:
        assert self._watch
        self._note_that_it_exists()
        self.site.monitor.add(self._watch, 1 if self._ours else 0.05)
        if self._cancel_wanted:
            self._scancel()
        self.site.changes.announce()

    def _note_that_it_exists(self) -> None:
        """A job that is submitted later is another one. The time on the cluster is known once the link is up."""
        if self._watch and self.owner.latest is None and (host := self.site.link.host):
            self._watch.owner = self.owner.until(host.now())

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.site.changes.announce()

    def _changed(self) -> None:
        assert self._watch
        self._note_that_it_exists()
        self._watch.changed.clear()
        self.error = self._watch.error
        if self.error or (self.ended() and self.accounted()):
            self.site.monitor.remove(self._watch)
        for listener in list(self.listeners):
            listener()
        self.site.changes.announce()

    def statuses(self) -> dict[str, JobStatus]:
        if self._watch is None or not (self._watch.checked or self._ours):
            return {}
        return dict(self._watch.statuses)

    def state(self) -> State:
        if self.statuses():
            return super().state()
        return State.unknown if self._watch else State.failed if self.error else State.queued

    def log_path(self, job: str, *, errors: bool = False) -> str:
        assert self._watch
        listing = replace(self._watch.listing, jobs={job: self._watch.statuses[job]})
        return expand_log_pattern(listing, job, errors=errors)

    def error_path(self, job: str) -> str:
        return self.log_path(job, errors=True)

    async def log(self, lines: int | None, job: str | None = None) -> str:
        await self.until_looked_up()
        assert self._watch
        return await super().log(lines, job) if self._watch.listing.cwd else ""

    async def until_looked_up(self) -> None:
        """Wait until the job has an id, and Slurm has been asked about it once."""
        await self.until_submitted()
        assert self._watch
        if not self._watch.checked:
            await self.site.monitor.next_queue(self.cluster)

    async def until_submitted(self) -> None:
        await self.site.changes.until(lambda: self._watch or self.error)
        self.follow(eager=False)

    def follow(self, *, eager: bool) -> None:
        if error := self.error:
            if self._watch:  # The next wait tries again.
                self.error = self._watch.error = None
                self._must_watch_again = True
            raise error
        if self._must_watch_again:
            self._must_watch_again = False
            self._begin()
        if self._watch:
            self._watch.eager |= eager

    def cancel(self) -> None:
        soon(self._cancel_now_or_later)

    def _cancel_now_or_later(self) -> None:
        self._cancel_wanted = self._watch is None
        if self._watch:
            self._scancel()
