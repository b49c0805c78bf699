"""Changing waiting jobs with `scontrol update`.

It checks little: it takes more memory than any node has, and then the job waits for ever. It may make part of a change
and refuse the rest. And it changes the time limit of a running job too, so only waiting tasks may be named.
"""

import re

from slurmfun._options import MEMORY_OPTIONS, Resources
from slurmfun._options.units import format_slurm_time
from slurmfun._site.link import Output

# These are the options that neither a job's script nor its worker has been told of.
_FIELDS = {
    "account": "Account",
    "qos": "QOS",
    "partition": "Partition",
    "reservation": "ReservationName",
    "constraint": "Features",
    "comment": "Comment",
    "mem": "MinMemoryNode",
    "mem_per_cpu": "MinMemoryCPU",
    "time": "TimeLimit",
}
_HARMLESS = re.compile(r"No error|no longer pending|already (finished|complet)|Invalid job id")


def fields_for(before: Resources, after: Resources) -> list[str] | None:
    """The arguments that turn one request into the other, or None if only a new job can have it."""
    changed = {name: value for name, value in after.items() if before.get(name) != value}
    replaced = MEMORY_OPTIONS if changed.keys() & MEMORY_OPTIONS else ()
    if changed.keys() - _FIELDS.keys() or before.keys() - after.keys() - set(replaced) or changed.get("time") == 0:
        return None
    if "time" in changed:
        changed["time"] = format_slurm_time(int(changed["time"]))
    return [f"{_FIELDS[name]}={value}" for name, value in changed.items()]


def is_made(output: Output) -> bool:
    """A job that has started or ended in the meantime is no longer meant."""
    lines = output.err.strip().splitlines()
    return not output.code or (bool(lines) and all(map(_HARMLESS.search, lines)))
