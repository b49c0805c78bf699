"""A channel through asyncssh, which connects as `ssh` would. Importing it is slow, so it waits until used."""

import asyncio
import contextlib
import getpass
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from slurmfun._errors import ConnectError
from slurmfun._log import printable
from slurmfun._site.channel import READ_LIMIT, Channel, UnreachableError

# cryptography's deprecations are nothing that a user can act on. `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", message=".*(deprecated|moved)", module=r"asyncssh\.")

import asyncssh  # noqa: E402

_KEEPALIVE_SECONDS = 15


class SshOpener:
    def __init__(self, destination: str, options: Mapping[str, Any], first_line: bytes) -> None:
        self._destination, self._first_line = destination, first_line
        user, _, self._host = destination.rpartition("@")
        self._passwords: dict[str, str] = {}
        self._options: dict[str, Any] = {
            "client_factory": lambda: _Prompter(self._passwords),
            "keepalive_interval": _KEEPALIVE_SECONDS,
            "encryption_algs": "^aes128-gcm@openssh.com,aes256-gcm@openssh.com",  # These are the fastest in Python.
            "compression_algs": None,
            **({"username": user} if user else {}),
            **options,
        }

    async def __call__(self) -> Channel:
        session = _Session()
        try:
            connection = await asyncssh.connect(self._host, **self._options)
            try:
                # Without a command, sshd starts a login shell, whose profile may be what puts Slurm on PATH.
                channel, _ = await connection.create_session(
                    lambda: session, encoding=None, request_pty=False, window=READ_LIMIT, max_pktsize=1 << 18
                )
            except BaseException:
                connection.abort()
                raise
        except (asyncssh.Error, OSError, TypeError, ValueError) as error:
            raise self._translate(error) from None

        def write(data: bytes) -> None:
            with contextlib.suppress(BrokenPipeError):  # The reader reports the end of the link.
                channel.write(data)

        def explain() -> ConnectError:
            words = printable(session.error_text.decode(errors="replace")).strip()
            if channel.get_exit_status() is None:
                return UnreachableError(f"{self._destination} did not finish logging in. {words}".strip())
            return ConnectError(
                f"cannot start Python on {self._destination}: {words}\n"
                "Name an interpreter with Cluster(python=...), or load one with setup=..."
            )

        write(self._first_line)
        return Channel(session.reader, write, connection.close, explain)

    def _translate(self, error: Exception) -> ConnectError:
        failure = f"cannot connect to {self._destination}"
        if isinstance(error, asyncssh.HostKeyNotVerifiable):
            return ConnectError(
                f"{failure}: its host key is unknown or has changed. Run `ssh {self._destination}` once and "
                f"check the fingerprint; if the site did change its key, first run `ssh-keygen -R {self._host}`."
            )
        if isinstance(error, asyncssh.PermissionDenied):
            self._passwords.clear()
            return ConnectError(
                f"{failure}: {error.reason}. If `ssh {self._destination}` works, add your key to the agent "
                'with ssh-add, or pass ssh="ssh" to go through OpenSSH.'
            )
        if isinstance(error, TypeError | ValueError):
            return ConnectError(f"{failure}: a mistake in ssh= or in ~/.ssh/config: {error}")
        return UnreachableError(f"{failure}: {error or type(error).__name__}")


class _Session(asyncssh.SSHClientSession[bytes]):
    def __init__(self) -> None:
        self.reader = asyncio.StreamReader(READ_LIMIT)
        self.error_text = b""

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        if datatype is None:
            self.reader.feed_data(data)
        else:
            self.error_text = (self.error_text + data)[-4096:]

    def connection_lost(self, exc: Exception | None) -> None:
        self.reader.feed_eof()


class _Prompter(asyncssh.SSHClient):
    """Asks for a password or a one-time code, if anybody is there to answer."""

    def __init__(self, passwords: dict[str, str]) -> None:
        self._passwords = passwords  # Kept in memory, so that reconnecting need not ask again.
        self._tries = 0
        self._who = ""

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self._who = f"{conn.get_extra_info('username')}@{conn.get_extra_info('host')}"

    async def password_auth_requested(self) -> str | None:
        return await self._ask(f"{self._who}'s password: ", remember=True) if self._may_try() else None

    def kbdint_auth_requested(self) -> str | None:
        return "" if self._may_try() else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        heading = "".join(f"{line}\n" for line in (name, instructions) if line)
        return [
            await self._ask(f"{heading}({self._who}) {prompt}", remember=prompt.strip().lower() == "password:")
            for prompt, _ in prompts
        ]

    def _may_try(self) -> bool:
        self._tries += 1
        return self._tries <= 3 and ("ipykernel" in sys.modules or os.isatty(0))

    async def _ask(self, prompt: str, *, remember: bool) -> str:
        if self._tries == 1 and prompt in self._passwords:
            return self._passwords[prompt]
        try:
            answer = await asyncio.to_thread(getpass.getpass, printable(prompt))
        except (EOFError, RuntimeError):  # A notebook takes input only while a cell runs.
            raise asyncssh.PermissionDenied(f"nobody answered {prompt!r}") from None
        if remember:
            self._passwords[prompt] = answer
        return answer
