"""The kernel's count of the processes that it has killed in this job for lack of memory."""

import contextlib
import os

_OWN_CGROUPS, _CGROUP_ROOT = "/proc/self/cgroup", "/sys/fs/cgroup"


class OomKills:
    def __init__(self) -> None:
        self._counter = _find_counter()
        self.are_counted = bool(self._counter)
        self._known = self._read()

    def has_new(self) -> bool:
        return self._read() > self._known

    def forget(self) -> None:
        self._known = self._read()

    def take_one(self) -> bool:
        """Whether there is a kill that no death has been put down to yet. If so, one now has."""
        has_new = self.has_new()
        self._known += has_new
        return has_new

    def _read(self) -> int:
        if self._counter:
            with contextlib.suppress(OSError), open(self._counter) as file:
                return sum(int(line.split()[1]) for line in file if line.startswith("oom_kill "))
        return 0


def _find_counter() -> str | None:
    """The file in which the kernel counts its kills for memory in this job, if Slurm has given the job a cgroup."""
    with contextlib.suppress(OSError), open(_OWN_CGROUPS) as file:
        for _, controllers, path in (line.rstrip("\n").split(":", 2) for line in file):
            if "/step_" not in path:
                continue
            if "memory" in controllers.split(","):  # In version 1, only the process's own cgroup counts the kill.
                counter = f"{_CGROUP_ROOT}/memory{path}/memory.oom_control"
            else:  # In version 2, the job's cgroup counts those of all its steps.
                counter = f"{_CGROUP_ROOT}{path.partition('/step_')[0]}/memory.events"
            if os.access(counter, os.R_OK):
                return counter
    return None
