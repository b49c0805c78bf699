"""What the cache costs: when it has every result, when it has none, and for large arguments and files."""

import functools
import hashlib
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import work


def _grid(calls: int) -> dict[str, list[float]]:
    return {"rate": [0.5**step for step in range(10)], "seed": list(range(calls // 10))}


def all_cached(contender: str, calls: int, other_runs: int) -> dict[str, float]:
    """The other runs are the worst kind: they are newer, have the same function, and each has one of the calls."""
    sweep(contender, calls)
    for seed in range(other_runs if contender == "slurmfun" else 0):
        import slurmfun

        slurmfun.sweep(work.scale, {"rate": 1.0, "seed": seed % (calls // 10)}, cache=True).wait()
    return _rerun("sweep", contender=contender, calls=calls, is_cached=True)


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


def _rerun(name: str, **keywords: object) -> dict[str, float]:
    """The figures of a second process, which finds the results of this one."""
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.trial", f"caching.{name}", json.dumps(keywords)]
    )
    figures: dict[str, float] = json.loads(output)
    return figures


def own_files(calls: int, is_cached: bool = False) -> dict[str, float]:
    """Each call reads a small file of its own."""
    import slurmfun

    paths = [f"inputs/{number}.txt" for number in range(calls)]
    if not is_cached:
        os.mkdir("inputs")
        for number, path in enumerate(paths):
            Path(path).write_text(str(number))
    began = time.perf_counter()
    results = (run := slurmfun.map(work.read_number, paths, cache=True, workers=4)).result()
    seconds = time.perf_counter() - began
    assert (results, bool(run.jobs)) == (list(range(calls)), not is_cached)
    return {"seconds": seconds} if is_cached else _rerun("own_files", calls=calls, is_cached=True) | {"first": seconds}


def large_file(size: int, is_cached: bool = False) -> dict[str, float]:
    """100 calls each read a little of one large file. Reading it again would show in the bytes of the helper."""
    import psutil

    import slurmfun

    if not is_cached:
        with open("large", "wb") as file:
            file.truncate(size)
    began = time.perf_counter()
    results = (
        run := slurmfun.map(functools.partial(work.read_byte, "large"), range(100), cache=True, workers=2)
    ).result()
    seconds = time.perf_counter() - began
    assert (results, bool(run.jobs)) == ([0] * 100, not is_cached)
    if not is_cached:
        return _rerun("large_file", size=size, is_cached=True)
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {"seconds": seconds, "read": sum(each.io_counters().read_chars for each in processes) / 1e6}


def first_time(calls: int, cache: bool) -> dict[str, float]:
    import slurmfun

    began = time.perf_counter()
    results = slurmfun.map(abs, range(calls), cache=cache, workers=4).result()
    seconds = time.perf_counter() - began
    assert results == list(range(calls)), "a result is wrong"
    return {"seconds": seconds}


def record_size() -> dict[str, float]:
    """Four calls import PyTorch, each in a job of its own. What they share is counted for each."""
    import slurmfun
    from slurmfun._format.dependencies import records

    def add_up(count: int) -> float:
        import torch

        return float(torch.ones(count).sum())

    run = slurmfun.map(add_up, range(4), cache=True)
    assert run.result() == [0, 1, 2, 3], "a result is wrong"
    assert not slurmfun.map(add_up, range(4), cache=True).wait().jobs, "a result was not reused"
    shared = list(Path(f"{run.path}{records.FOLDER}").iterdir())
    ends = [path.read_bytes().partition(b'[["shared"')[2].partition(b"]]")[0] for path in run.path.glob("journals/*/*")]
    return {"size": (sum(path.stat().st_size for path in shared) + max(map(len, ends))) / 1000, "files": len(shared)}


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
