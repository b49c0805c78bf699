"""Turning events into ledger entries and back.

The table below is the format. It spells out every stored name, so that renaming something in the code cannot change
what is stored. `upgrades.py` reads the entries of older formats.
"""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from slurmfun._format import events
from slurmfun._format.events import Cause, Copy, Event, Failure, Held, Location, Origin, Record
from slurmfun._format.owners import Owner
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Environment, Function, Modules, Policy, Program, Settings
from slurmfun._format.stage_inputs import Need
from slurmfun._format.status import JobStatus
from slurmfun._options.rules import stored_in


class Value(NamedTuple):
    """How one kind of value becomes JSON, and how it is read back."""

    write: Callable[[Any], Any] = lambda value: value
    read: Callable[[Any], Any] = lambda value: value


def fields(cls: Callable[..., Any], names: str, **special: Value) -> Value:
    """An object that is stored as these names. A name is `stored:attribute` where the two differ.

    A name that an entry lacks gets its default, so an optional one can be added without a new format.
    """
    pairs = [(name.partition(":")[0], name.rpartition(":")[2]) for name in names.split()]
    table = [(stored, attribute, special.get(stored, Value())) for stored, attribute in pairs]
    return Value(
        lambda value: value and {stored: how.write(getattr(value, attribute)) for stored, attribute, how in table},
        lambda data: (
            data and cls(**{attribute: how.read(data[stored]) for stored, attribute, how in table if stored in data})
        ),
    )


def flat(cls: Callable[..., Any], **parts: Value) -> Value:
    """An object whose parts are stored side by side, in one JSON object."""
    return Value(
        lambda value: (
            value and {k: v for name, how in parts.items() for k, v in how.write(getattr(value, name)).items()}
        ),
        lambda data: data and cls(**{name: how.read(data) for name, how in parts.items()}),
    )


def _event(cls: type[Event], names: str, **special: Value) -> tuple[type[Event], Value]:
    return cls, fields(cls, names, **{"calls": _RANGES, "fault": _FAILURE} | special)


def _text(data: bytes) -> str:
    return b64encode(data).decode()


_RANGES = Value(lambda ranges: ranges.edges, Ranges)
_NEED = Value(read=lambda row: row and Need._make(row))
_FAILURE = fields(Failure, "cause message job log_tail because need origin", cause=Value(str, Cause), need=_NEED)
_STATUS = fields(
    JobStatus,
    "state reason nodes raw_id restarts submitted started ended exit_code signal time_limit mem cpus "
    "step_out_of_memory usage accounted forgotten_for gpus preempted",
)
_RECORDS = Value(
    lambda records: [[*each[:5], _text(each.seconds), each.note.decode(), _text(each.peaks)] for each in records],
    lambda rows: [Record(*row[:5], b64decode(row[5]), row[6].encode(), *map(b64decode, row[7:])) for row in rows],  # type: ignore[call-arg]
)
_COPIES = Value(
    lambda copies: [[*each[:2], _text(each.seconds), *each[3:]] for each in copies],
    lambda rows: [Copy(row[0], row[1], b64decode(row[2]), [*map(Location._make, row[3])], row[4]) for row in rows],
)
_OWNERS = Value(read=lambda rows: {id: Owner(tuple(paths), *rest) for id, (paths, *rest) in rows.items()})
_ORIGIN = fields(Origin, "run python_version classes class_files generation")
_PROGRAM = flat(
    Program,
    function=fields(Function, "function:folder classes package python_version named_by_calls digest"),
    modules=fields(Modules, "code:folder sources path shared_disk"),
)
# An option is stored under its own name, which is public and so never changes.
_ENVIRONMENT = fields(Environment, " ".join(["cwd", "inherited", "asked", *stored_in("Environment")]))
_POLICY = fields(Policy, " ".join(stored_in("Policy")))
_SETTINGS = flat(Settings, program=_PROGRAM, environment=_ENVIRONMENT, policy=_POLICY)

_EVENTS: dict[str, tuple[type[Event], Value]] = {
    "Edition": (events.Configured, flat(events.Configured, settings=_SETTINGS)),
    "Added": _event(events.Added, "count settings same_pools", settings=_SETTINGS),
    "Closed": _event(events.Closed, ""),
    "Requested": _event(
        events.Requested,
        "calls edition:settings resources attempt retries continues after reason new_lane:new_pool held inputs lineage "
        "replaces_code miss limits size exceeded",
        miss=Value(read=lambda miss: miss and tuple(miss)),
        held=Value(read=lambda held: held and Held(held)),
    ),
    "Opened": _event(events.Opened, "batch calls slices"),
    "Submitted": _event(
        events.Submitted, "lane:pool batch calls tasks throttle as_array time resources", tasks=_RANGES
    ),
    "Accepted": _event(events.Accepted, "submission array cluster time"),
    "Withdrawn": _event(events.Withdrawn, "submission"),
    "Throttled": _event(events.Throttled, "submission throttle"),
    "Measured": _event(events.Measured, "function code sizes", sizes=Value(_text, b64decode)),
    "Updated": _event(events.Updated, "changes"),
    "Changed": _event(events.Changed, "submission jobs resources updates"),
    "Recalled": _event(events.Recalled, "submission starts", starts=Value(read=lambda rows: list(map(tuple, rows)))),
    "Dismissed": _event(events.Dismissed, "jobs"),
    "Retired": _event(events.Retired, "jobs"),
    "LaneClosed": _event(events.PoolClosed, "lane:pool"),
    "PassedOn": _event(events.PassedOn, "jobs"),
    "Adopted": _event(events.Adopted, "submission script busy"),
    "Ended": _event(events.Ended, "job status fault:failure blamed lost:irreplaceable", status=_STATUS),
    "Confirmed": _event(events.Confirmed, "job journal"),
    "Revived": _event(events.Requeued, "job"),
    "Failed": _event(events.Failed, "batch calls fault:failure"),
    "Recorded": _event(events.Recorded, "job journal records", records=_RECORDS),
    "Lost": _event(events.Lost, "calls fault:failure path"),
    "Reused": _event(events.Reused, "origin copies reports", origin=_ORIGIN, copies=_COPIES),
    "Needs": _event(events.Needs, "needs", needs=Value(read=lambda rows: list(map(Need._make, rows)))),
    "Linked": _event(events.Linked, "runs jobs owners", owners=_OWNERS),
    "ClassesCopied": _event(events.ClassesCopied, "files"),
}
_NAMES = {cls: name for name, (cls, _) in _EVENTS.items()}
_CHECKSUM = b'{"crc": "%08x", '


def encode(number: int, entry: Iterable[Event], driver: str) -> bytes:
    """One entry of the ledger. The driver's name makes it differ from another driver's identical decision."""
    # Each event is encoded by itself, so that other threads can run in between.
    stored = b", ".join([json.dumps(_write_event(event)).encode() for event in entry])
    rest = b'"number": %d, "driver": "%s", "events": [%s]}' % (number, driver.encode(), stored)
    return _CHECKSUM % zlib.crc32(rest) + rest


def decode(number: int, data: bytes) -> list[Event]:
    """The events of one entry. Raises ValueError, KeyError or TypeError if it is damaged."""
    entry = json.loads(data)
    verify(number, data, entry)
    return [read_event(stored) for stored in entry["events"]]


def verify(number: int, data: bytes, entry: dict[str, Any]) -> None:
    if not data.startswith(_CHECKSUM % zlib.crc32(memoryview(data)[len(_CHECKSUM % 0) :])):
        raise ValueError("its checksum is wrong")
    if entry["number"] != number:
        raise ValueError(f"it is a copy of entry {entry['number']}")


def read_event(stored: dict[str, Any]) -> Event:
    event: Event = _EVENTS[stored["event"]][1].read(stored)
    return event


def _write_event(event: Event) -> dict[str, Any]:
    name = _NAMES[type(event)]
    return {"event": name, **_EVENTS[name][1].write(event)}
