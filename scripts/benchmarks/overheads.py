"""What a run costs Slurm, the login node and an application's event loop."""

import asyncio
import collections
import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from _private_cluster import wait_until

import slurmfun
from benchmarks import usage, work

_COMMANDS = ("sbatch", "squeue", "sacct", "scontrol", "scancel", "sacctmgr", "sinfo")
_HEARTBEAT = 0.005  # Any faster, and the beating itself uses up the process's share of a crowded CPU.


def commands(calls: int, jobs: int | None = None) -> dict[str, float]:
    """The run has a process of its own, so that what it sends while it exits is counted too."""
    (wrappers := Path("wrappers").absolute()).mkdir()
    log = wrappers / "log"
    for command in _COMMANDS:
        (wrappers / command).write_text(f'#!/bin/sh\necho {command} >> {log}\nexec {shutil.which(command)} "$@"\n')
        (wrappers / command).chmod(0o755)
    keywords = json.dumps({"contender": "slurmfun", "calls": calls, "jobs": jobs})
    environment = os.environ | {"PATH": f"{wrappers}:{os.environ['PATH']}"}
    subprocess.run([sys.executable, "-m", "benchmarks.trial", "races.trivial", keywords], env=environment, check=True)
    counts = collections.Counter(log.read_text().split())
    return {"all": counts.total(), **{command: counts[command] for command in _COMMANDS}}


def idle_cpu(jobs: int, seconds: float) -> dict[str, float]:
    with slurmfun.map(work.double, range(jobs), begin="now+1hour") as run:
        assert wait_until(lambda: len(run.jobs) == jobs, 600), "the jobs were never all submitted"
        began, before, own_before = time.perf_counter(), usage.cpu_seconds(), time.process_time()
        with contextlib.suppress(slurmfun.WaitTimeoutError):
            run.wait(seconds)
        own, used = time.process_time() - own_before, usage.cpu_seconds() - before
        elapsed = time.perf_counter() - began
        assert all(call.state == slurmfun.State.queued for call in run.calls)
    return {"all": 100 * used / elapsed, "own": 100 * own / elapsed}


def reports(count: int) -> dict[str, float]:
    def train() -> float:
        began = time.perf_counter()
        for step in range(count):
            slurmfun.current().report(step=step, loss=1 / (step + 1))
        return time.perf_counter() - began

    call = slurmfun.submit(train)
    seconds = call.result()
    assert call.progress["step"] == count - 1
    return {"seconds": seconds, "bytes": sum(file.stat().st_size for file in call.run.path.glob("reports/*"))}


_BYSTANDER = f"""
import select, sys, time
longest, began = 0, time.perf_counter()
while not select.select([sys.stdin], [], [], {_HEARTBEAT})[0]:
    longest, began = max(longest, time.perf_counter() - began - {_HEARTBEAT}), time.perf_counter()
print(longest)
"""


def loop_stall(calls: int, jobs: int | None = None) -> dict[str, float]:
    """The clock starts once `map` has returned, which leaves out its pickling.

    Real jobs do not run on the driver's machine, so these leave it a core. With all its cores busy, a
    virtual machine may be paused whole by its host.
    """
    cores = sorted(os.sched_getaffinity(0))
    elsewhere = f"taskset --pid --cpu-list {','.join(map(str, cores[1:] or cores))} $$ >/dev/null"

    async def application() -> float:
        waiting = asyncio.ensure_future(slurmfun.map(work.double, range(calls), workers=jobs, setup=elsewhere))
        longest = 0.0
        while not waiting.done():
            began = time.perf_counter()
            await asyncio.sleep(_HEARTBEAT)
            longest = max(longest, time.perf_counter() - began - _HEARTBEAT)
        work.check_doubled(range(calls), waiting.result())
        return longest

    # A busy or virtual machine stalls every process now and then. This one shows by how much.
    with subprocess.Popen(
        [sys.executable, "-c", _BYSTANDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as bystander:
        longest = asyncio.run(application())
        return {"stall": 1000 * longest, "machine": 1000 * float(bystander.communicate()[0])}
