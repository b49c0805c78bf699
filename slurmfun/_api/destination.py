"""Where a Cluster's work goes. It is settled at first use, so that making a Cluster does no I/O."""

import functools
import itertools
import os
import re
import shutil
import threading

from slurmfun._errors import OptionError
from slurmfun._jobs.site import Site, Ssh, site_here, site_over_ssh
from slurmfun._log import logger
from slurmfun._loop import background_loop
from slurmfun._options import Layer
from slurmfun._run.results.storage import DEFAULT_WORKDIR
from slurmfun._submit.settings import default_python
from slurmfun._workspace import shutdown, workspace
from slurmfun._workspace.catalog import Catalog
from slurmfun._workspace.coordinator import Coordinator

_FALLBACK_JOBS = 4
_MEANT_FOR_SLURM = ("partition", "account", "qos", "reservation", "constraint", "nodelist", "clusters")


class Destination:
    def __init__(
        self, host: str | None, ssh: Ssh, *, local: bool = False, may_fall_back: bool = True, allocation: str = ""
    ) -> None:
        if host is not None and not (isinstance(host, str) and re.fullmatch(r"[^\s-]\S*", host := host.strip())):
            raise OptionError(f'the host must be what you would give to ssh, such as "me@login", not {host!r}')
        if ssh is not None and (host is None or not isinstance(ssh, str | dict) or ssh == ""):
            raise OptionError('ssh= goes with a host, and is a dict of asyncssh options or a command such as "ssh"')
        self.host, self.ssh, self.local, self._may_fall_back = host, ssh, local, may_fall_back
        self.allocation = allocation  # The id of the job in which calls run, if they are not submitted.
        self.submits = itertools.count(1)
        self._remote: Site | None = None
        self._lock = threading.Lock()

    def site(self, options: Layer, *, to_run: bool = False) -> Site:
        shutdown.prepare_child_process()
        if self.host:
            with self._lock:
                if self._remote is None or self._remote.loop is not background_loop():  # A forked child needs its own.
                    python, setup = options.get("python", default_python(remote=True)), options.get("setup", "")
                    self._remote = site_over_ssh(self.host, self.ssh, python, setup)
                return self._remote
        if self.local or not self._may_fall_back or shutil.which("sbatch"):
            return site_here(local=self.local)
        if to_run:
            for name in (name for name in _MEANT_FOR_SLURM if name in options):
                raise OptionError(
                    f"{name} was given, but there is no sbatch on PATH. Load Slurm, name a login node with "
                    "Cluster(host), or use Cluster.local() to run on this machine."
                )
            _announce_fallback()
        return site_here(local=True, max_jobs=_FALLBACK_JOBS)

    def coordinator(self, options: Layer) -> Coordinator:
        return workspace.current().coordinator(self.site(options))

    def expected_scheduler(self, catalog: Catalog) -> str | None:
        """Where the user expects work to go. Falling back on local processes was not their choice."""
        return catalog.site.scheduler.name if self.local or not catalog.site.is_local else None

    def catalog(self, options: Layer, *, to_run: bool = False) -> Catalog:
        site = self.site(options, to_run=to_run)
        workdir = options.get("workdir") or os.environ.get("SLURMFUN_WORKDIR", "").strip() or DEFAULT_WORKDIR
        if not self.host:
            workdir = os.path.abspath(os.path.expanduser(workdir))
        if re.search(r"[\\\n]", workdir):
            raise OptionError(f"workdir: Slurm cannot write logs below {workdir!r}, for its backslash or newline")
        return Catalog(workspace.current(), site, workdir.rstrip("/"), site.capture_environment(self.allocation))


@functools.cache
def _announce_fallback() -> None:
    logger.warning("there is no sbatch on PATH, so the work runs here, in at most %d processes", _FALLBACK_JOBS)
