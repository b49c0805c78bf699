"""A user's script, which may be killed and started again at any moment: `python -m soaks.driver DIRECTORY [leave]`."""

import errno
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
from soaks.disk import FS_TIMEOUT_SECONDS

DISK_WAS_FULL, COULD_NOT_CONNECT = 74, 75
DUMP_STACKS = signal.SIGUSR1

# What the faults may do to a call that has no retries left.
_EXPECTED = (slurmfun.CrashError, slurmfun.PreemptedError, slurmfun.NodeFailureError, slurmfun.SetupError)


def drive(directory: Path, *, leaves: bool) -> None:
    plan = json.loads((directory / "plan.json").read_text())
    square = functools.partial(work.square, str(directory / "records"), plan["seconds"])
    with slurmfun.Cluster(**plan["cluster"], workdir=directory / "runs") as cluster:
        connect(cluster)
        cluster = cluster.options(if_exists="attach", fs_timeout=f"{FS_TIMEOUT_SECONDS}s", **plan["options"])
        cluster, indices = cluster.options(unattended=plan["has_stages"]), range(plan["calls"])
        stages = [cluster.map(abs, indices, name="first")] if plan["has_stages"] else []
        stages.append(run := cluster.map(square, stages[0] if stages else indices, name="soak"))
        if leaves:
            return
        # Asking for a result that has been lost is what marks its call as failed.
        while (results := run.result(return_exceptions=True)) and any(isinstance(x, BaseException) for x in results):
            for error in (each for stage in stages for each in stage.result(return_exceptions=True)):
                if isinstance(error, BaseException) and not is_expected(error):
                    raise AssertionError("no fault explains how a call ended") from error
                if "missing or damaged" in str(error):
                    (directory / "lost").touch()
            run.resubmit()
        (directory / "results.json").write_text(json.dumps(results))


def is_expected(error: BaseException) -> bool:
    if isinstance(error, slurmfun.DependencyError):
        return "missing or damaged" in str(error) or (error.__cause__ is not None and is_expected(error.__cause__))
    return isinstance(error, _EXPECTED)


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
    try:
        drive(Path(sys.argv[1]), leaves="leave" in sys.argv)
    except slurmfun.SlurmfunError as error:
        if os.strerror(errno.ENOSPC) not in str(error):
            raise
        logging.exception("the run, or its resubmission, was refused")
        sys.exit(DISK_WAS_FULL)
    assert wait_until(lambda: not stray_threads(), 30), f"threads are left: {stray_threads()}"
