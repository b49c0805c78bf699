"""What a QOS lets a job ask for. Slurm accepts a job that is too small or too long, and lets it wait for ever."""

import re
from collections.abc import Awaitable, Callable

from slurmfun._log import plural

_MEGABYTES = {"": 1, "M": 1, "G": 1 << 10, "T": 1 << 20}


async def unmet(show: Callable[..., Awaitable[str]], job: str, seconds: int) -> str:
    """Why a job with this time limit cannot start, in words. There are none if the site shows no such reason."""
    named = _by_name(await show("assoc_mgr", "flags=qos"))
    minimums = {qos: field_in(each, "MinTRESPJ") for qos, each in named.items()}
    minutes = {qos: int(wall) for qos, each in named.items() if (wall := field_in(each, "MaxWallPJ")).isdigit()}
    if not any(minimums.values()) and all(seconds <= 60 * each for each in minutes.values()):
        return ""
    about = await show("job", job)
    partition = await show("partition", field_in(about, "Partition"))
    asked = _amounts(field_in(about, "ReqTRES") or field_in(about, "TRES"))
    both = field_in(partition, "QoS"), field_in(about, "QOS")
    # Either may override the other, so only the longer limit is sure to hold.
    longest = max(both, key=lambda qos: minutes.get(qos, -1))
    if longest in minutes and seconds > 60 * minutes[longest]:
        return f"the QOS {longest} starts no job that asks for more than {plural(minutes[longest], 'minute')}"
    for qos in both:
        least = _amounts(minimums.get(qos, ""))
        if asked and any(asked.get(name, 0) < amount for name, amount in least.items()):
            return f"the QOS {qos} starts no job that asks for less than {minimums[qos]}"
    return ""


def most_under(records: str, names: list[str]) -> dict[str, int]:
    """The most "mem" and "time" that a job may have under these. Either may override the other, so the higher holds."""
    most: dict[str, int] = {}
    for about in filter(None, map(_by_name(records).get, names)):
        memory = [_amounts(field_in(about, name)).get("mem") for name in ("MaxTRESPJ", "MaxTRESPN")]
        minutes = field_in(about, "MaxWallPJ")
        seconds = 60 * int(minutes) if minutes.isdigit() else 0
        found = {"mem": int(min(filter(None, memory), default=0)), "time": seconds}
        most |= {option: max(amount, most.get(option, 0)) for option, amount in found.items() if amount}
    return most


def _by_name(records: str) -> dict[str, str]:
    return {field_in(f"QOS={each}", "QOS"): each for each in records.split("\nQOS=")[1:]}


def field_in(text: str, name: str) -> str:
    found = re.search(rf"(?:^|\s){name}=([^\s(]*)", text)
    return found[1] if found else ""


def _amounts(text: str) -> dict[str, float]:
    parts = re.findall(r"([^,=]+)=([\d.]+)([MGT]?)", text)
    return {name: float(number) * _MEGABYTES[unit] for name, number, unit in parts}
