"""Dividing what a job has on one node among its slots."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from slurmfun._format import slots
from slurmfun._format.layout import AUTO_SLOTS_VARIABLE, Assignment
from slurmfun._worker.post import node_name
from slurmfun._worker.process import THREAD_VARIABLES

# Only the first that is set is narrowed. On AMD's GPUs it chooses among those that a later one lets through.
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
_ANSWER_SECONDS = 30

T = TypeVar("T")


class Share(NamedTuple):
    """What one slot has."""

    threads: int | None
    cpus: list[int]  # Those that it is bound to, if it is.
    variables: dict[str, str]

    def enter(self) -> None:
        os.environ.update(self.variables)
        if self.cpus:
            os.sched_setaffinity(0, self.cpus)


def divide(assignment: Assignment) -> tuple[list[Share], float]:
    """The shares, and the node's memory in MiB if they limit that. This raises OptionError if they do not fit."""
    if (wanted := assignment["slots"]) is None:
        return [Share(assignment["cpus"], [], {})], 0
    variable = next((name for name in _GPU_VARIABLES if name in os.environ), "")
    gpus = [name.strip() for name in os.environ.get(variable, "").split(",")]
    gpus = [name for name in gpus if name not in ("", "-1", "NoDevFiles")]
    if isinstance(wanted, dict) and assignment["is_local"] and not gpus:  # A laptop may try a cluster's script.
        wanted = {name: figure for name, figure in wanted.items() if name != "gpus"}
    each = wanted if isinstance(wanted, dict) else {}
    usable = _usable_cpus()
    cpus = _count_cpus(assignment, usable)
    memory = _memory(assignment, cpus, len(gpus)) if "mem" in each else 0
    has = slots.Capacity(cpus, len(gpus), memory)
    asked = (
        os.environ.get(AUTO_SLOTS_VARIABLE) == "gpus" if assignment["shares_nodes"] else assignment["asked_for_gpus"]
    )
    count = int(slots.count(wanted, has, asked_for_gpus=asked))
    # Where the job may use more CPUs than it was given, other jobs may be on any of them, so none is bound.
    may_bind = count <= len(usable) <= cpus
    shares, inherited = [], _inherited_threads(assignment)
    for number in range(count):
        own_cpus = _part(usable, number, count, each.get("cpus")) if may_bind else []
        threads = int(each.get("cpus") or len(_part(range(cpus), number, count, None)))
        variables = {variable: ",".join(_part(gpus, number, count, each.get("gpus")))} if gpus else {}
        variables |= {name: str(threads) for name, most in inherited.items() if most > threads}
        shares.append(Share(threads, own_cpus, variables))
    return shares, memory


def _inherited_threads(assignment: Assignment) -> dict[str, int]:
    """The thread counts from the user's shell or batch script, which were meant for a whole job and not for a slot."""
    values = {name: os.environ.get(name, "") for name in THREAD_VARIABLES if name not in assignment["env_names"]}
    return {name: int(value) for name, value in values.items() if value.isdecimal()}


def _part(whole: Sequence[T], number: int, count: int, most: float | None) -> list[T]:
    """One of so many even parts. If there are more parts than items, neighbours share an item."""
    start, stop = number * len(whole) // count, (number + 1) * len(whole) // count
    part = list(whole[start : max(stop, start + 1)])
    return part if most is None else part[: max(int(most), most > 0)]


def _usable_cpus() -> list[int]:
    """The threads of one core come together, so that a slot gets whole cores."""

    def core_of(cpu: int) -> tuple[int, int]:
        with (
            contextlib.suppress(OSError),
            open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as file,
        ):
            return int(file.read().replace("-", ",").partition(",")[0]), cpu
        return cpu, cpu

    return sorted(os.sched_getaffinity(0), key=core_of) if hasattr(os, "sched_getaffinity") else []


def _count_cpus(assignment: Assignment, usable: list[int]) -> int:
    if assignment["is_local"]:
        return assignment["cpus"] or len(usable) or os.cpu_count() or 1
    return int(os.environ.get("SLURM_CPUS_ON_NODE") or 1)


def _memory(assignment: Assignment, cpus: int, gpus: int) -> float:
    """In MiB. Slurm sets no variable for a job that has asked for all of a node's memory."""
    if assignment["is_local"]:
        given = assignment["mem"]
    else:
        counts = {"NODE": 1, "CPU": cpus, "GPU": gpus}
        figures = (int(os.environ.get(f"SLURM_MEM_PER_{name}") or 0) * count for name, count in counts.items())
        given = next(filter(None, figures), None) or _memory_for_jobs()
    return given or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


def _memory_for_jobs() -> int | None:
    import re
    import subprocess

    with contextlib.suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.check_output(["scontrol", "show", "node", node_name()], text=True, timeout=_ANSWER_SECONDS)
        figures = {name: int(size) for name, size in re.findall(r"\b(RealMemory|MemSpecLimit)=(\d+)", answer)}
        return figures.get("RealMemory", 0) - figures.get("MemSpecLimit", 0)
    return None
