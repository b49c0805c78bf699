"""slurmfun logs"""

from __future__ import annotations

import codecs
from dataclasses import dataclass, field
from typing import Annotated, Any

from typer import Argument, Option

from slurmfun._api.run import Run
from slurmfun._cli.arguments import Host, ProfileName, RunName, Workdir, cluster_for
from slurmfun._cli.looking import keep_looking, look
from slurmfun._cli.output import Exit, tell, write
from slurmfun._core import summary
from slurmfun._core.model import JobState
from slurmfun._core.state import CANCELLED, FAILED, RunState
from slurmfun._display.failures import job_of
from slurmfun._errors import OptionError
from slurmfun._format.logs import tail as last_lines
from slurmfun._log import plural, printable
from slurmfun._loop import block
from slurmfun._runs.directory import RunDirectory
from slurmfun._runs.requests import failures
from slurmfun._site import files

_CHUNK_BYTES = 1 << 18
_LOGS_PER_REQUEST = 50


def logs(
    name: RunName,
    index: Annotated[int | None, Argument(metavar="[INDEX]", help="Only the jobs that ran this call.")] = None,
    failed: Annotated[bool, Option("--failed", help="Only the jobs in which a call failed.")] = False,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing until the work ends.")] = False,
    tail: Annotated[int | None, Option("--tail", min=1, metavar="N", help="Only each log's last N lines.")] = None,
    host: Host = None,
    profile: ProfileName = None,
    workdir: Workdir = None,
) -> Exit:
    """Print the output of a run's jobs."""
    cluster = cluster_for(host, profile, workdir)
    first = look(cluster, name)
    if index is not None and not 0 <= index < len(first.run):
        raise OptionError(f"run {first.run.id} has no call {index}: it has {plural(len(first.run), 'call')}, from 0")
    printer = _Printer(tail, headings=index is None)
    for seen in keep_looking(cluster, first) if follow else [first]:
        printer.print_news(seen.run, _chosen(seen.run._tracker.state, index, failed=failed))
        if index is not None and seen.run.calls[index].done():
            break
    if not printer.latest:
        tell("no failed call has any output" if failed else "there is no output to show")
    return Exit.OK


def _chosen(state: RunState, index: int | None, *, failed: bool) -> list[JobState]:
    if index is not None:
        return [] if failed and state.status[index] not in (FAILED, CANCELLED) else summary.call_attempts(state, index)
    if failed:
        return list(dict.fromkeys(filter(None, (job_of(state, outcome) for _, outcome in failures(state)))))
    return list(state.jobs.values())


@dataclass
class _Log:
    offset: int = 0
    complete: bool = False
    # A read may end in the middle of a character.
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))


class _Printer:
    """Prints what is new in each log, a chunk at a time, since a log may be larger than memory."""

    def __init__(self, tail: int | None, *, headings: bool) -> None:
        self.latest: str | None = None  # The job whose output came last.
        self._tail, self._headings = tail, headings
        self._logs: dict[str, _Log] = {}
        self._mid_line = False

    def print_news(self, run: Run[Any], jobs: list[JobState]) -> None:
        view = run._tracker.view
        directory = view.offline or view.directory
        self._headings |= len(jobs) > 1
        if self._tail:
            self._print_tails(directory, jobs, self._tail)
            self._tail = None
        growing = [job for job in jobs if not self._logs.setdefault(job.id, _Log()).complete]
        for start in range(0, len(growing), _LOGS_PER_REQUEST):
            batch = growing[start : start + _LOGS_PER_REQUEST]
            for job, chunk in zip(batch, self._read(directory, batch), strict=True):
                log = self._logs[job.id]
                while chunk:
                    log.offset += len(chunk)
                    self._print(job, log.decoder.decode(chunk))
                    chunk = self._read(directory, [job])[0] if len(chunk) == _CHUNK_BYTES else None
                log.complete = job.status.accounted

    def _read(self, directory: RunDirectory, jobs: list[JobState]) -> list[bytes | None]:
        starts = {directory.log(job): self._logs[job.id].offset for job in jobs}
        return block(directory.link.each(files.read, [(path, at, at + _CHUNK_BYTES) for path, at in starts.items()]))

    def _print_tails(self, directory: RunDirectory, jobs: list[JobState], lines: int) -> None:
        root = f"{directory.root}/logs"
        sizes = {f"{root}/{path}": size for path, size in block(directory.link.call(files.sizes, root)).items()}
        tails = block(directory.link.each(last_lines, [(directory.log(job), lines) for job in jobs]))
        for job, text in zip(jobs, tails, strict=True):
            self._logs[job.id] = _Log(sizes.get(directory.log(job), 0))
            self._print(job, text or "")

    def _print(self, job: JobState, text: str) -> None:
        if not (text := printable(text)):
            return
        if self._headings and job.id != self.latest:
            role = "a worker" if job.call is None else f"call {job.call}"
            write("\n" * self._mid_line + f"==> job {job.id}, {role} <==\n")
        write(text)
        self.latest, self._mid_line = job.id, not text.endswith("\n")
