"""A channel through asyncssh, which connects as `ssh` would. Importing it is slow, so it waits until used."""

import asyncio
import contextlib
import os
import re
import shlex
import socket
import subprocess
import tempfile
import warnings
from collections.abc import Mapping
from typing import Any

from slurmfun._errors import ConnectError
from slurmfun._log import printable
from slurmfun._site import login
from slurmfun._site.channel import READ_LIMIT, Channel, UnreachableError, ignoring_ctrl_c
from slurmfun._site.ssh_config import ConfigError, HostConfig, Line

# cryptography's deprecations are nothing that a user can act on. `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", message=".*(deprecated|moved)", module=r"asyncssh\.")

import asyncssh  # noqa: E402

from slurmfun._site import ssh_keys, ssh_options  # noqa: E402
from slurmfun._site.ssh_prompts import Prompter  # noqa: E402

_MAX_JUMPS = 10
_JUMP_HOST = re.compile(r"(?:ssh://)?(?:(?P<user>.+)@)?(?P<host>\[.+\]|[^:]+)(?::(?P<port>\d+))?")
_OFFER = 'pass ssh="ssh" to go through OpenSSH.'


class SshOpener:
    def __init__(self, destination: str, options: Mapping[str, Any], first_line: bytes) -> None:
        self._destination, self._first_line = destination, first_line
        user, _, self._host = destination.rpartition("@")
        self._passwords: dict[str, str] = {}
        self._given = ({"username": user} if user else {}) | _flatten(options)
        self._files = _config_files(self._given.pop("config", ()))

    async def __call__(self) -> Channel:
        session = _Session()
        with contextlib.ExitStack() as opened:
            connection = await self._connect(self._host, self._given, opened)
            try:
                channel, _ = await connection.create_session(
                    lambda: session,
                    self._given.get("command", login.REMOTE_COMMAND),
                    encoding=None,
                    request_pty=False,
                    window=READ_LIMIT,
                    max_pktsize=1 << 18,
                )
            except (asyncssh.Error, OSError, TypeError, ValueError) as error:
                raise self._translate(error, self._host, None) from None
            close = opened.pop_all().close

        def write(data: bytes) -> None:
            with contextlib.suppress(BrokenPipeError):  # The reader reports the end of the link.
                channel.write(data)

        def explain() -> ConnectError:
            words = printable(session.error_text.decode(errors="replace")).strip()
            if channel.get_exit_status() is None:
                failure = f"{self._destination} did not finish logging in. {login.STUCK_ADVICE}"
                return UnreachableError(f"{failure} {words}".strip())
            return ConnectError(f"cannot start Python on {self._destination}: {words}")

        write(self._first_line)
        return Channel(session.reader, write, close, explain)

    async def _connect(
        self, host: str, given: Mapping[str, Any], opened: contextlib.ExitStack, depth: int = 0
    ) -> asyncssh.SSHClientConnection:
        """Log in to the destination or to a jump host. Closing `opened` closes all that this has opened."""
        config = None
        try:
            config = await asyncio.to_thread(HostConfig, host, self._files, given.get("username"), given.get("port"))
            options, lines = await asyncio.to_thread(ssh_options.translate, config, given)
            options |= await self._route(config, given, opened, depth)
            connection = await self._log_in(config, options, lines)
        except (asyncssh.Error, ConfigError, OSError, TypeError, ValueError) as error:
            if isinstance(error, ConnectError):  # It comes from a jump host, and is already explained.
                raise
            raise self._translate(error, host, config, jump_host=depth > 0) from None
        opened.callback(connection.close)
        return connection

    async def _route(
        self, config: HostConfig, given: Mapping[str, Any], opened: contextlib.ExitStack, depth: int
    ) -> dict[str, Any]:
        """Open the way to a host that is behind a proxy, and give the options that use it.

        asyncssh could open jump hosts itself, but it would then read their configuration by its own rules.
        """
        jumps = given.get("tunnel")
        if not (jumps or given.get("proxy_command") or given.get("sock")) and (line := config.proxy):
            if line.keyword == "proxycommand" and "proxy_command" not in given:
                return {"sock": _start_proxy_command(config, line, opened)}
            if line.keyword == "proxyjump" and "tunnel" not in given:
                if depth >= _MAX_JUMPS:
                    raise ConfigError(line, "the jump hosts lead to each other without end")
                jumps = config.expand(line, line.words[0])
        if not (jumps and isinstance(jumps, str)):
            return {}
        earlier, _, last = jumps.rpartition(",")
        if not (jump := _JUMP_HOST.fullmatch(last)):
            raise ValueError(f"{last!r} is not a jump host")
        wanted = {
            "username": jump["user"],
            "port": int(jump["port"] or 0),
            "tunnel": earlier,
            "passphrase": given.get("passphrase"),
        }
        options = {name: value for name, value in wanted.items() if value}
        return {"tunnel": await self._connect(jump["host"].strip("[]"), options, opened, depth + 1)}

    async def _log_in(
        self, config: HostConfig, options: dict[str, Any], lines: list[Line]
    ) -> asyncssh.SSHClientConnection:
        tries = 0 if config.enabled("batchmode") else config.number("numberofpasswordprompts", 3)
        deadline = asyncio.timeout(None if "connect_timeout" in options else ssh_options.connect_timeout(config))
        who = f"{options['username']}@{options['host']}"
        options.setdefault("client_factory", lambda: Prompter(who, self._passwords, tries, deadline))
        # asyncssh skips an algorithm that it does not have only if the name comes from a file, so it is given a file.
        with tempfile.NamedTemporaryFile("w", errors="surrogateescape") as file:
            file.writelines(f"{line.keyword} {shlex.join(line.words)}\n" for line in lines)
            file.flush()
            try:
                async with deadline:
                    return await asyncssh.connect(config=[file.name], **options)
            except ValueError as error:
                if place := re.match(rf"{re.escape(file.name)} line (\d+): (.*)", str(error)):
                    raise ConfigError(lines[int(place[1]) - 1], place[2]) from None
                raise

    def _translate(
        self, error: Exception, host: str, config: HostConfig | None, *, jump_host: bool = False
    ) -> ConnectError:
        failure = f"cannot connect to {self._destination}" + f" through the jump host {host}" * jump_host
        target = host if jump_host else self._destination

        def suspects(keywords: frozenset[str]) -> str:
            lines = [f"\n  {line}" for line in (config.lines if config else ()) if line.keyword in keywords]
            return "\nThese lines of the SSH configuration may be the reason:" + "".join(lines) if lines else ""

        if isinstance(error, ConfigError):
            return ConnectError(f"{failure}: {error}. Change that line, or {_OFFER}")
        if isinstance(error, asyncssh.HostKeyNotVerifiable):
            name = shlex.quote(ssh_keys.known_hosts_name(config) if config else host)
            return ConnectError(
                f"{failure}: its host key is unknown or has changed. Run `ssh {target}` once and check the "
                f"fingerprint; if the site did change its key, first run `ssh-keygen -R {name}`. slurmfun accepts "
                f"only a key that is on record, so if `ssh` works without that, {_OFFER}{suspects(ssh_options.TRUST)}"
            )
        if isinstance(error, asyncssh.PermissionDenied):
            self._passwords.clear()
            return ConnectError(
                f"{failure}: {error.reason}. If `ssh {target}` works, add your key to the agent "
                f"with ssh-add, or {_OFFER}{suspects(ssh_options.LOGIN)}"
            )
        advice = f"If `ssh {target}` works, {_OFFER}"
        if isinstance(error, TypeError | ValueError):
            lines = suspects(ssh_options.ROUTE | ssh_options.READ_BY_ASYNCSSH | ssh_options.LOGIN)
            return ConnectError(f"{failure}: a mistake in ssh= or in ~/.ssh/config: {error}. {advice}{lines}")
        keywords = ssh_options.ALGORITHMS if isinstance(error, asyncssh.KeyExchangeFailed) else ssh_options.ROUTE
        if "authentication" in str(error):  # The server hangs up after too many keys.
            keywords = ssh_options.LOGIN
        return UnreachableError(f"{failure}: {str(error) or type(error).__name__}. {advice}{suspects(keywords)}")


def _flatten(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the user really gave, including those in an `SSHClientConnectionOptions` object."""
    merged = {**getattr(options.get("options"), "kwargs", {}), **options}
    # An empty tuple is asyncssh's way to say "not given". `last_config` is its own reading of the configuration.
    return {name: value for name, value in merged.items() if value != () and name not in ("options", "last_config")}


def _config_files(config: Any) -> list[str] | None:
    """The files that asyncssh's `config` option names, or None for the usual ones."""
    if config == ():
        return None
    paths = [config] if config and isinstance(config, str | os.PathLike) else config
    return [str(path) for path in paths or ()]


def _start_proxy_command(config: HostConfig, line: Line, opened: contextlib.ExitStack) -> socket.socket:
    """Run a ProxyCommand. asyncssh would run it without a shell, and take its error messages for data."""
    if config.enabled("proxyusefdpass"):
        raise ConfigError(config.every("proxyusefdpass")[0], "slurmfun does not support this keyword")
    command = config.shell_command(line, f"exec {line.value}")
    ours, theirs = socket.socketpair()
    opened.enter_context(ours)
    with theirs:
        process = subprocess.Popen(ignoring_ctrl_c(command), stdin=theirs.fileno(), stdout=theirs.fileno())
    opened.callback(process.wait)
    opened.callback(process.kill)
    return ours.dup()  # asyncio closes this copy when it is done with it.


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
