"""slurmfun cancel"""

from slurmfun._api.inspection import Inspector, cancel_job
from slurmfun._api.job import Job
from slurmfun._cli.output import Exit, say, tell
from slurmfun._cli.targets import JobIdFiles, JobIds, Names, resolve
from slurmfun._core.outcomes import State
from slurmfun._errors import SubmitError
from slurmfun._log import plural


def cancel(
    inspector: Inspector,
    names: Names = None,
    job: JobIds = None,
    job_id_file: JobIdFiles = None,
) -> Exit:
    """Cancel runs or jobs. Stored results stay."""
    runs, jobs = resolve(inspector, names, job, job_id_file)
    for each in runs:
        count, run = each.cancel(), each.run
        say(f"{run.id}: cancelled {plural(count, 'call')}" if count > 0 else f"{run.id}: already ended ({run.state})")
    return max(map(_cancel_job, jobs), default=Exit.OK)


def _cancel_job(job: Job) -> Exit:
    try:
        cancelled = cancel_job(job)
    except SubmitError as refusal:
        tell(str(refusal))
        return Exit.ERROR
    if job.state is State.unknown:
        tell(f"Slurm has no job {job.id} in its queue; `slurmfun ls` lists the runs")
        return Exit.ERROR
    say(f"job {job.id}: cancelled" if cancelled else f"job {job.id}: already ended ({job.state})")
    return Exit.OK
