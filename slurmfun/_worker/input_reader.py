"""Reading the results of a pipeline's earlier stages, in the job that needs them."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from slurmfun._errors import DependencyError
from slurmfun._format import archive, journal, nfs
from slurmfun._format.layout import INPUTS_VARIABLE, Layout
from slurmfun._format.stage_inputs import InputFile, Stretch
from slurmfun._program import inputs, other_python, values

if TYPE_CHECKING:
    from slurmfun._worker.program import StoredProgram

_LARGE_BYTES = 2 * archive.LARGEST_FILE_BYTES
_RETRY_SECONDS = 0.5


class InputReader:
    """Each call gets a value of its own, even if the call before it had the same input."""

    def __init__(self, layout: Layout, program: StoredProgram, fs_timeout: float) -> None:
        self._layout, self._program, self._fs_timeout = layout, program, fs_timeout
        self._names: dict[str, str] = {}  # For each run, the file that says where its results lie.
        self._files: dict[str, InputFile] = {}
        self._latest: dict[str, tuple[Stretch, Sequence[Any]]] = {}  # For each run, the records that were read last.
        inputs.resolver.set(self.value)

    def use(self, names: dict[str, str] | None) -> None:
        """These are the files of the batch whose calls come next."""
        if names and names != self._names:
            self._files = {run: file for run, file in self._files.items() if names.get(run) == self._names[run]}
            self._names = names
            os.environ[INPUTS_VARIABLE] = json.dumps(names)

    def runs(self) -> set[str]:
        """The ids of the runs from which results have been read."""
        return {os.path.basename(file["run"]) for file in self._files.values()}

    def value(self, run: str, call: int | None) -> Any:
        file = self._files.get(run) or self._read_file(run)
        if call is None:
            return [self.value(run, index) for index in range(file["size"])]
        stretch = file["stretches"][bisect_right(file["stretches"], call, key=lambda each: each[0]) - 1]
        load = self._wait_for(file, run, stretch, call)
        try:
            return load()
        except values.UnknownClassError:  # This stage's function does not mention the class.
            with inputs.resolved_by(inputs.Input):  # The other run's initializer is among them, with its own inputs.
                self._program.add_classes(self._layout.root + path for path in file["class_files"])
        return load()

    def _read_file(self, run: str) -> InputFile:
        with archive.open_file(self._layout.root + self._names[run]) as stream:
            file: InputFile = json.load(stream)
        file["stretches"] = list(map(Stretch._make, file["stretches"]))
        definitions = self._program.loader.definitions
        own = {values.keys.get(each, key): each for key, each in definitions.items() if isinstance(each, type)}
        definitions.update(values.namesakes(file["classes"], own) | definitions)
        self._files[run] = file
        return file

    def _wait_for(self, file: InputFile, run: str, stretch: Stretch, call: int) -> Callable[[], Any]:
        """A result that another node has just written may take a while to show on this one."""
        deadline = None
        while True:
            with contextlib.suppress(OSError):
                if load := self._find(file, run, stretch, call):
                    return load
            root, deadline = self._layout.of_run(file["run"]), deadline or time.monotonic() + self._fs_timeout
            if not os.path.isdir(root):
                raise DependencyError(f"it needs run {os.path.basename(root)}, which has been deleted")
            if time.monotonic() > deadline:
                raise DependencyError(
                    f"it needs call {call} of run {os.path.basename(root)}, whose result in {root + stretch.path} is "
                    "missing or damaged. Resubmitting the call that needs it computes both again."
                )
            self._latest.pop(run, None)
            nfs.refresh(root + stretch.path)
            time.sleep(_RETRY_SECONDS)

    def _find(self, file: InputFile, run: str, stretch: Stretch, call: int) -> Callable[[], Any] | None:
        start, stop = stretch.offsets
        if run not in self._latest or self._latest[run][0] is not stretch:
            path = self._layout.of_run(file["run"]) + stretch.path
            with archive.open_file(path) as stream:
                if stop - start > _LARGE_BYTES:  # It is not read into memory before it is unpickled.
                    load = functools.partial(
                        other_python.load_at, path, start + journal.PAYLOAD_AT, stretch.python_version
                    )
                    return load if journal.is_intact(stream, start, stop) else None
                stream.seek(start)
                self._latest[run] = stretch, journal.payloads(stream.read(stop - start), range(*stretch.numbers))
        payload = self._latest[run][1][stretch.skipped + call - stretch.start]
        return functools.partial(other_python.loads_for(stretch.python_version), payload) if payload else None
