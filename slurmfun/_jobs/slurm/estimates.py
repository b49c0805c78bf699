"""Asking `sbatch --test-only` when a job would start, and sinfo why it would not."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from slurmfun._format.status import Refusal
from slurmfun._jobs.scheduler import Estimate, RefusedError
from slurmfun._jobs.slurm import replies
from slurmfun._jobs.slurm.commands import Commands
from slurmfun._options import Options, Resources, format_duration, parse_slurm_time, to_flags
from slurmfun._site.link import Output

_START = re.compile(r"to start at (\d+)\b.* using (\d+) processors on nodes (\S+) in partition (\S+)")
_NODE_FORMAT = "%P|%l|%s|%N|%t|%c|%m|%f"
_USABLE = re.compile(r"(idle|mix|alloc|comp|resv|plnd)(?!\*)")


class _Node(NamedTuple):
    name: str
    usable: bool
    cpus: int
    mem: int
    features: list[str]


class _Partition(NamedTuple):
    default: bool
    max_time: int | None
    max_nodes: int | None
    nodes: list[_Node]


async def ask(commands: Commands, resources: Resources, options: Options) -> Estimate:
    output = await commands.attempt("sbatch", "--test-only", *to_flags(resources), "--wrap=true")
    if output.code == 0 and (estimate := parse_estimate(output.err, options)):
        return estimate
    return Estimate(runnable=False, options=options, reason=await explain(commands, resources, _words_in(output)))


async def refusal(commands: Commands, resources: Resources) -> RefusedError | None:
    """Why Slurm would refuse such a job. An error that usually passes says nothing about the job."""
    output = await commands.attempt("sbatch", "--test-only", *to_flags(resources), "--wrap=true")
    if not output.code or replies.MAY_PASS.search(output.err):
        return None
    return RefusedError(Refusal.FULL if re.search(replies.FULL, output.err) else Refusal.FINAL, _words_in(output))


async def explain(commands: Commands, resources: Resources, words: str) -> str:
    """Slurm's words, and what the partitions show to be the matter."""
    nodes = await commands.attempt("sinfo", "--all", "--noheader", "--Node", f"--format={_NODE_FORMAT}")
    return "; ".join([words, *(_hints(resources, _parse_partitions(nodes.out)) if nodes.code == 0 else ())])


def _words_in(output: Output) -> str:
    lines = (re.sub(r"^(sbatch: error|allocation failure): ", "", line) for line in output.err.splitlines())
    return "; ".join(lines) or f"sbatch exited with code {output.code}"


def parse_estimate(text: str, options: Options) -> Estimate | None:
    if not (match := _START.search(text)):
        return None
    start, cpus, nodes, partition = match.groups()
    preempts = tuple(job for jobs in re.findall(r"Preempts: (\S+)", text) for job in jobs.split(","))
    when = datetime.fromtimestamp(int(start), UTC).astimezone()
    return Estimate(True, options, when, int(cpus), nodes, partition, preempts)


def _parse_partitions(text: str) -> dict[str, _Partition]:
    partitions: dict[str, _Partition] = {}
    for fields in (line.split("|") for line in text.splitlines() if line.count("|") == _NODE_FORMAT.count("|")):
        name, limit, size, node, state, cpus, mem, features = fields
        most = size.rpartition("-")[2]
        blank = _Partition(name.endswith("*"), parse_slurm_time(limit), int(most) if most.isdigit() else None, [])
        nodes = partitions.setdefault(name.rstrip("*"), blank).nodes
        if node and mem.isdigit():
            named = [] if features == "(null)" else features.split(",")
            nodes.append(_Node(node, bool(_USABLE.match(state)), int(cpus), int(mem), named))
    return partitions


def _hints(resources: Resources, partitions: dict[str, _Partition]) -> Iterator[str]:
    default = ",".join(name for name, partition in partitions.items() if partition.default)
    for name in filter(None, str(resources.get("partition", default)).split(",")):
        if name not in partitions:
            yield f"{name} is not a partition with nodes, as these are: {', '.join(sorted(partitions))}"
        elif not partitions[name].nodes:
            yield f"{name} has no nodes"
        else:
            yield from _reasons_against(resources, name, partitions[name])
    if "reservation" in resources:
        yield f"`scontrol show reservation` tells whether {resources['reservation']} exists, and for whom"


def _reasons_against(resources: Resources, name: str, partition: _Partition) -> Iterator[str]:
    def asked(option: str) -> int:
        return int(re.findall(r"\d+|$", str(resources.get(option, "")))[0] or 0)

    def listed(option: str) -> set[str]:
        return set(re.findall(r"[\w.-]+", re.sub(r"[\w.-]*\[[\d,-]*\]|\*\d+", "", str(resources.get(option, "")))))

    nodes = partition.nodes
    mem = asked("mem") or asked("mem_per_cpu") * (asked("cpus_per_task") or 1)
    if mem > (largest := max(node.mem for node in nodes)):
        yield f"the largest node in {name} has {largest}M"
    if max(asked("cpus_per_task"), asked("mincpus")) > (largest := max(node.cpus for node in nodes)):
        yield f"the largest node in {name} has {largest} CPUs"
    if partition.max_time and asked("time") > partition.max_time:
        yield f"the longest time in {name} is {format_duration(partition.max_time)}"
    if asked("nodes") > (most := min(len(nodes), partition.max_nodes or len(nodes))):
        yield f"a job in {name} can have at most {most} nodes"
    features = {feature for node in nodes for feature in node.features}
    if missing := listed("constraint") - features:
        offered = ", ".join(sorted(features)) or "none"
        yield f"no node in {name} has {', '.join(sorted(missing))} (features there: {offered})"
    if both := listed("nodelist") & listed("exclude"):
        yield f"{', '.join(sorted(both))} is both required and excluded"
    if absent := listed("nodelist") - {node.name for node in nodes if node.usable}:
        yield f"{', '.join(sorted(absent))} is not available in {name}"
    if not any(node.usable and node.name not in listed("exclude") for node in nodes):
        yield f"every node in {name} is excluded or unavailable"
