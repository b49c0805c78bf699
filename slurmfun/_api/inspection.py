"""What the command line needs besides the public API. Unless a method says so, it changes nothing on the cluster."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from slurmfun._api.access import access_of
from slurmfun._api.cluster import Cluster, check_name, configured, handle_for, parts_of
from slurmfun._api.job import Job, source_of
from slurmfun._api.run import Run
from slurmfun._core.between import follow_ups
from slurmfun._core.run.job_snapshot import JobSnapshot
from slurmfun._core.run.outcomes import State
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._core.run.summary import Progress
from slurmfun._display.progress import progress_of
from slurmfun._errors import ConnectError, SlurmfunError, SubmitError
from slurmfun._format import logs
from slurmfun._format.descriptions import by_parameter
from slurmfun._format.ranges import Ranges
from slurmfun._format.reports import Values
from slurmfun._jobs.scheduler import RefusedError
from slurmfun._loop import block
from slurmfun._options import Profile
from slurmfun._run.directory import DamagedRunError
from slurmfun._run.open_run import OpenRun
from slurmfun._run.orders import Depth
from slurmfun._run.results import download, stored_calls
from slurmfun._site import files
from slurmfun._site.shared import unused
from slurmfun._submit import describing
from slurmfun._worker.process import inspect_node as inspect_node
from slurmfun._workspace import checks, deleting
from slurmfun._workspace.catalog import Catalog, Chooser
from slurmfun._workspace.checks import Finding as Finding
from slurmfun._workspace.follow_up import chains
from slurmfun._workspace.follow_up.chains import Prospect

_ANSWER_SECONDS = 30
_NO_ANSWER = "Slurm is not answering, so {} may still be running; try again later"
_LEFTOVER_SECONDS = 3600  # A folder that is younger may belong to an upload that is still going on.
_BUILD_SECONDS = 86400  # The same for a build, or for a large file whose upload may yet be resumed.


class InspectedRun:
    def __init__(self, run: Run[Any]) -> None:
        self.run = run
        self._access = access_of(run)
        self._ref = self._access.ref
        self._open = self._ref.run
        self._directory = self._open.storage.directory
        self.path = self._directory.root  # This is on the cluster, unlike `run.path`.
        self.is_local = self._open.site.is_local
        self._inputs: list[OpenRun] = []  # Keeping them open lets the run know which have finished.

    @property
    def snapshot(self) -> Snapshot:
        return self._open.snapshot

    def now(self) -> float:
        return self._open.site.now()

    def progress(self) -> Progress:
        self._inspect_inputs()
        return progress_of(self._ref)

    def reports(self, count: int) -> dict[int, Values]:
        return self._open.view.latest_reports(count, running_only=False)

    def names(self, indices: Iterable[int]) -> dict[int, str]:
        """Those of these calls that can be named by their arguments."""
        return block(self._open.names.fetch(indices))

    def describe(self, indices: Sequence[int]) -> dict[int, tuple[str, dict[str, Any]]]:
        """For each of these calls its name, and its arguments as numbers and short texts. Nothing is unpickled."""
        names, described = self._open.names, dict.fromkeys(indices, ("-", dict[str, Any]()))
        for index, description in block(names.descriptions(indices)).items():
            arguments = by_parameter(self.snapshot.manifest["parameters"], *description)
            described[index] = names.name(description), {k: describing.shown(v) for k, v in arguments.items()}
        return described

    def starting_directory(self, index: int) -> str | None:
        """Where the call's job starts, if that is on this machine."""
        directory = stored_calls.settings_of(self.snapshot, index).environment.cwd
        return directory if not self._open.site.host and os.path.isdir(directory) else None

    def obstacle(self) -> SlurmfunError | None:
        """The reason why `Run.delete` would refuse, if there is one."""
        return block(deleting.judge(self._ref))[0]

    def awaited(self) -> list[str]:
        self._inspect_inputs()
        return self._ref.awaited()

    def _inspect_inputs(self) -> None:
        inputs, is_waiting = [], self.snapshot.awaiting_inputs and not self._open.storage.offline
        for root in self._open.view.input_roots.values() if is_waiting else ():
            with contextlib.suppress(SlurmfunError, OSError):
                inputs.append(run := block(self._ref.workspace.open_at(root, self._open)))
                if not (run.view.entries and run.snapshot.final):
                    block(run.inspect())
        self._inputs = inputs

    def follow_up(self) -> Prospect | None:
        """What will become of an unattended run that nothing drives."""
        is_unattended = follow_ups.is_needed(self._open.view) and not self.is_local
        return block(chains.prospect(self._open.site, self.path)) if is_unattended else None

    def is_driven(self) -> bool:
        return self._open.view.is_driven

    def count_unsent(self) -> int:
        return self._open.view.unsent

    def ask_about_jobs(self) -> None:
        """Opening a run that has ended asks Slurm nothing, though its driver may have left before its jobs did."""
        is_accounted = all(job.status.accounted for job in self.snapshot.jobs.values())
        if self.snapshot.done and not is_accounted and not self._open.storage.offline:
            block(self._open.inspect(Depth.SCHEDULER))

    def size_on_disk(self) -> int:
        return sum(block(self._directory.link.call(files.sizes, self.path)).values())

    def seconds_since_change(self) -> float:
        """Since its last result, or the last entry in its ledger."""
        journals = block(self._directory.link.call(files.sizes, f"{self.path}/journals"))
        paths = [self._directory.layout.ledger, *(f"{self.path}/journals{path}" for path in journals)]
        return min(block(self._directory.link.call(files.ages, self.path, paths)), default=0)

    def read_logs(self, starts: dict[str, int], size: int) -> list[bytes | None]:
        """At most `size` bytes of each log, from these offsets. Logs are named as in `JobSnapshot.log`."""
        source = self._open.storage.readable
        return block(source.link.each(files.read, [(source.root + log, at, at + size) for log, at in starts.items()]))

    def read_call_log(self, job: JobSnapshot, index: int, start: int) -> tuple[bytes, int]:
        """The next of a call's own output in a shared job's log, and the offset from which to go on."""
        source = self._open.storage.readable
        return block(source.link.call(logs.of_call, source.root + job.log, index, start))

    def log_tails(self, jobs: list[JobSnapshot], lines: int) -> list[tuple[str, int]]:
        """The last lines of each job's log, and the size of the log."""
        source = self._open.storage.readable
        sizes = block(source.link.call(files.sizes, f"{source.root}/logs"))
        tails = block(source.link.each(logs.tail, [(source.root + job.log, lines) for job in jobs]))
        return [
            (tail or "", sizes.get(job.log.removeprefix("/logs"), 0)) for job, tail in zip(jobs, tails, strict=True)
        ]

    def calls_with_files(self) -> list[int]:
        names = block(self._directory.link.call(files.listing, self._directory.layout.calls)) or []
        return sorted(int(name) for name in names if name.isascii() and name.isdecimal())

    def download(self, index: int, to: Path) -> Path:
        return block(download.download(self._open, index, to.absolute()))

    def cancel(self, calls: list[int] | None) -> int:
        """Cancel these calls or else the whole run, wait for Slurm's answer, and say how many calls that has ended."""
        before = self.snapshot.counts[State.cancelled]
        self._access.cancel(None if calls is None else Ranges.of(calls))
        block(self._ref.until(lambda _: not self._ref.view.requests))
        block(self._ref.settle(_ANSWER_SECONDS))
        self._open.raise_error()
        if not self._ref.view.settled:
            raise ConnectError(_NO_ANSWER.format(f"jobs of run {self.run.id}"))
        return self.snapshot.counts[State.cancelled] - before


class Inspector:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._destination, self._defaults = parts_of(cluster)

    @classmethod
    def of(cls, profile: Profile, **options: Any) -> Self:
        return cls(configured(Cluster(), profile).options(**options))

    @property
    def _catalog(self) -> Catalog:
        return self._destination.catalog(self._defaults)

    @property
    def workdir(self) -> str:
        return self._catalog.workdir

    @property
    def is_local(self) -> bool:
        return self._catalog.site.is_local

    def open(self, name: str) -> InspectedRun:
        """Unlike `attach`, this does not drive the run."""
        check_name(name)
        catalog = self._catalog
        return InspectedRun(handle_for(self.cluster, catalog, block(catalog.open(name.strip(), drive=False))))

    def runs(self, choose: Chooser = list) -> list[InspectedRun]:
        """Oldest first. Only those that are chosen by their manifests are read."""
        catalog = self._catalog
        return [InspectedRun(handle_for(self.cluster, catalog, run)) for run in block(catalog.all(choose))]

    def deletion(self, name: str) -> tuple[str, Callable[[], None]]:
        """The run's id, and what deletes it, even if it is damaged. This raises the reason if it must stay."""
        try:
            if obstacle := (inspected := self.open(name)).obstacle():
                raise obstacle
            return inspected.run.id, inspected.run.delete
        except DamagedRunError as error:
            catalog, root = self._catalog, error.root
        run, marks = block(deleting.check_damaged(catalog, root))
        return run.view.id, lambda: block(deleting.remove(run, marks))

    def ids_named(self, name: str) -> list[str]:
        async def find(catalog: Catalog) -> list[str]:
            return [each.snapshot.id async for each in catalog.named(name, await catalog.ids_like(name), strict=False)]

        return block(find(self._catalog))

    def leftovers(self, age: float) -> dict[str, int]:
        """The folders that killed processes have left in the work directory, with their sizes."""
        site = self._catalog.site
        found = block(site.link.call(files.leftovers, block(site.full_path(self.workdir)), max(age, _LEFTOVER_SECONDS)))
        return {path: sum(block(site.link.call(files.sizes, path)).values()) for path in found}

    def remove_leftover(self, path: str) -> None:
        block(self._catalog.site.link.call(files.remove, path))

    def unused(self, without: list[str]) -> dict[str, int]:
        """The environments and uploaded files that no run would use without these runs, with their sizes."""
        site = self._catalog.site
        return block(site.link.call(unused.find, block(site.full_path(self.workdir)), without, _BUILD_SECONDS))

    def remove_unused(self, paths: list[str]) -> None:
        site = self._catalog.site
        block(site.link.call(unused.remove, block(site.full_path(self.workdir)), paths))

    def check_site(self) -> Iterator[Finding]:
        return checks.findings(self._catalog, self._defaults, is_local=self._destination.local)


def has_ended(job: Job) -> bool:
    """Unlike `job.state`, this tells a job that Slurm does not know from one that it has not been asked about."""
    return source_of(job).ended()


def is_in_queue(job: Job) -> bool:
    """Unlike `job.state`, this waits for Slurm's answer."""
    if not source_of(job).statuses() and block(source_of(job).site.monitor.next_queue(source_of(job).cluster)) is None:
        raise ConnectError(_NO_ANSWER.format(f"job {job.id}"))
    return job.state in (State.queued, State.running)


def cancel_job(job: Job) -> bool:
    """Unlike `job.cancel()`, this waits for Slurm's answer. False if the job is not in the queue."""
    site, cluster = source_of(job).site, source_of(job).cluster
    try:
        if is_live := is_in_queue(job):
            block(asyncio.wait_for(site.cancel(cluster, [(job.id, source_of(job).owner)]), _ANSWER_SECONDS))
    except TimeoutError:
        raise ConnectError(_NO_ANSWER.format(f"job {job.id}")) from None
    except RefusedError as refusal:
        raise SubmitError(f"cannot cancel job {job.id}: {refusal}") from None
    return is_live
