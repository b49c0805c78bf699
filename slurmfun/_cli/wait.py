"""slurmfun wait"""

import asyncio
import contextlib
from typing import Annotated, Any

from typer import Option

from slurmfun._api.inspection import InspectedRun, Inspector, has_ended
from slurmfun._api.job import Job
from slurmfun._api.run import Run
from slurmfun._cli.output import Exit, say
from slurmfun._cli.status import describe
from slurmfun._cli.targets import JobIdFiles, JobIds, Names, jobs_of, runs_and_ids
from slurmfun._core.run.outcomes import State
from slurmfun._options import parse_duration


def wait(
    inspector: Inspector,
    names: Names = None,
    job: JobIds = None,
    job_id_file: JobIdFiles = None,
    timeout: Annotated[
        str | None, Option("--timeout", metavar="DURATION", help="Stop waiting after this long, such as 10m.")
    ] = None,
) -> Exit:
    """Drive runs to their end, or wait for jobs.

    Calls that are not yet submitted go out, and retries are made. Ctrl-C leaves the jobs running.
    """
    seconds = None if timeout is None else parse_duration(timeout, "--timeout")
    runs, ids = runs_and_ids(inspector, names, job, job_id_file)
    jobs = jobs_of(inspector, ids)
    return wait_for(inspector, [inspector.cluster.attach(each.run.id) for each in runs], jobs, seconds)


def wait_for(inspector: Inspector, runs: list[Run[Any]], jobs: list[Job], timeout: float | None = None) -> Exit:
    async def all_end() -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await asyncio.gather(*(run.wait_async() for run in runs), inspector.cluster.wait_for_jobs_async(jobs))
                return True
        return False

    in_time = asyncio.run(all_end())
    for run in runs:
        say(describe(InspectedRun(run), driven=True))
    for job in jobs:
        say(f"job {job.id}: {job.state}" + (f" ({job.slurm_state})" if job.state is State.failed else ""))
    if not in_time and not all(map(has_ended, jobs)):  # Slurm may not have answered yet.
        return Exit.NOT_ENDED
    return Exit.after([*(run.state for run in runs), *(job.state for job in jobs)])
