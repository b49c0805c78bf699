"""Whether all that some earlier calls have depended on is still as it was. It is judged where the jobs would run."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from slurmfun._format.dependencies import imports, path_states, records, variables
from slurmfun._format.dependencies.records import Entry
from slurmfun._site.cache.stored import Piece, StoredResults

NO_RECORD = "an earlier release has stored the results, with no record of what the calls read"
DAMAGED = "an earlier result is missing or damaged"


class Present(NamedTuple):
    """What the jobs of the new run would have."""

    directory: str
    variables: dict[str, str]
    modules: dict[str, str]  # The digest of each of its modules.
    origins: dict[str, str]
    code: str  # The folder with its copies of those.
    path: list[str]
    packages: list[str]  # The folder with the libraries of `packages=`, if there is one.
    files: dict[str, int]  # Each `File` of it, as in its cache file. A check gets those that the earlier run has too.
    awaits_jobs: bool  # Whether it has `dependency=`, so that its files may not have been written yet.


def find_outdated(source: str, pieces: Sequence[Any], present: Sequence[Any]) -> list[list[tuple[int, str]]]:
    """For each piece, its calls in stretches: how many they are, and why they must run again if they must."""
    checker = _Checker(StoredResults(source), Present(*present))
    return [
        [(len(list(group)), reason) for reason, group in itertools.groupby(checker.reasons(Piece(*piece)))]
        for piece in pieces
    ]


class _Checker:
    def __init__(self, stored: StoredResults, present: Present) -> None:
        self._stored, self._present = stored, present
        meanings = {imports.DRIVERS_PATH: present.path, imports.PACKAGES: present.packages}
        self._importable = imports.Importable(present.directory, meanings)
        self._shared: dict[str, str] = {}  # The reason that each file of entries gives.
        self._judge_record = functools.lru_cache(maxsize=1024)(self._judge_record_anew)
        self._judge = functools.lru_cache(maxsize=records.MOST_FILES)(self._judge_anew)

    def reasons(self, piece: Piece) -> list[str]:
        try:
            ranks = [self._reasons_of_rank(piece, location) for location in piece.locations]
        except (OSError, ValueError, TypeError):
            return [DAMAGED] * piece.size
        return ranks[0] if len(ranks) == 1 else [next(filter(None, each), "") for each in zip(*ranks)]  # noqa: B905

    def _reasons_of_rank(self, piece: Piece, location: Any) -> list[str]:
        reasons = []
        for offset, record in enumerate(self._stored.records_of(piece, location)):
            reason, personal = self._judge_record(record)
            if personal and not reason:
                reason = _first(
                    self._judge_for_call(each, piece.first + offset, piece.there + offset) for each in personal
                )
            reasons.append(reason)
        return reasons

    def _judge_record_anew(self, record: bytes) -> tuple[str, list[Entry]]:
        """Also gives the entries whose meaning depends on which call has the record."""
        if not record:
            return NO_RECORD, []
        entries = records.decode(record)
        for name in self._stored.shared_names(entries, self._shared):
            self._shared[name] = _first(map(self._judge, self._stored.shared(name)))
        return _first(map(self._judge, entries)), [
            each for each in entries if each.kind in (records.OWN, records.INDEX)
        ]

    def _judge_for_call(self, entry: Entry, index: int, there: int) -> str:
        if entry.kind == records.INDEX:
            return "" if entry.name == str(index) else "current().index has changed"
        path = f"{self._stored.root}/calls/{there}{entry.name}"
        return "" if own_file_holds(path, entry.state) else _describe(f"current().dir{entry.name}", path, entry.state)

    def _judge_anew(self, entry: Entry) -> str:
        """Why the entry no longer holds, or nothing."""
        (kind, name, state), present = entry, self._present
        if kind in records.PATHS:
            return self._judge_path(entry)
        if kind == records.SHIPPED:
            return "" if path_states.still_holds(f"{present.code}/{name}", state) else f"{name} has changed"
        if kind == records.MODULE:
            return "" if present.modules.get(name) == state else f"{name} has changed"
        if kind == records.ORIGIN:
            return "" if present.origins.get(name) == state else f"{name} has moved"
        if kind == records.PLACE:
            return "" if name in present.files else f"the call is given another file in place of {name}"
        if kind == records.IMPORT:
            module, *searched = name.split("\0")
            now = self._importable.state_of(module, searched)
            return "" if now == state else imports.describe_change(module, state, now)
        if kind == records.VARIABLE:
            return "" if variables.has_state(name, state, present.variables) else f"the variable {name} has changed"
        if kind == records.VARIABLE_NAMES:
            added = (each for each in variables.listed(present.variables) if f" {each} " not in f" {state} ")
            return _first(f"the variable {each} has been added, and the call goes through them all" for each in added)
        if kind == records.PROGRAM:
            now = path_states.program_for(name, present.variables.get("PATH", ""), present.directory)
            return "" if now == state else f"the command {name} was {state} and is {now or 'not found'}"
        if kind == records.DIRECTORY:
            return "" if name == present.directory else f"the directory was {name} and is {present.directory}"
        if kind == records.SHARED:
            return self._shared[name]
        return "" if kind in (records.OWN, records.INDEX) else name

    def _judge_path(self, entry: Entry) -> str:
        (kind, name, state), directory = entry, self._present.directory
        path, shown = (
            os.path.join(directory, name),
            name[len(directory) + 1 :] if name.startswith(f"{directory}/") else name,
        )
        if self._present.awaits_jobs:
            return "the jobs of dependency= may yet change its files"
        if kind == records.LISTING:
            return "" if path_states.of_listing(path) == state else f"the list of files in {shown} has changed"
        if kind == records.PATTERN:
            is_same = path_states.of_names(path_states.matches_of(name, directory)) == state
            return "" if is_same else f"other files match {shown}"
        if kind == records.LINK:
            return "" if path_states.of_link(path) == state else f"the link {shown} has changed"
        # If the earlier stage has been deleted, the call has got its input from a run that has reused it.
        if path_states.still_holds(path, state) or (kind == records.INPUT and not os.path.isdir(_run_of(path))):
            return ""
        return _describe(shown, path, state)


def own_file_holds(path: str, state: str) -> bool:
    if state in (records.ANY_FILE, records.ANY_LINK):
        return os.path.lexists(path)
    return path_states.still_holds(path, state, is_own=True)


def _run_of(path: str) -> str:
    return path.rpartition("/calls/")[0]


def _describe(shown: str, path: str, state: str) -> str:
    if state == path_states.MISSING:
        return f"{shown} has appeared"
    return f"{shown} has changed" if os.path.lexists(path) else f"{shown} is gone"


def _first(reasons: Iterable[str]) -> str:
    return next(filter(None, reasons), "")
