"""Whole nodes: how soon their slots get through some calls, and how busy they stay."""

import heapq
import math
import random
import time

from benchmarks import races, usage, work

# The test cluster's nodes have 8 CPUs and 2 GPUs, so only fractions of a GPU give them as many slots as a large node.
LARGE_NODE = {"gpus_per_node": 2, "mem": 0, "slots": {"gpus": 1 / 64}}

_REQUEST_SECONDS = 0.001  # What one request to the shared disk is taken to cost.
_START_SECONDS = 5  # From a job's start until its slots have loaded the function.
_TASK_SECONDS = 0.0005  # The parent's work for one call. It is twice what was measured.


def sleeps(contender: str, calls: int, seconds: float) -> dict[str, float]:
    """On two whole nodes."""
    inputs, began = [seconds] * calls, time.perf_counter()
    if contender == "dask":
        with races.dask_client(2, cores=8, processes=8, job_extra_directives=["--exclusive"]) as client:
            results = client.gather(client.map(work.nap, inputs, pure=False))
            took = time.perf_counter() - began
    else:
        import slurmfun

        results = slurmfun.map(work.nap, inputs, workers=2, exclusive=True, mem=0, slots="auto").result()
        took = time.perf_counter() - began
    work.check_doubled(inputs, results)
    return {"seconds": took}


def busy(calls_per_slot: int, seconds: float) -> dict[str, float]:
    """One job on two nodes of 128 slots. Its time runs from the start of the parents to their end."""
    import slurmfun

    inputs, began = [seconds] * (256 * calls_per_slot), time.perf_counter()
    run = slurmfun.map(work.nap, inputs, nodes=2, **LARGE_NODE)  # type: ignore[arg-type]
    work.check_doubled(inputs, run.result())
    cpu = usage.cpu_seconds() / (time.perf_counter() - began)
    [job] = run.stats().rows()
    assert job["slots"] == 256
    return {"idle": 100 * (1 - job["slots_busy"]), "cpu": 100 * cpu}


def simulated(nodes: int, slots: int, calls_per_slot: int, seconds: float) -> dict[str, float]:
    """The real slices, claimed by parents that do nothing else meanwhile, and that race each other for them."""
    from slurmfun._core.run.shared_workers import cut_slices
    from slurmfun._format.ranges import Ranges
    from slurmfun._format.settings import Policy

    total, chance = nodes * slots * calls_per_slot, random.Random(1)
    firsts = [*cut_slices(Ranges([0, total]), Policy(workers=1, slots="auto"), {"nodes": nodes}), total]
    # A claim looks for the first free slice by bisection, and then takes four more requests to get it.
    looking, taking = _REQUEST_SECONDS * math.log2(len(firsts)), 4 * _REQUEST_SECONDS
    free_at = [[float(_START_SECONDS)] * slots for _ in range(nodes)]  # For each node, a heap of its slots.
    waiting, taken, in_calls, ended = [0] * nodes, 0, 0.0, 0.0
    # Each parent's next step: when it comes, the node, and the slice that it tries to take then, if any.
    steps = [(_START_SECONDS + chance.random(), node, -1) for node in range(nodes)]
    heapq.heapify(steps)
    while steps:
        now, node, wanted = heapq.heappop(steps)
        if wanted == taken:
            waiting[node], taken = firsts[taken + 1] - firsts[taken], taken + 1
        if waiting[node]:
            took = seconds * chance.uniform(0.5, 1.5)
            heapq.heapreplace(free_at[node], now + _TASK_SECONDS + took)
            waiting[node], in_calls, ended = waiting[node] - 1, in_calls + took, max(ended, now + took)
            heapq.heappush(steps, (max(now + _TASK_SECONDS, free_at[node][0]), node, -1))
        elif taken < len(firsts) - 1:  # It is pessimistic, since this does not see who wins during the bisection.
            heapq.heappush(steps, (now + looking + taking, node, taken))
    return {"idle": 100 * (1 - in_calls / (nodes * slots * ended))}
