"""Turns a host's OpenSSH configuration into options for asyncssh.

Every keyword is in one of the sets below. A line with any other keyword is refused, because it might change where we
connect, whom we trust or how we log in.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from slurmfun._site import ssh_keys
from slurmfun._site.ssh_config import ConfigError, HostConfig, Line, matches


def _keywords(text: str) -> frozenset[str]:
    return frozenset(text.lower().split())


# When a connection fails, the error names the lines that have to do with the step that failed.
ROUTE = _keywords("AddressFamily BindAddress ConnectTimeout HostName Port ProxyCommand ProxyJump")
ALGORITHMS = _keywords("Ciphers HostKeyAlgorithms KexAlgorithms MACs RekeyLimit")
# Some of these let OpenSSH trust a key that it does not know. slurmfun never does.
TRUST = _keywords("""
    CASignatureAlgorithms GlobalKnownHostsFile HostKeyAlias KnownHostsCommand NoHostAuthenticationForLocalhost
    RequiredRSASize RevokedHostKeys StrictHostKeyChecking UserKnownHostsFile VerifyHostKeyDNS
""")
# Some of these give OpenSSH a further way to log in, such as an open ControlMaster. slurmfun tries without it.
LOGIN = _keywords("""
    BatchMode CertificateFile ControlPath EnableSSHKeysign GSSAPIAuthentication GSSAPIClientIdentity GSSAPIKeyExchange
    GSSAPIServerIdentity GSSAPITrustDns HostbasedAcceptedAlgorithms HostbasedAuthentication IdentitiesOnly
    IdentityAgent IdentityFile KbdInteractiveAuthentication KbdInteractiveDevices NumberOfPasswordPrompts
    PasswordAuthentication PKCS11Provider PreferredAuthentications PubkeyAcceptedAlgorithms PubkeyAuthentication
    SecurityKeyProvider User
""")
# These lines are passed on to asyncssh, which refuses a value that the installed version cannot follow.
READ_BY_ASYNCSSH = ALGORITHMS | _keywords("""
    AddressFamily BindAddress CASignatureAlgorithms EnableSSHKeysign ForwardAgent GSSAPIAuthentication
    GSSAPIDelegateCredentials GSSAPIKeyExchange HostbasedAcceptedAlgorithms HostbasedAuthentication IdentitiesOnly
    KbdInteractiveAuthentication PasswordAuthentication PKCS11Provider PreferredAuthentications
    PubkeyAcceptedAlgorithms PubkeyAuthentication SetEnv TCPKeepAlive
""")
_ALSO_FOLLOWED = _keywords("""
    CanonicalDomains CanonicalizeFallbackLocal CanonicalizeHostname CanonicalizeMaxDots CanonicalizePermittedCNAMEs
    IgnoreUnknown ProxyUseFdpass SendEnv ServerAliveCountMax Tag
""")
# These are about terminals, forwarding, logging and tuning, or OpenSSH itself no longer acts on them.
_IGNORED = _keywords("""
    AddKeysToAgent AppleMultipath ChannelTimeout CheckHostIP Cipher ClearAllForwardings Compression CompressionLevel
    ConnectionAttempts ControlMaster ControlPersist DSAAuthentication DynamicForward EnableEscapeCommandline EscapeChar
    ExitOnForwardFailure FallBackToRsh FingerprintHash ForkAfterAuthentication ForwardX11 ForwardX11Timeout
    ForwardX11Trusted GatewayPorts GlobalKnownHostsFile2 GSSAPIKexAlgorithms GSSAPIRenewalForcesRekey HashKnownHosts
    HPNBufferSize HPNDisabled IPQoS KerberosAuthentication KerberosTGTPassing LocalCommand LocalForward LogLevel
    LogVerbose NoneEnabled NoneSwitch ObscureKeystrokeTiming PermitLocalCommand PermitRemoteOpen Protocol
    ProtocolKeepAlives RemoteCommand RemoteForward RequestTTY RhostsAuthentication RhostsRSAAuthentication
    RSAAuthentication ServerAliveInterval SessionType SetupTimeOut StdinNull StreamLocalBindMask StreamLocalBindUnlink
    SyslogFacility TcpRcvBuf TcpRcvBufPoll Tunnel TunnelDevice UpdateHostKeys UseBlacklistedKeys UseKeychain
    UsePrivilegedPort UserKnownHostsFile2 UseRoaming UseRsh VersionAddendum VisualHostKey WarnWeakCrypto XAuthLocation
""")
_KNOWN = ROUTE | TRUST | LOGIN | READ_BY_ASYNCSSH | _ALSO_FOLLOWED | _IGNORED

_FAST_CIPHERS_FIRST = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com"  # These are the fastest in Python.
_KEEPALIVE_SECONDS = 15


def translate(config: HostConfig, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[Line]]:
    """The options for `asyncssh.connect`, and the lines that it must read itself. The `given` options win."""
    excused = config.word("ignoreunknown").lower().split(",")
    for line in config.lines:
        if line.keyword not in _KNOWN and not matches(line.keyword, excused):
            raise ConfigError(line, "slurmfun does not support this keyword, and IgnoreUnknown does not list it")

    lines = list(filter(None, map(config.first, sorted(READ_BY_ASYNCSSH))))
    options: dict[str, Any] = {
        "host": config.hostname,
        "port": config.port,
        "username": config.user,
        "host_key_alias": config.word("hostkeyalias").lower() or None,
        "agent_path": _agent(config, "identityagent"),
        "agent_forwarding": _forwarded_agent(config),
        "client_certs": ssh_keys.certificates(config),
        "send_env": _sent_variables(config),
        "keepalive_interval": _KEEPALIVE_SECONDS,
        "keepalive_count_max": config.number("serveralivecountmax", 3) or 3,  # asyncssh does not take 0.
        "encryption_algs": () if config.first("ciphers") else _FAST_CIPHERS_FIRST,
        "compression_algs": None,
    }
    options |= given
    if "known_hosts" not in given:
        options["known_hosts"] = ssh_keys.host_keys(config, options["host_key_alias"])
    if "client_keys" not in given:
        options = ssh_keys.identities(config) | options
        # With this line asyncssh skips a file that holds no private key. `agent_identities` limits the agent's keys.
        lines.insert(0, Line("", 0, "IdentitiesOnly", "yes"))
    return options, lines


def connect_timeout(config: HostConfig) -> int | None:
    units = {"": 1, "s": 1, "m": 60, "h": 3600}
    parts = re.findall(r"(\d+)([smh]?)", config.word("connecttimeout").lower())
    return sum(int(count) * units[unit] for count, unit in parts) or None


def _agent(config: HostConfig, keyword: str) -> str:
    """The path of the agent's socket, or an empty string if there is no agent."""
    line, word = config.first(keyword), config.word(keyword)
    if line is None or word == "SSH_AUTH_SOCK":
        return os.environ.get("SSH_AUTH_SOCK", "")
    if re.fullmatch(r"\$\w+", word):
        return os.environ.get(word[1:], "")
    return "" if word == "none" else config.expand(line, word)


def _forwarded_agent(config: HostConfig) -> bool | str:
    """Whether to forward the agent that we log in with, or the path of another one to forward."""
    if config.word("forwardagent").lower() in ("yes", "true"):
        return True
    return config.enabled("forwardagent") and _agent(config, "forwardagent")


def _sent_variables(config: HostConfig) -> list[str]:
    """The patterns of SendEnv. One that starts with a minus sign takes earlier ones back."""
    patterns: list[str] = []
    for word in (word for line in config.every("sendenv") for word in line.words):
        if word.startswith("-"):
            patterns = [pattern for pattern in patterns if not matches(pattern, [word[1:]])]
        else:
            patterns.append(word)
    return patterns
