"""The worker's own measurements, for jobs too short to be sampled and sites without accounting."""

from __future__ import annotations

import os
import resource
import sys


def measure(elapsed: float) -> dict[str, float | None]:
    own, children = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    status, traffic = _numbers("/proc/self/status"), _numbers("/proc/self/io")
    rss_unit = 1 if sys.platform == "darwin" else 1024
    # On Linux ru_maxrss starts from the peak of whichever process launched this one.
    own_rss = status.get("VmHWM", own.ru_maxrss)
    return {
        "elapsed": elapsed,
        "cpu_time": own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime,
        "max_rss": max(own_rss, children.ru_maxrss) * rss_unit,
        "max_vmsize": status["VmPeak"] * 1024 if "VmPeak" in status else None,
        "disk_read": traffic.get("rchar"),
        "disk_write": traffic.get("wchar"),
    }


def _numbers(path: str) -> dict[str, int]:
    if not os.access(path, os.R_OK):
        return {}
    with open(path, errors="replace") as file:
        rows = [line.split() for line in file]
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
