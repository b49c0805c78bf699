"""Reading a requirements file as pip does.

uv gets the requirements as the user wrote them. It cannot be given the file itself, since it does not join continued
lines, passes over options such as `--pre`, and would read the file only after `map` has returned.
"""

import base64
import getopt
import json
import os
import re
import shlex
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from slurmfun._errors import OptionError

# The places of lines that are in no file.
IN_THE_LIST, IMPORTED, GUESSED = NOT_IN_A_FILE = "packages=", '"auto"', '"auto", since it may be needed'

_SHORT = {"-r": "requirement", "-c": "constraint", "-i": "index-url", "-f": "find-links"}
_WITH_VALUE = (*_SHORT.values(), "extra-index-url", "no-binary", "only-binary", "trusted-host", "use-feature")
SWITCHES = ("no-index", "pre", "prefer-binary", "require-hashes")
_EDITABLE = re.compile(r"-e\s*|--editable[\s=]+")
_DOWNLOAD_SECONDS = 30


class Line(NamedTuple):
    kind: str  # "requirement", "constraint", or the name of an option without its dashes.
    text: str  # For an option, its value.
    place: str  # Where the user wrote it.

    @property
    def address(self) -> str:
        """The path or the address that a requirement names in place of an index, if it does."""
        text = re.sub(r"^[\w.-]+\s*(\[.*?\])?\s*@\s*(?=\w[\w+]*:|[./~])", "", self.text)
        address = re.split(r"\s+--|\s*;|\[[\w\s,.-]*\]|[#?]", text)[0].strip()
        return urllib.parse.unquote(address) if re.search(r"^\.|/|\.(whl|zip|tar\.gz)$", address) else ""

    @property
    def name(self) -> str:
        """That of the package that a requirement asks for. If it gives only an address, it is that of the file."""
        named = re.match(r"[\w.-]+(?=\s*(\[.*?\])?\s*@)" if self.address else r"[\w.-]+", self.text)
        return normal_name(named[0] if named else self.address.rstrip("/").rpartition("/")[2])


def normal_name(name: str) -> str:
    return str(canonicalize_name(name))


def is_remote(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def without_credentials(text: str) -> str:
    """The query of an address may hold a token. The user of an SSH address is no secret, and is needed."""
    return re.sub(r"(https?://)(?:[^/\s]*@)?([^\s?]*)(?:\?[^\s#]*)?", r"\1\2", text)


def shown(text: str) -> str:
    """Text for a message. Any part of an address may be a token, so only its host and its file are kept."""

    def cut(address: re.Match[str]) -> str:
        file = re.search(r"/[^/?#]+\.(whl|zip|gz|git|txt)\b", address[3])
        return f"{address[1]}{address[2]}{'/...' if address[3].strip('/') else ''}{file[0] if file else ''}"

    return re.sub(r"(https?://)(?:\S*:\S*@|[^/\s]*@)?([\w.-]*(?::\d+)?)([^\s`]*)", cut, text)


def text_of(location: str, asked_in: str = "") -> str:
    try:
        data = _download(location) if is_remote(location) else Path(location).read_bytes()
    except Exception as error:
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise OptionError(f"packages: cannot read {shown(location)}: {reason}{asked_in}") from None
    return data.decode(json.detect_encoding(data), "replace")  # That knows the byte order marks of UTF-8 and UTF-16.


def _download(address: str) -> bytes:
    from urllib.request import Request, urlopen

    parts = urllib.parse.urlsplit(address)
    login, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl())
    if login:
        secret = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {secret}")
    with urlopen(request, timeout=_DOWNLOAD_SECONDS) as reply:
        return bytes(reply.read())


def read(location: str, kind: str = "requirement", reading: tuple[str, ...] = (), place: str = "") -> Iterator[Line]:
    """The lines of a file, with those of the files that it includes. `place` is that of the line that includes it."""
    if location not in reading:
        for number, text in _joined_lines(text_of(location, place and f" ({place})")):
            yield from _parse(Line(kind, text, f"{shown(location)}, line {number}"), (*reading, location))


def read_list(items: list[str]) -> Iterator[Line]:
    for _, text in _joined_lines("\n".join(items)):
        yield from _parse(Line("requirement", text, IN_THE_LIST), (f"{os.getcwd()}/",))


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each comes with the number at which it starts, without its comment, and with its variables filled in."""
    first, joined = 0, ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        first, line = first or number, line.rstrip()
        if line.lstrip().startswith("#"):
            line = ""
        joined += line.removesuffix("\\")
        if not line.endswith("\\"):
            if whole := re.sub(r"(^|\s)#.*", "", joined).strip():
                yield first, re.sub(r"\$\{([A-Z0-9_]+)\}", lambda found: os.environ.get(found[1]) or found[0], whole)
            first, joined = 0, ""


def _parse(line: Line, reading: tuple[str, ...]) -> Iterator[Line]:
    if editable := _EDITABLE.match(line.text):  # Nothing is installed as editable, so this says only that it is a path.
        place = line.text[editable.end() :].strip("\"'")
        line = line._replace(text=place if re.search(r"[/@]|^\.", place) else f"./{place}")
    if not line.text.startswith("-"):
        yield line._replace(text=os.path.expanduser(line.text))
        return
    for name, value in _options_in(line):
        if name in ("requirement", "constraint"):
            yield from read(_beside(reading[-1], value), name, reading, line.place)
        elif name == "find-links" and os.path.exists(folder := _beside(reading[-1], value)):
            yield Line(name, folder, line.place)
        else:
            yield Line(name, value, line.place)


def _options_in(line: Line) -> list[tuple[str, str]]:
    try:
        options, rest = getopt.getopt(shlex.split(line.text), "r:c:i:f:", [*(f"{n}=" for n in _WITH_VALUE), *SWITCHES])
        if rest:
            raise ValueError("a word belongs to no option, perhaps as a path or a password with a space has no quotes")
    except (getopt.GetoptError, ValueError) as error:
        raise OptionError(f"packages: {error} ({line.place})") from None
    return [(_SHORT.get(name, name[2:]), value) for name, value in options]


def _beside(location: str, other: str) -> str:
    if is_remote(location) or is_remote(other):
        return urllib.parse.urljoin(location, other)
    return os.path.realpath(os.path.join(os.path.dirname(location), os.path.expanduser(other.removeprefix("file://"))))
