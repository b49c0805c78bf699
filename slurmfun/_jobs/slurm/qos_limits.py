"""What a QOS lets a job ask for. Slurm accepts a job that is too small or too long, and lets it wait for ever."""

import re

from slurmfun._jobs.scheduler import Scheduler
from slurmfun._jobs.slurm.scheduler import Slurm
from slurmfun._log import plural

_MEGABYTES = {"": 1, "M": 1, "G": 1 << 10, "T": 1 << 20}


async def unmet(slurm: Scheduler, cluster: str, job: str, seconds: int) -> str:
    """Why a job with this time limit cannot start, in words. There are none if the site shows no such reason."""
    assert isinstance(slurm, Slurm)
    records = await slurm.show(cluster, "assoc_mgr", "flags=qos")
    named = {_field(f"QOS={each}", "QOS"): each for each in records.split("\nQOS=")[1:]}
    minimums = {qos: _field(each, "MinTRESPJ") for qos, each in named.items()}
    minutes = {qos: int(wall) for qos, each in named.items() if (wall := _field(each, "MaxWallPJ")).isdigit()}
    if not any(minimums.values()) and all(seconds <= 60 * each for each in minutes.values()):
        return ""
    about = await slurm.show(cluster, "job", job)
    partition = await slurm.show(cluster, "partition", _field(about, "Partition"))
    asked = _amounts(_field(about, "ReqTRES") or _field(about, "TRES"))
    both = _field(partition, "QoS"), _field(about, "QOS")
    # Either may override the other, so only the longer limit is sure to hold.
    longest = max(both, key=lambda qos: minutes.get(qos, -1))
    if longest in minutes and seconds > 60 * minutes[longest]:
        return f"the QOS {longest} starts no job that asks for more than {plural(minutes[longest], 'minute')}"
    for qos in both:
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
