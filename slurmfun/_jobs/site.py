"""A place where jobs run: the link to it, its scheduler and its monitor."""

import asyncio
import os
import posixpath
import re
import shlex
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from slurmfun._format.layout import ALLOCATION_VARIABLE
from slurmfun._format.status import Refusal, SbatchReply
from slurmfun._jobs.listings import Listings, OwnedJob
from slurmfun._jobs.local import Local
from slurmfun._jobs.monitor import FASTEST, Monitor
from slurmfun._jobs.scheduler import JobRequest, RefusedError, Scheduler, UnavailableError, first_cluster
from slurmfun._jobs.slurm.allocation import SlurmAndAllocations
from slurmfun._jobs.slurm.scheduler import Slurm
from slurmfun._log import logger
from slurmfun._loop import Background, Changes, background_loop
from slurmfun._options import Resources
from slurmfun._site import channel, login
from slurmfun._site.link import Link
from slurmfun._site.retry import retry_on

T = TypeVar("T")
Ssh = str | Mapping[str, Any] | None

_SEARCHES, _BETWEEN_SEARCHES = 3, 2.0
_LOCAL_NOTICE_SECONDS = 0.02


class Site:
    def __init__(
        self, link: Link, *, host: str | None = None, local: bool = False, max_jobs: int | None = None
    ) -> None:
        self.link, self.host = link, host
        self.loop = background_loop()
        self.scheduler: Scheduler = (
            Local(link, self._local_jobs_changed, max_jobs) if local else SlurmAndAllocations(link)
        )
        self._listings = Listings(self.scheduler)
        self.monitor = Monitor(self.scheduler, self._listings)
        self.background_tasks = Background(self._task_done)  # These must finish before the process exits.
        self.changes = Changes()
        self.checked_pythons: set[tuple[str, str, str]] = set()
        self.is_on_a_node = False  # Then a refusal may be only for where we are, and a login node would not get it.
        self.denial = ""  # Slurm's words, if there has been such a one.
        sites.add(self)

    @property
    def is_local(self) -> bool:
        return isinstance(self.scheduler, Local)

    def now(self) -> float:
        """The time on the cluster, whose clock may differ from this machine's."""
        return self.link.host.now() if self.link.host else time.time()

    def capture_environment(self, allocation: str = "") -> dict[str, str] | None:
        """The variables for commands and jobs, taken on the caller's thread. Over SSH they are the login's.

        They also say whether the calls are to run in this allocation, since that too holds only for this process.
        """
        if self.host:
            return None
        environment = dict(os.environ)
        if isinstance(self.scheduler, Slurm):
            self.scheduler.commands.environment = environment
        return environment | {ALLOCATION_VARIABLE: allocation} if allocation else environment

    async def full_path(self, path: str) -> str:
        if self.host and not self.link.host:
            await self.link.connect()
        return self.known_path(path)

    def known_path(self, path: str) -> str:
        """Over SSH, `~` and relative paths start from the home directory on the cluster, once that is known."""
        if not self.host:
            return os.path.expanduser(path)
        home = self.link.host.home if self.link.host else "~"
        return posixpath.normpath(posixpath.join(home, re.sub(r"^~(/|$)", "", path)))

    async def with_full_paths(self, resources: Resources) -> Resources:
        """sbatch does not expand `~`."""
        paths = {name: str(resources[name]) for name in ("chdir", "output", "error", "input") if name in resources}
        return resources | {name: await self.full_path(path) for name, path in paths.items() if path.startswith("~")}

    def warm_up(self) -> None:
        """Start the helper while the caller is still pickling."""
        self.background_tasks.start(self.link.connect())

    async def keep_trying(self, command: Callable[[], Awaitable[T]]) -> T:
        """Repeat a scheduler command for as long as the scheduler, or the link to it, is down."""

        def tell(error: BaseException) -> None:
            if isinstance(error, UnavailableError):
                self.monitor.outage.began(error)

        return await retry_on(command, (UnavailableError, channel.UnreachableError), on_error=tell)

    async def submit(self, request: JobRequest) -> SbatchReply:
        try:
            array, cluster = await self.keep_trying(lambda: self.scheduler.submit(request))
        except RefusedError as error:
            if self.is_on_a_node and "permission denied" in str(error).lower():
                self.denial = str(error).strip()
                return SbatchReply(refusal=Refusal.FULL, words=self.denial)  # This leaves the calls as they were.
            searches = {Refusal.LOST: _SEARCHES, Refusal.STRANGE: 1}.get(error.kind, 0)
            found = await self.find(request.script, request.resources, searches)
            return found or SbatchReply(refusal=error.kind, words=str(error))
        self._listings.expect(cluster, array)
        return SbatchReply(array, cluster, just_now=True)

    async def find(self, script: str, resources: Resources, searches: int = _SEARCHES) -> SbatchReply | None:
        """Look for a job by its script, more than once, as the controller may take a request after sbatch has gone."""
        cluster = first_cluster(resources)
        while searches:
            queue = await self.monitor.next_queue(cluster, within=_BETWEEN_SEARCHES / 2)
            for array, listing in (queue or {}).items():
                if f"{listing.script} ".startswith(f"{script} "):  # Some releases list its arguments after it.
                    return SbatchReply(array, cluster)
            searches -= queue is not None
            if searches:
                await asyncio.sleep(_BETWEEN_SEARCHES)
        return None

    async def cancel(self, cluster: str, jobs: Sequence[OwnedJob]) -> None:
        await self.change(cluster, jobs, lambda ids: self.scheduler.cancel(cluster, ids))
        self.monitor.ask_within(FASTEST)

    async def change(
        self,
        cluster: str,
        jobs: Sequence[OwnedJob],
        command: Callable[[list[str]], Awaitable[None]],
        *,
        only_waiting: bool = False,
    ) -> None:
        """Run a command for those of these jobs that the queue shows to be their owners'.

        Every command that cancels or changes a job goes through here. Each attempt looks at the queue again, since
        a controller that was down may come back with no state.
        """

        async def attempt() -> list[OwnedJob]:
            own, not_listed_yet = await self._listings.sort_out(cluster, jobs, only_waiting=only_waiting)
            if own:
                await command(own)
            return not_listed_yet

        while jobs := await self.keep_trying(attempt):
            await asyncio.sleep(_BETWEEN_SEARCHES)

    def _local_jobs_changed(self) -> None:
        self.monitor.ask_within(_LOCAL_NOTICE_SECONDS)

    def _task_done(self, error: BaseException | None) -> None:
        if error:
            logger.error("%s", error)
        self.changes.announce()


sites: weakref.WeakSet[Site] = weakref.WeakSet()
_shared: dict[object, Site] = {}
_local_link: list[Link] = []
_inherited: list[object] = []


def _forget_in_child() -> None:
    _inherited.append([*sites, *_local_link])  # They are kept alive, so that none of their tasks is cancelled.
    for collection in (sites, _shared, _local_link):
        collection.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def local_link() -> Link:
    """The helper on this machine, which all sites and mirrors share."""
    if not _local_link:
        _local_link.append(Link(channel.open_pipe, "the helper process"))
    return _local_link[0]


def site_here(*, local: bool, max_jobs: int | None = None) -> Site:
    """Every Cluster on this machine shares one monitor, and one account of its cores."""
    key = ("local", max_jobs) if local else ("slurm", os.environ.get("SLURM_CONF"))
    return _shared.get(key) or _shared.setdefault(key, Site(local_link(), local=local, max_jobs=max_jobs))


def site_over_ssh(host: str, ssh: Ssh, python: str, setup: str) -> Site:
    first_line = login.first_line(python, setup)
    opener: channel.Opener | None = None

    async def connect() -> channel.Channel:
        nonlocal opener
        if isinstance(ssh, str):
            return await channel.open_command(shlex.split(ssh), host, first_line)
        if opener is None:
            from slurmfun._site.ssh import SshOpener

            opener = SshOpener(host, ssh or {}, first_line)
        return await opener()

    site = Site(Link(connect, host), host=host)
    weakref.finalize(site, site.loop.call_soon_threadsafe, site.link.close).atexit = False
    return site
