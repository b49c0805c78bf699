"""The handles of the runs that a stage of a pipeline needs."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slurmfun._api import external_jobs
from slurmfun._api.job import Job
from slurmfun._core.run.phases import Phase
from slurmfun._errors import ConnectError, OptionError, RunNotFoundError
from slurmfun._format import fingerprints
from slurmfun._format.fingerprints import FINGERPRINT_BYTES
from slurmfun._jobs.external import JobSource
from slurmfun._jobs.site import Site
from slurmfun._loop import block
from slurmfun._options import Layer
from slurmfun._program.inputs import Handle, Input
from slurmfun._site import files
from slurmfun._workspace.reference import RunRef
from slurmfun._workspace.run_job import RunJob
from slurmfun._workspace.stages import earlier_stages

if TYPE_CHECKING:
    from slurmfun._api.run import Run


class InputRuns:
    """They are the handles that the user passed or, after `attach`, ones that are opened when they are asked for."""

    def __init__(self, ref: RunRef, passed: Mapping[str, Any], new_run: Callable[[RunRef], Run[Any]]) -> None:
        self.known: dict[str, Run[Any]] = {name: getattr(each, "run", each) for name, each in passed.items()}
        self._ref, self._new_run = ref, new_run

    def get(self, name: str) -> Run[Any] | None:
        """None if it has been deleted, or cannot be reached."""
        if name not in self.known:
            with contextlib.suppress(ConnectError):
                opened = block(earlier_stages.open_inputs(self._ref.supervisor))
                self.known = {each: self._new_run(RunRef(run)) for each, run in opened.items()} | self.known
        return self.known.get(name)

    def opened(self) -> list[Run[Any]]:
        """Those that this process has open. That takes no I/O."""
        runs = self._ref.supervisor.inputs.runs.copy()
        self.known = {
            name: self._new_run(RunRef(run)) for name, run in runs.items() if run and name not in self.known
        } | self.known
        return list(self.known.values())

    def handle(self, name: str, call: int | None) -> object:
        if (run := self.get(name)) is None or (call or 0) >= max(1, len(run)):
            return Input(self._ref.snapshot.id_of_input(name), call)
        return run if call is None else run.calls[call]

    def result(self, name: str, call: int | None) -> Any:
        if isinstance(handle := self.handle(name, call), Input):
            raise RunNotFoundError(f"run {handle.run}, which this call needs, has been deleted or cannot be reached")
        return handle.result()  # type: ignore[attr-defined]


def after(site: Site, options: Layer) -> list[Handle | JobSource]:
    """What `after=` names."""
    earlier: list[Handle | JobSource] = []
    for each in _flattened(options.get("after", ())):
        if isinstance(each, str | int | Path) and not isinstance(each, bool):
            each = external_jobs.job(site, each, options)
        if not isinstance(each, Handle | Job):
            raise OptionError(f"after takes runs, calls, jobs and job ids, and not a {type(each).__name__}")
        if isinstance(each, Job) and isinstance(each._source, RunJob) and site.is_local:
            raise OptionError("after cannot wait for a local job. Give it the call, or the run.")
        earlier.append(each._source if isinstance(each, Job) else each)
    return earlier


def _flattened(item: Any) -> list[Any]:
    is_many = isinstance(item, Sequence) and not isinstance(item, str | bytes)
    return [each for inner in item for each in _flattened(inner)] if is_many else [item]


def fingerprint(ref: RunRef, index: int | None) -> object:
    """In a run with `cache=`, a call is known by what it computes, and so is the same when the script is run again."""
    manifest, directory = ref.snapshot.manifest, ref.supervisor.storage.directory
    if ref.fingerprints is None and manifest["cache"] and ref.supervisor.phase is not Phase.CREATING:
        ref.fingerprints = b"".join(
            fingerprints.decode(block(directory.link.call(files.read, directory.layout.fingerprints)))
        )
    if not manifest["cache"] or not ref.fingerprints or (index or 0) >= len(ref.fingerprints) // FINGERPRINT_BYTES:
        return manifest["id"], index
    if index is None:
        return manifest["cache"]["key"], "all", hashlib.sha256(ref.fingerprints).hexdigest()
    return manifest["cache"]["key"], ref.fingerprints[index * FINGERPRINT_BYTES : (index + 1) * FINGERPRINT_BYTES].hex()
