"""Carrying the variables of unattended runs to the jobs that a follow-up job submits for them.

Variables may hold secrets, so slurmfun never writes them to a disk. And those that a follow-up job has itself will not
do: Slurm and the site's prolog have changed them, and they are those of one run only. So each distinct set travels
packed in the follow-up job's environment, which Slurm keeps as it keeps any job's. The chain's file says which set is
for which run, by a salted digest, so a run whose set the job already has joins without a new job.
"""

import base64
import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from slurmfun._core.between.follow_ups import INHERITED
from slurmfun._core.run.view import RunView

_PREFIX = "SLURMFUN_CARRIED_"
_LONGEST_VALUE = 100_000  # Linux starts no program that has a variable of 128 KiB.
_KEPT_FOR_ITSELF = {f"SBATCH_{option.upper()}" for option in INHERITED}

Digests = dict[str, dict[str, str]]  # By a run's path, and then by the number of the first settings that a set is for.


class Carried(NamedTuple):
    digests: Digests
    sets: dict[str, dict[str, str]]  # By their digests.

    @classmethod
    def of(cls, runs: Iterable[RunView], login: Mapping[str, str], salt: str) -> Self:
        carried = cls({}, {})
        for run in runs:
            for first, each in run.variables.items():
                variables = dict(each or login)
                digest = hashlib.sha256(json.dumps([salt, variables], sort_keys=True).encode()).hexdigest()[:16]
                carried.digests.setdefault(run.root, {})[str(first)] = digest
                carried.sets[digest] = variables
        return carried

    def is_within(self, digests: Digests) -> bool:
        """Whether a job that has those sets has all of these."""
        return self.sets.keys() <= {digest for its in digests.values() for digest in its.values()}

    def for_sbatch(self, root: str) -> dict[str, str]:
        """The follow-up job has those of this run, less what the user's shell asks of every job, a GPU say."""
        pairs: dict[tuple[str, str], int] = {}  # Most are in every set, and are packed once.
        sets = {key: [pairs.setdefault(pair, len(pairs)) for pair in each.items()] for key, each in self.sets.items()}
        packed = base64.b64encode(zlib.compress(json.dumps([list(pairs), sets]).encode())).decode()
        starts = range(0, len(packed), _LONGEST_VALUE)
        parts = {f"{_PREFIX}{number:04}": packed[start : start + _LONGEST_VALUE] for number, start in enumerate(starts)}
        own = self.sets[[*self.digests[root].values()][-1]]
        left_out = {name for name in own if name.startswith(("SBATCH_", _PREFIX))} - _KEPT_FOR_ITSELF
        return {name: value for name, value in own.items() if name not in left_out} | parts


def unpack(own: dict[str, str], digests: Digests) -> dict[str, dict[int, dict[str, str]]]:
    """The variables of each run for which a follow-up job has them, as a view does. `own` are those of the job."""
    packed = "".join(own[name] for name in sorted(own) if name.startswith(_PREFIX))
    if not packed:  # A site that passes no variables on to its jobs has dropped these, and would drop the runs' too.
        return {root: {0: own} for root in digests}
    pairs, sets = json.loads(zlib.decompress(base64.b64decode(packed)))
    return {
        root: {int(first): dict(pairs[number] for number in sets[digest]) for first, digest in its.items()}
        for root, its in digests.items()
        if set(its.values()) <= sets.keys()
    }
