"""The record of a call's dependencies: a list of entries, each with a kind, a name and a state.

It follows the result's pickle in the same record of the journal, where unpickling ignores it. So a result is never
stored or copied without it. Entries that many calls have in common lie in a file that is named after its content, and
a `SHARED` entry stands for all of them.
"""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple

FOLDER = "/dependencies"
MOST_FILES = 50_000

# The kinds of entry. These words are stored. A path that is not absolute starts from the job's directory.
FILE = "file"  # What was at a path, which may have been nothing.
LISTING = "listing"  # The names in a folder.
PATTERN = "pattern"  # The paths that a pattern such as "data/*.csv" matched.
PROGRAM = "program"  # Where a command was found on the PATH.
LINK = "link"  # Where a symbolic link led.
OWN = "own"  # A file in the call's own folder, by the rest of its path.
INPUT = "input"  # A file in the folder of an earlier stage's call.
SHIPPED = "shipped"  # The run's copy of one of the user's data files.
MODULE = "module"  # The run's copy of one of the user's modules.
ORIGIN = "origin"  # Where such a module was copied from, if it looks at its own path.
PLACE = "place"  # Where a `File` was, if the call may have found other paths from it.
IMPORT = "import"  # What a top-level name is imported from. The folders that are searched follow the name.
VARIABLE = "variable"
VARIABLE_NAMES = "variable names"  # Which variables there were.
DIRECTORY = "directory"  # The directory that the job started in.
INDEX = "index"  # The call's place in its run.
SHARED = "shared"
UNFIT = "unfit"  # The result must not be reused. The name says why.
PATHS = (FILE, INPUT, LISTING, PATTERN, LINK)

# The states of a call's own files that need only be there.
ANY_FILE, ANY_LINK = "any file", "any link"

END_BYTES = 5
_END = struct.Struct("<Ic")  # The size of the entries, and a mark that no pickle ends with.
_MARK = b"D"


class Entry(NamedTuple):
    kind: str
    name: str
    state: str = ""


def encode(entries: Iterable[Entry]) -> bytes:
    """The bytes to put after a result's pickle."""
    data = _as_json(entries)
    return data + _END.pack(len(data), _MARK)


def size_in(end: bytes | memoryview) -> int:
    """How many bytes the record takes in a payload that ends so. It is 0 if the payload has none."""
    if len(end) < END_BYTES or end[-1] != _MARK[0]:
        return 0
    return int(_END.unpack(end[-END_BYTES:])[0]) + END_BYTES


def records_in(payloads: Iterable[bytes | memoryview]) -> list[bytes]:
    """The record at the end of each. Most are the same as the one before, which is quicker to see."""
    found, record = [], b""
    for payload in payloads:
        if not record or payload[-len(record) :] != record:
            record = bytes(payload[len(payload) - size_in(payload) :])
        found.append(record)
    return found


def decode(record: bytes) -> list[Entry]:
    """Raises ValueError or TypeError if it is damaged."""
    return [Entry(*each) for each in json.loads(record[:-END_BYTES])]


def encode_shared(entries: Iterable[Entry]) -> tuple[str, bytes]:
    """The name and the content of the file for these entries."""
    data = zlib.compress(_as_json(sorted(entries)))
    return _name_of(data), data


def decode_shared(name: str, data: bytes | None) -> list[Entry]:
    if data is None or _name_of(data) != name:
        raise ValueError(f"{name} is missing or damaged")
    return [Entry(*each) for each in json.loads(zlib.decompress(data))]


def _name_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _as_json(entries: Iterable[Entry]) -> bytes:
    return json.dumps(list(entries), separators=(",", ":")).encode()
