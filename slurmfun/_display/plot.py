"""A timeline of a run's jobs beside their memory. Importing this loads matplotlib."""

import io
import time
from collections import defaultdict

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from slurmfun._core.causes import CAUSES
from slurmfun._core.run.outcomes import State
from slurmfun._display.usage import JobRow
from slurmfun._display.wording import COLOURS
from slurmfun._format.events import Cause

_WAITING = "#d5d8dc"
_TIME_UNITS = ((86400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds"))
_ROWS_WITH_GAPS = 100

Bar = tuple[int, float, float]  # Row, left and right.


class _Picture(Figure):
    """Made without pyplot, which needs a display and keeps every figure; so it shows itself in a notebook."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def draw(name: str, jobs: list[JobRow]) -> Figure:
    figure = _Picture(figsize=(10, min(7, 2.4 + 0.16 * len(jobs))), layout="constrained")
    widths = [2, 1, 1] if any(job.slots for job in jobs) else [2, 1]
    timeline, memory, *slots = panels = figure.subplots(1, len(widths), sharey=True, width_ratios=widths)
    figure.suptitle(name, fontweight="bold", parse_math=False)
    _draw_timeline(timeline, jobs)
    _draw_memory(memory, jobs)
    for axes in slots:
        _draw_slots(axes, jobs)
    timeline.set_ylim(max(1, len(jobs)) - 0.4, -0.6)
    timeline.set_ylabel("job")
    timeline.yaxis.set_major_locator(MaxNLocator(25, integer=True, min_n_ticks=1))
    timeline.yaxis.set_major_formatter(FuncFormatter(lambda y, _: jobs[int(y)].job if 0 <= y < len(jobs) else ""))
    for axes in panels:
        axes.autoscale(axis="x")
        axes.set_xlim(left=0)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.collections:
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize="small")
    return figure


def _draw_timeline(axes: Axes, jobs: list[JobRow]) -> None:
    now = time.time()
    bars: defaultdict[tuple[str, str], list[Bar]] = defaultdict(list)
    for row, job in enumerate(jobs):
        live = job.state in (State.queued, State.running)
        start = job.started.timestamp() if job.started else None
        end = job.ended.timestamp() if job.ended else now if live else None
        if job.submitted and (waited_until := start or end):
            bars["waiting", _WAITING].append((row, job.submitted.timestamp(), waited_until))
        if start:
            # Slurm's clock has whole seconds, so a short job may start and end at the same time.
            bars[_ending(job)].append((row, start, max(end or start, start + (job.elapsed or 0))))
        elif end and not live:
            bars[_ending(job)].append((row, end, end))
    first = min((left for group in bars.values() for _, left, _ in group), default=now)
    span = max((right - first for group in bars.values() for _, _, right in group), default=0)
    unit, unit_name = next((pair for pair in _TIME_UNITS if span >= 3 * pair[0]), _TIME_UNITS[-1])
    for (label, colour), group in bars.items():
        least = 0 if label == "waiting" else span / 200  # However short a job, it shows how it ended.
        scaled = [(row, (left - first) / unit, (max(right, left + least) - first) / unit) for row, left, right in group]
        _add_bars(axes, scaled, label, colour, len(jobs))
    axes.set_xlabel(f"{unit_name} since the first submission")


def _ending(job: JobRow) -> tuple[str, str]:
    if job.cause and (colour := CAUSES[Cause(job.cause)].colour):
        return job.cause, colour
    return job.state, COLOURS[State(job.state)]


def _draw_memory(axes: Axes, jobs: list[JobRow]) -> None:
    largest = max((max(job.mem or 0, job.max_rss or 0) for job in jobs), default=0)
    unit, unit_name = (2**30, "GiB") if largest >= 2**31 else (2**20, "MiB")
    requested: list[Bar] = [(row, 0, job.mem / unit) for row, job in enumerate(jobs) if job.mem]
    peaks: list[Bar] = [(row, 0, job.max_rss / unit) for row, job in enumerate(jobs) if job.max_rss]
    _add_bars(axes, requested, "requested", _WAITING, len(jobs))
    _add_bars(axes, peaks, "peak", "#34568b", len(jobs))
    axes.set_xlabel(f"memory ({unit_name})")


def _draw_slots(axes: Axes, jobs: list[JobRow]) -> None:
    given: list[Bar] = [(row, 0, job.slots) for row, job in enumerate(jobs) if job.slots]
    busy: list[Bar] = [(row, 0, (job.slots or 0) * job.slots_busy) for row, job in enumerate(jobs) if job.slots_busy]
    _add_bars(axes, given, "idle", _WAITING, len(jobs))
    _add_bars(axes, busy, "busy", COLOURS[State.running], len(jobs))
    axes.set_xlabel("slots, on average")


def _add_bars(axes: Axes, bars: list[Bar], label: str, colour: str, rows: int) -> None:
    """One collection: `barh` makes an artist of each bar, which is slow for thousands of jobs."""
    half = 0.4 if rows <= _ROWS_WITH_GAPS else 0.5
    corners = [[(x0, y - half), (x1, y - half), (x1, y + half), (x0, y + half)] for y, x0, x1 in bars]
    if corners:
        axes.add_collection(PolyCollection(corners, label=label, facecolors=colour, linewidths=0, antialiaseds=False))
