"""Much more of everything: jobs, runs, maps and bytes."""

import asyncio
import functools
import gc
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import slurmfun
from benchmarks import races, usage, work

_QUIET_SECONDS = 15  # For the last run's accounting to come in.


def under_submit_limit(calls: int, limit: int) -> dict[str, float]:
    change = ["modify", "qos", "tight", "set", f"MaxSubmitJobsPerUser={limit}"]
    subprocess.run(["sacctmgr", "--immediate", *change], capture_output=True)  # It fails if nothing changes.
    stored = subprocess.check_output(["sacctmgr", "-nP", "show", "qos", "tight", "format=MaxSubmitJobsPerUser"])
    assert int(stored) == limit
    return races.trivial("slurmfun", calls, qos="tight")


def runs_at_once(runs: int) -> dict[str, float]:
    inputs = [range(2 * number, 2 * number + 2) for number in range(runs)]

    async def application() -> list[list[int]]:
        return await asyncio.gather(*(slurmfun.map(work.double, its_inputs) for its_inputs in inputs))

    began = time.perf_counter()
    results = asyncio.run(application())
    figures = {"seconds": time.perf_counter() - began, "megabytes": usage.peak_megabytes()}
    for its_inputs, its_results in zip(inputs, results, strict=True):
        work.check_doubled(its_inputs, its_results)
    return figures


def service(maps: int, at_once: int) -> dict[str, float]:
    """What `maps` more maps add, after a quarter as many have filled the caches."""

    async def client(requests: int) -> None:
        for _ in range(requests):
            work.check_doubled(range(1000), await slurmfun.map(work.double, range(1000), workers=1, keep=False))

    async def footprint_after(count: int) -> dict[str, float]:
        await asyncio.gather(*(client(max(1, count // at_once)) for _ in range(at_once)))
        await asyncio.sleep(_QUIET_SECONDS)
        gc.collect()
        return usage.footprint()

    async def application() -> dict[str, float]:
        # asyncio's own pool grows by chance, up to its bound, which would look like a leak.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        before, after = await footprint_after(maps // 4), await footprint_after(maps)
        return {name: after[name] - before[name] for name in after}

    return asyncio.run(application())


def streaming(calls: int, size: int) -> dict[str, float]:
    began = time.perf_counter()
    run = slurmfun.map(functools.partial(work.block_of, size), range(calls), workers=4)
    for index, block in zip(range(calls), run, strict=True):
        assert len(block) == block.count(index % 256) == size
    return {"seconds": time.perf_counter() - began, "megabytes": usage.peak_megabytes()}
