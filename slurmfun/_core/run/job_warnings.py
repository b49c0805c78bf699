"""The words for what a job has found that the user should know."""

from __future__ import annotations

from slurmfun._core.run.diagnosis import job_on
from slurmfun._core.run.job_snapshot import JobSnapshot
from slurmfun._format.settings import Policy
from slurmfun._log import plural


def spare_cpus_hint(job: JobSnapshot, policy: Policy) -> str:
    """Some sites give only whole nodes. Twice as many CPUs are usual elsewhere too, as the two threads of a core."""
    asked = int(job.resources.get("cpus_per_task", 1))
    is_meant = policy.slots or policy.launch or {"mincpus", "cpus_per_gpu", "ntasks_per_gpu"} & job.resources.keys()
    if is_meant or job.cpus_on_node <= 2 * asked:
        return ""
    return (
        f"Slurm gave job {job.id} {job.cpus_on_node} CPUs where it asked for {asked}, and it runs one call at a time. "
        + ('slots="auto" runs a call on each CPU' if asked == 1 else f'slots={{"cpus": {asked}}} runs as many as fit')
    )


def sbatch_warning(node: str) -> str:
    return (
        f"a job found no sbatch on {node}, or inside its container, so unattended= will not work there. Keep a process "
        'waiting for the run, or name a partition that has sbatch, as in unattended={"partition": "service"}'
    )


def memory_warning(jobs: list[JobSnapshot]) -> str:
    first, others = jobs[0], len(jobs) - 1
    stored = (
        "stored its results, which are" if first.call is None else f"returned the result of call {first.call}, which is"
    )
    return (
        f"{job_on(first.id, first.status.nodes)} {stored} kept, but Slurm says that it ran out of memory: "
        "a process that it started may have been killed"
        + (f" (and the same for {plural(others, 'more job')})" if others else "")
    )
