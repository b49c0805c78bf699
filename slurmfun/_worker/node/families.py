"""Finding all the processes that a slot has started, to measure them or to end them.

A process can leave its parent, its process group and its session, and can clear its variables. But it keeps its
resource limits, and anyone of the same user can read those. So each slot sets a limit that nothing uses, that on the
CPU time of real-time processes, to a number of its own: its *mark*. Outside Linux there is only the process group.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
from collections.abc import Container
from typing import NamedTuple

_PAGE_BYTES = resource.getpagesize()


class Memory(NamedTuple):
    """In bytes."""

    resident: int = 0
    own: int = 0  # Without the pages of files, which the kernel can drop.


def new_marks(count: int) -> range:
    first = (1 << 62) + (int.from_bytes(os.urandom(5)) << 20)
    return range(first, first + count)


def found(mark: int) -> None:
    """Make this process the first of a family."""
    os.setpgid(0, 0)
    if sys.platform == "linux":
        with contextlib.suppress(ValueError):  # The site has a lower limit.
            resource.setrlimit(resource.RLIMIT_RTTIME, (mark, resource.getrlimit(resource.RLIMIT_RTTIME)[1]))


def marks_of_all(known: dict[int, int]) -> dict[int, int]:
    """The mark of each process on this machine. Those that are `known` are not asked again."""
    if sys.platform != "linux":
        return {}
    return {pid: known.get(pid) or _mark_of(pid) for pid in map(int, filter(str.isdigit, os.listdir("/proc")))}


def _mark_of(pid: int) -> int:
    with contextlib.suppress(OSError):
        return resource.prlimit(pid, resource.RLIMIT_RTTIME)[0]
    return -1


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


def memory_of(pids: list[int]) -> Memory:
    """A forked process shares pages with its parent, so in a family of several each page is counted only once."""
    resident = own = 0
    for pid in pids:
        with contextlib.suppress(OSError, ValueError, KeyError):
            its = _alone(pid) if len(pids) == 1 else _in_proportion(pid)
            resident, own = resident + its.resident, own + its.own
    return Memory(resident, own)


def _alone(pid: int) -> Memory:
    with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
        _, resident, of_files = map(int, file.read().split()[:3])
    return Memory(resident * _PAGE_BYTES, (resident - of_files) * _PAGE_BYTES)


def _in_proportion(pid: int) -> Memory:
    with open(f"/proc/{pid}/smaps_rollup", "rb", buffering=0) as file:
        sizes = {row[0]: int(row[1]) << 10 for row in map(bytes.split, file.read().splitlines()[1:])}
    return Memory(sizes[b"Pss:"], sizes.get(b"Pss_Anon:", min(sizes[b"Pss:"], sizes[b"Anonymous:"])))
