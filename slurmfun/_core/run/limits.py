"""What the partitions that a job may use allow it, and what they give it by default. Memory is in MiB on each node."""

import math
from typing import NamedTuple

from slurmfun._options import MEMORY_OPTIONS, Resources, amount_of, cpus_on_node

_NOT_ABOUT_LIMITS = (*MEMORY_OPTIONS, "time", "time_min", "deadline", "dependency", "begin", "hold", "signal")

Question = tuple[tuple[str, str | int | bool], ...]  # The options of a job that its limits may depend on.


class Partition(NamedTuple):
    name: str
    most: dict[str, int]  # For "mem" and "time", where there is a limit. It is 0 if the site refuses the option.
    defaults: Resources  # The "time", and the "mem" or "mem_per_cpu", of a job that does not say.
    mem_per_cpu: int | None = None  # A job that asks for more than this is given more CPUs.

    def allows(self, resources: Resources) -> bool:
        return all((asked_for(resources, option) or 0) <= most for option, most in self.most.items())


class Limits(NamedTuple):
    partitions: tuple[Partition, ...] = ()  # There are none where the site does not show them.

    def most(self, option: str) -> float:
        return max((each.most.get(option, math.inf) for each in self.partitions), default=math.inf)

    def default(self, resources: Resources, option: str) -> int | None:
        defaults = self.partitions[0].defaults if self.partitions else {}
        return asked_for({name: resources[name] for name in resources.keys() - _NOT_ABOUT_LIMITS} | defaults, option)

    def with_defaults(self, resources: Resources) -> Resources:
        """These resources, with what sbatch would fill in."""
        defaults = self.partitions[0].defaults if self.partitions else {}
        if any(name in resources for name in MEMORY_OPTIONS):
            defaults = {name: value for name, value in defaults.items() if name not in MEMORY_OPTIONS}
        return defaults | resources

    def narrowed(self, resources: Resources) -> Resources:
        """A site may refuse a job if any of its partitions is too small for it, so those are left out."""
        names = [each.name for each in self.partitions if each.allows(resources)]
        return resources | {"partition": ",".join(names)} if 0 < len(names) < len(self.partitions) else resources

    def within_one(self, amounts: dict[str, int], least: Resources) -> dict[str, int]:
        """One partition may allow the memory and another the time. Then both are cut to the one that comes nearest."""

        def cut(partition: Partition) -> dict[str, int]:
            return {option: min(amount, partition.most.get(option) or amount) for option, amount in amounts.items()}

        best = max(self.partitions, key=lambda each: (each.allows(least), math.prod(cut(each).values())), default=None)
        return cut(best) if best else amounts

    def cpus_for(self, mem: int) -> int:
        """How many CPUs a job is given, and billed for, because it asks for this much memory."""
        return max((math.ceil(mem / each.mem_per_cpu) for each in self.partitions if each.mem_per_cpu), default=0)


def question_for(resources: Resources) -> Question:
    return tuple(sorted(item for item in resources.items() if item[0] not in _NOT_ABOUT_LIMITS))


def asked_for(resources: Resources, option: str) -> int | None:
    """The "mem" or the "time" that these resources name."""
    in_all = amount_of(resources, "mem_per_cpu") * cpus_on_node(resources) if option == "mem" else 0
    return amount_of(resources, option) or in_all or None
