"""All that has been sighted during one call, and the entries that follow from it."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from slurmfun._format.dependencies import path_states, records
from slurmfun._format.dependencies.records import Entry
from slurmfun._program import local_files
from slurmfun._worker.dependencies import memory, sightings
from slurmfun._worker.dependencies.call_files import UnfitError, Use, explained_folders, parents_of
from slurmfun._worker.dependencies.callers import Caller
from slurmfun._worker.dependencies.entries import Entries, RecentContent
from slurmfun._worker.dependencies.observer import TOO_MANY
from slurmfun._worker.dependencies.places import Places
from slurmfun._worker.dependencies.sightings import Sighting


class Surroundings(NamedTuple):
    """What all calls of a worker have in common."""

    places: Places
    entries: Entries
    content: RecentContent
    logs: set[str]  # The files that stay open for writing, or that calls only append to.
    temporary_folders: set[str]
    kept: dict[str, str]  # The files that a call was given and may have kept, each with its state when it was read.


class Finding(NamedTuple):
    entries: list[Entry]
    is_lasting: bool  # Whether they are known to count for the worker's later calls.
    may_be_kept: bool  # Whether they do so if the call has left anything in the worker's memory.


class CurrentCall:
    def __init__(self, around: Surroundings) -> None:
        self.began = time.time()
        self.has_unseen_code = False
        self.asked_for: set[str] = set()  # The attributes of `current()` that it has used.
        self.own_folder = ""  # It is known once the call has asked for it.
        self.stamps: dict[str, str] = {}  # The stamp of each `File`, by its path. Those count by their fingerprints.
        self.uploads: set[str] = set()  # The origin of each `File` in its arguments that is a copy.
        self.sightings: dict[Sighting, None] = {}
        self._around = around
        self._uses: dict[str, Use] = {}  # By their full paths.
        self._made: set[str] = set()  # The paths that were made or written over, with no read before that.
        self._library_marks: dict[int, tuple[dict[str, Any], list[object], list[Use]]] = {}

    def add(self, sighting: Sighting, caller: Caller | None = None) -> None:
        """With a `caller`, the libraries that are reading the file are watched for whether they keep what it has."""
        if len(self._uses) > 2 * records.MOST_FILES:  # Each child has a limit of its own.
            sighting = Sighting(records.UNFIT, TOO_MANY, "", sighting.is_lasting)
        self.sightings[sighting] = None
        if sighting.how == sightings.UNSEEN_CODE:
            self.has_unseen_code = True
        elif sighting.how in sightings.USES:
            use = self._uses.setdefault(self._around.places.full(sighting.name), Use(sighting.state))
            use.add(sighting)
            for namespace in caller.libraries if caller and sighting.how == sightings.READ else ():
                if id(namespace) not in self._library_marks:
                    self._library_marks[id(namespace)] = namespace, memory.of_library(namespace), []
                self._library_marks[id(namespace)][2].append(use)

    def note_first_uses(self, first_uses: dict[str, str]) -> None:
        self._made = {path for path, how in first_uses.items() if how == sightings.FIRST_WRITTEN}
        for path in first_uses.keys() & self._uses.keys():
            self._uses[path].note_first_use(first_uses[path])

    def _is_made_here(self, path: str) -> bool:
        return self.has_written(path) or not self._made.isdisjoint([path, *parents_of(path)])

    def has_written(self, path: str) -> bool:
        return path in self._uses and self._uses[path].is_output

    @property
    def has_read(self) -> bool:
        return any(use.read is not None for use in list(self._uses.values()))

    @property
    def has_filled_a_cache(self) -> bool:
        return any(use.read is not None and use.is_lasting for use in list(self._uses.values()))

    def keep_given_files(self) -> None:
        """A later call that is given one of these may use what this one has read, although the file has changed."""
        given = {path: use.read for path, use in self._uses.copy().items() if use.is_given and use.read is not None}
        self._around.kept.update(given)

    def findings(self, sources: set[str]) -> Iterator[Finding]:
        """`sources` are the script and the originals of the user's modules, which count as code."""
        for namespace, marks, read in list(self._library_marks.values()):
            for use in read if memory.of_library(namespace) != marks else ():
                use.is_lasting = True
        uses = self._uses.copy()
        others = [each for each in list(self.sightings) if each.how not in {*sightings.USES, sightings.UNSEEN_CODE}]
        if any((each.how, each.name) == (records.UNFIT, TOO_MANY) for each in others):
            uses = {path: use for path, use in uses.items() if use.is_lasting}
        explained = explained_folders(uses)
        uses = {path: use for path, use in uses.items() if self._counts(path, use, sources)}
        for path, use in uses.items():
            try:
                entries = self._entries_for(path, use, explained)
            except UnfitError as error:
                entries = [Entry(records.UNFIT, str(error))]
            is_input = not use.is_output
            yield Finding(entries, use.is_lasting and is_input, is_input and not use.is_given)
        for kind, name, state, is_lasting in others:
            if kind not in (records.LISTING, records.LINK) or not self._is_its_own(self._around.places.full(name)):
                yield Finding([Entry(kind, name, state)], is_lasting, may_be_kept=kind != records.INDEX)

    def _is_its_own(self, path: str) -> bool:
        """Whether the path is temporary, or was made and removed again by the call."""
        is_made = self.has_written(path) and self._uses[path].before == path_states.MISSING
        return self._is_temporary(path) or (is_made and not os.path.lexists(path))

    def _counts(self, path: str, use: Use, sources: set[str]) -> bool:
        around = self._around
        if use.is_log(path):
            around.logs.add(path)
        if sightings.TEMPORARY_FOLDER in use.hows and os.path.isdir(path):
            around.temporary_folders.add(path)
        if path in around.logs and use.read is None and sightings.IN_RESULT not in use.hows:
            return False
        if use.hows == {sightings.IN_CODE} and not self.has_unseen_code:
            return False
        if path in sources and use.hows.isdisjoint({sightings.READ, sightings.IN_ARGUMENTS, sightings.WRITTEN}):
            return False
        if self.own_folder and around.places.is_in(path, self.own_folder):
            return False
        return sightings.IN_RESULT in use.hows or not self._is_temporary(path)

    def _is_temporary(self, path: str) -> bool:
        for folder in path, *parents_of(path):
            is_new = folder in self._uses and sightings.TEMPORARY_FOLDER in self._uses[folder].hows
            if is_new or folder in self._around.temporary_folders:
                return True
        return path in self._uses and sightings.TEMPORARY in self._uses[path].hows

    def _entries_for(self, path: str, use: Use, explained: set[str]) -> list[Entry]:
        around = self._around
        if origin := next((each for each in (path, *parents_of(path)) if each in self.stamps), None):
            if not local_files.is_as_stamped(origin, self.stamps[origin], inside=path.removeprefix(origin)):
                raise UnfitError(f"{origin} changed while the call was running")
            use.states(use.state_now(path), self.began)
            return []
        after = use.state_now(path)
        if after == path_states.FOLDER and around.places.holds_the_program(path):
            if sightings.IN_COMMAND in use.hows and path not in explained:
                raise UnfitError(f"a command was given {use.name}, and all of that folder cannot be checked")
            return []
        states = use.states(after, self.began)
        if use.read is None and not use.is_output and path in around.kept:
            states.add(around.kept[path])
        entries = [around.entries.for_path(name, state) for name in use.names for state in states]
        if use.is_output or sightings.IN_RESULT in use.hows:  # Nobody makes these again for a later run's stages.
            entries = [each._replace(kind=records.FILE) if each.kind == records.INPUT else each for each in entries]
        is_unexplained = path not in explained if after == path_states.FOLDER else use.is_pattern and not after
        if is_unexplained and use.stands_for_its_content(has_unseen_code=self.has_unseen_code):
            is_made = sightings.IN_RESULT in use.hows or not (use.is_pattern or use.before)
            entries += around.content.entries_for(use.name, math.inf if is_made else self.began, self._is_made_here)
        return entries
