"""The results as Markdown: averages, a verdict against each target, and the machine."""

import os
import platform
import re
import statistics
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from benchmarks.model import OURS, Row, Samples, Target, Workload

HEADER = "| Workload | Figure | slurmfun | Compared with | At most | Verdict |\n|---|---|---|---|---|---|"


def lines(workload: Workload, samples: Samples) -> Iterator[str]:
    average = statistics.mean if workload.uses_means else statistics.median
    for row in workload.rows:
        averages = {label: average(trial[row.figure] for trial in trials) for label, trials in samples.items()}
        shown = {label: f"{_amount(value, row)} (n={len(samples[label])})" for label, value in averages.items()}
        verdicts = [_judge(target, row, averages) for target in row.targets]
        yield _line(
            workload.title if row is workload.rows[0] else "",
            row.caption,
            shown.pop(OURS),
            "; ".join(f"{label} {amount}" for label, amount in shown.items()),
            "; ".join(limit for limit, _ in verdicts),
            "; ".join(verdict for _, verdict in verdicts),
        )


def failure(workload: Workload) -> str:
    return _line(workload.title, "", "", "", "", "**a trial failed**")


def setting(slurm: str) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    packages = ", ".join(f"{name} {version(name)}" for name in ("slurmfun", "submitit", "dask", "dask-jobqueue"))
    return (
        f"Medians of n trials, or means for the short races. "
        f"The cluster and the driver share one machine: {len(os.sched_getaffinity(0))} cores "
        f"({processor[1] if processor else platform.machine()}), {memory:.0f} GiB, {platform.system()}, {slurm}, "
        f"Python {platform.python_version()}, {packages}. Memory and CPU include the driver's helper process."
    )


def _judge(target: Target, row: Row, averages: dict[str, float]) -> tuple[str, str]:
    if target.of and target.of not in averages:
        return target.wording, "not compared"
    limit = target.plus + (target.times * averages[target.of] if target.of else 0)
    verdict = "met" if averages[OURS] <= limit else f"**missed by {_amount(averages[OURS] - limit, row)}**"
    return f"{target.wording} = {_amount(limit, row)}" if target.of else target.wording, verdict


def _amount(value: float, row: Row) -> str:
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number} {row.unit}".strip()


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
