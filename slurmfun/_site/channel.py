"""A byte stream to a helper process, and the two ways to get one without asyncssh."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from shlex import quote

from slurmfun._errors import ConnectError
from slurmfun._options import with_env

READY = b"\0slurmfun is ready\n"
READ_LIMIT = 1 << 24

# It first announces itself, because start-up files may print anything, and then runs the source that it is sent.
_BOOT = (
    "import sys, marshal; sys.path[:] = filter(None, sys.path); "
    f"sys.stdout.buffer.write({READY!r}); sys.stdout.flush(); exec(marshal.load(sys.stdin.buffer))"
)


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
    return await _spawn([sys.executable, "-S", "-c", _BOOT], "the helper process ended", own_session=True)


async def open_command(command: list[str], host: str, first_line: bytes) -> Channel:
    """A helper through the system's ssh, which keeps the terminal for its prompts but ignores Ctrl-C."""
    ssh = [*command, "-T", "-o", "ServerAliveInterval=15", "-o", "ConnectTimeout=30", "--", host]
    argv = ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh", *ssh]
    channel = await _spawn(argv, f"cannot connect to {host}", own_session=False)
    channel.write(first_line)
    return channel


def login_command(python: str, setup: str) -> bytes:
    """The line that turns a login shell, of the sh or the csh family, into a helper."""
    start = f"-S -c {quote(_BOOT)}"
    script = f"""\
python3 -S -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null && exec python3 {start}
{{ :
{setup}
}} </dev/null
exec {with_env(python)} {start}"""
    # Octal escapes mean the same inside every shell's single quotes.
    escaped = "".join(chr(byte) if bytes([byte]).isalnum() else f"\\0{byte:03o}" for byte in script.encode())
    return f"""exec /bin/bash -c 'eval "$(printf %b "{escaped}")"'\n""".encode()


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
        words = error_text.decode(errors="replace").strip() or f"no reason was given (exit code {process.poll()})"
        lasting = "Permission denied" in words or "Host key verification failed" in words
        return (ConnectError if lasting else UnreachableError)(f"{failure}: {words}")

    loop.add_reader(errors_read, listen)
    reader, writer = await asyncio.open_connection(sock=ours, limit=READ_LIMIT)
    return Channel(reader, writer.write, close, explain)
