"""The local scheduler: the same batch scripts, as child processes of the helper."""

import asyncio
import os
import random
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from slurmfun._core.run.limits import Limits
from slurmfun._errors import ConnectError
from slurmfun._format.layout import ALLOCATION_VARIABLE
from slurmfun._format.slots import Slots
from slurmfun._format.status import UNKNOWN, JobStatus, Refusal
from slurmfun._jobs import local_gpus
from slurmfun._jobs.scheduler import Estimate, JobRequest, Listing, RefusedError, array_of, cpus_of_job
from slurmfun._log import logger, plural
from slurmfun._options import Options, Resources, count_gpus
from slurmfun._site import processes
from slurmfun._site.link import Link
from slurmfun._worker.script import WARNING_SIGNAL

_KILL_WAIT = 5
_NOT_INHERITED = ("SLURM_RESTART_COUNT", ALLOCATION_VARIABLE)


@dataclass
class _Array:
    request: JobRequest
    cpus: int
    mem: int
    gpus: int
    usable_gpus: list[str]
    throttle: int | None
    jobs: dict[str, JobStatus]
    waiting: deque[str]
    running: set[str] = field(default_factory=set)


class Local:
    name = "local"
    shortest_interval = 0.0
    array_limit: int | None = None

    def __init__(self, link: Link, on_change: Callable[[], None], max_jobs: int | None) -> None:
        self._link, self._on_change = link, on_change
        self._cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._mem = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        self._max_jobs = max_jobs or self._cpus
        self._arrays: dict[str, _Array] = {}
        self._stopping: dict[str, str] = {}  # For each job that is being stopped, the state that it will end in.
        self._has_warned_of_gpus = False
        self._tasks: set[asyncio.Task[None]] = set()

    async def submit(self, request: JobRequest) -> tuple[str, str]:
        if reason := self._why_too_large(request.resources, request.slots):
            raise RefusedError(Refusal.FINAL, reason)
        array = str(random.SystemRandom().randrange(10**8, 10**9))
        cpus, mem = self._needs(request.resources, request.slots)
        limit = int(request.resources.get("time", 0)) or None
        gpus, usable = await self._gpus_for(request)
        pending = JobStatus(
            reason="Resources", submitted=time.time(), time_limit=limit, mem=mem or None, cpus=cpus, gpus=gpus
        )
        jobs = {f"{array}_{task}": pending for task in request.tasks or [0]}
        self._arrays[array] = _Array(request, cpus, mem, gpus, usable, request.throttle, jobs, deque(jobs))
        self._start_what_fits()
        return array, ""

    async def queue(self, cluster: str, others: Sequence[str] = ()) -> dict[str, Listing]:
        return {id: Listing(script=array.request.script, jobs=dict(array.jobs)) for id, array in self._arrays.items()}

    async def account(self, cluster: str, jobs: Sequence[str]) -> dict[str, Listing]:
        """Only the jobs of a driver that has died are asked about, and nothing more will ever be known of those."""
        unknown = Listing(jobs=dict.fromkeys(jobs, JobStatus(UNKNOWN, submitted=time.time(), accounted=True)))
        return {array_of(job): unknown for job in jobs}

    async def forgets_after(self, cluster: str) -> float:
        return 0

    async def cancel(self, cluster: str, jobs: Sequence[str]) -> None:
        wanted = set(jobs)
        for id in {array_of(job) for job in jobs} & self._arrays.keys():
            array = self._arrays[id]
            for job in [job for job in array.jobs if id in wanted or job in wanted]:
                if job in array.running:
                    self._stop(job, "CANCELLED")
                elif not array.jobs[job].over:
                    array.jobs[job] = replace(array.jobs[job], state="CANCELLED", reason="", accounted=True)
            array.waiting = deque(job for job in array.waiting if not array.jobs[job].over)
            self._forget_if_over(id)
        self._on_change()

    async def throttle(self, cluster: str, array: str, running: int) -> None:
        if array in self._arrays:
            self._arrays[array].throttle = running
            self._start_what_fits()

    async def exclude(self, cluster: str, array: str, nodes: str) -> None:
        """There is no other node to go to."""

    async def change(self, cluster: str, jobs: Sequence[str], before: Resources, after: Resources) -> bool:
        """A place in this queue is worth nothing, so new jobs will do."""
        return False

    async def limits(self, resources: Resources) -> Limits:
        return Limits()

    async def refusal(self, resources: Resources) -> RefusedError | None:
        reason = self._why_too_large(resources)
        return RefusedError(Refusal.FINAL, reason) if reason else None

    async def estimate(self, resources: Resources, options: Options) -> Estimate:
        if reason := self._why_too_large(resources):
            return Estimate(False, options, reason=reason)
        return Estimate(True, options, datetime.now().astimezone(), self._needs(resources)[0], os.uname().nodename)

    def _needs(self, resources: Resources, slots: Slots | None = None) -> tuple[int, int]:
        cpus = cpus_of_job(resources, slots) or (self._cpus if slots else 1)
        return cpus, int(resources.get("mem", int(resources.get("mem_per_cpu", 0)) * cpus))

    async def _gpus_for(self, request: JobRequest) -> tuple[int, list[str]]:
        """A script that is meant for a cluster can be tried on a laptop, so a lack of GPUs is no refusal."""
        wanted = count_gpus(request.resources)
        usable = await local_gpus.find(self._link, request.environment or {}) if wanted else []
        if 0 < len(usable) < wanted and not self._has_warned_of_gpus:
            self._has_warned_of_gpus = True
            logger.warning("jobs ask for %d GPUs, and get the %s of this machine", wanted, plural(len(usable), "GPU"))
        return min(wanted, len(usable)), usable

    def _why_too_large(self, resources: Resources, slots: Slots | None = None) -> str | None:
        cpus, mem = self._needs(resources, slots)
        if cpus > self._cpus:
            purpose = " for its slots" if cpus > self._needs(resources)[0] else ""
            return f"a job needs {cpus} CPUs{purpose}, and this machine has {self._cpus}"
        return f"a job needs {mem}M of memory, and this machine has {self._mem}M" if mem > self._mem else None

    def _start_what_fits(self) -> None:
        for id, array in self._arrays.items():
            while array.waiting and len(array.running) < (array.throttle or self._max_jobs) and self._fits(array):
                if (gpus := local_gpus.take(array.usable_gpus, array.gpus, self._start_what_fits)) is None:
                    break
                job = array.waiting.popleft()
                array.running.add(job)
                array.jobs[job] = replace(
                    array.jobs[job],
                    state="RUNNING",
                    reason="",
                    started=time.time(),
                    nodes=os.uname().nodename,
                )
                self._keep(self._run(id, array, job, gpus))
        self._on_change()

    def _fits(self, candidate: _Array) -> bool:
        jobs = [candidate, *(array for array in self._arrays.values() for _ in array.running)]
        cpus, mem = sum(job.cpus for job in jobs), sum(job.mem for job in jobs)
        return len(jobs) <= self._max_jobs and cpus <= self._cpus and mem <= self._mem

    async def _run(self, id: str, array: _Array, job: str, gpus: list[str]) -> None:
        request, loop, timers = array.request, asyncio.get_running_loop(), []
        environment = {name: value for name, value in (request.environment or {}).items() if name not in _NOT_INHERITED}
        environment |= {local_gpus.VARIABLE: ",".join(gpus)} if gpus else {}
        argv, log = ["/bin/bash", request.script, job], _log(array, job)
        code, reason = None, ""
        try:
            await self._link.call(processes.start_job, job, argv, environment, log)
            if job in self._stopping:
                self._signal(job, "TERM")
            if limit := array.jobs[job].time_limit:
                timers.append(loop.call_later(limit, self._stop, job, "TIMEOUT"))
                if request.warn_before:
                    timers.append(loop.call_later(limit - request.warn_before, self._signal, job, WARNING_SIGNAL))
            code = await self._link.call(processes.wait_for_job, job)
        except (OSError, ConnectError, RuntimeError) as error:
            reason = str(error)
        for timer in timers:
            timer.cancel()
        array.running.remove(job)
        array.jobs[job] = replace(
            array.jobs[job],
            state=self._stopping.pop(job, "COMPLETED" if code == 0 else "FAILED"),
            reason=reason,
            ended=time.time(),
            exit_code=code if code is not None and code >= 0 else None,
            signal=-code if code is not None and code < 0 else None,
            accounted=True,
        )
        self._forget_if_over(id)
        local_gpus.give_back(gpus)
        self._start_what_fits()

    def _forget_if_over(self, id: str) -> None:
        if not self._arrays[id].waiting and not self._arrays[id].running:
            asyncio.get_running_loop().call_later(60, self._arrays.pop, id, None)

    def _stop(self, job: str, state: str) -> None:
        if job not in self._stopping:
            self._stopping[job] = state
            self._keep(self._link.call(processes.terminate_job, job, _log(self._arrays[array_of(job)], job)))
            asyncio.get_running_loop().call_later(_KILL_WAIT, self._signal, job, "KILL")

    def _signal(self, job: str, name: str) -> None:
        self._keep(self._link.call(processes.signal_job, job, name, name != WARNING_SIGNAL))

    def _keep(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def _log(array: _Array, job: str) -> str:
    return f"{array.request.logs}/{job}.log"
