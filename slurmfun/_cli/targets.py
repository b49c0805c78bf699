"""Telling runs from jobs, for the commands that take both."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from slurmfun._api.inspection import InspectedRun, Inspector
from slurmfun._api.job import Job
from slurmfun._errors import OptionError, RunNotFoundError

Names = Annotated[
    list[str] | None,
    Argument(metavar="[RUN|JOBID]...", help="Runs and Slurm jobs. A run named 123 wins over job 123."),
]
JobIds = Annotated[list[str] | None, Option("--job", metavar="JOBID", help="A Slurm job, whatever runs there are.")]
JobIdFiles = Annotated[list[Path] | None, Option("--job-id-file", metavar="FILE", help="A file that holds a job id.")]

_JOB_ID = re.compile(r"\d+(_\d+)?(;\S+)?")


def jobs_of(inspector: Inspector, ids: list[str | Path]) -> list[Job]:
    return list(dict.fromkeys(map(inspector.cluster.job, ids)))


def runs_and_ids(
    inspector: Inspector, names: list[str] | None, job_ids: list[str] | None, id_files: list[Path] | None
) -> tuple[list[InspectedRun], list[str | Path]]:
    """This only inspects, so a slip in the last name leaves the first untouched."""
    if not (names or job_ids or id_files):
        raise OptionError("name a run or a job id, or give --job-id-file; `slurmfun ls` lists the runs")
    runs: dict[str, InspectedRun] = {}
    ids: list[str | Path] = [*(job_ids or ()), *(id_files or ())]
    for name in names or ():
        try:
            inspected = inspector.open(name)
            runs[inspected.run.id] = inspected
        except RunNotFoundError:
            if not _JOB_ID.fullmatch(name.strip()):
                raise
            ids.append(name)
    return list(runs.values()), ids
