"""Which options go together, and how they become a run's stored settings."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from slurmfun._errors import OptionError
from slurmfun._format.events import Edition
from slurmfun._format.ranges import Ranges
from slurmfun._options import OWN_OPTIONS, Layer, Resources, format_duration, merge, normalize

MAX_SLICES = 1_000_000

_STORED = {field.name for field in dataclasses.fields(Edition)} & OWN_OPTIONS
_WIDTH = ("nodes", "ntasks", "ntasks_per_node", "ntasks_per_socket", "ntasks_per_core", "ntasks_per_gpu")


def default_python(*, remote: bool) -> str:
    return "python3" if remote else shlex.quote(sys.executable)


def apply(edition: Edition, layer: Layer, *, remote: bool) -> Edition:
    """The edition with these options in place of its own. None gives an option its default."""
    blank = Edition("", "", default_python(remote=remote), "", False)
    changes = {name: getattr(blank, name) if layer[name] is None else layer[name] for name in _STORED & layer.keys()}
    if layer.get("env"):
        changes["env"] = edition.env | layer["env"]
    if layer.get("ship"):
        changes["ship"] = [os.path.abspath(path) if os.path.exists(path) else path for path in layer["ship"]]
    if "workers" in changes and not changes["workers"]:
        changes.setdefault("chunksize", None)
    edition = dataclasses.replace(edition, **changes)
    if layer.get("max_continues") is not None and not edition.checkpoint:
        raise OptionError("max_continues has no meaning without checkpoint=")
    return edition


def check(edition: Edition, resources: Resources, calls: int, *, local: bool) -> None:
    """Refuse what cannot work together, so that nothing is silently ignored."""
    for name in {"output", "error", "open_mode"} & resources.keys():
        raise OptionError(f"{name} cannot be given: logs go in the run directory, and call.job.log() reads them")
    if edition.chunksize and not edition.workers:
        raise OptionError("chunksize has no meaning without workers=")
    if edition.chunksize and calls > edition.chunksize * MAX_SLICES:
        raise OptionError(f"chunksize={edition.chunksize} makes more than {MAX_SLICES:,} slices; leave it out")
    if edition.workers and (edition.checkpoint or edition.launch == "srun"):
        option = "checkpoint" if edition.checkpoint else 'launch="srun"'
        raise OptionError(f"{option} needs a job for each call, so it cannot go with workers=; use max_running=")
    wide = [name for name in _WIDTH if max(map(int, re.findall(r"\d+", str(resources.get(name, 1))))) > 1]
    if wide and not edition.launch:
        raise OptionError(
            f'{wide[0]}={resources[wide[0]]} gives a job several tasks. Say launch="srun" to run the call on each, '
            'or launch="once" to run it once; for threads or processes on one node, use cpus= instead.'
        )
    if edition.checkpoint:
        _check_checkpoint(edition.checkpoint, resources)
    if local:
        if edition.launch == "srun":
            raise OptionError('launch="srun" needs Slurm; on this machine, launch="once" runs the call as one rank')
        for name in {"dependency", "begin", "hold", "deadline", "signal"} & resources.keys():
            raise OptionError(f"{name} needs Slurm, and this work would run in local processes")


def _check_checkpoint(lead: int, resources: Resources) -> None:
    for name in {"signal", "no_requeue"} & resources.keys():
        raise OptionError(f"{name} cannot go with checkpoint, which sends its own signal and requeues the job")
    if 0 < (limit := int(resources.get("time", 0))) <= lead:
        raise OptionError(
            f"checkpoint={format_duration(lead)} would warn the call as it starts, since its time limit is "
            f"{format_duration(limit)}. Give a shorter lead, or more time."
        )


class PerCall:
    """Sorts calls into groups with equal resources."""

    def __init__(self, resources: Resources) -> None:
        self._base = resources
        self._groups: dict[str, tuple[Resources, Ranges]] = {}
        self.count = 0

    def add(self, overrides: Mapping[str, Any] | None) -> None:
        index = self.count
        try:
            if not isinstance(overrides, Mapping | None):
                raise OptionError(f"it must give a dict of options, not a {type(overrides).__name__}")
            layer = normalize(overrides or {})
            for name in OWN_OPTIONS & layer.keys():
                raise OptionError(f"{name} is the whole run's; only Slurm's resources can differ")
        except OptionError as error:
            raise OptionError(f"per_call, for call {index}: {error}") from None
        resources = merge(self._base, layer)
        self._groups.setdefault(json.dumps(resources, sort_keys=True), (resources, Ranges()))[1].add(index, index + 1)
        self.count += 1

    def groups(self) -> list[tuple[Resources, Ranges]]:
        return list(self._groups.values())
