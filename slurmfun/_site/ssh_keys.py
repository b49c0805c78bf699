"""The keys that a host's OpenSSH configuration names: those that we log in with, and those that we trust."""

import base64
import contextlib
import hmac
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import asyncssh

from slurmfun._site import ssh_config
from slurmfun._site.ssh_config import ConfigError, HostConfig, Line

_DEFAULT_KEYS = ("id_ed25519", "id_ed25519_sk", "id_ed448", "id_ecdsa", "id_ecdsa_sk", "id_rsa", "id_dsa")


def certificates(config: HostConfig) -> list[str]:
    return list(filter(_readable, _paths(config, config.every("certificatefile"))))


def identities(config: HostConfig) -> dict[str, Any]:
    """The key files to log in with, and which of the agent's keys may be used."""
    lines = config.every("identityfile")
    paths = _paths(config, lines) if lines else [os.path.expanduser(f"~/.ssh/{name}") for name in _DEFAULT_KEYS]
    allowed = None
    if config.enabled("identitiesonly"):
        allowed = [b"no key"]  # asyncssh takes an empty list to mean every key.
        public_files = [path + suffix for path in paths for suffix in ("", ".pub", "-cert.pub")]
        for path in public_files + certificates(config):
            for read in (asyncssh.read_public_key, asyncssh.read_certificate):
                with contextlib.suppress(OSError, ValueError):
                    allowed.append(read(path).public_data)
    # Here asyncssh takes an empty list to mean its default files.
    return {"client_keys": list(filter(_readable, paths)) or [os.devnull], "agent_identities": allowed}


def known_hosts_name(config: HostConfig) -> str:
    """The name that the host has in a known_hosts file."""
    name = config.hostname if config.port == 22 else f"[{config.hostname}]:{config.port}"
    return config.word("hostkeyalias").lower() or name


def host_keys(config: HostConfig, alias: str | None) -> tuple[list[asyncssh.SSHKey], ...]:
    """The host's trusted keys, the trusted certificate authorities, and the revoked keys.

    asyncssh checks the host against these lists even when they are empty, so no configuration turns the check off.
    """
    entries = _known_hosts(config)
    # OpenSSH records an alias without the port. For any other host, it tries that form if the port is not on record.
    names = [alias] if alias else [known_hosts_name(config), config.hostname]
    trusted: list[asyncssh.SSHKey] = []
    authorities: list[asyncssh.SSHKey] = []
    revoked = _revoked_keys(config)
    for name in names:
        revoked += _recorded_keys(entries, name, "@revoked")
        if not (trusted or authorities):
            trusted, authorities = _recorded_keys(entries, name, ""), _recorded_keys(entries, name, "@cert-authority")
    bits = config.number("requiredrsasize", 1024)
    return [key for key in trusted if key.algorithm != b"ssh-rsa" or _size(key) >= bits], authorities, revoked


def _recorded_keys(entries: str, name: str, marker: str) -> list[asyncssh.SSHKey]:
    """The keys of the known_hosts entries that have this marker and match the name.

    asyncssh's own search trusts an entry whose names end with a comma for any host, and version 2.19 of it can
    overlook a revoked key.
    """
    keys = []
    for entry in entries.splitlines():
        parts = re.match(r"\s*(?:(@\S+)\s+)?([^\s#@]\S*)\s+(.+)", entry)
        with contextlib.suppress(ValueError):  # OpenSSH skips a damaged entry.
            if parts and (parts[1] or "") == marker and _is_listed(name.lower(), parts[2]):
                keys.append(asyncssh.import_public_key(parts[3].encode()))
    return keys


def _is_listed(name: str, hosts: str) -> bool:
    """`hosts` is the first field of a known_hosts entry, which holds either patterns or one hashed name."""
    if hosts.startswith("|1|"):
        salt, digest = map(base64.b64decode, hosts.split("|")[2:])
        return hmac.digest(salt, name.encode(), "sha1") == digest
    return ssh_config.matches(name, hosts.lower().split(","))


def _size(key: Any) -> int:
    return int(key.pyca_key.key_size)


def _known_hosts(config: HostConfig) -> str:
    """The entries of all the known_hosts files, and those that KnownHostsCommand prints."""
    defaults = {
        "userknownhostsfile": os.path.expanduser("~/.ssh/known_hosts"),
        "globalknownhostsfile": f"{ssh_config.SYSTEM_DIRECTORY}/ssh_known_hosts",
    }
    texts = []
    for keyword, default in defaults.items():
        line = config.first(keyword)
        paths = _paths(config, [line]) if line else [default, f"{default}2"]
        texts += [Path(path).read_text(errors="replace") for path in paths if _readable(path)]
    if (line := config.first("knownhostscommand")) and line.words != ["none"]:
        command = [config.expand(line, word, H=known_hosts_name(config), I="HOSTNAME") for word in line.words]
        try:
            texts.append(subprocess.check_output(command, stdin=subprocess.DEVNULL, errors="replace"))
        except (OSError, subprocess.CalledProcessError):
            raise ConfigError(line, "the command failed") from None
    return "\n".join(texts)


def _revoked_keys(config: HostConfig) -> list[asyncssh.SSHKey]:
    if not (line := config.first("revokedhostkeys")):
        return []
    try:
        entries = [entry.strip() for path in _paths(config, [line]) for entry in Path(path).read_bytes().splitlines()]
        return [asyncssh.import_public_key(entry) for entry in entries if entry and not entry.startswith(b"#")]
    except (OSError, ValueError):
        raise ConfigError(line, "slurmfun cannot read the file as a list of public keys") from None


def _paths(config: HostConfig, lines: list[Line]) -> list[str]:
    return [config.expand(line, word) for line in lines for word in line.words if word.lower() != "none"]


def _readable(path: str) -> bool:
    return os.access(path, os.R_OK) and not os.path.isdir(path)
