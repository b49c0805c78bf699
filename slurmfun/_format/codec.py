"""Turning events into ledger entries and back, for each version of the format.

The tables below are the format. They spell out every stored name, so that renaming something in the code cannot
change what is stored. A run keeps the format that it was created in, because a driver of an earlier release may
still be following it.
"""

import base64
import json
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from slurmfun._format import events
from slurmfun._format.events import Cause, Copy, Event, Failure, Held, Origin, Record
from slurmfun._format.layout import FORMAT, Manifest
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

    A name that an entry lacks gets its default, so an optional one can be added to the newest format.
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


def _settings(function: str, environment: str, policy: str) -> Value:
    modules = fields(Modules, "code:folder sources path shared_disk")
    return flat(
        Settings,
        program=flat(Program, function=fields(Function, function), modules=modules),
        environment=fields(Environment, environment),
        policy=fields(Policy, policy),
    )


def _event(cls: type[Event], names: str, **special: Value) -> tuple[type[Event], Value]:
    return cls, fields(cls, names, **{"calls": _RANGES, "fault": _FAILURE} | special)


_RANGES = Value(lambda ranges: ranges.edges, Ranges)
_COUNT = Value(len, lambda count: Ranges([0, count]))
_FAILURE = fields(Failure, "cause message job log_tail because", cause=Value(str, Cause))
_NEED = Value(read=lambda row: row and Need._make(row))
_FAILURE_2 = fields(Failure, "cause message job log_tail because need", cause=Value(str, Cause), need=_NEED)
_STATUS = (
    "state reason nodes raw_id restarts submitted started ended exit_code signal time_limit mem cpus "
    "step_out_of_memory usage accounted forgotten_for"
)
_RECORDS = Value(
    lambda records: [[*each[:5], base64.b64encode(each.seconds).decode(), each.note.decode()] for each in records],
    lambda rows: [Record._make([*row[:5], base64.b64decode(row[5]), row[6].encode()]) for row in rows],
)
_COPIES = Value(
    lambda copies: [[*each[:2], base64.b64encode(each.seconds).decode(), *each[3:]] for each in copies],
    lambda rows: [Copy._make([*row[:2], base64.b64decode(row[2]), *row[3:]]) for row in rows],
)
_ORIGIN = fields(Origin, "run python_version classes class_files generation")
_FUNCTION = "function:folder classes package python_version"
_ENVIRONMENT = "python cwd setup env ship"
_POLICY = "workers chunksize max_running stop_on_error retries launch checkpoint max_continues fs_timeout poll_interval"
_SETTINGS_1 = _settings(_FUNCTION, _ENVIRONMENT, _POLICY)  # The release that wrote format 1 refuses any other name.
# An option is stored under its own name, which is public and so never changes.
_SETTINGS_2 = _settings(
    f"{_FUNCTION} named_by_calls", " ".join(["cwd", *stored_in("Environment")]), " ".join(stored_in("Policy"))
)
_REQUESTED = "calls edition:settings resources attempt retries continues after reason new_lane:new_pool"
_SUBMITTED = "lane:pool batch calls tasks throttle as_array time"
_ENDED = "job status fault:failure blamed lost:irreplaceable"

_FORMAT_1: dict[str, tuple[type[Event], Value]] = {
    "Edition": (events.Configured, flat(events.Configured, settings=_SETTINGS_1)),
    "Requested": _event(events.Requested, _REQUESTED),
    "Opened": _event(events.Opened, "batch calls slices"),
    "Submitted": _event(events.Submitted, _SUBMITTED, tasks=_COUNT),
    "Accepted": _event(events.Accepted, "submission array cluster"),
    "Withdrawn": _event(events.Withdrawn, "submission"),
    "Throttled": _event(events.Throttled, "submission throttle"),
    "Dismissed": _event(events.Dismissed, "jobs"),
    "Ended": _event(events.Ended, _ENDED, status=fields(JobStatus, _STATUS)),
    "Revived": _event(events.Requeued, "job"),
    "Failed": _event(events.Failed, "batch calls fault:failure"),
}
_FORMAT_2 = _FORMAT_1 | {
    "Edition": (events.Configured, flat(events.Configured, settings=_SETTINGS_2)),
    "Submitted": _event(events.Submitted, _SUBMITTED, tasks=_RANGES),
    "Requested": _event(
        events.Requested,
        f"{_REQUESTED} held inputs is_automatic lineage",
        held=Value(read=lambda held: held and Held(held)),
    ),
    "Failed": _event(events.Failed, "batch calls fault:failure", fault=_FAILURE_2),
    "Needs": _event(events.Needs, "needs", needs=Value(read=lambda rows: list(map(Need._make, rows)))),
    "Linked": _event(events.Linked, "runs jobs"),
    "ClassesCopied": _event(events.ClassesCopied, "files"),
    "Reused": _event(events.Reused, "origin copies reports", origin=_ORIGIN, copies=_COPIES),
    "Added": _event(events.Added, "count settings same_pools", settings=_SETTINGS_2),
    "Ended": _event(events.Ended, _ENDED, status=fields(JobStatus, f"{_STATUS} gpus preempted")),
    "Confirmed": _event(events.Confirmed, "job journal"),
    "Closed": _event(events.Closed, ""),
    "Retired": _event(events.Retired, "jobs"),
    "LaneClosed": _event(events.PoolClosed, "lane:pool"),
    "PassedOn": _event(events.PassedOn, "jobs"),
    "Adopted": _event(events.Adopted, "submission script busy"),
    "Recorded": _event(events.Recorded, "job journal records", records=_RECORDS),
    "Lost": _event(events.Lost, "calls fault:failure"),
}
_FORMATS = {1: _FORMAT_1, 2: _FORMAT_2}
_CHECKSUM = b'{"crc": "%08x", '


def encode(manifest: Manifest, number: int, entry: Iterable[Event], driver: str) -> bytes:
    """The driver's name makes its entry differ from another driver's identical decision.

    Format 1 has no place for where results lie, so those events are left out, and its journals are always read.
    """
    table = {cls: (name, how) for name, (cls, how) in _FORMATS[manifest["format"]].items()}
    known = [(*table[type(event)], event) for event in entry if type(event) in table or manifest["format"] == FORMAT]
    # Each event is encoded by itself, so that other threads can run in between.
    stored = b", ".join([json.dumps({"event": name, **how.write(event)}).encode() for name, how, event in known])
    rest = b'"number": %d, "driver": "%s", "events": [%s]}' % (number, driver.encode(), stored)
    return _CHECKSUM % zlib.crc32(rest) + rest


def decode(manifest: Manifest, number: int, data: bytes) -> list[Event]:
    """Raises ValueError, KeyError or TypeError if the entry is damaged."""
    entry, table = json.loads(data), _FORMATS[manifest["format"]]
    decoded: list[Event] = [table[stored["event"]][1].read(stored) for stored in entry["events"]]
    if manifest["format"] == 1:
        # Such a run has all of its calls from the start, and its manifest counts them.
        return (
            [*decoded[:1], events.Added(manifest["calls"]), events.Closed(), *decoded[1:]] if number == 0 else decoded
        )
    if not data.startswith(_CHECKSUM % zlib.crc32(memoryview(data)[len(_CHECKSUM % 0) :])):
        raise ValueError("its checksum is wrong")
    if entry["number"] != number:
        raise ValueError(f"it is a copy of entry {entry['number']}")
    return decoded
