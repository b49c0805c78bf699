"""The options that go to sbatch: what they ask for, and their flags."""

import re

from slurmfun._options import units
from slurmfun._options.keywords import CONVERTERS, OWN_OPTIONS
from slurmfun._options.layers import Layer

Resources = dict[str, str | int | bool]

_WIDTH = ("nodes", "ntasks", "ntasks_per_node", "ntasks_per_socket", "ntasks_per_core", "ntasks_per_gpu")


def resources_of(layer: Layer) -> Resources:
    return {key: value for key, value in layer.items() if key not in OWN_OPTIONS and value is not None}


def learned_options(options: Layer) -> list[str]:
    """Those of `mem` and `time` that are "auto"."""
    return [name for name in ("mem", "time") if options.get(name) == units.AUTO]


def without_auto(resources: Resources) -> Resources:
    """These resources, with the site's defaults in place of what has yet to be learned."""
    learned = learned_options(resources)
    return {name: value for name, value in resources.items() if name not in learned}


def amount_of(resources: Resources, option: str) -> int:
    """The MiB or seconds that an option gives, or 0 if it gives no figure."""
    return value if isinstance(value := resources.get(option, 0), int) else 0


def cpus_on_node(resources: Resources) -> int:
    """How many CPUs a job asks for on each node, at least."""
    return (amount_of(resources, "cpus_per_task") or 1) * (amount_of(resources, "ntasks_per_node") or 1)


def several_tasks(resources: Resources) -> list[str]:
    """The options among these that give a job more than one task."""
    return [name for name in _WIDTH if max(map(int, re.findall(r"\d+", str(resources.get(name, 1))))) > 1]


def one_node_for_gpus(resources: Resources, launch: str | None) -> Resources:
    """Slurm counts `gpus` over the whole job and adds nodes to reach it, but a process can use only its own node's."""
    may_span = launch == "srun" or several_tasks(resources) or (launch and {"nodelist", "nodefile"} & resources.keys())
    return resources if may_span or not resources.get("gpus") else {"nodes": 1} | resources


def most_nodes(resources: Resources) -> int:
    """How many nodes a job may have, as far as its options say."""
    return max(map(int, re.findall(r"\d+", str(resources.get("nodes", 1)))))


def count_gpus(resources: Resources) -> int:
    """How many GPUs a job asks for. A range of nodes counts as its fewest."""

    def number(name: str) -> int:
        return int(re.findall(r"\d+", str(resources.get(name, 1)))[0])

    def gpus(specs: list[str]) -> int:
        counts = (spec.rpartition(":")[2].strip() for spec in specs if spec)
        return sum(int(count) if count.isdecimal() else 1 for count in counts)

    def given(name: str) -> list[str]:
        return str(resources.get(name, "")).split(",")

    in_gres = [spec for spec in given("gres") if re.match(r"\s*(gres[:/])?gpu(:|$)", spec)]
    on_each_node = gpus(in_gres) or gpus(given("gpus_per_node")) or gpus(given("gpus_per_socket"))
    tasks = max(number("ntasks"), number("nodes") * number("ntasks_per_node"))
    return gpus(given("gpus")) or on_each_node * number("nodes") or gpus(given("gpus_per_task")) * tasks


def to_flags(resources: Resources) -> list[str]:
    """One argument for each option. exclusive="prefer" shares, unless the caller has settled it as True."""
    return [
        _flag(key, value)
        for key, value in resources.items()
        if value is not False and (key, value) != ("exclusive", "prefer")
    ]


def _flag(key: str, value: str | int | bool) -> str:
    flag = key if key.startswith("--") else "--" + key.replace("_", "-")
    if value is True:
        return flag
    if isinstance(value, int) and value:
        if CONVERTERS.get(key) in (units.parse_size, units.size_or_auto):
            return f"{flag}={value}M"
        if CONVERTERS.get(key) in (units.parse_time_limit, units.time_limit_or_auto):
            return f"{flag}={units.format_slurm_time(value)}"
    return f"{flag}={value}"
