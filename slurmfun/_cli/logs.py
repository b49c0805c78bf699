"""slurmfun logs"""

import codecs
import itertools
from dataclasses import dataclass, field
from typing import Annotated

from typer import Argument, Option

from slurmfun._api.inspection import InspectedRun, Inspector
from slurmfun._cli.arguments import RunName, check_call
from slurmfun._cli.output import Exit, tell, write
from slurmfun._cli.watching import updates
from slurmfun._core.run.job_snapshot import JobSnapshot
from slurmfun._core.run.outcomes import State
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._format.logs import last_lines
from slurmfun._log import printable

_CHUNK_BYTES = 1 << 18
_LOGS_PER_REQUEST = 50


def logs(
    inspector: Inspector,
    name: RunName,
    index: Annotated[int | None, Argument(metavar="[INDEX]", help="Only this call's own output.")] = None,
    failed: Annotated[bool, Option("--failed", help="Only the jobs in which a call failed.")] = False,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing until the work ends.")] = False,
    tail: Annotated[int | None, Option("--tail", min=1, metavar="N", help="Only each log's last N lines.")] = None,
) -> Exit:
    """Print the output of a run's jobs."""
    inspected = inspector.open(name)
    run, printer = inspected.run, _Printer(inspected, tail, index)
    if index is not None:
        check_call(run, index)
    for _ in updates(inspector, inspected) if follow else [None]:
        printer.print_news(_chosen(inspected.snapshot, index, failed=failed))
        if index is not None and run.calls[index].done():
            break
    if not printer.latest:
        tell("no failed call has any output" if failed else "there is no output to show")
    elif index is not None and run.calls[index].state is State.finished:
        jobs = inspected.snapshot.jobs_of(index)
        if jobs and jobs[-1].id != printer.latest:
            tell(f"that was an earlier attempt; call {index} has since finished in job {jobs[-1].id}, without output")
    return Exit.OK


def _chosen(snapshot: Snapshot, index: int | None, *, failed: bool) -> list[JobSnapshot]:
    if index is not None:
        return [] if failed and index not in snapshot.failed else snapshot.jobs_of(index)
    numbers = {outcome.job: None for _, outcome in snapshot.outcomes.failures()} if failed else snapshot.jobs
    return [snapshot.jobs[number] for number in numbers if number is not None]


@dataclass
class _Log:
    offset: int = 0
    complete: bool = False
    # A read may end in the middle of a character.
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))


class _Printer:
    """Prints what is new in each log, a chunk at a time, since a log may be larger than memory."""

    def __init__(self, inspected: InspectedRun, tail: int | None, index: int | None) -> None:
        self.latest: str | None = None  # The job whose output came last.
        self._inspected, self._tail, self._index, self._headings = inspected, tail, index, index is None
        self._logs: dict[str, _Log] = {}
        self._names: dict[int, str] = {}
        self._mid_line = False

    def print_news(self, jobs: list[JobSnapshot]) -> None:
        self._headings |= len(jobs) > 1
        self._names |= self._inspected.names({job.call for job in jobs if job.call is not None} - self._names.keys())
        tail, self._tail = self._tail, None
        for is_shared, alike in itertools.groupby(jobs, key=lambda job: job.has_labels and self._index is not None):
            (self._print_own_lines if is_shared else self._print_whole)(list(alike), tail)

    def _print_own_lines(self, jobs: list[JobSnapshot], tail: int | None) -> None:
        assert self._index is not None
        for job in jobs:
            log, kept = self._logs.setdefault(job.id, _Log()), b""
            while True:
                chunk, log.offset = self._inspected.read_call_log(job, self._index, log.offset)
                if not chunk:
                    break
                if tail:
                    kept = last_lines(kept + chunk, tail)
                else:
                    self._print(job, log.decoder.decode(chunk))
            self._print(job, log.decoder.decode(kept))

    def _print_whole(self, jobs: list[JobSnapshot], tail: int | None) -> None:
        if tail:
            for job, (text, size) in zip(jobs, self._inspected.log_tails(jobs, tail), strict=True):
                self._logs[job.id] = _Log(size)
                self._print(job, text)
        growing = [job for job in jobs if not self._logs.setdefault(job.id, _Log()).complete]
        for start in range(0, len(growing), _LOGS_PER_REQUEST):
            batch = growing[start : start + _LOGS_PER_REQUEST]
            for job, chunk in zip(batch, self._read(batch), strict=True):
                log = self._logs[job.id]
                while chunk:
                    log.offset += len(chunk)
                    self._print(job, log.decoder.decode(chunk))
                    chunk = self._read([job])[0] if len(chunk) == _CHUNK_BYTES else None
                log.complete = job.status.accounted

    def _read(self, jobs: list[JobSnapshot]) -> list[bytes | None]:
        return self._inspected.read_logs({job.log: self._logs[job.id].offset for job in jobs}, _CHUNK_BYTES)

    def _print(self, job: JobSnapshot, text: str) -> None:
        if not (text := printable(text)):
            return
        if self._headings and job.id != self.latest:
            role = "a worker" if job.call is None else f"call {job.call}"
            name = f"{self._names[job.call]}, " if job.call is not None and job.call in self._names else ""
            write("\n" * self._mid_line + f"==> {printable(name)}job {job.id}, {role} <==\n")
        write(text)
        self.latest, self._mid_line = job.id, not text.endswith("\n")
