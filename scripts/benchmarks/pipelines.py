"""How quickly, and how cheaply for the driver, results go from one stage to the next."""

import math
import random
import time
from statistics import NormalDist

from benchmarks import races, usage, work


def hand_over(calls: int) -> dict[str, float]:
    """The results come over half a minute, so that some follow a long silence and some each other."""
    import slurmfun

    pauses = [30 * (index / max(1, calls - 1)) ** 2 for index in range(calls)]
    first = slurmfun.map(work.time_after, pauses)
    second, submitted = slurmfun.map(work.double, first), {}
    while len(submitted) < calls:
        submitted = {call.index: time.time() for call in second.calls if call.job} | submitted
        time.sleep(0.01)
    work.check_doubled(stored := first.result(), second.result())
    return {"seconds": max(submitted[index] - stored[index] for index in submitted)}


def large_values(size: int) -> dict[str, float]:
    """Four values make up the size."""
    import slurmfun

    lengths = slurmfun.map(len, slurmfun.map(work.block_of, [size // 4] * 4, range(4), mem="2G"), mem="2G").result()
    assert lengths == [size // 4] * 4
    return {"megabytes": usage.peak_megabytes()}


def packed(stages: int, calls: int) -> dict[str, float]:
    began = time.perf_counter()
    import slurmfun

    run = slurmfun.map(work.double, range(calls), workers=4)
    for _ in range(stages - 1):
        run = slurmfun.map(work.double, run, workers=4)
    results, seconds = run.result(), time.perf_counter() - began
    assert results == [x << stages for x in range(calls)], "a result is wrong"
    return {"seconds": seconds}


def uneven(contender: str, calls: int, jobs: int, seconds_a_stage: float) -> dict[str, float]:
    """Each stage has the same log-normal sleeps, in an order of its own. Every contender has `jobs` jobs at most."""
    weights = [math.exp(NormalDist(sigma=1.2).inv_cdf((rank + 0.5) / calls)) for rank in range(calls)]
    sleeps = [weight * seconds_a_stage / sum(weights) for weight in weights]
    stages = [random.Random(seed).sample(sleeps, calls) for seed in range(3)]
    began = time.perf_counter()
    if contender == "dask":
        with races.dask_client(jobs) as client:
            futures = list(range(calls))
            for pauses in stages:
                futures = client.map(work.double_after, pauses, futures)
            results, seconds = client.gather(futures), time.perf_counter() - began
    else:
        import slurmfun

        inputs = range(calls)
        for pauses in stages:
            run = slurmfun.map(
                work.double_after, pauses, inputs, workers=jobs // 3 if contender == "slurmfun" else jobs
            )
            inputs = run if contender == "slurmfun" else run.result()
        results, seconds = run.result(), time.perf_counter() - began
    assert results == [8 * x for x in range(calls)], "a result is wrong"
    return {"seconds": seconds}
