"""This machine's GPUs. All local schedulers of a process share them, so that no two jobs get the same one."""

import os
import re
from collections.abc import Callable, Mapping

from slurmfun._site.link import Link

VARIABLE = "CUDA_VISIBLE_DEVICES"

_ANSWER_SECONDS = 30

_in_use: set[str] = set()
_waiting: list[Callable[[], None]] = []

os.register_at_fork(after_in_child=_waiting.clear)
os.register_at_fork(after_in_child=_in_use.clear)


async def find(link: Link, environment: Mapping[str, str]) -> list[str]:
    """The GPUs that a process with these variables may use, by the names that go in `CUDA_VISIBLE_DEVICES`."""
    if VARIABLE in environment:
        names = (name.strip() for name in environment[VARIABLE].split(","))
        return list(dict.fromkeys(name for name in names if name.isdecimal() or name.startswith(("GPU-", "MIG-"))))
    output = await link.run(["nvidia-smi", "-L"], dict(environment), _ANSWER_SECONDS)
    return re.findall(r"^GPU (\d+):", output.out, re.MULTILINE)


def take(among: list[str], count: int, on_release: Callable[[], None]) -> list[str] | None:
    """Reserve so many of these GPUs. If too few are free, give None, and call back when any is given back."""
    if len(free := [name for name in among if name not in _in_use]) >= count:
        _in_use.update(free[:count])
        return free[:count]
    if on_release not in _waiting:
        _waiting.append(on_release)
    return None


def give_back(names: list[str]) -> None:
    if names:
        _in_use.difference_update(names)
        waiting, _waiting[:] = _waiting.copy(), []
        for wake in waiting:
            wake()
