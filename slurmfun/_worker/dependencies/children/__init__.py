"""The Python processes that a call starts. This folder is on their PYTHONPATH, so that they run `sitecustomize.py`."""

from __future__ import annotations

import json
import os
import sys

from slurmfun._format.layout import TRAIL_VARIABLE, RecordingPlan
from slurmfun._worker.dependencies import hooks, trails
from slurmfun._worker.dependencies.observer import Observer
from slurmfun._worker.dependencies.places import Places


def invite(root: str, plan: RecordingPlan, start: str, trail: str) -> None:
    """Have the children of this worker tell it what they use."""
    folder = os.path.dirname(__file__)
    needed = {**plan, "variables": {}, "commands": []}
    os.environ[TRAIL_VARIABLE] = json.dumps([list(sys.version_info[:2]), _this_job(), root, needed, start, trail])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


def join(job: list[str], root: str, plan: RecordingPlan, start: str, trail: str) -> None:
    """A job that the call submits inherits the invitation too, but is no child."""
    if job == _this_job() and not any("slurmfun._worker.main" in word for word in sys.orig_argv):
        places = Places(root, plan, start)
        hooks.install(Observer(places, plan, lambda sighting, _: trails.append(trail, [sighting])))


def _this_job() -> list[str]:
    return [os.uname().nodename, os.environ.get("SLURM_JOB_ID", "")]
