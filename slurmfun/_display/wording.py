"""The words and colours of the progress display, wherever it is shown."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping

from slurmfun._core.run.outcomes import State
from slurmfun._core.run.summary import JobStats, Progress
from slurmfun._display.tables import one_line
from slurmfun._format.reports import Values
from slurmfun._options import format_duration, format_size

ENDED = (State.finished, State.failed, State.cancelled, State.unknown)
COLOURS = {
    State.finished: "#2e9e5b",
    State.failed: "#d64545",
    State.cancelled: "#e0a030",
    State.unknown: "#9b6bc4",
    State.running: "#3b8bd6",
    State.queued: "#9aa0a6",
}


def counts(progress: Progress) -> list[tuple[State, str]]:
    order = (*ENDED, State.running, State.queued)
    return [(state, f"{progress.counts[state]:,} {state}") for state in order if progress.counts.get(state)]


def elapsed(progress: Progress) -> str:
    return format_duration(max(1, round(time.time() - progress.began)))


def remarks(progress: Progress) -> str:
    """How busy the slots are, and why jobs wait, and until when."""
    reasons = progress.reasons.most_common(2)
    words = [f"{count:,} waiting{'' if reason.startswith('for ') else ':'} {reason}" for reason, count in reasons]
    if progress.slots:
        words.insert(0, f"{progress.counts.get(State.running, 0):,} of {progress.slots:,} slots busy")
    if start := progress.expected_start:
        soon = start.timestamp() < time.time() + 20 * 3600
        words.append(f"next expected {start:%H:%M}" if soon else f"next expected {start:%a %d %b %H:%M}")
    return "; ".join(["Slurm is not answering", *words] if progress.stale else words)


def report_lines(reports: Mapping[int, Values], names: Mapping[int, str]) -> list[str]:
    """The call's name comes last, since a narrow terminal cuts the end of the line."""

    def shown(value: object) -> str:
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    lines = []
    for index, values in reports.items():
        reported = ", ".join(f"{name}={shown(value)}" for name, value in values.items())
        lines.append(one_line(f"call {index}: {reported}" + (f" in {names[index]}" if index in names else "")))
    return lines


def spread(figures: Iterable[float | None], show: Callable[[float], str]) -> str | None:
    """Mean and standard deviation, of the figures that are known."""
    known = [figure for figure in figures if figure is not None]
    if len(known) < 2:
        return show(known[0]) if known else None
    return f"{show(statistics.fmean(known))} ± {show(statistics.pstdev(known))}"


def closing(progress: Progress, jobs: Iterable[JobStats], in_sequence: float) -> str:
    stats = list(jobs)
    figures = {
        "memory": spread((job.max_rss for job in stats), format_size),
        "duration": spread((job.elapsed.total_seconds() if job.elapsed else None for job in stats), format_duration),
        "read": spread((job.disk_read for job in stats), format_size),
        "written": spread((job.disk_write for job in stats), format_size),
    }
    each = ", ".join(f"{name} {text}" for name, text in figures.items() if text)
    speed_up = in_sequence / max(time.time() - progress.began, 1e-3)
    lines = [f"each job: {each}"] if each else []
    if progress.slots_busy is not None:
        lines.append(f"the slots were busy {progress.slots_busy:.0%} of the time")
    if in_sequence and progress.counts.get(State.finished):
        factor = f"{speed_up:.1f}x" if speed_up >= 0.1 else "below 0.1x"
        lines.append(f"speed-up {factor}: in sequence, the work takes {format_duration(in_sequence)}")
    return "\n".join(lines)
