"""The same map through each contender, on its default settings, timed from the import to the last result."""

import contextlib
import functools
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist
from typing import Any

from benchmarks import usage, work

Function = Callable[[Any], float]


def trivial(contender: str, calls: int, jobs: int | None = None, **cluster: Any) -> dict[str, float]:
    """Without `jobs`, each call has its own."""
    return _race(contender, work.double, range(calls), jobs, **cluster)


def bare_slurm(contender: str, calls: int) -> dict[str, float]:
    """An array of Python processes that do nothing. Each then leaves a file, which shows that it has ended."""
    os.mkdir("ended")
    command = f"{sys.executable} -c pass && : > ended/$SLURM_ARRAY_TASK_ID"
    began = time.perf_counter()
    subprocess.run(["sbatch", "--quiet", f"--array=0-{calls - 1}", "--wrap", command], check=True)
    while len(os.listdir("ended")) < calls:
        time.sleep(0.02)
    return {"seconds": time.perf_counter() - began}


def sleeps(contender: str, calls: int, jobs: int, total_seconds: float) -> dict[str, float]:
    """Log-normal with sigma 1.2, longest first. They are quantiles, so no seed can be lucky."""
    weights = [math.exp(NormalDist(sigma=1.2).inv_cdf((rank + 0.5) / calls)) for rank in reversed(range(calls))]
    scale = total_seconds / sum(weights)
    return _race(contender, work.nap, [weight * scale for weight in weights], jobs)


def _race(
    contender: str, function: Function, inputs: Sequence[float], jobs: int | None, **cluster: Any
) -> dict[str, float]:
    began = time.perf_counter()
    with _CONTENDERS[contender](function, inputs, jobs, **cluster) as results:
        figures = {"seconds": time.perf_counter() - began, "megabytes": usage.peak_megabytes()}
        figures["cpu"] = usage.cpu_seconds()
    work.check_doubled(inputs, results)
    return figures


@contextlib.contextmanager
def _slurmfun(function: Function, inputs: Sequence[float], jobs: int | None, **cluster: Any) -> Iterator[list[float]]:
    import slurmfun

    yield (slurmfun.Cluster(**cluster) if cluster else slurmfun).map(function, inputs, workers=jobs).result()


@contextlib.contextmanager
def _submitit(function: Function, inputs: Sequence[float], jobs: int | None) -> Iterator[list[float]]:
    import submitit

    executor = submitit.AutoExecutor("submitit", cluster="slurm")
    if jobs is None:
        yield [job.result() for job in executor.map_array(function, inputs)]
    else:  # It cannot pack calls, so its users slice the input by hand.
        size = math.ceil(len(inputs) / jobs)
        slices = [inputs[start : start + size] for start in range(0, len(inputs), size)]
        submitted = executor.map_array(functools.partial(work.each, function), slices)
        yield [result for job in submitted for result in job.result()]


@contextlib.contextmanager
def _dask(function: Function, inputs: Sequence[float], jobs: int | None) -> Iterator[list[float]]:
    with dask_client(jobs or len(inputs)) as client:
        yield client.gather(client.map(function, inputs))


@contextlib.contextmanager
def dask_client(jobs: int, **each_job: Any) -> Iterator[Any]:
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    # Even with no dashboard, each process serves HTTP at the dashboard's address.
    scheduler = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    worker = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    each_job = {"cores": 1, "memory": "7GB" if each_job else "1GB"} | each_job
    with SLURMCluster(**each_job, scheduler_options=scheduler, worker_extra_args=worker) as cluster:
        cluster.scale(jobs=jobs)
        with Client(cluster) as client:
            yield client


_CONTENDERS: dict[str, Callable[..., contextlib.AbstractContextManager[list[float]]]] = {
    "slurmfun": _slurmfun,
    "submitit": _submitit,
    "dask": _dask,
}
