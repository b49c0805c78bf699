"""Telling whether a stored run is that of a given map, which `if_exists="attach"` must know before it takes the run."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

from slurmfun._errors import SerializationError
from slurmfun._fingerprints import Fingerprinter
from slurmfun._format.layout import Manifest
from slurmfun._log import plural
from slurmfun._program.inputs import Handle, target_of
from slurmfun._program.local_files import File
from slurmfun._program.sending import Sender
from slurmfun._workspace.stages.links import Links, ref_of

Row = tuple[Any, ...]


class MapDigests:
    """The digests of a named map's arguments and function. What cannot be fingerprinted has none."""

    def __init__(self, *, inputs_may_change: bool) -> None:
        self._fingerprinter = Fingerprinter(counts_code=True, inputs_may_change=inputs_may_change, name_input=_origin)
        self._knows_arguments = True

    def add_each(self, rows: Iterable[Row], links: Links) -> Iterator[Row]:
        for row in rows:
            yield row
            try:
                if self._knows_arguments:
                    self._fingerprinter.add_call(links.for_fingerprint(row))
            except SerializationError:
                self._knows_arguments = False

    def add_numbers(self, pickles: bytes | bytearray, links: Links) -> None:
        """Plain numbers are known by their pickles. Some may stand for the calls of earlier stages."""
        earlier = {position: _origin(links.handles[name]) for position, name in links.columns.items()}
        self._fingerprinter.add_call((bytes(pickles), earlier))

    def digests(self, sender: Sender) -> dict[str, str]:
        found = {}
        if self._knows_arguments:
            found["arguments"] = hashlib.sha256(self._fingerprinter.calls).hexdigest()[:32]
        with contextlib.suppress(SerializationError):
            found["function"] = self._fingerprinter.digest_of_function(sender.function, sender.initializer)
        return found


def _origin(handle: Handle | File) -> object:
    """An earlier stage counts by what it computes, since its id is not settled while it may itself attach."""
    if isinstance(handle, File):  # Its content may be huge, and the run's own calls may have written to it.
        return str(handle.path)
    manifest = ref_of(handle).snapshot.manifest
    return manifest.get("digests") or (manifest["function"], manifest["inputs"][:1]), target_of(handle).call


def difference(old: Manifest, new: Manifest) -> str | None:
    """What the stored run has in place of this map's calls. Without digests, their descriptions are compared."""
    digests = old.get("digests", {}), new.get("digests", {})
    same = {name: digests[0][name] == digests[1][name] for name in digests[0].keys() & digests[1].keys()}
    if old["calls"] != new["calls"]:
        return f"{plural(old['calls'], 'call')} where this map has {new['calls']:,}"
    if not same.get("arguments", old["inputs"][:1] in ([], new["inputs"][:1])):
        return "other arguments than this map"
    if not same.get("function", old["function"] in ("", new["function"])):
        return "another function than this map, or another version of its code or data"
    return None
