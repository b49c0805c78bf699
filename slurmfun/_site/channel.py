"""A byte stream to a helper process, and the two ways to get one without asyncssh."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from slurmfun._errors import ConnectError
from slurmfun._site import login

READ_LIMIT = 1 << 24


class UnreachableError(ConnectError):
    """The link is down for a reason that may pass."""


@dataclass
class Channel:
    reader: asyncio.StreamReader
    write: Callable[[bytes], None]
    close: Callable[[], None]
    explain: Callable[[], ConnectError]  # Why the stream ended before the helper was ready.


Opener = Callable[[], Awaitable[Channel]]

_sockets: set[socket.socket] = set()


def _close_inherited() -> None:
    """A forked child must not keep its parent's helper alive."""
    while _sockets:
        _sockets.pop().close()


os.register_at_fork(after_in_child=_close_inherited)


async def open_pipe() -> Channel:
    """A helper on this machine, in its own session so that Ctrl-C cannot kill it mid-sbatch."""
    return await _spawn(
        [sys.executable, "-S", "-X", "utf8", "-c", login.BOOT], "the helper process ended", own_session=True
    )


async def open_command(command: list[str], host: str, first_line: bytes) -> Channel:
    """A helper through the system's ssh."""
    # As an option, our command replaces a RemoteCommand in the configuration. As an argument it would conflict with it.
    options = ["ServerAliveInterval=15", "ConnectTimeout=30", f"RemoteCommand={login.REMOTE_COMMAND}"]
    ssh = [*command, "-T", *(word for option in options for word in ("-o", option)), "--", host]
    channel = await _spawn(ignoring_ctrl_c(ssh), f"cannot connect to {host}", own_session=False)
    channel.write(first_line)
    return channel


def ignoring_ctrl_c(command: list[str]) -> list[str]:
    """The command can still prompt on the terminal, but Ctrl-C leaves it running, so that jobs can be cancelled."""
    return ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh", *command]


async def _spawn(argv: list[str], failure: str, *, own_session: bool) -> Channel:
    # asyncio's subprocesses will not do, as their watcher thread cannot start while the interpreter exits.
    ours, theirs = socket.socketpair()
    errors_read, errors_written = socket.socketpair()
    with theirs, errors_written:
        process = subprocess.Popen(
            argv,
            stdin=theirs.fileno(),
            stdout=theirs.fileno(),
            stderr=errors_written.fileno(),
            start_new_session=own_session,
        )
    _sockets.add(ours)
    loop, error_text = asyncio.get_running_loop(), bytearray()

    def listen() -> None:
        error_text.extend(chunk := errors_read.recv(1 << 16))
        del error_text[:-4096]
        if not chunk:
            loop.remove_reader(errors_read)

    def reap() -> None:
        if process.poll() is None:
            loop.call_later(1, reap)

    def close() -> None:
        _sockets.discard(ours)
        writer.transport.abort()
        loop.remove_reader(errors_read)
        errors_read.close()
        if not own_session:
            process.terminate()
        reap()

    def explain() -> ConnectError:
        words = error_text.decode(errors="replace").strip()
        if process.poll() is None and not own_session:
            words = f"{words}\n{login.STUCK_ADVICE}".strip()
        words = words or f"no reason was given (exit code {process.poll()})"
        lasting = any(sign in words for sign in ("Permission denied", "Host key verification failed", login.NO_PYTHON))
        return (ConnectError if lasting else UnreachableError)(f"{failure}: {words}")

    loop.add_reader(errors_read, listen)
    reader, writer = await asyncio.open_connection(sock=ours, limit=READ_LIMIT)
    return Channel(reader, writer.write, close, explain)
