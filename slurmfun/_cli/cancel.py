"""slurmfun cancel"""

import re
from typing import Annotated

from typer import Option

from slurmfun._api.inspection import InspectedRun, Inspector, cancel_job, is_in_queue
from slurmfun._api.job import Job
from slurmfun._cli.arguments import check_call
from slurmfun._cli.output import Exit, say, tell
from slurmfun._cli.targets import JobIdFiles, JobIds, Names, jobs_of, runs_and_ids
from slurmfun._core.run.outcomes import State
from slurmfun._errors import OptionError, SubmitError
from slurmfun._log import plural


def cancel(
    inspector: Inspector,
    names: Names = None,
    call: Annotated[
        list[str] | None, Option("--call", metavar="N", help="Only these calls of the run, such as 2 or 0-3,7.")
    ] = None,
    job: JobIds = None,
    job_id_file: JobIdFiles = None,
) -> Exit:
    """Cancel runs, calls or jobs. Stored results stay.

    Everything that is named is checked before anything is cancelled.
    """
    runs, ids = runs_and_ids(inspector, names, job, job_id_file)
    if call and (len(runs) != 1 or ids):
        raise OptionError("--call goes with exactly one run, as in `slurmfun cancel RUN --call 2 --call 5`")
    calls = sorted({index for text in call or () for part in text.split(",") for index in _calls_in(part, runs[0])})
    for name in names or ():
        if name in ids and name.strip().isdecimal():
            _check_number(inspector, int(name), runs)
    jobs = jobs_of(inspector, ids)
    if unknown := [each.id for each in jobs if not is_in_queue(each) and each.state is State.unknown]:
        raise OptionError(
            f"Slurm has no job {unknown[0]} in its queue, so nothing was cancelled; `slurmfun ls` lists the runs"
        )
    for inspected in runs:
        _cancel_run(inspected, calls or None)
    return max(map(_cancel_job, jobs), default=Exit.OK)


def _calls_in(text: str, inspected: InspectedRun) -> range:
    """As in Slurm, a range includes both of its ends."""
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", text)
    if not match or not (calls := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise OptionError(f"--call takes numbers and rising ranges, such as 2 or 0-3,7, and not {text!r}")
    check_call(inspected.run, calls[-1])
    return calls


def _check_number(inspector: Inspector, number: int, runs: list[InspectedRun]) -> None:
    """A number that is typed beside a run may well be meant for one of its calls."""
    ids = [each.run.id for each in runs if number < len(each.run)]
    if ids and (inspector.is_local or not number or not is_in_queue(inspector.cluster.job(number))):
        raise OptionError(
            f"{number} is no job in the queue, so nothing was cancelled. "
            f"For that call of the run, write `slurmfun cancel {ids[0]} --call {number}`."
        )


def _cancel_run(inspected: InspectedRun, calls: list[int] | None) -> None:
    count, run = inspected.cancel(calls), inspected.run
    if calls:
        for index in calls:
            state = run.calls[index].state
            say(f"{run.id}: call {index} " + ("is cancelled" if state is State.cancelled else f"had already {state}"))
    else:
        say(f"{run.id}: cancelled {plural(count, 'call')}" if count > 0 else f"{run.id}: already ended ({run.state})")


def _cancel_job(job: Job) -> Exit:
    try:
        cancelled = cancel_job(job)
    except SubmitError as refusal:
        tell(str(refusal))
        return Exit.ERROR
    say(f"job {job.id}: cancelled" if cancelled else f"job {job.id}: already ended ({job.state})")
    return Exit.OK
