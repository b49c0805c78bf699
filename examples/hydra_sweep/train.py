"""Fit a slope at several learning rates, each in a job of its own. It needs the `hydra` extra.

python examples/hydra_sweep/train.py --multirun rate=0.001,0.01,0.1
"""

import logging

import hydra

log = logging.getLogger("train")


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def train(config):
    points = [(x, 3 * x) for x in (-2, -1, 1, 2)]
    slope = 0.0
    for _ in range(config.steps):
        slope -= config.rate * sum(2 * x * (slope * x - y) for x, y in points) / len(points)
    log.info("The slope is %.2f", slope)
    return abs(slope - 3)


if __name__ == "__main__":
    train()
