"""How much memory the processes of a slot hold together, with each page counted only once."""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter
from typing import NamedTuple

_NOTABLE_SHARED_KIB = 4 << 10
_FIGURE = re.compile(rb"^(PPid|VmRSS|Rss\w+|Pss\w*):\s*(\d+)", re.MULTILINE)


class Memory(NamedTuple):
    """In bytes."""

    resident: int = 0
    own: int = 0  # Without the pages of files, which the kernel can drop.


def memory_of(pids: list[int]) -> Memory:
    """A page that several processes share counts in equal parts for each. Reading those parts is slow."""
    if len(pids) == 1 and (status := _figures(pids[0], "status"))[b"RssShmem"] < _NOTABLE_SHARED_KIB:
        return Memory(status[b"VmRSS"] << 10, status[b"RssAnon"] << 10)
    parts = {pid: _figures(pid, "smaps_rollup") for pid in pids}
    # If a process has ended or started another program meanwhile, the others have been counted with its part.
    statuses = {pid: _figures(pid, "status") for pid in sorted(pids)}
    resident = own = 0
    for pid, status in statuses.items():
        if not _has_same_pages(status, statuses.get(status[b"PPid"], Counter())):
            part = parts[pid]
            resident += min(part[b"Pss"], status[b"VmRSS"])
            own += min(part[b"Pss"] - part[b"Pss_File"], status[b"RssAnon"] + status[b"RssShmem"])
    return Memory(resident << 10, own << 10)


def _has_same_pages(child: Counter[bytes], parent: Counter[bytes]) -> bool:
    """After vfork, which `subprocess` uses, the kernel shows the parent's memory as the child's too."""
    return child[b"RssFile"] == parent[b"RssFile"] and math.isclose(child[b"VmRSS"], parent[b"VmRSS"], rel_tol=0.01)


def _figures(pid: int, name: str) -> Counter[bytes]:
    """Sizes are in KiB, and all are zero for a process that has ended."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return Counter({key: int(figure) for key, figure in _FIGURE.findall(file.read())})
    return Counter()
