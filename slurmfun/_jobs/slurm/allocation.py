"""Workers that run as steps of the allocation which the driver is in, so that nothing is submitted.

The driver runs the batch script itself, and the script's srun starts the step. Each such worker has a made-up job id,
and its allocation stands for its cluster. The step is named after both the id and the script, so any process can tell
from Slurm whether the worker is still there. Only the process that has started it also learns its exit code.
"""

import random
import re
import time
from collections.abc import Sequence
from dataclasses import replace

from slurmfun._format.layout import ALLOCATION_VARIABLE, AUTO_SLOTS_VARIABLE
from slurmfun._format.status import IN_ALLOCATION, UNKNOWN, JobStatus, Refusal
from slurmfun._jobs.scheduler import JobRequest, Listing, RefusedError, UnavailableError, array_of
from slurmfun._jobs.slurm.commands import error_line
from slurmfun._jobs.slurm.scheduler import Slurm
from slurmfun._site import processes
from slurmfun._site.link import Link

_JOB_FORMAT = "State:|,NumNodes:|,tres-alloc:|,tres-per-job:|,tres-per-node:|,tres-per-task:|,tres-per-socket:|"
_LISTED_SECONDS = 600  # For how long a worker that has ended is listed.


class SlurmAndAllocations(Slurm):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._started: dict[tuple[str, str], Listing] = {}  # By cluster and array.

    async def submit(self, request: JobRequest) -> tuple[str, str]:
        if not (request.slots and (allocation := (request.environment or {}).get(ALLOCATION_VARIABLE))):
            return await super().submit(request)
        variables = {**(request.environment or {}), **await self._describe(allocation), "SLURM_RESTART_COUNT": "0"}
        array, cluster = str(random.SystemRandom().randrange(10**8, 10**9)), IN_ALLOCATION + allocation
        jobs = [f"{array}_{task}" for task in request.tasks] if request.tasks else [array]
        running = JobStatus("RUNNING", submitted=time.time(), started=time.time())
        for job in jobs:
            argv = ["/bin/bash", request.script, job]
            await self._link.call(processes.start_detached, job, argv, variables, f"{request.logs}/{job}.log")
        self._started[cluster, array] = Listing(script=request.script, jobs=dict.fromkeys(jobs, running))
        return array, cluster

    async def queue(self, cluster: str, others: Sequence[str] = ()) -> dict[str, Listing]:
        if not cluster.startswith(IN_ALLOCATION):
            return await super().queue(cluster, others)
        listings: dict[str, Listing] = {}
        for job, (_, script) in (await self._steps(cluster)).items():
            listings.setdefault(array_of(job), Listing(script=script)).jobs[job] = JobStatus("RUNNING")
        for (its_cluster, array), listing in list(self._started.items()):
            if its_cluster == cluster:
                await self._update(listing)
                listings[array] = replace(listing, jobs=dict(listing.jobs))
            if all(time.time() > (status.ended or time.time()) + _LISTED_SECONDS for status in listing.jobs.values()):
                del self._started[its_cluster, array]
        return listings

    async def account(self, cluster: str, jobs: Sequence[str]) -> dict[str, Listing]:
        if not cluster.startswith(IN_ALLOCATION):
            return await super().account(cluster, jobs)
        unknown = Listing(jobs=dict.fromkeys(jobs, JobStatus(UNKNOWN, submitted=time.time(), accounted=True)))
        return {array_of(job): unknown for job in jobs}

    async def forgets_after(self, cluster: str) -> float:
        return 0 if cluster.startswith(IN_ALLOCATION) else await super().forgets_after(cluster)

    async def cancel(self, cluster: str, jobs: Sequence[str]) -> None:
        if not cluster.startswith(IN_ALLOCATION):
            return await super().cancel(cluster, jobs)
        steps = await self._steps(cluster)
        if chosen := [step for job, (step, _) in steps.items() if job in jobs or array_of(job) in jobs]:
            await super().cancel("", chosen)
        for listing in filter(None, (self._started.get((cluster, array)) for array in set(map(array_of, jobs)))):
            for job, status in listing.jobs.items():
                if (job in jobs or array_of(job) in jobs) and not status.over:  # It may have no step yet.
                    await self._link.call(processes.stop_detached, job)
                    listing.jobs[job] = replace(status, reason="cancelled")
        return None

    async def _describe(self, allocation: str) -> dict[str, str]:
        """The variables that tell the script about the allocation's GPUs. This raises if the allocation has ended."""
        rows = await self._ask("squeue", "--noheader", f"--jobs={allocation}", f"--Format={_JOB_FORMAT}")
        state, nodes, allocated, *asked = rows[0].split("|") if rows else ["", "", ""]
        if state != "RUNNING":
            raise RefusedError(
                Refusal.FINAL,
                f"allocation {allocation} has ended. Attach to the run through Cluster() or, in a new allocation, "
                "through Cluster.allocation(), and resubmit it",
            )
        variables = {AUTO_SLOTS_VARIABLE: "gpus" if "gpu" in "".join(asked) else "cpus"}
        gpus = sum(map(int, re.findall(r"gres/gpu=(\d+)", allocated)))
        is_even = gpus and gpus % int(nodes) == 0 and "gpu" not in asked[0]
        return variables | ({"SLURM_GPUS_ON_NODE": str(gpus // int(nodes))} if is_even else {})

    async def _steps(self, cluster: str) -> dict[str, tuple[str, str]]:
        """For each worker in the allocation, its step's id and the end of its script's path."""
        allocation = cluster.removeprefix(IN_ALLOCATION)
        rows = await self._ask("squeue", "--noheader", "--steps", f"--jobs={allocation}", "--format=%i %j")
        found = (re.fullmatch(r"(\S+) (\d{9}(?:_\d+)?) (/.*\.sh)", row) for row in rows)
        return {each[2]: (each[1], each[3]) for each in found if each}

    async def _ask(self, *argv: str) -> list[str]:
        output = await self.commands.attempt(*argv)
        if output.code and "Invalid job id specified" not in output.err:
            raise UnavailableError(error_line(output))
        return output.out.splitlines()

    async def _update(self, listing: Listing) -> None:
        running = [job for job, status in listing.jobs.items() if not status.over]
        for job, code in zip(
            running, await self._link.each(processes.poll_detached, [(j,) for j in running]), strict=True
        ):
            if code is not None:
                status = listing.jobs[job]
                state = "CANCELLED" if status.reason else "FAILED" if code else "COMPLETED"
                ending = {"exit_code": code} if code >= 0 else {"signal": -code}
                listing.jobs[job] = replace(status, state=state, reason="", ended=time.time(), accounted=True, **ending)  # type: ignore[arg-type]
