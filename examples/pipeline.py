"""Three stages, each of whose calls starts as soon as its own input is ready. With --leave, nothing waits."""

import random
import statistics
import sys

import slurmfun


def record(seed: int) -> list[float]:
    noise = random.Random(seed)
    return [seed + noise.gauss(0, 1) for _ in range(10_000)]


def estimate(samples: list[float]) -> int:
    return round(statistics.fmean(samples))


if __name__ == "__main__":
    leaves = "--leave" in sys.argv
    cluster = slurmfun.options(time="5m", unattended=leaves)
    recordings = cluster.map(record, range(5))
    estimates = cluster.map(estimate, recordings, workers=2)  # The samples go from job to job.
    total = cluster.submit(sum, estimates)
    if not leaves:
        print("Estimates:", estimates.result(), "Total:", total.result())
