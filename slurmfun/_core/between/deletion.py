"""Whether a run may be deleted."""

from collections.abc import Iterable
from typing import NamedTuple

from slurmfun._core.run.phases import Phase
from slurmfun._core.run.view import RunView
from slurmfun._errors import SlurmfunError
from slurmfun._log import plural


class StillNeededError(SlurmfunError):
    """A later stage of a pipeline needs the run, or warm workers do."""


class Stage(NamedTuple):
    id: str
    is_damaged: bool = False  # Then nothing says that it has ended, and its jobs may yet read their inputs.


def obstacle(run: RunView, unfinished_stages: Iterable[Stage]) -> SlurmfunError | None:
    """The reason why the run must stay, if there is one. The stages are those that need it."""
    if pending := run.snapshot.outcomes.pending:
        return SlurmfunError(
            f"run {run.id} has {plural(pending, 'call')} under way, so it was not deleted; "
            "wait for it, or cancel it first"
        )
    if not run.snapshot.closed and (run.expects_calls or run.is_driven_elsewhere):
        return SlurmfunError(f"run {run.id} belongs to an executor that is in use; shut that down first")
    for stage in unfinished_stages:
        return needed_by(stage, run.id)
    if has_lent_jobs(run):
        return StillNeededError(
            f"run {run.id} has the code of workers that still serve its executor, so it was not deleted"
        )
    return None


def needed_by(stage: Stage, run: str) -> StillNeededError:
    state = "is damaged and may still need" if stage.is_damaged else "has not ended and needs"
    return StillNeededError(
        f"run {stage.id} {state} the results of run {run}, so that was not deleted; "
        f"`slurmfun {'rm' if stage.is_damaged else 'cancel'} {stage.id}` gives that stage up"
    )


def is_unfinished(stage: RunView) -> bool:
    """Whether a later stage may still read its inputs."""
    return not stage.is_gone and (stage.phase is Phase.CREATING or bool(stage.requests) or not stage.snapshot.done)


def has_lent_jobs(run: RunView) -> bool:
    """Whether workers that the run has submitted and passed on are alive. They import their modules from it."""
    return any(job.passed_on and not job.adopted_script and not job.status.over for job in run.snapshot.live_jobs)


def jobs_have_left(run: RunView) -> bool:
    """Whether no job will write to the run any more, as far as waiting can bring that about."""
    jobs = run.snapshot.live_jobs
    are_leaving = all(job.closed or ((job.cancelled or job.passed_on) and not job.started) for job in jobs)
    return not run.following or (run.settled and are_leaving)
