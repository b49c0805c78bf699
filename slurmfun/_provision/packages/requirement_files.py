"""Reading a requirements file as pip does.

uv gets the requirements as the user wrote them. It cannot be given the file itself, since it does not join continued
lines, passes over options such as `--pre`, and would read the file only after `map` has returned.
"""

import getopt
import json
import os
import re
import shlex
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from slurmfun._errors import OptionError

_SHORT = {"-r": "requirement", "-c": "constraint", "-i": "index-url", "-f": "find-links"}
_WITH_VALUE = (*_SHORT.values(), "extra-index-url", "no-binary", "only-binary", "trusted-host", "use-feature")
SWITCHES = ("no-index", "pre", "prefer-binary", "require-hashes")
_EDITABLE = re.compile(r"-e\s*|--editable[\s=]+")
_DOWNLOAD_SECONDS = 30


class Line(NamedTuple):
    kind: str  # "requirement", "constraint", or the name of an option without its dashes.
    text: str  # For an option, its value.
    place: str  # Where the user wrote it.


def is_remote(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def without_credentials(text: str) -> str:
    """The query of an address may hold a token. The user of an SSH address is no secret, and is needed."""
    return re.sub(r"(https?://)(?:[^/\s]*@)?([^\s?]*)(?:\?[^\s#]*)?", r"\1\2", text)


def text_of(location: str) -> str:
    try:
        if is_remote(location):
            from urllib.request import urlopen

            with urlopen(location, timeout=_DOWNLOAD_SECONDS) as reply:
                data: bytes = reply.read()
        else:
            data = Path(location).read_bytes()
    except Exception as error:
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise OptionError(f"packages: cannot read {without_credentials(location)}: {reason}") from None
    return data.decode(json.detect_encoding(data), "replace")  # That knows the byte order marks of UTF-8 and UTF-16.


def read(location: str, kind: str = "requirement", reading: tuple[str, ...] = ()) -> Iterator[Line]:
    """The lines of a file, with those of the files that it includes."""
    if location not in reading:
        for number, text in _joined_lines(text_of(location)):
            yield from _parse(Line(kind, text, f"{without_credentials(location)}, line {number}"), (*reading, location))


def read_list(items: list[str]) -> Iterator[Line]:
    for _, text in _joined_lines("\n".join(items)):
        yield from _parse(Line("requirement", text, "packages="), (f"{os.getcwd()}/",))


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
            yield from read(_beside(reading[-1], value), name, reading)
        elif name == "find-links" and os.path.exists(folder := _beside(reading[-1], value)):
            yield Line(name, folder, line.place)
        else:
            yield Line(name, value, line.place)


def _options_in(line: Line) -> list[tuple[str, str]]:
    try:
        options, rest = getopt.getopt(shlex.split(line.text), "r:c:i:f:", [*(f"{n}=" for n in _WITH_VALUE), *SWITCHES])
        if rest:
            raise ValueError(f"{without_credentials(rest[0])} belongs to no option")
    except (getopt.GetoptError, ValueError) as error:
        raise OptionError(f"packages: {error} ({line.place})") from None
    return [(_SHORT.get(name, name[2:]), value) for name, value in options]


def _beside(location: str, other: str) -> str:
    if is_remote(location) or is_remote(other):
        return urllib.parse.urljoin(location, other)
    return os.path.realpath(os.path.join(os.path.dirname(location), os.path.expanduser(other.removeprefix("file://"))))
