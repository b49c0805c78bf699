"""Reading what earlier releases have stored, as if it were of the current format.

Format 3 only adds to format 2, so all that is here is for format 1, apart from what old workers cannot do.

Nothing is rewritten, and nothing more is written in an old format. So the ledger of a run that began in format 1 has
old entries and then new ones, while its manifest goes on saying 1. Its jobs may still run the slurmfun that began it.
"""

import json
from typing import Any

from slurmfun._errors import OptionError, SerializationError
from slurmfun._format import codec, events
from slurmfun._format.layout import Manifest

_LATER_KEYS = {"executor": False, "function": "", "parameters": [], "inputs": [], "cache": None, "columns": {}}


def read_manifest(data: bytes) -> Manifest:
    manifest: Manifest = _LATER_KEYS | json.loads(data)
    return manifest


def read_entry(manifest: Manifest, number: int, data: bytes) -> list[events.Event]:
    """The events of one entry of the ledger. Raises ValueError, KeyError or TypeError if it is damaged."""
    if manifest["format"] > 1:
        return codec.decode(number, data)
    entry = json.loads(data)
    if "crc" in entry:  # The first release wrote no checksums.
        codec.verify(number, data, entry)
    upgraded = [_read_event(stored) for stored in entry["events"]]
    if number == 0:  # Such a run has all of its calls from the start, and its manifest counts them.
        upgraded[1:1] = [events.Added(manifest["calls"]), events.Closed()]
    return upgraded


def _read_event(stored: dict[str, Any]) -> events.Event:
    """An old submission counts its tasks and does not list them. Its driver put no records in the ledger."""
    if stored["event"] != "Submitted" or not isinstance(stored["tasks"], int):
        return codec.read_event(stored)
    submitted = codec.read_event(stored | {"tasks": [0, stored["tasks"]]})
    assert isinstance(submitted, events.Submitted)
    submitted.is_recorded = False
    return submitted


def may_have_old_workers(manifest: Manifest) -> bool:
    """Whether the run's jobs may be of a release that reads no archives, and makes no folder for its journal."""
    return manifest["format"] == 1


def refuse_newer_options(manifest: Manifest) -> None:
    """This is for a resubmission that asks for what the workers of the first release cannot do."""
    if may_have_old_workers(manifest):
        raise OptionError(
            f"run {manifest['id']} was made by an earlier release, so it cannot have inputs, packages=, unattended= "
            "or mirror="
        )


def refuse_slots(manifest: Manifest) -> None:
    """This is for a resubmission that asks for what only the workers of format 3 can do."""
    if manifest["format"] < 3:
        raise OptionError(
            f"run {manifest['id']} was made by an earlier release, so it cannot have slots= or time_per_call=, or run "
            "in an allocation. Start a new run for its failed calls."
        )


def refuse_changes(manifest: Manifest) -> None:
    """The jobs of earlier releases cannot be recalled, and their follow-up jobs could not read of a change."""
    if manifest["format"] < 3:
        raise OptionError(
            f'run {manifest["id"]} was made by an earlier release, so it cannot be updated, or have "auto" sizes. '
            "Cancel it, and then resubmit it with the amounts that you want."
        )


def is_old_function(manifest: Manifest, path: str) -> bool:
    """Whether this file of a function is of format 1. One from a later resubmission starts with a dict."""
    if manifest["format"] > 1:
        return False
    import pickletools

    with open(path, "rb") as file:
        if b"slurmfun._api.parcels" in file.read(1 << 16):
            raise SerializationError(
                f"run {manifest['id']} was made by the executor of an earlier release, "
                "and only a job can load its calls"
            )
        file.seek(0)
        operations = (operation.name for operation, _, _ in pickletools.genops(file))
        return next(name for name in operations if name not in ("PROTO", "FRAME")) != "EMPTY_DICT"
