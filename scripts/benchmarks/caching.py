"""What the cache costs when it has every result, and what a large argument adds."""

import functools
import hashlib
import itertools
import json
import subprocess
import sys
import time

from benchmarks import work


def _grid(calls: int) -> dict[str, list[float]]:
    return {"rate": [0.5**step for step in range(10)], "seed": list(range(calls // 10))}


def all_cached(contender: str, calls: int, other_runs: int) -> dict[str, float]:
    """The other runs are the worst kind: they are newer, have the same function, and each has one of the calls."""
    sweep(contender, calls)
    for seed in range(other_runs if contender == "slurmfun" else 0):
        import slurmfun

        slurmfun.sweep(work.scale, {"rate": 1.0, "seed": seed % (calls // 10)}, cache=True).wait()
    keywords = json.dumps({"contender": contender, "calls": calls, "is_cached": True})
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.trial", "caching.sweep", keywords])
    figures: dict[str, float] = json.loads(output)
    return figures


def sweep(contender: str, calls: int, is_cached: bool = False) -> dict[str, float]:
    grid, began = _grid(calls), time.perf_counter()
    combinations = list(itertools.product(*grid.values()))
    if contender == "joblib":
        import joblib

        function = joblib.Memory("joblib", verbose=0).cache(work.scale)
        results = [function(rate=rate, seed=seed) for rate, seed in combinations]
    else:
        import slurmfun

        results = (run := slurmfun.sweep(work.scale, grid, cache=True, workers=4)).result()
        assert bool(run.jobs) is not is_cached
    seconds = time.perf_counter() - began
    assert results == [rate * seed for rate, seed in combinations], "a result is wrong"
    return {"seconds": seconds}


def shared_array(contender: str, size: int, calls: int) -> dict[str, float]:
    """The array is both held by the function and passed to every call."""
    import numpy

    from slurmfun._fingerprints import Fingerprinter
    from slurmfun._format.settings import Environment, Policy

    array = numpy.random.default_rng(0).random(size // 8)
    began = time.perf_counter()
    if contender == "sha256":
        hashlib.sha256(array.data)
    else:
        fingerprinter = Fingerprinter(counts_code=True)
        for seed in range(calls):
            fingerprinter.add_call((array, seed))
        fingerprinter.identify(functools.partial(work.scale, array), None, Environment("", ""), Policy(cache=True))
    return {"seconds": time.perf_counter() - began}
