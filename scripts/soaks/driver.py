"""A user's script, which may be killed and started again at any moment: `python -m soaks.driver DIRECTORY [leave]`."""

import faulthandler
import functools
import json
import logging
import os
import signal
import sys
import threading
from pathlib import Path

from _private_cluster import wait_until

import slurmfun
from soaks import work

COULD_NOT_CONNECT = 75
DUMP_STACKS = signal.SIGUSR1

# What killing, preempting and requeueing may do to a call that has no retries left.
_EXPECTED = (slurmfun.CrashError, slurmfun.PreemptedError, slurmfun.NodeFailureError, slurmfun.SetupError)


def drive(directory: Path, *, leaves: bool) -> None:
    plan = json.loads((directory / "plan.json").read_text())
    square = functools.partial(work.square, str(directory / "records"), plan["seconds"])
    with slurmfun.Cluster(**plan["cluster"], workdir=directory / "runs") as cluster:
        connect(cluster)
        cluster = cluster.options(if_exists="attach", unattended=plan["has_stages"], **plan["options"])
        indices = range(plan["calls"])
        run = cluster.map(
            square, cluster.map(abs, indices, name="first") if plan["has_stages"] else indices, name="soak"
        )
        if leaves:
            return
        while failed := run.wait().failed:
            for call in failed:
                error = call.exception()
                if not isinstance(error.__cause__ if isinstance(error, slurmfun.DependencyError) else error, _EXPECTED):
                    raise AssertionError(f"no fault explains how call {call.index} ended") from error
            run.resubmit()
        (directory / "results.json").write_text(json.dumps(run.result()))


def connect(cluster: slurmfun.Cluster) -> None:
    """A first connection is not tried again, and sshd may be down just then. Any later ConnectError is a failure."""
    try:
        cluster.runs()
    except slurmfun.ConnectError:
        logging.exception("could not connect")
        sys.exit(COULD_NOT_CONNECT)


def stray_threads() -> list[str]:
    return [thread.name for thread in threading.enumerate() if thread.name not in ("MainThread", "slurmfun-loop")]


if __name__ == "__main__":
    faulthandler.register(DUMP_STACKS)
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s {os.getpid()} %(message)s")
    logging.getLogger("asyncssh").setLevel(logging.WARNING)
    drive(Path(sys.argv[1]), leaves="leave" in sys.argv)
    assert wait_until(lambda: not stray_threads(), 30), f"threads are left: {stray_threads()}"
