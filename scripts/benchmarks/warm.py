"""Workers that are already running: how quickly they answer, and what they cost while they wait or serve."""

import asyncio
import contextlib
import functools
import gc
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import nodes, races, usage, work

Submit = Callable[..., Any]


@contextlib.contextmanager
def _warm(contender: str, jobs: int, **options: Any) -> Iterator[Submit]:
    """Gives the contender's `submit`, once each of its workers has run a call."""
    with contextlib.ExitStack() as stack:
        if contender == "dask":
            client = stack.enter_context(races.dask_client(jobs))
            client.wait_for_workers(jobs)
            submit = functools.partial(client.submit, pure=False)
        else:
            import slurmfun

            submit = stack.enter_context(slurmfun.executor(workers=jobs, **options)).submit
        started: set[int] = set()
        while len(started) < jobs:
            started |= {future.result() for future in [submit(work.pid_after, 0.2) for _ in range(2 * jobs)]}
        yield submit


def round_trip(contender: str, calls: int, pause: float = 0) -> dict[str, float]:
    times = []
    with _warm(contender, 1) as submit:
        for x in range(calls):
            time.sleep(pause)
            began = time.perf_counter()
            assert submit(work.double, x).result() == 2 * x
            times.append(1000 * (time.perf_counter() - began))
    return {"median": statistics.median(times), "mean": statistics.mean(times)}


def burst(contender: str, calls: int, jobs: int) -> dict[str, float]:
    with _warm(contender, jobs) as submit:
        began = time.perf_counter()
        futures = [submit(work.double, x) for x in range(calls)]
        # To ask Dask for each result in turn would cost it a round trip each.
        results = futures[0].client.gather(futures) if contender == "dask" else [each.result() for each in futures]
        seconds = time.perf_counter() - began
    work.check_doubled(range(calls), results)
    return {"seconds": seconds}


def idle_worker(seconds: float, is_large: bool = False) -> dict[str, float]:
    """strace counts the calls that take a path or a descriptor, in all threads of the parent and of its children.

    The parent's waits for news are left out. They are `poll` calls on its own pipes, and reach no file system.
    """
    with _warm("slurmfun", 1, **nodes.LARGE_NODE if is_large else {}) as submit:
        parent = submit(os.getppid).result()
        time.sleep(15 if is_large else 5)
        children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
        assert len(children) == (129 if is_large else 2), "it has a sentinel, and a process for each slot"
        tracing = [
            "strace",
            "-f",
            "-qq",
            "-e",
            "trace=%file,%desc",
            "-o",
            "trace",
            "-p",
            " ".join([str(parent), *children]),
        ]
        subprocess.run(["timeout", str(seconds), *tracing], check=False)
        assert submit(os.getppid).result() == parent
    calls = [
        line
        for line in Path("trace").read_text().splitlines()
        if not re.search(r"resumed>| poll\(|restart_syscall| read\(\d+, +<", line)
    ]
    assert calls, "strace has seen nothing"
    return {"calls": len(calls) / seconds}


def service(requests: int, clients: int) -> dict[str, float]:
    """The most that it holds during the last tenth of its requests, against the most during the first tenth."""
    import slurmfun

    async def client(executor: Any, count: int) -> None:
        for x in range(count):
            assert await executor.submit(work.double, x) == 2 * x

    def footprint() -> dict[str, float]:
        gc.collect()
        sizes = []
        for folder, _, names in os.walk(Path.home() / ".slurmfun"):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    sizes.append(os.lstat(f"{folder}/{name}").st_size)
        return {"megabytes": usage.footprint()["megabytes"], "files": len(sizes), "disk": sum(sizes) / 1e6}

    async def application() -> dict[str, float]:
        seen = []
        async with slurmfun.executor(workers=4) as executor:
            for _ in range(200):
                await asyncio.gather(*(client(executor, max(1, requests // 200 // clients)) for _ in range(clients)))
                seen.append(footprint())
        first, last = ({name: max(each[name] for each in part) for name in seen[0]} for part in (seen[:20], seen[-20:]))
        return {name: last[name] / first[name] for name in first} | {f"first {name}": first[name] for name in first}

    return asyncio.run(application())


_LOOP = """
import atexit, time
atexit.register(lambda: print(time.process_time()))
import slurmfun
from benchmarks import work
for x in range({calls}):
    slurmfun.options(begin="now+1hour").submit(work.double, x)
"""


def loop_of_submits(calls: int) -> dict[str, float]:
    """The loop has a process of its own, so that what it does while it exits is counted too."""
    done = subprocess.run([sys.executable, "-c", _LOOP.format(calls=calls)], capture_output=True, text=True, check=True)
    assert len(subprocess.check_output(["squeue", "--noheader", "--me"]).splitlines()) == calls, "some were not sent"
    subprocess.run(["scancel", "--me"], check=True)
    return {"cpu": 1000 * float(done.stdout) / calls, "lines": len(done.stderr.splitlines())}
