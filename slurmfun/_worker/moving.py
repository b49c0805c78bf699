"""A warm worker's move to the next run of its executor. `_core/between/hand_over.py` explains why it moves."""

from __future__ import annotations

import json
import os
import shutil

from slurmfun._format import archive, nfs
from slurmfun._format.layout import Layout, forwarding_beside


def destination(script: str, here: Layout, job: str) -> tuple[Layout, int] | None:
    """The run and the submission that have adopted this job, if there is a later one than `here`."""
    nfs.refresh(path := forwarding_beside(script))
    try:
        with open(path, "rb") as file:
            run, submission = json.load(file)
        layout = Layout(here.of_run(run))
        with archive.open_file(layout.assignment(submission)) as file:
            is_adopted = job in json.load(file)["adopted"]
    except (OSError, ValueError):  # If it was adopted after all, the run sees it end, and starts another.
        return None
    return (layout, submission) if is_adopted and layout.root != here.root else None


def move_log(old: str, new: str) -> None:
    """Slurm and the job's processes have the log open, so the file itself moves, and a copy takes its old place."""
    os.rename(old, new)
    shutil.copyfile(new, old)
    os.truncate(new, 0)
