"""Finding out what a site allows a job.

The partitions show most of it. But a QOS, a constraint, reserved memory or a site's plugin may allow less, so the
highest request is tried with `sbatch --test-only`, and lowered by bisection if it is refused.
"""

import math
import re

from slurmfun._core.run.limits import Limits, Partition
from slurmfun._format.status import Refusal
from slurmfun._jobs.slurm import estimates, qos_limits
from slurmfun._jobs.slurm.commands import Commands
from slurmfun._jobs.slurm.qos_limits import field_in
from slurmfun._options import Resources, parse_slurm_time

_UNIT = {"mem": 1, "time": 60}
_SMALLEST = {"mem": 100, "time": 60}
_TRIED_WITHOUT_A_LIMIT = {"mem": 64 << 20, "time": 365 * 86400}
_PRECISION = 1.02


async def ask(commands: Commands, flags: list[str], config: dict[str, str], resources: Resources) -> Limits:
    """`flags` name the cluster, and `resources` are the job's other options."""
    shown = (await commands.attempt("scontrol", *flags, "--all", "--oneliner", "show", "partition")).out
    about = {field_in(line, "PartitionName"): line for line in shown.splitlines()}
    default = ",".join(name for name, line in about.items() if field_in(line, "Default") == "YES")
    names = [name for name in str(resources.get("partition", default)).split(",") if name in about]
    if not names:
        return Limits()
    nodes = (await commands.attempt("sinfo", *flags, "--all", "--noheader", "--exact", "--format=%R|%m|%c")).out
    qos = (await commands.attempt("scontrol", *flags, "show", "assoc_mgr", "flags=qos")).out
    partitions = []
    for name in names:
        partition = parse_partition(about[name], nodes, config)
        by_qos = qos_limits.most_under(qos, [field_in(about[name], "QoS"), str(resources.get("qos", ""))])
        most = by_qos | {option: min(its, by_qos.get(option, its)) for option, its in partition.most.items()}
        partitions.append(partition._replace(most=await _as_tried(commands, resources | {"partition": name}, most)))
    return Limits(tuple(partitions))


def parse_partition(line: str, nodes: str, config: dict[str, str]) -> Partition:
    """`line` is scontrol's, and `nodes` has a line for each kind of node. The cluster's settings fill any gap."""

    def memory(kind: str) -> tuple[int | None, int | None]:
        own = [field_in(line, f"{kind}MemPer{each}") for each in ("Node", "CPU")]
        texts = own if any(map(_amount, own)) else [config.get(f"{kind}MemPer{each}", "") for each in ("Node", "CPU")]
        return _amount(texts[0]), _amount(texts[1])

    name = field_in(line, "PartitionName")
    (most_on_node, most_on_cpu), (default_on_node, default_on_cpu) = memory("Max"), memory("Def")
    kinds = re.findall(rf"^{re.escape(name)}\|(\d+)\+?\|(\d+)", nodes, re.MULTILINE)
    largest = max((min(int(mem), int(cpus) * (most_on_cpu or int(mem))) for mem, cpus in kinds), default=None)
    longest = parse_slurm_time(field_in(line, "MaxTime"))
    most = {"mem": min(filter(None, [largest, most_on_node]), default=None), "time": longest}
    defaults = {"mem": default_on_node, "mem_per_cpu": default_on_cpu}
    defaults["time"] = parse_slurm_time(field_in(line, "DefaultTime")) or longest
    return Partition(
        name,
        {option: amount for option, amount in most.items() if amount},
        {option: amount for option, amount in defaults.items() if amount},
        most_on_cpu,
    )


def _amount(text: str) -> int | None:
    return int(text) or None if text.isdigit() else None


async def _as_tried(commands: Commands, resources: Resources, most: dict[str, int]) -> dict[str, int]:
    async def is_taken(requests: dict[str, int]) -> bool:
        refusal = await estimates.refusal(commands, resources | requests)
        return refusal is None or refusal.kind is Refusal.FULL

    if await is_taken(most):
        return most
    # A site may refuse an option, or insist on it. If it refuses all of these, that is not for the size of the job.
    for base in (_SMALLEST, {"time": _SMALLEST["time"]}, {"mem": _SMALLEST["mem"]}, {}):
        if await is_taken(base):
            break
    else:
        return most
    found = {}
    for option, unit in _UNIT.items():
        high = most.get(option, _TRIED_WITHOUT_A_LIMIT[option])
        if await is_taken(base | {option: high}):
            found[option] = high
            continue
        low, high = base.get(option, 0) // unit, high // unit
        while low and high > max(low + 1, low * _PRECISION):
            middle = max(low + 1, int(math.sqrt(low * high)))
            low, high = (middle, high) if await is_taken(base | {option: middle * unit}) else (low, middle)
        found[option] = low * unit
    return found
