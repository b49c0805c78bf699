"""The part of a supervisor that follows the runs which its own run needs, and passes on the calls that become ready."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from slurmfun._core.between import needs
from slurmfun._core.between.needs import Source, Verdict
from slurmfun._core.run.outcomes import State
from slurmfun._core.run.phases import FINAL, Phase
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._errors import ConnectError, RunNotFoundError, SlurmfunError
from slurmfun._format.events import Cause, ClassesCopied, Event, Failure, Held
from slurmfun._format.layout import RELATIVE
from slurmfun._format.ranges import Ranges
from slurmfun._format.stage_inputs import InputFile
from slurmfun._jobs.external import ExternalJob
from slurmfun._jobs.site import Site
from slurmfun._run.driver import Driver
from slurmfun._run.replica import Replica
from slurmfun._site import cache, files

if TYPE_CHECKING:
    from slurmfun._run.supervisor import Supervisor

Opener = Callable[[str], Awaitable["Supervisor"]]  # Gives the supervisor of the run at a path.

# Calls that become ready go out together, once a second in the stage's first minute, and then ever less often.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL, _LONGEST_INTERVAL_FOR_WORKERS = 1.0, 30.0, 5.0


class Inputs:
    def __init__(
        self,
        site: Site,
        replica: Replica,
        driver: Driver,
        open_run: Opener,
        has_requests: Callable[[str], bool],
        wake: Callable[[], None],
    ) -> None:
        self.runs: dict[str, Supervisor | None] = {}  # By the name that the calls use. None if it has been deleted.
        self._site, self._replica, self._driver = site, replica, driver
        self._open_run, self._has_requests, self._wake = open_run, has_requests, wake
        self._started: set[str] = set()  # The runs that we have asked to be followed.
        self._jobs: list[ExternalJob] = []
        self._copied: dict[str, str] = {}  # For each file of classes in another run, the path of our copy.
        self._judged: list[object] = []  # What the last verdict rested on, if nothing is left to do about it.
        self._first_release: float | None = None
        self._next_release = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def open(self) -> dict[str, Supervisor | None]:
        for name, place in list(self._replica.state.input_runs.items()):
            if name not in self.runs:
                try:
                    self.runs[name] = await self._open_run(self._replica.directory.layout.of_run(place))
                except RunNotFoundError:
                    self.runs[name] = None
        return self.runs

    async def step(self) -> None:
        """Fail the calls whose inputs have failed, and release those whose inputs are stored."""
        if not self._replica.state.calls.held(Held.INPUTS):
            return self.stop()
        sources = {name: await self._source(name, run) for name, run in list((await self.open()).items())}
        jobs = self._verdict_on_jobs()
        grounds: list[object] = [self._replica.entries, jobs, *sources.values()]
        if grounds == self._judged:
            return None
        is_settled = True
        for verdict in needs.judge(self._replica.state, sources, jobs):
            if not await self._carry_out(verdict, sources):
                is_settled = False
                break
        self._judged = grounds if is_settled else []
        return None

    @property
    def has_ready_calls(self) -> bool:
        """They are waiting only for their turn to go out."""
        return self._timer is not None and not self._judged

    def stop(self) -> None:
        for run in filter(None, self.runs.values()):
            run.listeners.discard(self._wake)
        if self._timer:
            self._timer.cancel()
        self._started, self._jobs, self._judged, self._timer = set(), [], [], None

    async def _source(self, name: str, run: Supervisor | None) -> Source:
        """Waiting for a stage drives the stages before it."""
        id = os.path.basename(self._replica.state.input_runs[name])
        if run is None or run.phase in FINAL or isinstance(run.error, RunNotFoundError):
            return Source(id, is_deleted=True)
        run.listeners.add(self._wake)
        is_current = not self._has_requests(id)
        if run.phase is Phase.IDLE and not run.snapshot.final:
            if run.error and name in self._started:
                raise SlurmfunError(f"run {id}, which this run needs, cannot be followed: {run.error}")
            # Another process may have resubmitted some of its calls.
            if not run.snapshot.settings or not run.snapshot.done or await run.replica.is_behind():
                self._started.add(name)
                run.follow()
                is_current = False
        elif run.following and run.snapshot.failed and await run.replica.is_behind():
            run.follow()
            is_current = False
        # It may have read of a resubmission, and not have published that yet.
        if run.phase is Phase.INSPECTING or (run.following and run.snapshot is not run.replica.snapshot()):
            is_current = False
        return Source(id, run.snapshot if run.snapshot.settings else None, is_current and not self._has_requests(id))

    def _verdict_on_jobs(self) -> bool | Failure:
        awaited = self._replica.state.input_jobs
        self._jobs = self._jobs or [ExternalJob.with_id(self._site, cluster, id, None) for id, cluster in awaited]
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
        return all(job.ended() for job in self._jobs)

    async def _carry_out(self, verdict: Verdict, sources: dict[str, Source]) -> bool:
        """False if some of it is left for a later step."""
        if verdict.failed and not await self._driver.commit(needs.failures(verdict)):
            self._wake()
            return False
        if not verdict.ready:
            return True
        now = time.monotonic()
        if now < self._next_release:
            if self._timer:
                self._timer.cancel()
            self._timer = self._site.loop.call_later(self._next_release - now, self._wake)
            return False
        try:
            copied, names = await self._write_files(verdict, sources)
            is_released = await self._driver.commit([*copied, *needs.releases(verdict, sources, names)])
        except RunNotFoundError:
            is_released = False
        if not is_released:
            self._wake()
            return False
        self._first_release = self._first_release or now
        longest = _LONGEST_INTERVAL_FOR_WORKERS if self._replica.state.policy.workers else _LONGEST_INTERVAL
        self._next_release = now + min(longest, max(_SHORTEST_INTERVAL, (now - self._first_release) / 60))
        return True

    async def _write_files(self, verdict: Verdict, sources: dict[str, Source]) -> tuple[list[Event], dict[str, str]]:
        """Tell the jobs where the inputs of the ready calls lie. Each file is named after its content."""
        own, state = self._replica.directory, self._replica.state
        sizes = {name: source.snapshot.size for name, source in sources.items() if source.snapshot}
        passing = (need for need in verdict.needs if not need.orders_only)
        names: dict[str, str] = {}
        classes: dict[str, str] = {}
        for name, calls in needs.needed(passing, verdict.ready, sizes).items():
            snapshot, root = sources[name].snapshot, own.layout.of_run(state.input_runs[name])
            assert snapshot
            if not await own.exists(root + RELATIVE.manifest):
                self.runs[name] = None
                raise RunNotFoundError(root)
            classes |= (copies := await self._copy_classes(root, snapshot))
            data = json.dumps(_input_file(state.input_runs[name], snapshot, calls, list(copies))).encode()
            names[name] = f"{RELATIVE.inputs}/{hashlib.sha256(data).hexdigest()[:16]}.json"
            await own.link.call(files.create, own.root, own.root + names[name], data)
        return [ClassesCopied(classes)] if classes.keys() - state.class_files.keys() else [], names

    async def _copy_classes(self, root: str, snapshot: Snapshot) -> dict[str, str]:
        """Our results may be instances of the other run's classes, and must load after that run is deleted."""
        own = self._replica.directory
        for path in (root + path for path in snapshot.class_files if root + path not in self._copied):
            try:
                [self._copied[path]] = await own.link.call(cache.copy_classes, own.root, RELATIVE.reused, [path])
            except FileNotFoundError:  # The calls that need one of its classes fail, and say so.
                continue
        stored = snapshot.class_files.items()
        return {self._copied[root + path]: version for path, version in stored if root + path in self._copied}


def _input_file(place: str, snapshot: Snapshot, calls: Ranges, class_files: list[str]) -> InputFile:
    origins = {id(outcome.origin): outcome.origin for _, outcome in snapshot.reused if outcome.origin}
    classes = {key: name for origin in origins.values() for key, name in origin.classes.items()}
    stretches = list(needs.stretches(snapshot, calls))
    return InputFile(run=place, size=snapshot.size, stretches=stretches, class_files=class_files, classes=classes)
