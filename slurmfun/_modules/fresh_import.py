"""Comparing a module with what a fresh import of it gives, in another process.

That is slow, and is needed only in two cases. One is a module that the script may have changed before it imported
slurmfun. The other is the question whether a module's random generator starts from the same seed in every job.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile

from slurmfun._modules import history, places, statements
from slurmfun._modules.history import ModuleRecord
from slurmfun._modules.places import Place

_PROGRAM = (
    "import sys; sys.path[:], sys.argv[:], names, output = __import__('json').loads(sys.argv[1]);"
    "from slurmfun._modules import fresh_import; fresh_import.describe_to(output, names)"
)

Description = dict[str, str]  # For the path of each entry, what it holds.


def remove_doubt(records: list[ModuleRecord]) -> None:
    """Count as changed what the script assigns to, and what differs from a fresh import.

    What differs between two fresh imports as well is the module's own doing.
    """
    names = tuple(record.module.__name__ for record in records)
    fresh = _describe_elsewhere(names, 0)
    assigned = set(statements.read().assignments)
    for record in records:
        record.is_doubtful, record.is_exact = False, True
        for place in list(record.open):
            changed = {_name_of(key) for key in place.entries if places.label_of((*place.path, key)) in assigned}
            if (own := _describe(place)) != (first := fresh.get(_name_of(place.path), own)):
                second = _describe_elsewhere(names, 1).get(_name_of(place.path), {})
                changed |= {name for name, _ in own.items() ^ first.items() if first.get(name) == second.get(name)}
            if changed:
                _count_as_changed(record, place, changed)


def _count_as_changed(record: ModuleRecord, place: Place, changed: set[str]) -> None:
    keys = {_name_of(key): key for key in place.entries}
    for name in changed - keys.keys():  # The script has removed these.
        with contextlib.suppress(ValueError):
            keys[name] = tuple(json.loads(name))
    unknown = {keys[name] for name in changed & keys.keys()}
    for key in unknown.copy():
        if (inner := history.by_id.get(id(place.entries.get(key)))) and inner.checksum is not None:
            inner.checksum = -1  # A sealed place counts as changed wherever it is held.
            unknown.remove(key)
    if not isinstance(place.obj, dict) and any(kind == places.ITEM for kind, _ in unknown):
        unknown |= {key for key in place.entries if key[0] == places.ITEM}  # They may have moved.
    place.entries |= dict.fromkeys(unknown, places.UNKNOWN)
    depth = len(place.path)
    record.drop(lambda each: each.path[:depth] == place.path and not unknown.isdisjoint(each.path[depth : depth + 1]))


def is_same_in_every_process(place: Place) -> bool:
    """Whether a sealed place has the same content after each import."""
    fresh = _describe_elsewhere((place.path[0],), 0).get(_name_of(place.path[:-1]), {})
    return fresh.get(_name_of(place.path[-1])) == str(place.checksum)


@functools.cache
def _describe_elsewhere(names: tuple[str, ...], attempt: int) -> dict[str, Description]:
    """By the path of each place. It has none of a module that cannot be imported there."""
    with tempfile.NamedTemporaryFile() as output:
        path = [*sys.path, os.path.dirname(sys.modules["slurmfun"].__path__[0])]
        command = [sys.executable, "-c", _PROGRAM, json.dumps([path, sys.argv, names, output.name])]
        subprocess.run(command, input=b"", capture_output=True, env=os.environ | {"PYTHONHASHSEED": "0"})
        return json.loads(output.read() or "{}")  # type: ignore[no-any-return]


def describe_to(output: str, names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(Exception):
            __import__(name)
    found = {_name_of(place.path): _describe(place) for record in history.records.values() for place in record.open}
    with open(output, "w") as file:
        json.dump(found, file)
    os._exit(0)  # A module may have started a thread.


def _describe(place: Place) -> Description:
    entries = place.entries.items()
    if isinstance(place.obj, set):  # Its order differs between processes.
        return {_name_of((places.ITEM, 0)): str(sorted(_content_of(value) for _, value in entries))}
    return {_name_of(key): _content_of(value) for key, value in entries}


def _content_of(value: object) -> str:
    place = history.by_id.get(id(value))
    if place and place.checksum is None and not callable(value):
        return type(value).__name__  # It is a resource, or has a description of its own.
    return str(place.checksum if place and place.checksum is not None else places.checksum_of(value))


def _name_of(key_or_path: tuple[object, ...]) -> str:
    return json.dumps(key_or_path, default=places.checksum_of)
