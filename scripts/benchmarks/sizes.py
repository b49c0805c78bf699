"""Learned sizes on the real Slurm, with calls that really take their memory."""

import random

from benchmarks import work


def twice(calls: int) -> dict[str, float]:
    """Each call needs more than the cluster's default of 500M."""
    import slurmfun

    chance, figures = random.Random(0), {}
    inputs = [chance.randint(600, 700) for _ in range(calls)]
    for name in ("first", "second"):
        run = slurmfun.map(work.hold_memory, inputs, mem="auto", max_running=4)
        work.check_doubled(inputs, run.result())
        rows = run.stats().rows()
        used = sum(row["max_rss"] * row["elapsed"] for row in rows if row["state"] == "finished")
        figures[name] = 100 * used / sum(row["mem"] * (row["elapsed"] or 0) for row in rows)
        figures[f"{name} kills"] = sum(row["cause"] == "out of memory" for row in rows)
    return figures
