"""Inspecting a run again and again, for `--watch` and `--follow`."""

import time
from collections.abc import Iterator

from slurmfun._api.inspection import InspectedRun, Inspector

_FIRST_PAUSE, _LONGEST_PAUSE, _BACK_OFF = 1.0, 30.0, 1.2


def is_stalled(inspected: InspectedRun) -> bool:
    """Whether calls are left that nothing will run until a driver comes."""
    snapshot = inspected.snapshot
    has_jobs = snapshot.manifest["scheduler"] != "local" and any(not job.status.over for job in snapshot.live_jobs)
    if snapshot.done or has_jobs or inspected.is_driven():
        return False
    return not (follow_up := inspected.follow_up()) or bool(follow_up.problem)


def updates(inspector: Inspector, inspected: InspectedRun) -> Iterator[bool]:
    """Bring the run up to date, ever less often, until nothing more can happen. Says whether it is under way."""
    pause, was_stalled = _FIRST_PAUSE, False
    while True:
        stalled = is_stalled(inspected)
        yield not stalled and not inspected.run.done()
        # A driver that has only just stored its run has no lease yet, so one sighting is not enough.
        if inspected.run.done() or (stalled and was_stalled):
            return
        time.sleep(pause)
        was_stalled, pause = stalled, min(_LONGEST_PAUSE, pause * _BACK_OFF)
        inspector.open(inspected.run.id)
