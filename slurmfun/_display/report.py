"""What a run's jobs asked for and used."""

from __future__ import annotations

import dataclasses
import heapq
import os
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from slurmfun._core.run import measures
from slurmfun._core.run.outcomes import State
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._display import advice, usage
from slurmfun._display.tables import Table, as_csv, html_block, one_line
from slurmfun._errors import OptionError
from slurmfun._format.events import Cause
from slurmfun._log import plural
from slurmfun._options import format_duration, format_size, learned_options

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SLOWEST = 5

Figures = Sequence[float | None]


class Report:
    """A run's usage at one moment. `str()` is the summary."""

    __module__ = "slurmfun"

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._id, self._name = snapshot.id, snapshot.manifest["name"]
        self._calls, self._done = snapshot.size, snapshot.done
        self._jobs = usage.rows_of(snapshot, now)
        self._advice = advice.advise(snapshot, self._jobs)
        self._learned = learned_options(snapshot.resources)
        self._warnings = snapshot.warnings()
        self._slowest = dict(heapq.nlargest(_SLOWEST, measures.durations(snapshot, now), key=lambda item: item[1]))

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each job, ready for `pandas.DataFrame`. Durations are seconds, and sizes are bytes."""
        return [dict(vars(job)) for job in self._jobs]

    def csv(self) -> str:
        """The rows as CSV in which a spreadsheet finds no formula."""
        return as_csv([field.name for field in dataclasses.fields(usage.JobRow)], self.rows())

    def plot(self, file: str | os.PathLike[str] | None = None) -> Figure:
        """A timeline of the jobs beside their memory, saved to `file` if one is given."""
        try:
            from slurmfun._display import plot
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] != "matplotlib":
                raise
            message = "plotting needs matplotlib: pip install 'slurmfun[plot]'"
            raise ModuleNotFoundError(message, name="matplotlib") from None
        figure = plot.draw(one_line(self._name), self._jobs)
        if file is not None:
            try:
                figure.savefig(file)
            except ValueError as error:  # It lists the formats that there are.
                raise OptionError(f"cannot save the plot as {os.fspath(file)}: {error}") from None
        return figure

    def __str__(self) -> str:
        parts = [self._heading(), self._table().text() if self._jobs else ""]
        parts.append("\n".join(self._notes() + [f"  {line}" for line in self._advice]))
        return "\n\n".join(filter(None, parts))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        table = self._table().html() if self._jobs else ""
        notes = "".join(f"<div>{escape(note)}</div>" for note in self._notes())
        items = "".join(f"<li>{escape(line)}</li>" for line in self._advice)
        return html_block(f"<b>{escape(self._heading())}</b>{table}{notes}<ul>{items}</ul>")

    def _heading(self) -> str:
        states = ", ".join(f"{count:,} {state}" for state, count in Counter(job.state for job in self._jobs).items())
        heading = f"Run {self._id}: {plural(self._calls, 'call')}, {plural(len(self._jobs), 'job')}"
        return heading + (states and f" ({states})") + ("" if self._done else ", still under way")

    def _table(self) -> Table:
        # A job that was cancelled in the queue, as by `update`, has reserved nothing.
        jobs = [job for job in self._jobs if job.started or job.state != State.cancelled] or self._jobs
        gpu_rows = []
        if any(gpus := [job.gpus for job in jobs]):
            gpu_rows.append(_compare("GPUs", gpus, [job.gpu_util and job.gpu_util / 100 for job in jobs], _count))
        if any(gpu_memory := [job.gpu_mem for job in jobs]):
            gpu_rows.append(["GPU memory", "", *_median_and_most(gpu_memory, format_size), ""])
        slots = [job.slots for job in jobs]
        busy = [job.slots and job.slots_busy and job.slots * job.slots_busy for job in jobs]
        return Table(
            ["each job", "requested", "median", "most", "share used"],
            [
                _compare("memory", [job.mem for job in jobs], [job.max_rss for job in jobs], format_size),
                _compare("CPUs", [job.cpus for job in jobs], [job.cpus_used for job in jobs], _count),
                *gpu_rows,
                *([_compare("busy slots", slots, busy, _count)] if any(slots) else []),
                _compare("time", [job.time_limit for job in jobs], [job.elapsed for job in jobs], format_duration),
                ["queue wait", "", *_median_and_most([job.queue_wait for job in jobs], format_duration), ""],
            ],
        )

    def _notes(self) -> list[str]:
        slowest = ", ".join(f"{index} ({format_duration(seconds)})" for index, seconds in self._slowest.items())
        heading = "Next time:" if self._done else "Next time, judging by the jobs so far:"
        notes = [f"Warning: {warning}" for warning in self._warnings]
        if hours := sum(job.gpu_hours or 0 for job in self._jobs):
            notes.append(f"GPU hours: {hours:,.{1 if hours >= 1 else 4}f}")
        notes += filter(None, (_learned_share(self._jobs, option) for option in self._learned))
        return notes + [f"Slowest calls: {slowest}"] * bool(slowest) + [heading] * bool(self._advice)


def _compare(what: str, requested: Figures, used: Figures, show: Callable[[float], str]) -> list[str]:
    requests = sorted(filter(None, requested))
    asked = " to ".join(dict.fromkeys(map(show, requests[:1] + requests[-1:])))
    shares = [spent / given for given, spent in zip(requested, used, strict=True) if given and spent is not None]
    share = f"{statistics.fmean(shares):.0%}" if shares else "-"
    return [what, asked or "-", *_median_and_most(used, show), "<1%" if share == "0%" else share]


def _learned_share(jobs: list[usage.JobRow], option: str) -> str:
    """A job that was killed for lack of either has used nothing, since its call had to run again."""
    used, reserved, has_kills = 0.0, 0.0, False
    for job in jobs:
        seconds = job.elapsed or 0
        had, needed = float(job.time_limit or 0), seconds
        if option == "mem":
            had, needed = (job.mem or 0) * seconds, (job.max_rss or 0) * seconds
        if job.cause in (Cause.OUT_OF_MEMORY, Cause.TIME_LIMIT):
            reserved, has_kills = reserved + had, True
        elif had and needed:
            used, reserved = used + needed, reserved + had
    lost = ", counting a killed job's as wasted" if has_kills else ""
    what = "memory, weighted by time," if option == "mem" else "time"
    return f'{option}="auto": {used / reserved:.0%} of the reserved {what} was used' + lost if reserved else ""


def _median_and_most(figures: Figures, show: Callable[[float], str]) -> list[str]:
    known = [figure for figure in figures if figure is not None]
    return [show(statistics.median(known)), show(max(known))] if known else ["-", "-"]


def _count(count: float) -> str:
    return f"{round(count, 2):g}"
