"""The entries that count for all of a worker's later calls.

What a worker reads as it imports modules, runs the initializer or fills a cache may serve any call after that.
"""

from __future__ import annotations

import time
from collections.abc import Iterator

from slurmfun._format.dependencies import path_states, records
from slurmfun._format.dependencies.records import Entry
from slurmfun._worker.dependencies.entries import Entries
from slurmfun._worker.dependencies.observer import TOO_MANY
from slurmfun._worker.dependencies.places import Places

_CHECK_EVERY = 0.05


class Lasting:
    def __init__(self, entries: Entries, places: Places) -> None:
        self.all: set[Entry] = set()
        self.in_short: list[Entry] = []  # As they go into each record.
        self.next_check = float("inf")  # When to look at the files again.
        self._entries, self._places = entries, places
        self._files: dict[str, str] = {}  # The state of each, by its name.

    def add(self, entries: set[Entry], *, store_apart: bool) -> None:
        """With `store_apart`, they go into a shared file however few they are."""
        new = entries - self.all
        if len(self.all) + len(new) > 2 * records.MOST_FILES:
            new = {Entry(records.UNFIT, TOO_MANY)} - self.all
        self.all |= new
        self.in_short += sorted(new)
        if files := {name: state for kind, name, state in new if kind == records.FILE and path_states.is_file(state)}:
            self._files |= files
            self.next_check = min(self.next_check, time.time())
        is_shared = store_apart and len(self.in_short) > 1
        self.in_short = [self._entries.shared(self.in_short)] if is_shared else self._entries.in_short(self.in_short)

    def changed_files(self) -> Iterator[str]:
        """A call may read one that is still open, with no event. Looking takes a tenth of the time at most."""
        began = time.time()
        for name, state in self._files.items():
            now = path_states.of_path(self._places.full(name), most_hashed=path_states.hashed_bytes(state))
            if not path_states.have_same_content(state, now):
                yield name
        self.next_check = time.time() + max(_CHECK_EVERY, 10 * (time.time() - began))
