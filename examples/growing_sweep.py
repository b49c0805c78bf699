"""A sweep that grows. The second one runs only the new rate, and running this script again runs nothing at all."""

import random

import slurmfun


def train(rate: float, seed: int, steps: int = 50) -> dict[str, float]:
    """Find the minimum of a noisy parabola."""
    noise, x = random.Random(seed), 10.0
    for _ in range(steps):
        x -= rate * (2 * x + noise.gauss(0, 1))
    return {"loss": x * x}


if __name__ == "__main__":
    for rates in ([0.001, 0.01], [0.001, 0.01, 0.1]):
        run = slurmfun.sweep(train, {"rate": rates, "seed": range(2)}, cache=True, time="5m").wait()
        best = min(rows := run.rows(), key=lambda row: row["result.loss"])
        print(f"{sum(row['cached'] for row in rows)} of {len(rows)} were reused. The best rate is {best['rate']}.")
