"""Finding the processes of the soak's own cluster, and no others, by what they inherited."""

import contextlib
from pathlib import Path

from _private_cluster import PrivateCluster

OF_A_DRIVER, OF_A_JOB, OF_A_LOGIN = "SOAK_DRIVER", "SLURM_JOB_ID", "SSH_CONNECTION"


def find(cluster: PrivateCluster, *variables: str) -> dict[int, str]:
    """The command line of each process that has one of these variables."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            entries = (process / "environ").read_text(errors="replace").split("\0")
            ours = f"SLURM_CONF={cluster.facts['slurm_conf']}" in entries
            if ours and any(entry.partition("=")[0] in variables for entry in entries):
                found[int(process.name)] = (process / "cmdline").read_text(errors="replace").replace("\0", " ")
    return found
