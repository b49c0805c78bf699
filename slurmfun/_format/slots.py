"""How many slots `slots=` makes on a node. The driver uses this to refuse early, and each node to divide itself."""

import json
import math
from typing import NamedTuple

from slurmfun._errors import OptionError

Slots = int | str | dict[str, float]  # A count, "auto", or each slot's "cpus", "gpus" and "mem" in MiB.


class Capacity(NamedTuple):
    """What a job has on one node. A figure that is not known yet is infinite."""

    cpus: float
    gpus: float
    mem: float  # In MiB.


def count(slots: Slots, has: Capacity, *, asked_for_gpus: bool) -> float:
    """The number of slots. This raises if there is no room for them."""
    if isinstance(slots, str):
        return has.gpus if asked_for_gpus and has.gpus else has.cpus
    if isinstance(slots, int):
        if slots > max(has.cpus, has.gpus if asked_for_gpus else 0):  # A slot that has a GPU may share a CPU.
            raise _too_large(f"slots={slots}", f"{slots} CPUs", f"{has.cpus:g}", "cpus=")
        return slots
    shown = f"slots={json.dumps(slots | ({'mem': _size(slots['mem'])} if 'mem' in slots else {}))}"
    cpus, gpus, mem = (slots.get(name, 0) for name in Capacity._fields)
    if cpus > has.cpus:
        raise _too_large(shown, f"{cpus:g} CPUs", f"{has.cpus:g}", "cpus=")
    if gpus > has.gpus:
        raise _too_large(shown, "a GPU" if gpus <= 1 else f"{gpus:g} GPUs", f"{has.gpus:g}", "gpus=")
    if mem > has.mem:
        raise _too_large(shown, f"{_size(mem)} of memory", _size(has.mem), "mem=")
    fitting = [_times(cpus or 1, has.cpus)] if cpus or not gpus else []
    fitting += [has.gpus * _times(gpus, 1) if gpus < 1 else _times(gpus, has.gpus)] if gpus else []
    fitting += [_times(mem, has.mem)] if mem else []
    return min(fitting)


def memory_of(slots: Slots | None) -> int | None:
    """The most that a call may hold, in MiB."""
    return int(slots["mem"]) if isinstance(slots, dict) and "mem" in slots else None


def _times(each: float, whole: float) -> float:
    """How often one figure fits into another. A third may be written as 0.33."""
    return whole if whole == math.inf else math.floor(round(whole / each, 6))


def _size(mebibytes: float) -> str:
    return f"{mebibytes:.0f}M" if mebibytes % 1024 else f"{mebibytes / 1024:.0f}G"


def _too_large(slots: str, needed: str, had: str, options: str) -> OptionError:
    return OptionError(
        f"{slots} needs {needed} on each node, and the job has {had}. Ask for more with {options}, or change slots=."
    )
