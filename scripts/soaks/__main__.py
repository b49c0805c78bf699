"""Runs maps on a private Slurm cluster while killing drivers and workers, cutting SSH, restarting slurmctld and
slurmdbd, preempting and requeueing jobs, killing follow-up jobs, filling the disk, and making journals late, lost or
damaged. Then every result must be right, no stored result computed again, no call run twice at once, and no job,
process or thread left. A failure keeps its directory. Every third map is the second stage of an unattended pipeline,
whose first driver leaves at once.

The seed fixes the maps and the choice of faults; where each fault lands depends on timing too.
"""

import argparse
import collections
import functools
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from _private_cluster import PrivateCluster, private_cluster

from soaks import checks
from soaks.faults import Faults
from soaks.maps import Map

_MAPS_AT_ONCE = 6


class Soak:
    def __init__(self, cluster: PrivateCluster, directory: Path, seed: int) -> None:
        self.maps: dict[Map, Future[list[str]]] = {}
        self.injected: collections.Counter[str] = collections.Counter()
        self._cluster, self._directory, self._seed = cluster, directory, seed

    def run(self, faults: int) -> list[str]:
        """Gives the complaints."""
        with ThreadPoolExecutor(_MAPS_AT_ONCE) as supervisors:
            try:
                self._inject(faults, supervisors)
                complaints = [f"map {map.name}: {text}" for map, end in self.maps.items() for text in end.result()]
            finally:
                for map in self.maps:
                    map.abandon()
        return [*complaints, *checks.no_process_left(self._cluster, patience=60)]

    def _inject(self, count: int, supervisors: ThreadPoolExecutor) -> None:
        chance = random.Random(self._seed)
        faults = Faults(self._cluster, chance, self._live_maps)
        while self.injected.total() < count:
            while len(self._live_maps()) < _MAPS_AT_ONCE:
                number = len(self.maps)
                map = Map(self._cluster, self._directory, number, random.Random(f"{self._seed} {number}"))
                self.maps[map] = supervisors.submit(map.see_through)
                self.maps[map].add_done_callback(functools.partial(_report, map))
            time.sleep(0.1)
            if fault := faults.inject():
                self.injected[fault] += 1
                print(time.strftime("%T"), f"fault {self.injected.total()}: {fault}", file=sys.stderr)
                time.sleep(chance.uniform(0.2, 2))

    def _live_maps(self) -> list[Map]:
        return [map for map, end in self.maps.items() if not end.done()]


def _report(map: Map, end: Future[list[str]]) -> None:
    print(time.strftime("%T"), f"map {map.name}:", end.exception() or end.result() or "passed", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a new one")
    parser.add_argument("--faults", type=int, default=200, metavar="N", help="default: 200")
    arguments = parser.parse_args()
    if arguments.faults < 1:
        parser.error("--faults must be at least 1")

    directory = Path(tempfile.mkdtemp(prefix="slurmfun-soak-"))
    print(f"Seed {arguments.seed}, in {directory}", file=sys.stderr)
    with private_cluster() as cluster:
        soak = Soak(cluster, directory, arguments.seed)
        complaints = soak.run(arguments.faults)
        shutil.copytree(cluster.directory / "log", directory / "slurm-logs")

    kinds = ", ".join(f"{count} {fault}" for fault, count in sorted(soak.injected.items()))
    calls, folded = sum(map.calls for map in soak.maps), sum(map.was_folded for map in soak.maps)
    maps = f"{len(soak.maps)} maps ({folded} folded)"
    print(f"Seed {arguments.seed}: {maps}, {calls} calls, {soak.injected.total()} faults ({kinds})")
    if complaints:
        print(*complaints, f"FAILED. The evidence is kept in {directory}", sep="\n")
        return 1
    shutil.rmtree(directory)
    print("Every check passed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
