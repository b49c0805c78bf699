"""Finding all the processes that a slot has started, to count them or to end them.

A process can leave its parent, its process group and its session, and can clear its variables. But it keeps its
resource limits, and anyone of the same user can read those. So each slot sets a limit that nothing uses, that on the
CPU time of real-time processes, to a number of its own: its *mark*. It lowers the hard limit by one for each call,
which tells the processes of one call from those of another. Outside Linux there is only the process group.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
from collections.abc import Container

_HIGHEST_LIMIT = (1 << 63) - 1


def new_marks(count: int) -> range:
    first = (1 << 62) + (int.from_bytes(os.urandom(5)) << 20)
    return range(first, first + count)


def found(mark: int) -> None:
    """Make this process the first of a family."""
    os.setpgid(0, 0)
    if sys.platform == "linux":
        with contextlib.suppress(ValueError):  # The site has a lower limit.
            resource.setrlimit(resource.RLIMIT_RTTIME, (mark, resource.getrlimit(resource.RLIMIT_RTTIME)[1]))


def turn_to_next_call() -> None:
    if sys.platform == "linux":
        mark, hard = resource.getrlimit(resource.RLIMIT_RTTIME)
        if mark != hard:
            lower = _HIGHEST_LIMIT if hard == resource.RLIM_INFINITY else hard - 1
            resource.setrlimit(resource.RLIMIT_RTTIME, (mark, lower))


def of_earlier_calls(first: int, pids: list[int]) -> list[int]:
    """Those of a family's processes that were started by an earlier call than the one which its first is in."""
    present = _limits_of(first)[1]
    return [pid for pid in pids if 0 <= present < _limits_of(pid)[1] <= _HIGHEST_LIMIT]


def marks_of_all(known: dict[int, int]) -> dict[int, int]:
    """The mark of each process on this machine. Those that are `known` are not asked again."""
    if sys.platform != "linux":
        return {}
    return {pid: known.get(pid) or _limits_of(pid)[0] for pid in map(int, filter(str.isdigit, os.listdir("/proc")))}


def _limits_of(pid: int) -> tuple[int, int]:
    with contextlib.suppress(OSError, AttributeError):  # Only Linux has these.
        return resource.prlimit(pid, resource.RLIMIT_RTTIME)
    return -1, -1


def kill(groups: list[int], marks: Container[int]) -> None:
    """End these families, with whatever they start meanwhile."""
    for group in groups:
        send(-group, signal.SIGKILL)
    killed: set[int] = set()
    while alive := {pid for pid, mark in marks_of_all({}).items() if mark in marks} - killed:
        for pid in alive:
            send(pid, signal.SIGKILL)
        killed |= alive


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
