"""Looking at a run without driving it: nothing is written, submitted, cancelled or unpickled."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from slurmfun._api.cluster import Cluster
from slurmfun._api.run import Run
from slurmfun._core import summary
from slurmfun._jobs.monitor import SLOWEST
from slurmfun._loop import block
from slurmfun._runs.looking import observe
from slurmfun._site import files

_FIRST_PAUSE, _BACK_OFF = 1.0, 1.2


@dataclass(frozen=True)
class Look:
    run: Run[Any]
    driven: bool  # Some process is feeding and retrying it.

    @property
    def stalled(self) -> bool:
        """Whether calls are left that nothing will run until a driver comes."""
        state = self.run._tracker.state
        has_jobs = state.manifest["scheduler"] != "local" and any(not job.status.over for job in state.live_jobs())
        return not (state.done or self.driven or has_jobs)


def look(cluster: Cluster, name: str) -> Look:
    run = block(cluster._open(name, drive=False))
    return Look(run, not run.done() and is_driven(run))


def keep_looking(cluster: Cluster, first: Look) -> Iterator[Look]:
    """Look again and again, ever less often, until nothing more can happen."""
    latest, pause, was_stalled = first, _FIRST_PAUSE, False
    while True:
        yield latest
        # A driver that has only just stored its run has no lease yet, so one sighting is not enough.
        if latest.run.done() or (latest.stalled and was_stalled):
            return
        time.sleep(pause)
        was_stalled, pause = latest.stalled, min(SLOWEST, pause * _BACK_OFF)
        latest = look(cluster, first.run.id)


def is_driven(run: Run[Any]) -> bool:
    directory = run._tracker.view.directory
    return block(directory.link.call(files.is_leased, directory.layout.lease, ""))


def ask_about_jobs(run: Run[Any]) -> None:
    """Opening a run that has ended asks Slurm nothing, though its driver may have left before its jobs did."""
    view = run._tracker.view
    if run.done() and not view.offline and not all(job.status.accounted for job in view.state.jobs.values()):
        block(observe(view))


def size_on_disk(run: Run[Any]) -> int:
    directory = run._tracker.view.directory
    return sum(block(directory.link.call(files.sizes, directory.root)).values())


def facts(run: Run[Any]) -> dict[str, Any]:
    """What `--json` says of every run."""
    state = run._tracker.state
    return {
        "id": run.id,
        "name": run.name,
        "state": run.state,
        "created": summary.moment(state.manifest["created"]),
        "path": run._tracker.view.directory.root,
        "calls": len(run),
        "counts": summary.call_counts(state),
    }
