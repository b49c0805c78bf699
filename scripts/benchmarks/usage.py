"""What the driver uses, from /proc. The driver is this process and its descendants: the helper and its commands."""

import contextlib
import os


def cpu_seconds() -> float:
    """Commands that have ended count too, as their parent's."""
    return sum(int(ticks) for fields in _family().values() for ticks in fields[11:15]) / os.sysconf("SC_CLK_TCK")


def peak_megabytes() -> float:
    return _status_total("VmHWM") * 1024 / 1e6


def footprint() -> dict[str, float]:
    descriptors = 0
    for pid in _family():
        with contextlib.suppress(OSError):
            descriptors += len(os.listdir(f"/proc/{pid}/fd"))
    megabytes = _status_total("VmRSS") * 1024 / 1e6
    return {"megabytes": megabytes, "threads": _status_total("Threads"), "descriptors": descriptors}


def _status_total(field: str) -> int:
    total = 0
    for pid in _family():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/status") as status:
            total += sum(int(line.split()[1]) for line in status if line.startswith(f"{field}:"))
    return total


def _family() -> dict[int, list[str]]:
    """For each process, the fields of its stat file that follow the name."""
    table = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
            table[int(pid)] = stat.read().rpartition(")")[2].split()
    family = [os.getpid()]
    for parent in family:
        family += [pid for pid, fields in table.items() if int(fields[1]) == parent]
    return {pid: table[pid] for pid in family}
