"""The worker's own measurements, for jobs too short to be sampled and sites without accounting."""

from __future__ import annotations

import os
import resource
import sys
import time


class Meter:
    def __init__(self) -> None:
        self._started = time.monotonic()
        self._before = resource.getrusage(resource.RUSAGE_CHILDREN)  # These are the commands of `setup`.

    def read(self) -> dict[str, float | None]:
        own, children = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        status, traffic = _numbers("/proc/self/status"), _numbers("/proc/self/io")
        rss_unit = 1 if sys.platform == "darwin" else 1024
        # On Linux ru_maxrss starts from the peak of whichever process launched this one.
        max_rss = max(status.get("VmHWM", own.ru_maxrss), children.ru_maxrss) * rss_unit
        return {
            "elapsed": time.monotonic() - self._started,
            "cpu_time": own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime,
            "max_rss": max_rss,
            # With no child process, that peak is all the memory that was needed. Slurm's may include cached files.
            "needed_rss": max_rss if children == self._before and not _has_children() else None,
            "max_vmsize": status["VmPeak"] * 1024 if "VmPeak" in status else None,
            "disk_read": traffic.get("rchar"),
            "disk_write": traffic.get("wchar"),
        }


def _has_children() -> bool:
    """Those that have not been waited for, such as the processes of a pool, are in no measurement."""
    try:
        if sys.platform == "linux":
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _numbers(path: str) -> dict[str, int]:
    if not os.access(path, os.R_OK):
        return {}
    with open(path, errors="replace") as file:
        rows = [line.split() for line in file]
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
