"""Carrying the variables of unattended runs to the jobs that a follow-up job submits for them.

Variables may hold secrets, so slurmfun never writes them to a disk. And those that a follow-up job has itself will not
do: Slurm and the site's prolog have changed them, and they are those of one run only. So they all travel packed in one
variable of the follow-up job, which Slurm keeps as it keeps any job's.
"""

import base64
import json
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from slurmfun._core.between.follow_ups import INHERITED
from slurmfun._core.run.view import RunView

NAME = "SLURMFUN_CARRIED"

_KEPT_FOR_ITSELF = {f"SBATCH_{option.upper()}" for option in INHERITED}


class Carried(NamedTuple):
    usual: dict[str, str]
    others: dict[str, dict[int, dict[str, str]]]  # By their paths, the runs that have any other, as a view has them.

    @classmethod
    def of(cls, runs: Iterable[RunView], login: Mapping[str, str], usual: dict[str, str] | None) -> Self:
        """`usual` are those of the job that is queued, so that it need not be replaced for want of a change."""
        own = {run.root: {first: dict(each or login) for first, each in run.variables.items()} for run in runs}
        usual = usual or next(iter(own.values()))[0]
        return cls(usual, {root: each for root, each in own.items() if any(its != usual for its in each.values())})

    def for_run(self, root: str) -> dict[int, dict[str, str]]:
        return self.others.get(root, {0: self.usual})

    def will_do_for(self, wanted: Self, roots: Iterable[str]) -> bool:
        return all(self.for_run(root) == wanted.for_run(root) for root in roots)

    def for_sbatch(self) -> dict[str, str]:
        """Those of the follow-up job itself. What the user's shell asks of every job, a GPU say, is left out."""
        differences = {
            root: {first: _difference(self.usual, each) for first, each in its.items()}
            for root, its in self.others.items()
        }
        packed = base64.b64encode(zlib.compress(json.dumps([self.usual, differences]).encode())).decode()
        is_left_out = {name for name in self.usual if name.startswith("SBATCH_")} - _KEPT_FOR_ITSELF
        return {name: value for name, value in self.usual.items() if name not in is_left_out} | {NAME: packed}

    @classmethod
    def unpack(cls, packed: str) -> Self:
        usual, differences = json.loads(zlib.decompress(base64.b64decode(packed)))
        others = {
            root: {int(first): _changed(usual, difference) for first, difference in its.items()}
            for root, its in differences.items()
        }
        return cls(usual, others)


def _difference(usual: dict[str, str], own: dict[str, str]) -> dict[str, str | None]:
    return {name: own.get(name) for name in usual | own if usual.get(name) != own.get(name)}


def _changed(usual: dict[str, str], difference: dict[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in (usual | difference).items() if value is not None}
