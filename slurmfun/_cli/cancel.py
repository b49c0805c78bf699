"""slurmfun cancel"""

from __future__ import annotations

import asyncio
from typing import Any

from slurmfun._api.job import Job
from slurmfun._api.run import Run
from slurmfun._cli.arguments import Host, ProfileName, Workdir, cluster_for
from slurmfun._cli.output import Exit, say, tell
from slurmfun._cli.targets import JobIdFiles, JobIds, Names, resolve
from slurmfun._core.state import CANCELLED
from slurmfun._core.summary import State
from slurmfun._errors import ConnectError
from slurmfun._jobs.scheduler import RefusedError
from slurmfun._log import plural
from slurmfun._loop import block
from slurmfun._runs import waits

_PATIENCE_SECONDS = 30
_NO_ANSWER = "Slurm is not answering, so {} may still be running; try again later"


def cancel(
    names: Names = None,
    job: JobIds = None,
    job_id_file: JobIdFiles = None,
    host: Host = None,
    profile: ProfileName = None,
    workdir: Workdir = None,
) -> Exit:
    """Cancel runs or jobs. Stored results stay."""
    runs, jobs = resolve(cluster_for(host, profile, workdir), names, job, job_id_file)
    for run in runs:
        _cancel_run(run)
    return max((_cancel_job(each) for each in jobs), default=Exit.OK)


def _cancel_run(run: Run[Any]) -> None:
    before = run._tracker.state.counts[CANCELLED]
    run.cancel()
    tracker = block(waits.until(run._tracker, lambda tracker: not tracker.requests))
    block(waits.settle(tracker, _PATIENCE_SECONDS))
    tracker.raise_error()
    if not tracker.settled:
        raise ConnectError(_NO_ANSWER.format(f"jobs of run {run.id}"))
    count = run._tracker.state.counts[CANCELLED] - before
    say(f"{run.id}: cancelled {plural(count, 'call')}" if count > 0 else f"{run.id}: already ended ({run.state})")


def _cancel_job(job: Job) -> Exit:
    """Unlike `job.cancel()`, this waits for Slurm's answer, which the exit code depends on."""
    site, cluster = job._source.site, job._source.cluster
    if not job._source.statuses() and block(site.monitor.next_queue(cluster)) is None:
        raise ConnectError(_NO_ANSWER.format(f"job {job.id}"))
    if job.state is State.unknown:
        tell(f"Slurm has no job {job.id} in its queue; `slurmfun ls` lists the runs")
        return Exit.ERROR
    if job.state not in (State.queued, State.running):
        say(f"job {job.id}: already ended ({job.state})")
        return Exit.OK
    try:
        block(asyncio.wait_for(site.cancel(cluster, [job.id]), _PATIENCE_SECONDS))
    except TimeoutError:
        raise ConnectError(_NO_ANSWER.format(f"job {job.id}")) from None
    except RefusedError as refusal:
        tell(f"cannot cancel job {job.id}: {refusal}")
        return Exit.ERROR
    say(f"job {job.id}: cancelled")
    return Exit.OK
