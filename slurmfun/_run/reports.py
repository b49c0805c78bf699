"""Reading what calls have reported. A job's journal says whether it has any reports, so other jobs cost nothing."""

import json

from slurmfun._core.run.model import Journal
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._core.run.state import RunState
from slurmfun._format import claims, reports
from slurmfun._format.layout import RELATIVE
from slurmfun._run.directory import RunDirectory
from slurmfun._site import files

REPORTS_SHOWN = 4  # The progress display has those of this many calls.

_FILES_PER_REQUEST = 250


class Reports:
    """It is updated on slurmfun's loop, and any thread may read it."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[int, bytes]] = {}  # For each call, its attempt and its values as JSON.
        self._offsets: dict[str, int] = {}  # For each file, where its last line starts.
        self._announced: list[Journal] = []  # The run's own list, which grows.
        self._taken = 0
        self._reused = 0
        self._changing: dict[str, Journal] = {}  # The files that are still to be read.

    def of(self, index: int) -> reports.Values:
        values: reports.Values = json.loads(self._latest[index][1]) if index in self._latest else {}
        return values

    def latest(self, snapshot: Snapshot, count: int, *, running_only: bool) -> dict[int, reports.Values]:
        """Those of at most so many calls: first of the running ones, and then of those that were last to report."""
        indices = sorted(index for index in snapshot.running if index in self._latest)[:count] if self._latest else []
        if not running_only:
            indices += sorted(index for index in list(self._latest)[-count:] if index not in indices)
        return {index: self.of(index) for index in indices[:count]}

    async def read(self, directory: RunDirectory, state: RunState) -> None:
        announced = state.jobs.reporting
        for index, values in state.reused_reports[self._reused if announced is self._announced else 0 :]:
            self._latest[index] = 0, json.dumps(values).encode()
        self._reused = len(state.reused_reports)
        for journal in announced[self._taken if announced is self._announced else 0 :]:
            self._changing[RELATIVE.reports(claims.start_name(journal.job.id, journal.restart))] = journal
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
            if attempt >= self._latest.get(index, (0, b""))[0]:
                self._latest[index] = attempt, values
