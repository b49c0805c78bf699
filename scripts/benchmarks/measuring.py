"""Running trials: each in a fresh process and an empty directory, on an idle cluster."""

import compileall
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _private_cluster import PrivateCluster, wait_until

import slurmfun
from benchmarks.model import Figures, Samples, Trial

LONG_TRIAL_SECONDS = 30
_HANG_SECONDS = 1800


class TrialError(Exception):
    pass


def fill_bytecode_caches() -> None:
    for package in (slurmfun.__file__, __file__):
        compileall.compile_dir(Path(package).parent, quiet=1)
    imports = "import asyncssh, dask_jobqueue, distributed.cli.dask_worker, submitit.core._submit"
    subprocess.run([sys.executable, "-W", "ignore", "-c", imports], check=True)


def measure(cluster: PrivateCluster, name: str, trials: dict[str, Trial], repeats: int, *, hurry: bool) -> Samples:
    """Contenders take turns, so that a slow spell of the machine hits them all. In a hurry, long trials run once."""
    samples: Samples = {label: [] for label in trials}
    remaining = dict(trials)
    for _ in range(repeats):
        for label, trial in list(remaining.items()):
            began = time.monotonic()
            samples[label].append(figures := _run(cluster, trial))
            print(f"{name}, {label}:", *(f"{key}={value:.4g}" for key, value in figures.items()), file=sys.stderr)
            if hurry and time.monotonic() - began > LONG_TRIAL_SECONDS:
                del remaining[label]
    return samples


def _run(cluster: PrivateCluster, trial: Trial) -> Figures:
    time.sleep(random.random())  # No contender may fall into step with Slurm's scheduler.
    home = Path(tempfile.mkdtemp(prefix="slurmfun-trial-"))
    command = [sys.executable, "-m", "benchmarks.trial", trial.function, json.dumps(trial.keywords)]
    try:
        with (home / "stderr").open("w") as log:
            environment = cluster.environment(home)
            output = subprocess.check_output(command, cwd=home, env=environment, stderr=log, timeout=_HANG_SECONDS)
    except subprocess.SubprocessError as error:
        tail = "\n".join((home / "stderr").read_text().splitlines()[-15:])
        raise TrialError(f"{error}\n{tail}\nIts files are kept in {home}") from None
    finally:
        _empty_the_queue(cluster)
    shutil.rmtree(home)
    figures: Figures = json.loads(output.splitlines()[-1])
    return figures


def _empty_the_queue(cluster: PrivateCluster) -> None:
    if not wait_until(lambda: not cluster.queue(), 15):
        cluster.run("scancel", "--me")
    if not wait_until(lambda: not cluster.queue(), 120):
        raise TrialError("the cluster's queue does not empty")
