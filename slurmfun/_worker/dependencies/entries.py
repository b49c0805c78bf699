"""Making the entries of a record, in the form in which a later run can check them."""

from __future__ import annotations

import functools
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator

from slurmfun._format.dependencies import path_states, records, variables
from slurmfun._format.dependencies.records import Entry
from slurmfun._format.layout import Assignment, Layout, RecordingPlan
from slurmfun._worker.dependencies.call_files import UnfitError
from slurmfun._worker.dependencies.observer import TOO_MANY
from slurmfun._worker.dependencies.places import Places
from slurmfun._worker.dependencies.sightings import CODE, Sighting

_LOOKS_AT_ITS_PATH = re.compile(rb"\b(__file__|__path__|__spec__|resources|get_data|getfile|resource_filename)\b")
_CALLS_FOLDER = re.compile(rb"/([^/]{1,255})(/calls/\d+)")
_LARGEST_SEARCHED_BYTES = 1 << 20
_MOST_INLINE = 20


class Entries:
    def __init__(
        self,
        layout: Layout,
        assignment: Assignment,
        plan: RecordingPlan,
        places: Places,
        inputs: Callable[[], set[str]],
    ) -> None:
        """`inputs` gives the ids of the runs whose results the calls have been given."""
        self._layout, self._assignment, self._plan, self._places = layout, assignment, plan, places
        self._inputs = inputs
        self._first_variables = dict(os.environ)

    def for_path(self, name: str, state: str) -> Entry:
        """The entry for a path. A later run has its own copy of a shipped file, and its own earlier stages."""
        run, rest = self._places.in_run(self._places.full(name)) or ("", "")
        if rest.startswith("/editions/") and self._layout.root.endswith(f"/{run}"):
            return Entry(records.SHIPPED, rest.partition("/code/")[2], state)
        return Entry(records.INPUT if run and run in self._inputs() else records.FILE, name, state)

    def for_sighting(self, sighting: Sighting) -> list[Entry]:
        """The entries for a sighting that is not the use of a path."""
        kind, name, state, _ = sighting
        known = self._plan["variables"]
        if kind == records.VARIABLE_NAMES:
            each = [Entry(records.VARIABLE, name, known[name]) for name in variables.listed(known)]
            return [*each, Entry(kind, "", " ".join(variables.listed(known)))]
        if kind == records.VARIABLE:
            return [] if variables.OF_THE_JOB.fullmatch(name) else [Entry(kind, name, known.get(name, variables.UNSET))]
        if kind == records.PROGRAM and not variables.has_state("PATH", known.get("PATH", ""), self._first_variables):
            return self.for_sighting(Sighting(records.VARIABLE, "PATH"))  # A later run cannot know the job's own.
        if kind == records.DIRECTORY:
            return [Entry(kind, self._plan["directory"])]
        if kind == records.MODULE:
            return list(self._for_module(name.partition("/code/")[2]))
        if kind == records.IMPORT and self._is_frozen(name.partition("\0")[0]):
            return []
        if kind in (records.LISTING, records.LINK) and self._places.in_run(self._places.full(name)):
            return []  # What lies in a run is known by the files that are used there.
        return [Entry(records.FILE if kind == CODE else kind, name, state)]

    def _for_module(self, relative: str) -> Iterator[Entry]:
        if relative not in self.origins:
            return
        if self._plan["counts_code"]:
            yield Entry(records.MODULE, relative, self._module_digests[relative])
        with open(f"{self._layout.code(self._assignment['code'] or 0)}/{relative}", "rb") as file:
            if self._assignment["shared_disk"] and _LOOKS_AT_ITS_PATH.search(file.read()):
                yield Entry(records.ORIGIN, relative, self.origins[relative])

    def _is_frozen(self, module: str) -> bool:
        return any(path.startswith((f"{module}/", f"{module}.py")) for path in self.origins)

    @functools.cached_property
    def origins(self) -> dict[str, str]:
        """Where each of the run's copies of the user's files has come from."""
        if (folder := self._assignment["code"]) is None:
            return {}
        with open(self._layout.origins(folder), "rb") as file:
            return dict(json.load(file))

    @functools.cached_property
    def _module_digests(self) -> dict[str, str]:
        with open(self._layout.cache, "rb") as file:
            return dict(json.load(file)["modules"])

    def for_content(self, name: str, unchanged_since: float, is_output: Callable[[str], bool]) -> list[Entry]:
        """The entries for all that is in a folder, or that matches a pattern. Only the first files get digests."""
        entries, full = [], self._places.full
        if os.path.isdir(top := full(name)):
            paths = [name + path.removeprefix(top) for path in _within_limit(_walk(top, follows_links=True))]
        else:
            paths = list(_within_limit(path_states.matches_of(name, self._places.start)))
            entries.append(Entry(records.PATTERN, name, path_states.of_names(paths)))
        may_hash = path_states.LARGEST_HASHED_BYTES
        for path in paths:
            state = path_states.of_path(full(path), most_hashed=may_hash)
            may_hash -= path_states.hashed_bytes(state)
            if path_states.was_made_since(state, unchanged_since) and not is_output(full(path)):
                raise UnfitError(f"{path} changed while the call was running")
            if state == path_states.FOLDER:
                entries += self.for_sighting(Sighting(records.LISTING, path, path_states.of_listing(full(path))))
            elif state != path_states.PIPE:
                entries.append(self.for_path(path, state))
        return entries

    def for_own_folder(self, folder: str, is_complete: Callable[[str], bool]) -> Iterator[Entry]:
        """The entries for `current().dir`. A file that another rank may still be writing must only be there."""
        for path in _within_limit(_walk(folder, follows_links=False)):
            if os.path.islink(path):
                state = records.ANY_LINK
            elif os.path.isdir(path) or is_complete(path):
                state = path_states.of_path(path, is_own=True)
            else:
                state = records.ANY_FILE
            if state != path_states.PIPE:
                yield Entry(records.OWN, path.removeprefix(folder), state)
            if 0 < path_states.hashed_bytes(state) <= _LARGEST_SEARCHED_BYTES and self._inputs():
                yield from self._for_paths_in(path)

    def _for_paths_in(self, file: str) -> Iterator[Entry]:
        """A path that is written into a file cannot be moved, so the folder that it leads to must still be there."""
        with open(file, "rb") as stream:
            found = set(_CALLS_FOLDER.findall(stream.read()))
        for run, rest in sorted((os.fsdecode(run), os.fsdecode(rest)) for run, rest in found):
            if run in self._inputs():
                yield Entry(records.FILE, self._layout.of_run(run) + rest, path_states.FOLDER)

    def in_short(self, entries: list[Entry]) -> list[Entry]:
        return [self.shared(entries)] if len(entries) > _MOST_INLINE else entries

    def shared(self, entries: Iterable[Entry]) -> Entry:
        """Store these in a file, which all calls with the same entries share."""
        name, data = records.encode_shared(entries)
        folder = self._layout.root + records.FOLDER
        if not os.path.exists(f"{folder}/{name}"):
            with open(draft := f"{folder}/.{os.urandom(8).hex()}", "wb") as file:
                file.write(data)
            os.replace(draft, f"{folder}/{name}")
        return Entry(records.SHARED, name)


class RecentContent:
    """Many short calls may name one large folder. It is gone through only so often that this takes little time."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self._latest: tuple[str, list[Entry], float] = "", [], 0  # A name, its entries, and when those are too old.

    def entries_for(self, name: str, unchanged_since: float, is_output: Callable[[str], bool]) -> list[Entry]:
        if name != self._latest[0] or time.monotonic() > self._latest[2]:
            began, entries = time.monotonic(), self._entries.for_content(name, unchanged_since, is_output)
            short, now = self._entries.in_short(entries), time.monotonic()
            self._latest = name, short, now + (10 * (now - began) if len(entries) > 1000 else 0)
        return self._latest[1]


def _within_limit(paths: Iterable[str]) -> Iterator[str]:
    for count, path in enumerate(paths):
        if count == records.MOST_FILES:
            raise UnfitError(TOO_MANY)
        yield path


def _walk(folder: str, *, follows_links: bool) -> Iterator[str]:
    """The folder itself, and all that is in it. A folder comes before its content."""
    visited: set[str] = set()
    waiting = [folder]
    while waiting:
        if (real := os.path.realpath(path := waiting.pop())) in visited:
            continue
        visited.add(real)
        yield path
        with os.scandir(path) as listing:
            for each in listing:
                if each.is_dir(follow_symlinks=follows_links):
                    waiting.append(each.path)
                else:
                    yield each.path
