"""The least that a QOS lets a job ask for. Slurm accepts a job that asks for less, and lets it wait for ever."""

import re

from slurmfun._jobs.scheduler import Scheduler
from slurmfun._jobs.slurm.scheduler import Slurm

_MEGABYTES = {"": 1, "M": 1, "G": 1 << 10, "T": 1 << 20}


async def unmet(slurm: Scheduler, cluster: str, job: str) -> str:
    """What the job lacks, in words. There are none if it lacks nothing, or if the site does not show that."""
    assert isinstance(slurm, Slurm)
    records = await slurm.show(cluster, "assoc_mgr", "flags=qos")
    minimums = {_field(f"QOS={each}", "QOS"): _field(each, "MinTRESPJ") for each in records.split("\nQOS=")[1:]}
    if not any(minimums.values()):
        return ""
    about = await slurm.show(cluster, "job", job)
    partition = await slurm.show(cluster, "partition", _field(about, "Partition"))
    asked = _amounts(_field(about, "ReqTRES") or _field(about, "TRES"))
    for qos in (_field(partition, "QoS"), _field(about, "QOS")):
        least = _amounts(minimums.get(qos, ""))
        if asked and any(asked.get(name, 0) < amount for name, amount in least.items()):
            return f"the QOS {qos} starts no job that asks for less than {minimums[qos]}"
    return ""


def _field(text: str, name: str) -> str:
    found = re.search(rf"(?:^|\s){name}=([^\s(]*)", text)
    return found[1] if found else ""


def _amounts(text: str) -> dict[str, float]:
    parts = re.findall(r"([^,=]+)=([\d.]+)([MGT]?)", text)
    return {name: float(number) * _MEGABYTES[unit] for name, number, unit in parts}
