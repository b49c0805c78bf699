"""A place where jobs run: its link, its scheduler, its monitor, and the work that is under way there."""

from __future__ import annotations

import os
import posixpath
import re
import shlex
import weakref
import zlib
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from slurmfun._jobs.local import Local
from slurmfun._jobs.monitor import FASTEST, Monitor
from slurmfun._jobs.scheduler import Scheduler, UnavailableError
from slurmfun._jobs.slurm.scheduler import Slurm
from slurmfun._log import logger
from slurmfun._loop import Background, Changes, engine_loop
from slurmfun._site import channel
from slurmfun._site.link import Link
from slurmfun._site.retry import persist

if TYPE_CHECKING:
    from slurmfun._runs.jobs import OtherJob
    from slurmfun._runs.tracker import Tracker

T = TypeVar("T")
Ssh = str | Mapping[str, Any] | None

DEFAULT_WORKDIR = "~/.slurmfun"
_LOCAL_NOTICE_SECONDS = 0.02


class Site:
    def __init__(
        self, link: Link, *, host: str | None = None, local: bool = False, max_jobs: int | None = None
    ) -> None:
        self.link, self.host = link, host
        self.loop = engine_loop()
        self.scheduler: Scheduler = Local(link, self._local_jobs_changed, max_jobs) if local else Slurm(link)
        self.monitor = Monitor(self.scheduler)
        self.trackers: weakref.WeakValueDictionary[str, Tracker] = weakref.WeakValueDictionary()  # By root.
        self.other_jobs: weakref.WeakValueDictionary[tuple[str, str], OtherJob] = weakref.WeakValueDictionary()
        self.active: set[Tracker] = set()
        self.errands = Background(self._errand_done)  # What must be sent before the process exits.
        self.changes = Changes()
        self.checked_pythons: set[tuple[str, str, str]] = set()
        sites.add(self)

    @property
    def is_local(self) -> bool:
        return isinstance(self.scheduler, Local)

    def capture_environment(self) -> dict[str, str] | None:
        """The variables for commands and jobs, taken on the caller's thread. None: the far login's."""
        if self.host:
            return None
        environment = dict(os.environ)
        if isinstance(self.scheduler, Slurm):
            self.scheduler.commands.environment = environment
        return environment

    async def far_path(self, path: str) -> str:
        """Over SSH, `~` and relative paths start from the far home."""
        if not self.host:
            return os.path.expanduser(path)
        return posixpath.normpath(
            posixpath.join((self.link.host or await self.link.connect()).home, re.sub(r"^~(/|$)", "", path))
        )

    def mirror_directory(self, workdir: str) -> str:
        """Where this machine keeps its copies of the runs in a far work directory."""
        place = re.sub(r"[^\w@.-]", "_", str(self.host)) + f"-{zlib.crc32(os.fsencode(workdir)):08x}"
        return os.path.expanduser(f"{DEFAULT_WORKDIR}/.mirrors/{place}")

    def warm_up(self) -> None:
        """Start the helper while the caller is still pickling."""
        self.errands.start(self.link.connect())

    async def insist(self, command: Callable[[], Awaitable[T]]) -> T:
        """Repeat a scheduler command for as long as the scheduler, or the link to it, is down."""

        def tell(error: BaseException) -> None:
            if isinstance(error, UnavailableError):
                self.monitor.outage.began(error)

        return await persist(command, (UnavailableError, channel.UnreachableError), on_fault=tell)

    async def cancel(self, cluster: str, jobs: list[str]) -> None:
        await self.insist(lambda: self.scheduler.cancel(cluster, jobs))
        self.monitor.ask_within(FASTEST)

    def _local_jobs_changed(self) -> None:
        self.monitor.ask_within(_LOCAL_NOTICE_SECONDS)

    def _errand_done(self, error: BaseException | None) -> None:
        if error:
            logger.error("%s", error)
        self.changes.announce()


sites: weakref.WeakSet[Site] = weakref.WeakSet()
_shared: dict[object, Site] = {}
_near: list[Link] = []
_inherited: list[object] = []


def _forget_in_child() -> None:
    _inherited.append([*sites, *_near])  # Never collected, as that would cancel the parent's tasks here.
    for collection in (sites, _shared, _near):
        collection.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def near_link() -> Link:
    """The helper on this machine, which all sites and mirrors share."""
    if not _near:
        _near.append(Link(channel.open_pipe, "the helper process"))
    return _near[0]


def site_here(*, local: bool, max_jobs: int | None = None) -> Site:
    """Every Cluster on this machine shares one monitor, and one account of its cores."""
    key = ("local", max_jobs) if local else ("slurm", os.environ.get("SLURM_CONF"))
    return _shared.get(key) or _shared.setdefault(key, Site(near_link(), local=local, max_jobs=max_jobs))


def site_over_ssh(host: str, ssh: Ssh, python: str, setup: str) -> Site:
    greeting = channel.login_greeting(python, setup)
    opener: channel.Opener | None = None

    async def connect() -> channel.Channel:
        nonlocal opener
        if isinstance(ssh, str):
            return await channel.open_command(shlex.split(ssh), host, greeting)
        if opener is None:
            from slurmfun._site.ssh import SshOpener

            opener = SshOpener(host, ssh or {}, greeting)
        return await opener()

    site = Site(Link(connect, host), host=host)
    weakref.finalize(site, site.loop.call_soon_threadsafe, site.link.close).atexit = False
    return site
