"""Finds the lines of OpenSSH's configuration that apply to a host, by the rules of ssh_config(5).

asyncssh can read these files too, but its rules differ from OpenSSH's, and it does not say which lines it left out.
`ssh -G` has the right rules, but it does not say where a line came from, prints a list of paths without their quotes,
and leaves most tokens to be filled in. It also ignores $HOME, and a service's container may have no `ssh` at all.

Reading may run commands and look up names, so it must not happen on the event loop.
"""

from __future__ import annotations

import contextlib
import fnmatch
import getpass
import glob
import hashlib
import os
import re
import socket
import subprocess
from collections.abc import Iterable, Sequence
from typing import NamedTuple

SYSTEM_DIRECTORY = "/etc/ssh"

_MAX_INCLUDE_DEPTH = 16
_OLD_NAMES = {
    "challengeresponseauthentication": "kbdinteractiveauthentication",
    "hostbasedkeytypes": "hostbasedacceptedalgorithms",
    "keepalive": "tcpkeepalive",
    "pubkeyacceptedkeytypes": "pubkeyacceptedalgorithms",
    "rsaminsize": "requiredrsasize",
}
_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""


class ConfigError(Exception):
    """A line that slurmfun cannot follow."""

    def __init__(self, line: Line, reason: str) -> None:
        super().__init__(f"{line}: {reason}")


class Line(NamedTuple):
    path: str
    number: int
    name: str  # The keyword as it was written.
    value: str
    undecided_match: Line | None = None  # A Match line above this one, if we cannot tell whether it holds.

    def __str__(self) -> str:
        return f"{self.name} in {self.path}, line {self.number}"  # The value is left out, as it may be a secret.

    @property
    def keyword(self) -> str:
        return _OLD_NAMES.get(self.name.lower(), self.name.lower())

    @property
    def words(self) -> list[str]:
        """The arguments, without their quotes and without a comment at the end."""
        found = re.findall(rf"#.*|(?:{_QUOTED}|\\.|\S)+", self.value)
        words = [re.sub(rf"""{_QUOTED}|\\[\\"' ]|["']""", self._unquote, word) for word in found if word[0] != "#"]
        if not words:
            raise ConfigError(self, "it has no value")
        return words

    def _unquote(self, match: re.Match[str]) -> str:
        text = match[0]
        if len(text) == 1:
            raise ConfigError(self, "a quote is not closed")
        return text[1] if text[0] == "\\" else re.sub(r"""\\([\\"'])""", r"\1", text[1:-1])


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether one of the patterns matches, and none of those that start with `!` does."""
    hits = [each for each in patterns if fnmatch.fnmatchcase(name, each.removeprefix("!").replace("[", "[[]"))]
    return bool(hits) and not any(each.startswith("!") for each in hits)


class HostConfig:
    """The configuration of one host. `files` is like `ssh -F`, and None means the user's and the system's files."""

    def __init__(self, alias: str, files: Sequence[str] | None, user: str | None, port: int | None) -> None:
        self.alias, self._user, self._port = alias, user, port
        self.lines: list[Line] = []
        self._final_name = ""  # This is set after the first pass over the files.
        self._wants_final_pass = False
        self._read_all(files)
        self._final_name = self._canonical_name()
        if self._wants_final_pass or self.enabled("canonicalizehostname"):
            self._read_all(files)

    def first(self, *keywords: str) -> Line | None:
        """The line that counts, as for most keywords the first one wins."""
        return next((_decided(line) for line in self.lines if line.keyword in keywords), None)

    def every(self, keyword: str) -> list[Line]:
        return [_decided(line) for line in self.lines if line.keyword == keyword]

    def word(self, keyword: str, default: str = "") -> str:
        line = self.first(keyword)
        return line.words[0] if line else default

    def enabled(self, keyword: str, default: str = "no") -> bool:
        return self.word(keyword, default).lower() not in ("no", "false", "none")

    def number(self, keyword: str, default: int) -> int:
        line = self.first(keyword)
        if line and not line.words[0].isdecimal():
            raise ConfigError(line, "it must be a number")
        return int(line.words[0]) if line else default

    @property
    def hostname(self) -> str:
        return self._final_name or self.word("hostname", "%h").replace("%h", self.alias).replace("%%", "%")

    @property
    def user(self) -> str:
        return self._user or self.word("user") or getpass.getuser()

    @property
    def port(self) -> int:
        return self._port or self.number("port", 22)

    @property
    def proxy(self) -> Line | None:
        """ProxyJump or ProxyCommand, whichever comes first."""
        line = self.first("proxyjump", "proxycommand")
        return line if line and line.value.lower().split()[:1] != ["none"] else None

    def expand(self, line: Line, text: str, *, for_shell: bool = False, **more_tokens: str) -> str:
        """Fill in tokens such as %h. Unless a shell is going to do it, also fill in ${NAME} and a leading `~`."""

        def fill(match: re.Match[str]) -> str:
            token, variable = match.groups()
            if variable and for_shell:
                return match[0]
            value = os.environ.get(variable) if variable else more_tokens.get(token) or self._token(token)
            if value is None:
                raise ConfigError(line, f"slurmfun has no value for {match[0]}")
            if for_shell and token in "hknr" and re.search(r"""^-|['"`$;&<>|(){}\n]""", value):
                raise ConfigError(line, f"{value!r} is not safe to put in a command")
            return value

        return re.sub(r"%(.)|\$\{(\w+)\}", fill, text if for_shell else os.path.expanduser(text))

    def shell_command(self, line: Line, text: str) -> list[str]:
        return [os.environ.get("SHELL") or "/bin/sh", "-c", self.expand(line, text, for_shell=True)]

    def _token(self, token: str) -> str | None:
        here = socket.gethostname()
        return {
            "%": "%",
            "C": hashlib.sha1(f"{here}{self.hostname}{self.port}{self.user}".encode()).hexdigest(),
            "d": os.path.expanduser("~"),
            "h": self.hostname,
            "i": str(os.getuid()),
            "k": self.word("hostkeyalias", self.alias),
            "L": here.partition(".")[0],
            "l": here,
            "n": self.alias,
            "p": str(self.port),
            "r": self.user,
            "u": getpass.getuser(),
        }.get(token)

    def _read_all(self, files: Sequence[str] | None) -> None:
        home = os.path.expanduser("~/.ssh")
        for path in files or ():
            self._read(path, home)
        if files is None:
            for directory, name in ((home, "config"), (SYSTEM_DIRECTORY, "ssh_config")):
                if os.access(path := os.path.join(directory, name), os.R_OK):
                    self._read(path, directory)

    def _read(self, path: str, directory: str, depth: int = 0, outer_match: Line | None = None) -> None:
        """Add the lines of one file that apply. An Include with a relative path starts from `directory`."""
        with open(path, errors="surrogateescape") as file:
            texts = list(file)
        applies, undecided_match = True, outer_match
        for number, text in enumerate(texts, 1):
            if not (parts := re.match(r"\s*([^\s=#]+)\s*=?(.*)", text)):
                continue
            line = Line(path, number, parts[1], parts[2].strip(), undecided_match)
            if line.keyword == "host":
                applies, undecided_match = matches(self._final_name or self.alias, line.words), outer_match
            elif line.keyword == "match":
                holds = self._match(line)
                applies, undecided_match = holds is not False, line if holds is None else outer_match
            elif applies and line.keyword == "include":
                if depth == _MAX_INCLUDE_DEPTH:
                    raise ConfigError(line, "the files include each other without end")
                for word in line.words:
                    pattern = os.path.join(glob.escape(directory), self.expand(line, word))
                    for included in filter(os.path.isfile, sorted(glob.glob(pattern))):
                        self._read(included, directory, depth + 1, undecided_match)
            elif applies and line not in self.lines:
                self.lines.append(line)

    def _match(self, line: Line) -> bool | None:
        """Whether all the conditions of a Match line hold, or None if we cannot tell."""
        words, result = line.words, list[bool | None]()
        while words:
            name, _, argument = words.pop(0).partition("=")
            negated, name = name.startswith("!"), name.removeprefix("!").lower()
            self._wants_final_pass |= name == "final"
            if not argument and name not in ("all", "canonical", "final"):
                if not words:
                    raise ConfigError(line, f"{name} needs an argument")
                argument = words.pop(0)
            if False not in result:  # No command is run once the answer is known.
                holds = self._condition(line, name, argument)
                result.append(None if holds is None else holds != negated)
        return False if False in result else None if None in result else True

    def _condition(self, line: Line, name: str, argument: str) -> bool | None:
        match name:
            case "all":
                return True
            case "canonical" | "final":
                return bool(self._final_name)
            case "exec":
                command = self.shell_command(line, argument)
                return subprocess.call(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) == 0
            case "host" | "originalhost":
                return matches((self.hostname if name == "host" else self.alias).lower(), argument.lower().split(","))
            case "user" | "localuser":
                return matches(self.user if name == "user" else getpass.getuser(), argument.split(","))
            case "tagged":
                return matches(self.word("tag"), argument.split(","))
        return None

    def _canonical_name(self) -> str:
        """The host's name, completed with one of CanonicalDomains if CanonicalizeHostname asks for that."""
        host = self.hostname
        if ":" in host or re.fullmatch(r"[\d.]+", host):  # It is an address.
            return host
        host, mode = host.lower(), self.word("canonicalizehostname").lower()
        if not self.enabled("canonicalizehostname") or (mode != "always" and self.proxy):
            return host
        if host.endswith("."):
            return self._look_up(host) or host
        if host.count(".") <= self.number("canonicalizemaxdots", 1):
            domains = self.first("canonicaldomains")
            for domain in domains.words if domains else ():
                if domain != "none" and (found := self._look_up(f"{host}.{domain.rstrip('.')}.")):
                    return found
            if not self.enabled("canonicalizefallbacklocal", "yes"):
                # The network may only be down, so this is the kind of error that is retried.
                raise OSError(f"{host} is in none of CanonicalDomains ({self.first('canonicalizefallbacklocal')})")
        return (self.first("canonicalizepermittedcnames") and self._look_up(host)) or host

    def _look_up(self, name: str) -> str | None:
        """None if there is no such name. Otherwise the name, or its CNAME if CanonicalizePermittedCNAMEs allows it."""
        with contextlib.suppress(socket.gaierror):
            target = socket.getaddrinfo(name, None, flags=socket.AI_CANONNAME)[0][3].rstrip(".").lower()
            name, rules = name.rstrip("."), self.first("canonicalizepermittedcnames")
            for rule in rules.words if rules else ():
                sources, _, targets = rule.lower().partition(":")
                if target and matches(name, sources.split(",")) and matches(target, targets.split(",")):
                    return target
            return name
        return None


def _decided(line: Line) -> Line:
    """A Match that we cannot decide is an error only once a line under it is needed."""
    if line.undecided_match:
        raise ConfigError(line.undecided_match, "slurmfun cannot test this condition")
    return line
