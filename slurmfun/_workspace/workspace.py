"""All the runs that one process has open, and the coordinators of their sites."""

import os
import threading
import weakref
from collections.abc import Mapping

from slurmfun._core.run.view import Variables
from slurmfun._format.layout import Manifest
from slurmfun._jobs.site import Site, site_here
from slurmfun._run.directory import RunDirectory
from slurmfun._run.open_run import OpenRun
from slurmfun._run.results import mirror
from slurmfun._run.results.storage import Storage
from slurmfun._site.link import Link
from slurmfun._workspace.coordinator import Coordinator


class Workspace:
    """A run stays open for as long as something is under way in it, or a handle refers to it."""

    def __init__(self) -> None:
        self._runs: weakref.WeakValueDictionary[tuple[Link, str], OpenRun] = weakref.WeakValueDictionary()
        self._workdirs: weakref.WeakKeyDictionary[OpenRun, str] = weakref.WeakKeyDictionary()
        self._coordinators: weakref.WeakValueDictionary[Site, Coordinator] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()

    def coordinator(self, site: Site) -> Coordinator:
        with self._lock:
            return self._coordinators.get(site) or self._coordinators.setdefault(site, Coordinator(site, self))

    def coordinators(self) -> list[Coordinator]:
        with self._lock:
            return list(self._coordinators.values())

    def runs(self) -> list[OpenRun]:
        """Any thread may ask."""
        with self._lock:
            return list(self._workdirs)

    def new_run(
        self, site: Site, workdir: str, root: str, manifest: Manifest, variables: Mapping[int, Variables]
    ) -> OpenRun:
        """Nothing else finds it until it is registered. `workdir` is as the user gave it, which names the mirror."""
        directory = RunDirectory(site.link, root)
        if site.host:
            folder = mirror.mirrors_of(site.host, workdir)
            storage: Storage = mirror.MirroredStorage(directory, f"{folder}/{manifest['id']}")
        else:
            storage = Storage(directory)
            if manifest["scheduler"] != site.scheduler.name:  # A run stays with the scheduler that it has.
                site = site_here(local=manifest["scheduler"] == "local")
        run = self.coordinator(site).open(storage, manifest, variables)
        with self._lock:
            self._workdirs[run] = workdir
        return run

    def register(self, run: OpenRun) -> OpenRun:
        """Make this the one that stands for its run, unless there is one already. Gives the one that does."""
        key = run.site.link, run.view.root
        if (known := self._runs.get(key)) is None or known.view.is_gone:
            known = self._runs[key] = run
        return known

    def known_at(self, root: str, beside: OpenRun) -> OpenRun | None:
        return self._runs.get((beside.site.link, root))

    async def open_at(self, root: str, beside: OpenRun) -> OpenRun:
        manifest, workdir = await RunDirectory(beside.site.link, root).read_manifest(), os.path.dirname(root)
        if (known := self.known_at(root, beside)) and not known.view.is_gone:
            return known
        if workdir == os.path.dirname(beside.view.root):
            workdir = self._workdirs[beside]
        return self.register(self.new_run(beside.site, workdir, root, manifest, {0: beside.view.latest_variables}))

    def ids_with_requests(self) -> set[str]:
        return {run.view.id for run in self.runs() if run.view.requests}


_current = Workspace()
_inherited: list[Workspace] = []


def current() -> Workspace:
    return _current


def _start_afresh_in_child() -> None:
    global _current
    _inherited.append(_current)  # It is kept alive, so that none of its tasks is cancelled.
    _current = Workspace()


os.register_at_fork(after_in_child=_start_afresh_in_child)
