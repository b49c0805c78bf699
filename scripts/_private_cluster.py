"""A test cluster of its own for the benchmark or the soak."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


class PrivateCluster:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.facts = json.loads((directory / "cluster.json").read_text())
        self.host = f"{self.facts['ssh_user']}@127.0.0.1"

    @property
    def ssh(self) -> dict[str, Any]:
        keys = {"client_keys": [self.facts["ssh_key"]], "known_hosts": self.facts["known_hosts"], "agent_path": None}
        return {"port": self.facts["ssh_port"], **keys}

    def environment(self, home: Path) -> dict[str, str]:
        """For a user of this cluster who has no profile, and no other Slurm."""
        foreign = ("SLURM", "SBATCH_", "SQUEUE_", "SCANCEL_", "XDG_", "SSH_")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        return kept | {"HOME": str(home), "SLURM_CONF": self.facts["slurm_conf"]}

    def run(self, *argv: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        return subprocess.run(argv, env=self.environment(self.directory), capture_output=True, text=True, check=check)

    def queue(self, *flags: str) -> list[str]:
        return self.run("squeue", "--noheader", "--array", *flags).stdout.splitlines()

    def daemon(self, action: str, name: str) -> None:
        _control(action, name, str(self.directory))


@contextlib.contextmanager
def private_cluster() -> Iterator[PrivateCluster]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the daemons would outlive a `timeout`.
    directory = tempfile.mkdtemp(prefix="slurmfun-private-")
    try:
        _control("up", directory)
        yield PrivateCluster(Path(directory))
    finally:
        _control("down", directory)


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
    return True


def _control(*words: str) -> None:
    command = [sys.executable, str(Path(__file__).with_name("test-cluster")), *words]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
