"""The helper's commands and local jobs."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import time
import zlib
from typing import Any

NOT_FOUND = 127

_jobs: dict[str, subprocess.Popen[bytes]] = {}
_detached: dict[str, subprocess.Popen[bytes]] = {}
_hung_up = False


def hello() -> dict[str, Any]:
    return {
        "home": os.path.expanduser("~"),
        "time": time.time(),
        "environment": dict(os.environ),
    }


def run(
    argv: list[str], env: dict[str, str], cwd: str, timeout: float, stop_at: bytes = b""
) -> tuple[int | None, bytes, bytes]:
    """Run a command to its end, its deadline or the words `stop_at` on stderr.

    Gives the exit code (None if it was stopped), stdout compressed, and stderr.
    """
    deadline = time.monotonic() + timeout
    try:
        process = _start(argv, env, cwd if os.path.isdir(cwd) else "/", subprocess.PIPE, subprocess.PIPE)
    except OSError as error:
        return NOT_FOUND, zlib.compress(b""), f"{argv[0]}: {error.strerror}".encode()
    out, err = bytearray(), bytearray()
    with process, selectors.DefaultSelector() as selector:
        assert process.stdout and process.stderr  # noqa: PT018
        selector.register(process.stdout, selectors.EVENT_READ, out)
        selector.register(process.stderr, selectors.EVENT_READ, err)
        while selector.get_map() and time.monotonic() < deadline and not (stop_at and stop_at in err):
            for key, _ in selector.select(deadline - time.monotonic()):
                chunk = os.read(key.fd, 1 << 16)
                key.data.extend(chunk)
                if not chunk:
                    selector.unregister(key.fileobj)
        try:
            code: int | None = process.wait(0 if selector.get_map() else max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            code = None
            _signal_group(process, signal.SIGKILL)
    return code, zlib.compress(out, 1), bytes(err)


def start_job(name: str, argv: list[str], env: dict[str, str], log: str) -> None:
    with open(log, "ab") as output:
        _jobs[name] = _start(argv, env, "/", output.fileno(), subprocess.STDOUT)
    if _hung_up:
        kill_jobs()


def wait_for_job(name: str) -> int:
    code = _jobs[name].wait()
    _signal_group(_jobs.pop(name), signal.SIGKILL)  # As in Slurm, nothing outlives its job.
    return code


def terminate_job(name: str, log: str) -> None:
    """As Slurm does, say so in the log first. By that, a worker knows why its call has raised."""
    with contextlib.suppress(OSError), open(log, "a") as output:
        output.write(f"slurmfun: *** JOB {name} CANCELLED AT {time.strftime('%Y-%m-%dT%H:%M:%S')} ***\n")
    signal_job(name, "TERM", True)


def signal_job(name: str, signal_name: str, whole_group: bool) -> None:
    if process := _jobs.get(name):
        number = signal.Signals[f"SIG{signal_name}"]
        if whole_group:
            _signal_group(process, number)
        else:
            process.send_signal(number)


def start_detached(name: str, argv: list[str], env: dict[str, str], log: str) -> None:
    """Start a job that goes on when its driver has gone."""
    with open(log, "ab") as output:
        _detached[name] = _start(argv, env, "/", output.fileno(), subprocess.STDOUT)


def poll_detached(name: str) -> int | None:
    """Its exit code, once it has ended."""
    return _detached[name].poll()


def stop_detached(name: str) -> None:
    if _detached[name].poll() is None:
        _signal_group(_detached[name], signal.SIGTERM)


def kill_jobs() -> None:
    """Local jobs end with their driver."""
    global _hung_up
    _hung_up = True
    for process in list(_jobs.values()):
        _signal_group(process, signal.SIGKILL)


def _start(argv: list[str], env: dict[str, str], cwd: str, out: int, err: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        argv, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True
    )


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
