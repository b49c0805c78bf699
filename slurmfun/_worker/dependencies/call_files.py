"""The paths that one call has used, and what must hold of each for its result to be reused."""

from __future__ import annotations

import os
from collections.abc import Iterator

from slurmfun._format.dependencies import path_states
from slurmfun._format.dependencies.path_states import FOLDER, MISSING, PIPE
from slurmfun._worker.dependencies import names, sightings
from slurmfun._worker.dependencies.sightings import APPENDED, IN_RESULT, LOOKED_FOR, NAMINGS, READ, WRITTEN, Sighting


class UnfitError(Exception):
    """The result must not be reused. The message says why."""


class Use:
    """All that a call has done with one path."""

    def __init__(self, before: str) -> None:
        self.before = before  # Its state when the call first came to it.
        self.names: set[str] = set()  # It may have been spelt in several ways.
        self.hows: set[str] = set()
        self.read: str | None = None  # Its state when it was first read, unless the call had made it.
        self.was_missed = False  # Whether the user's code has found it missing when it last looked.
        self.is_lasting = False

    def add(self, sighting: Sighting) -> None:
        has_appeared = self.before == MISSING and sighting.state != MISSING and APPENDED not in self.hows
        is_made = WRITTEN in self.hows or (has_appeared and not self.hows.isdisjoint(NAMINGS))
        is_read = sighting.how == READ or (sighting.how == sightings.IN_COMMAND and APPENDED in self.hows)
        if is_read and self.read is None and not is_made:
            self.read = self.before if APPENDED in self.hows else sighting.state
        if sighting.how == LOOKED_FOR and WRITTEN not in self.hows:
            self.was_missed = sighting.state == MISSING
        self.names.add(sighting.name)
        self.hows.add(sighting.how)
        self.is_lasting |= sighting.is_lasting

    def note_first_use(self, how: str) -> None:
        """This is what compiled code or a program has done, before anything that Python has seen."""
        if how == sightings.FIRST_READ and path_states.is_file(self.before):
            self.read = self.before
        elif how == sightings.FIRST_WRITTEN and APPENDED not in self.hows and self.read is None:
            self.hows.add(WRITTEN)

    @property
    def is_handed_over(self) -> bool:
        """Whether a program or a library has got it whole. Then it may read any of a folder's files."""
        return not self.hows.isdisjoint({sightings.IN_COMMAND, sightings.HANDED_OVER})

    @property
    def name(self) -> str:
        return min(self.names, key=len)

    @property
    def is_output(self) -> bool:
        return self.read is None and not self.hows.isdisjoint({WRITTEN, APPENDED})

    def is_log(self, path: str) -> bool:
        """Whether it is only appended to, or is kept open for writing by code whose work outlasts the call."""
        if self.is_output and WRITTEN in self.hows:
            return self.is_lasting and os.path.exists(path) and path_states.is_open(os.stat(path))
        return self.is_output

    @property
    def is_given(self) -> bool:
        """Whether the arguments or the function name it, as those of any other call that needs it would."""
        return not self.hows.isdisjoint({sightings.IN_ARGUMENTS, sightings.IN_DATA})

    @property
    def is_pattern(self) -> bool:
        return self.before == MISSING and names.has_wildcard(self.name)

    def state_now(self, path: str) -> str:
        """A file that was not worth a digest before is not worth one now."""
        if path_states.is_file(self.before) and self.hows <= NAMINGS | {LOOKED_FOR}:
            return path_states.of_path(path, most_hashed=path_states.hashed_bytes(self.before))
        return path_states.of_path(path)

    def states(self, after: str, began: float) -> set[str]:
        """The states that the path must have for the result to be reused.

        There are two if the call has changed its own input. Both cannot hold, since it would now start from the second.
        """
        is_changed_by_call = not self.hows.isdisjoint({WRITTEN, APPENDED})
        if after == PIPE and not self.is_output:
            raise UnfitError(f"{self.name} is a pipe or a device, whose content cannot be checked")
        if self.read is not None and not is_changed_by_call:
            return self._unless_changed(self.read, is_same=path_states.is_untouched(self.read, after))
        if self.read is not None and not path_states.was_made_since(self.read, began):
            return {self.read, after}
        if self.was_missed and after != FOLDER:
            return {MISSING, after}
        if is_changed_by_call:
            return set() if self.before == after == MISSING else {after}
        is_made_unseen = self.before == MISSING or (IN_RESULT in self.hows and not self.is_given)
        return self._unless_changed(after, is_same=is_made_unseen or path_states.have_same_content(self.before, after))

    def _unless_changed(self, state: str, *, is_same: bool) -> set[str]:
        if not is_same:
            raise UnfitError(f"{self.name} changed while the call was running")
        return {state}

    def stands_for_its_content(self, *, has_unseen_code: bool) -> bool:
        """Whether a folder or a pattern is named in such a way that any of its files may matter."""
        is_product = IN_RESULT in self.hows and (WRITTEN in self.hows or "/" in self.name) and not self.is_pattern
        is_named = not self.hows.isdisjoint(NAMINGS - {IN_RESULT}) and sightings.MATCHED not in self.hows
        return is_product or (has_unseen_code and is_named) or sightings.IN_COMMAND in self.hows


def explained_folders(uses: dict[str, Use]) -> set[str]:
    """The folders in which the call was seen to use a file, which explains why they were named.

    Nothing explains one that was handed over whole, unless the call has made it to write into.
    """
    with_inputs: set[str] = set()
    with_outputs: set[str] = set()
    for path, use in uses.items():
        if use.is_output or (use.before == MISSING and os.path.isfile(path)):
            with_outputs.update(parents_of(path))
        elif use.hows - {sightings.IN_DATA, sightings.IN_CODE, LOOKED_FOR} and os.path.isfile(path):
            with_inputs.update(parents_of(path))
    handed_over = {path for path, use in uses.items() if use.is_handed_over}
    made_for_outputs = {path for path in handed_over & with_outputs if uses[path].before == MISSING}
    return (with_inputs | with_outputs) - handed_over | made_for_outputs


def parents_of(path: str) -> Iterator[str]:
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)
