"""Following the runs that a stage needs, and passing on or ending its held calls when their wait is over."""

import asyncio
import hashlib
import json
import os
import time
from collections.abc import AsyncIterator

from slurmfun._core.between import needs
from slurmfun._core.between.needs import After, Source, Verdict
from slurmfun._core.run.outcomes import State
from slurmfun._core.run.phases import Phase
from slurmfun._core.run.requests import Request, Store
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._errors import ConnectError, RunNotFoundError, SlurmfunError
from slurmfun._format.events import Cause, ClassesCopied, Failure
from slurmfun._format.layout import RELATIVE
from slurmfun._format.ranges import Ranges
from slurmfun._format.stage_inputs import InputFile
from slurmfun._jobs.external import ExternalJob
from slurmfun._run.open_run import OpenRun
from slurmfun._site import files
from slurmfun._site.cache import copying
from slurmfun._workspace.finder import Finder
from slurmfun._workspace.watched_runs import WatchedRuns

# Calls that become ready go out together, once a second in the stage's first minute, and then ever less often.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL, _LONGEST_INTERVAL_FOR_WORKERS = 1.0, 30.0, 5.0


class HeldCalls:
    def __init__(self, stage: OpenRun, finder: Finder) -> None:
        self._stage = stage
        self._finder = finder
        self._inputs: dict[str, OpenRun | None] = {}  # By the name that the calls use. None if it has been deleted.
        self._watched = WatchedRuns(stage)
        self._started: set[str] = set()  # The runs that we have asked to be followed.
        self._jobs: list[ExternalJob] = []
        self._copied: dict[str, str] = {}  # For each file of classes in another run, the path of our copy.
        self._judged: list[object] = []  # What the last verdicts rested on, if nothing is left to do about them.
        self._first_release: float | None = None
        self._next_release = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def requests(self) -> AsyncIterator[Request]:
        """Fail the calls whose inputs have failed, and release those whose inputs are stored."""
        if not self._stage.snapshot.awaiting_inputs:
            return
        sources, after = await self._sources(), self._after()
        grounds: list[object] = [self._stage.view.entries, after, *sources.values()]
        if grounds == self._judged:
            return
        self._judged = []
        verdicts = needs.judge(self._stage.snapshot, sources, after)
        for verdict in (each for each in verdicts if each.failed):
            yield needs.failing(verdict)
        if ready := [verdict for verdict in verdicts if verdict.ready]:
            if not self._is_time_to_release():
                return
            for verdict in ready:
                async for request in self._release(verdict, sources):
                    yield request
        self._judged = grounds

    def stop(self) -> None:
        self._watched.clear()
        if self._timer:
            self._timer.cancel()
        self._inputs, self._started, self._jobs, self._judged, self._timer = {}, set(), [], [], None

    def _wake(self) -> None:
        if self._stage.view.following:
            self._stage.follow()

    async def _sources(self) -> dict[str, Source]:
        inputs, roots = self._inputs, self._stage.view.input_roots
        for name in roots.keys() - inputs.keys():
            try:
                inputs[name] = await self._finder.open_at(roots[name], self._stage)
            except RunNotFoundError:
                inputs[name] = None
        sources = {name: await self._source(name, os.path.basename(root), inputs[name]) for name, root in roots.items()}
        # A run's failures are about to be taken back if this process has just resubmitted it.
        failing = {name: each for name, each in sources.items() if each.snapshot and each.snapshot.failed}
        asked = self._finder.ids_with_requests() if failing else ()
        for name, source in failing.items():
            run = inputs[name]
            if source.id in asked or (run and run.snapshot is not source.snapshot):
                sources[name] = source._replace(is_current=False)
        return sources

    async def _source(self, name: str, id: str, run: OpenRun | None) -> Source:
        """Waiting for a stage drives the stages before it."""
        if run is None or run.view.is_gone or (name in self._started and isinstance(run.view.error, RunNotFoundError)):
            return Source(id, is_deleted=True)
        view = run.view
        if view.snapshot.final:
            return Source(id, view.snapshot)
        self._watched.add(run)
        is_idle = view.phase is Phase.IDLE
        if is_idle and view.error and name in self._started:
            raise SlurmfunError(f"run {id}, which this run needs, cannot be followed: {view.error}")
        if is_idle and not (view.entries and view.snapshot.done):
            is_behind = True
        else:  # Another process may have resubmitted some of its calls, or added to them.
            is_behind = bool(is_idle or view.snapshot.failed) and await run.is_behind()
        if is_behind:
            self._started.add(name)
            run.follow()
        is_current = not is_behind and view.phase is not Phase.INSPECTING
        return Source(id, view.snapshot if view.entries else None, is_current)

    def _after(self) -> After | Failure:
        """How the jobs of `after=` stand."""
        site, snapshot = self._stage.site, self._stage.snapshot
        self._jobs = self._jobs or [
            ExternalJob.with_id(site, cluster, id, None, snapshot.input_owners.get(id))
            for id, cluster in snapshot.input_jobs
        ]
        for job in self._jobs:
            job.listeners.add(self._wake)
            try:
                job.follow(eager=True)
            except ConnectError:
                raise
            except SlurmfunError as error:
                return Failure(Cause.DEPENDENCY, f"it needs job {job.id}, which cannot be followed: {error}")
            if job.ended() and job.state() is not State.finished:
                slurm_state = job.representative()[1].state
                fate = "Slurm knows nothing of" if job.state() is State.unknown else f"ended as {slurm_state}"
                return Failure(Cause.DEPENDENCY, f"it needs job {job.id}, which {fate}")
        return After.MET if all(job.ended() for job in self._jobs) else After.WAITING

    def _is_time_to_release(self) -> bool:
        """If it is not, the stage is woken when it is."""
        now = time.monotonic()
        if now < self._next_release:
            if self._timer:
                self._timer.cancel()
            self._timer = self._stage.site.loop.call_later(self._next_release - now, self._wake)
            return False
        self._first_release = self._first_release or now
        has_workers = self._stage.snapshot.settings[-1].policy.workers
        longest = _LONGEST_INTERVAL_FOR_WORKERS if has_workers else _LONGEST_INTERVAL
        self._next_release = now + min(longest, max(_SHORTEST_INTERVAL, (now - self._first_release) / 60))
        return True

    async def _release(self, verdict: Verdict, sources: dict[str, Source]) -> AsyncIterator[Request]:
        """Tell the jobs where the inputs of the ready calls lie. Each file is named after its content."""
        own, view = self._stage.storage.directory, self._stage.view
        snapshots = {name: source.snapshot for name, source in sources.items() if source.snapshot}
        passing = (need for need in verdict.needs if not need.orders_only)
        needed = needs.needed(passing, verdict.ready, {name: each.size for name, each in snapshots.items()})
        roots = view.input_roots
        found = await own.link.each(files.exists, [(roots[name] + RELATIVE.manifest,) for name in needed])
        if deleted := [name for name, exists in zip(needed, found, strict=True) if not exists]:
            self._inputs.update(dict.fromkeys(deleted))
            self._wake()
            return
        classes: dict[str, str] = {}
        paths: dict[str, str] = {}
        writes = []
        for name, calls in needed.items():
            classes |= (copies := await self._copy_classes(roots[name], snapshots[name]))
            place = view.snapshot.input_runs[name]
            data = json.dumps(_input_file(place, snapshots[name], calls, list(copies))).encode()
            paths[name] = f"{RELATIVE.inputs}/{hashlib.sha256(data).hexdigest()[:16]}.json"
            writes.append((own.root, own.root + paths[name], data))
        await own.link.each(files.create, writes)
        if classes.keys() - view.snapshot.copied_classes.keys():
            yield Store(ClassesCopied(classes))
        yield needs.releases(verdict, sources, paths)

    async def _copy_classes(self, root: str, snapshot: Snapshot) -> dict[str, str]:
        """Our results may be instances of the other run's classes, and must load after that run is deleted."""
        own = self._stage.storage.directory
        for path in (root + path for path in snapshot.class_files if root + path not in self._copied):
            try:
                [self._copied[path]] = await own.link.call(copying.copy_classes, own.root, RELATIVE.reused, [path])
            except FileNotFoundError:  # The calls that need one of its classes fail, and say so.
                continue
        stored = snapshot.class_files.items()
        return {self._copied[root + path]: version for path, version in stored if root + path in self._copied}


def _input_file(place: str, snapshot: Snapshot, calls: Ranges, class_files: list[str]) -> InputFile:
    origins = {id(outcome.origin): outcome.origin for _, outcome in snapshot.reused if outcome.origin}
    classes = {key: name for origin in origins.values() for key, name in origin.classes.items()}
    stretches = list(needs.stretches(snapshot, calls))
    return InputFile(run=place, size=snapshot.size, stretches=stretches, class_files=class_files, classes=classes)
