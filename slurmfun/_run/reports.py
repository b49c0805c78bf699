"""Reading what calls have reported. A job's journal says whether it has any reports, so other jobs cost nothing."""

import json

from slurmfun._core.run.model import Journal
from slurmfun._core.run.state import RunState
from slurmfun._format import claims, reports
from slurmfun._format.layout import RELATIVE
from slurmfun._run.directory import RunDirectory
from slurmfun._site import files

_FILES_PER_REQUEST = 250


class Reports:
    def __init__(self) -> None:
        self._latest: dict[int, tuple[int, bytes]] = {}  # For each call, its attempt and its values as JSON.
        self._copy: dict[int, bytes] | None = None
        self._offsets: dict[str, int] = {}  # For each file, where its last line starts.
        self._announced: list[tuple[Journal, str]] = []  # The run's own list, which grows.
        self._taken = 0
        self._reused = 0
        self._changing: dict[str, Journal] = {}  # The files that are still to be read.

    def latest(self) -> dict[int, bytes]:
        """Each call's values. It is the same dict for as long as none has changed, and is never changed itself."""
        if self._copy is None:
            self._copy = {index: values for index, (_, values) in self._latest.items()}
        return self._copy

    async def read(self, directory: RunDirectory, state: RunState) -> None:
        announced = state.jobs.reporting
        for index, values in state.reused_reports[self._reused if announced is self._announced else 0 :]:
            self._keep(index, 0, json.dumps(values).encode())
        self._reused = len(state.reused_reports)
        for journal, name in announced[self._taken if announced is self._announced else 0 :]:
            self._changing[RELATIVE.reports(claims.start_name(journal.job.id, journal.restart) + name)] = journal
        self._announced, self._taken = announced, len(announced)
        waiting = list(self._changing)
        while waiting:
            paths, waiting = waiting[:_FILES_PER_REQUEST], waiting[_FILES_PER_REQUEST:]
            starts = [self._offsets.get(path, 0) for path in paths]
            calls = [(directory.root + p, at, at + reports.MAX_LINE_BYTES) for p, at in zip(paths, starts, strict=True)]
            for path, start, data in zip(paths, starts, await directory.link.each(files.read, calls), strict=True):
                self._take(path, start, data or b"")
                if len(data or b"") == reports.MAX_LINE_BYTES and self._offsets.get(path, 0) > start:
                    waiting.append(path)
        self._changing = {path: journal for path, journal in self._changing.items() if not journal.job.ended}

    def _take(self, path: str, start: int, data: bytes) -> None:
        for offset, index, attempt, values in reports.parse(data):
            self._offsets[path] = start + offset
            self._keep(index, attempt, values)

    def _keep(self, index: int, attempt: int, values: bytes) -> None:
        known = self._latest.get(index, (0, b""))
        if attempt >= known[0] and (attempt, values) != known:
            self._latest[index], self._copy = (attempt, values), None
