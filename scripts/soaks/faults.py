"""The things that go wrong. Each says whether it found something to hit."""

import contextlib
import os
import random
import signal
import time
from collections.abc import Callable
from pathlib import Path

from _private_cluster import PrivateCluster

from soaks import processes
from soaks.disk import Disk
from soaks.maps import Map

_DISK_FAULTS_EACH = 8  # Otherwise a map might never end.


def _kill(chance: random.Random, pids: list[int]) -> bool:
    with contextlib.suppress(IndexError, ProcessLookupError):
        os.kill(chance.choice(pids), signal.SIGKILL)
        return True
    return False


class Faults:
    def __init__(self, cluster: PrivateCluster, chance: random.Random, live_maps: Callable[[], list[Map]]) -> None:
        self._cluster, self._chance, self._live_maps = cluster, chance, live_maps
        self._deck: list[Callable[[], bool]] = []

    def inject(self) -> str | None:
        """Faults are dealt from a shuffled deck, so that even a short soak has every kind."""
        if not self._deck:
            self._deck = [self.kill_driver, self.kill_worker] * 2 + [self.kill_slot, self.kill_parent]
            self._deck += [self.cut_ssh, self.restart_slurmctld, self.restart_slurmdbd, self.preempt, self.requeue]
            self._deck += [self.late_journal, self.lost_journal, self.damaged_journal, self.damaged_mirror]
            self._deck += [self.full_disk, *[self.kill_follow_up] * 3]  # A follow-up job runs only now and then.
            self._chance.shuffle(self._deck)
        fault = self._deck.pop()
        return fault.__name__ if fault() else None

    def kill_driver(self) -> bool:
        maps = self._live_maps()
        return any(map.kill_driver() for map in self._chance.sample(maps, len(maps)))

    def kill_worker(self) -> bool:
        return self._kill_in_a_job("slurmfun._worker.main")

    def kill_slot(self) -> bool:
        return _kill(self._chance, [slot for slot, _ in self._slots_and_parents()])

    def kill_parent(self) -> bool:
        return _kill(self._chance, [parent for _, parent in self._slots_and_parents()])

    def kill_follow_up(self) -> bool:
        return self._kill_in_a_job("slurmfun._workspace.follow_up.job")

    def late_journal(self) -> bool:
        return self._on_a_disk(Disk.hide_journal)

    def lost_journal(self) -> bool:
        return self._on_a_disk(Disk.lose_journal)

    def damaged_journal(self) -> bool:
        return self._on_a_disk(Disk.damage_journal)

    def damaged_mirror(self) -> bool:
        return self._on_a_disk(Disk.damage_mirror)

    def full_disk(self) -> bool:
        return self._on_a_disk(Disk.fill)

    def cut_ssh(self) -> bool:
        return any(map.over_ssh for map in self._live_maps()) and self._outage("sshd")

    def restart_slurmctld(self) -> bool:
        return self._outage("slurmctld")

    def restart_slurmdbd(self) -> bool:
        return self._outage("slurmdbd")

    def preempt(self) -> bool:
        if not (nodes := self._running("%N")):
            return False
        urgent = ["--partition=urgent", "--cpus-per-task=8", f"--nodelist={self._chance.choice(nodes)}"]
        return not self._cluster.run("sbatch", *urgent, "--output=/dev/null", "--wrap=true", check=False).returncode

    def requeue(self) -> bool:
        if not (jobs := self._running("%i")):
            return False
        return not self._cluster.run("scontrol", "requeue", self._chance.choice(jobs), check=False).returncode

    def _kill_in_a_job(self, module: str) -> bool:
        return _kill(self._chance, self._running_module(module))

    def _running_module(self, module: str) -> list[int]:
        in_jobs = processes.find(self._cluster, processes.OF_A_JOB)
        return [pid for pid, command in in_jobs.items() if f"from {module} import" in command]

    def _slots_and_parents(self) -> list[tuple[int, int]]:
        """A slot has a process group of its own, within its parent's session."""
        workers, pairs = self._running_module("slurmfun._worker.main"), []
        for pid in workers:
            with contextlib.suppress(OSError):
                parent, group, session = map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1:4])
                pairs += [(pid, parent)] if parent in workers and group == pid != session else []
        return pairs

    def _on_a_disk(self, harm: Callable[[Disk, random.Random], bool]) -> bool:
        maps = [map for map in self._live_maps() if map.disk.faults < _DISK_FAULTS_EACH]
        return any(harm(map.disk, self._chance) for map in self._chance.sample(maps, len(maps)))

    def _running(self, column: str) -> list[str]:
        return self._cluster.queue("--states=RUNNING", "--partition=main", f"--format={column}")

    def _outage(self, daemon: str) -> bool:
        self._cluster.daemon("stop", daemon)
        # Slurm's commands wait out a short outage by themselves, so some must last longer.
        time.sleep(self._chance.choices([0, 2, 12], weights=[5, 4, 1])[0])
        self._cluster.daemon("start", daemon)
        return True
