"""The worker's own measurements, for jobs too short to be sampled and sites without accounting."""

from __future__ import annotations

import os
import resource
import sys
import time

_PEAK_FILES = ("status", os.O_RDONLY), ("clear_refs", os.O_WRONLY)


class CallPeaks:
    """The peak memory of each call in a process that runs many. Linux can start its count of the peak afresh."""

    def __init__(self) -> None:
        # They are opened now, since with `cache=` each later opening would be looked at.
        self._status, self._reset = (_open(f"/proc/self/{name}", mode) for name, mode in _PEAK_FILES)
        self._children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss

    def read(self) -> int:
        """The bytes at the peak since the last reset, in this process or in one that it has waited for since."""
        earlier, self._children = self._children, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        if self._status is None or self._reset is None:
            return 0
        own = int(os.pread(self._status, 4096, 0).partition(b"VmHWM:")[2].split(maxsplit=1)[0])
        return max(own, self._children if self._children > earlier else 0) << 10

    def reset(self) -> None:
        if self._reset is not None:
            os.write(self._reset, b"5")


def _open(path: str, mode: int) -> int | None:
    return os.open(path, mode) if os.access(path, os.W_OK if mode else os.R_OK) else None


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


class NodeMeter:
    """What a parent and its slots have used together."""

    def __init__(self) -> None:
        self._meter = Meter()
        self._own = 2 * _numbers("/proc/self/status").get("VmRSS", 0) * 1024  # Slurm counts its sentinel too.
        self._ended: list[tuple[int, dict[str, float | None]]] = []  # The processes that slots have had before.

    def add(self, slot: int, usage: dict[str, float | None]) -> None:
        self._ended += [(slot, usage)] if usage else []

    def read(self, present: dict[int, dict[str, float | None]]) -> dict[str, float | None]:
        """The slots' peaks are added up, as they may all come at once in another run."""
        own, usages = self._meter.read(), [*self._ended, *present.items()]
        figures = {"elapsed": own.get("elapsed")}
        for name in ("cpu_time", "disk_read", "disk_write"):
            figures[name] = sum(usage.get(name) or 0 for _, usage in usages)
        for name in ("max_rss", "max_vmsize"):
            peaks = dict(sorted((slot, usage.get(name) or 0) for slot, usage in usages))
            figures[name] = sum(peaks.values()) + self._own
        is_whole = all(usage.get("needed_rss") for _, usage in usages if usage)
        return figures | {"needed_rss": figures["max_rss"] if is_whole else None}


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
