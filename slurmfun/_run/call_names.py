"""Reading the descriptions of a run's calls, to name them by their arguments. Nothing is unpickled."""

import contextlib
import itertools
from collections.abc import Iterable

from slurmfun._core.run.outcomes import State
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._errors import ConnectError
from slurmfun._format import arguments, descriptions
from slurmfun._format.descriptions import CALLS_PER_BLOCK, Description
from slurmfun._format.layout import Manifest
from slurmfun._program.inputs import Input, fill_columns
from slurmfun._run.results.storage import Storage
from slurmfun._site import files
from slurmfun._submit import describing

_MOST_FAILURES_KNOWN = 50
_MOST_KNOWN = 1000


class CallNames:
    """A call has no name if its run has no descriptions, as an executor's has not, or if they cannot be read."""

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self._known: dict[int, str] = {}  # It is replaced, and never changed.
        self._storage = storage
        self._manifest = manifest
        self._failures = 0

    async def descriptions(self, indices: Iterable[int]) -> dict[int, Description]:
        indices = list(indices) if self._manifest["function"] else []
        with contextlib.suppress(ConnectError, OSError, EOFError, ValueError, TypeError, LookupError):
            blocks = await self._read_blocks(sorted({index // CALLS_PER_BLOCK for index in indices}))
            return {index: self._filled(blocks[index // CALLS_PER_BLOCK][index % CALLS_PER_BLOCK]) for index in indices}
        return {}

    def _filled(self, description: Description) -> Description:
        if not (columns := self._manifest["columns"]):
            return description
        return description._replace(args=fill_columns(description.args, columns, lambda *each: (repr(Input(*each)),)))

    async def fetch(self, indices: Iterable[int]) -> dict[int, str]:
        indices = list(indices)
        names = {index: self._known[index] for index in indices if index in self._known}
        found = await self.descriptions(index for index in indices if index not in names)
        return names | {index: self.name(description) for index, description in found.items()}

    def name(self, description: Description) -> str:
        return describing.call_name(self._manifest["function"], self._manifest["parameters"], description)

    async def learn(self, snapshot: Snapshot, reporting: Iterable[int]) -> dict[int, str]:
        """The names of the calls that a display shows: those that are reporting, and the first that have failed."""
        wanted = list(reporting)
        if (failures := snapshot.outcomes.counts[State.failed]) != self._failures:
            self._failures = failures
            wanted += [calls.start for calls, _ in itertools.islice(snapshot.outcomes.failures(), _MOST_FAILURES_KNOWN)]
        if any(index not in self._known for index in wanted):
            self._known = (self._known if len(self._known) < _MOST_KNOWN else {}) | await self.fetch(wanted)
        return self._known

    async def _read_blocks(self, numbers: list[int]) -> dict[int, list[Description]]:
        link, layout = self._storage.readable.link, self._storage.readable.layout
        bounds = [arguments.index_bounds(range(number, number + 1), 1) for number in numbers]
        offsets = await link.each(files.read, [(layout.description_index, *each) for each in bounds])
        if any(len(each or b"") != 2 * arguments.OFFSET.size for each in offsets):
            raise EOFError
        spans = [(layout.descriptions, *arguments.parse_index(each or b"")) for each in offsets]
        blocks = await link.each(files.read, spans)
        return {number: descriptions.decode(data or b"") for number, data in zip(numbers, blocks, strict=True)}
