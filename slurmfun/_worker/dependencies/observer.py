"""Turning what a process does into sightings. It leaves out what does not count, and notes each state before use."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from slurmfun._format.dependencies import imports, path_states, records, variables
from slurmfun._format.layout import RecordingPlan
from slurmfun._worker.dependencies import callers, names
from slurmfun._worker.dependencies.callers import Caller, Who
from slurmfun._worker.dependencies.first_uses import FirstUses
from slurmfun._worker.dependencies.places import Places
from slurmfun._worker.dependencies.sightings import (
    APPENDED,
    CHANGES,
    CODE,
    EXISTS,
    HANDED_OVER,
    IN_COMMAND,
    IN_RESULT,
    LOOKED_FOR,
    MATCHED,
    NAMINGS,
    PASSED_ON,
    READ,
    TEMPORARY,
    TEMPORARY_FOLDER,
    UNSEEN_CODE,
    WRITTEN,
    Sighting,
)

TOO_MANY = f"a call has used more than {records.MOST_FILES:,} files"
NOT_WHOLE = "its record could not be made whole ({!r})"

_MOST_MISSING = 1000  # Code that handles more paths than this which lead nowhere is only working with names.
_NESTED = "a call has started runs of its own, and what those read cannot be seen"
_OTHERS_FILE = "a call has used an uploaded file that was given only to another call"
_MISSED = "missed"
_DESCRIPTION = re.compile(r"/(\w+)-[^/]*-info/(METADATA|PKG-INFO)$")
_COMPILED_SOURCE = re.compile(r"__pycache__/([^/.]+)\.[^/]*\.pyc$")
_NOT_LIBRARIES = {*sys.stdlib_module_names, "slurmfun", "cloudpickle", "sitecustomize", "usercustomize"}


class Observer:
    def __init__(self, places: Places, plan: RecordingPlan, report: Callable[[Sighting, Caller | None], None]) -> None:
        self.has_unseen_code = False
        self.first_uses: FirstUses | None = None  # Only the worker's own process has them.
        self.uploads: set[str] | None = None  # The names of the copies that the call was given, if they are known.
        self._places, self._plan, self._report = places, plan, report
        self._seen: dict[str, set[tuple[str, bool]]] = {}  # For each name, how it was used, and whether that lasts.
        self._may_hash = path_states.LARGEST_HASHED_BYTES  # Of the files that are not known to be read.
        self._missing = 0  # How many of the paths that were handled have led nowhere.
        self._links: tuple[str, ...] = ()  # Those that the call has made, each with a slash after it.
        packages = [each for each in sys.path if each.startswith(sys.prefix)]
        meanings = {imports.DRIVERS_PATH: plan["path"], imports.PACKAGES: packages}
        self._importable = imports.Importable(plan["directory"], meanings)

    def forget(self) -> None:
        """Another call begins, for which everything is new."""
        self._seen, self._may_hash, self._missing, self._links = {}, path_states.LARGEST_HASHED_BYTES, 0, ()

    def safely(self, note: Callable[..., None], *arguments: Any) -> None:
        """Whatever goes wrong in noting something must cost the reuse of the result, and never the result."""
        if callers.is_slurmfun():
            return
        with callers.not_looking():
            try:
                note(*arguments)
            except Exception as error:
                if callers.is_from_other_code(error):
                    raise
                with contextlib.suppress(OSError):
                    self._report(Sighting(records.UNFIT, NOT_WHOLE.format(error), is_lasting=True), None)

    # Files

    def open(self, path: Any, flags: int) -> None:
        if not self._may_count(path):
            return self._read_description(path) if "-info/" in str(path) else None
        caller, access = callers.find(), flags & os.O_ACCMODE
        if caller.who is Who.IMPORTER:
            return self._load_source(path, caller) if access == os.O_RDONLY else None
        if access != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_EXCL):
            self._use(READ, path, caller)
        if access != os.O_RDONLY or flags & os.O_CREAT:
            self._use(APPENDED if flags & os.O_APPEND else WRITTEN, path, caller)
        return None

    def look_for(self, path: Any) -> None:
        if self._may_count(path):
            is_users = (caller := callers.find()).who is Who.USER
            self._use(LOOKED_FOR if is_users else PASSED_ON, path, caller, takes_folders=is_users)

    def write(self, path: Any) -> None:
        self._use(WRITTEN, path, callers.find())

    def move(self, old: Any, new: Any) -> None:
        caller = callers.find()
        for how, path in (READ, old), (WRITTEN, old), (WRITTEN, new), (IN_RESULT, new):
            self._use(how, path, caller)

    def link(self, old: Any, new: Any) -> None:
        self._use(READ, old, callers.find())
        self.write(new)

    def make_link(self, target: Any, link: Any) -> None:
        """What is read through it counts by its real path, since the link may be gone by the end of the call."""
        self.write(link)
        self._use(PASSED_ON, os.path.join(os.path.dirname(os.fsdecode(link)), os.fsdecode(target)), callers.find())
        self._links += (f"{os.path.abspath(os.fsdecode(link))}/",)

    def match(self, pattern: Any) -> None:
        self._use(MATCHED, pattern, callers.find())

    def make_temporary(self, how: str, path: Any) -> None:
        self._use(how, path, callers.USER._replace(is_lasting=True))

    def list_folder(self, path: Any, *, with_entries: bool) -> None:
        """The entries that `os.scandir` gives can tell their sizes without another event."""
        caller, asker = callers.find(), callers.innermost()
        if caller.imports_a_library or asker.f_code.co_name.startswith("_rmtree"):
            return
        folder = os.readlink(f"/proc/self/fd/{path}") if isinstance(path, int) else os.fsdecode(path or ".")
        self._use(records.LISTING, folder, caller)
        if with_entries and not callers.is_standard(asker) and os.path.isdir(folder):
            for name in os.listdir(folder):
                self._use(PASSED_ON, os.path.join(folder, name), caller, takes_folders=False)

    def read_link(self, path: Any) -> None:
        if not (caller := callers.find()).imports_a_library:
            self._use(records.LINK, path, caller)

    def open_database(self, database: Any) -> None:
        """SQLite may keep the latest changes in a second file."""
        path, caller = re.sub(r"^file:(//)?|\?.*", "", os.fsdecode(database)), callers.find()
        if path not in ("", ":memory:"):
            self._use(READ, path, caller)
            self._use(records.FILE, f"{path}-wal", caller)

    def handle_path(self, path: Any, *, is_joined: bool) -> None:
        """A folder that comes from `os.path.join` may be only a step on the way to a file."""
        if not self._may_count(path):
            return
        is_missing = not os.path.lexists(path)
        self._missing += is_missing and path not in self._seen
        if (is_missing and self._missing > _MOST_MISSING) or (caller := callers.find()).imports_a_library:
            return
        is_whole = not is_joined and (names.has_wildcard(os.fsdecode(path)) if is_missing else os.path.isdir(path))
        if caller.who is Who.LIBRARY and is_whole and self._places.may_hold_data(self._places.full(os.fsdecode(path))):
            self._use(HANDED_OVER, path, caller)
        else:
            self._use(PASSED_ON, path, caller, takes_folders=caller.who is Who.USER and not caller.is_lasting)

    def name(self, how: str, path: str, *, is_lasting: bool = False) -> None:
        """A value or the function's code has this path."""
        self._use(how, path, callers.USER._replace(is_lasting=is_lasting))

    def ask_for_directory(self) -> None:
        caller = callers.find()
        if caller.who in (Who.USER, Who.LIBRARY) and not caller.imports_a_library:
            self._note(records.DIRECTORY, "", caller)

    def _may_count(self, path: Any) -> bool:
        """This spares a look at the stack for the thousands of files that the import of a library goes through."""
        return isinstance(path, str | bytes | os.PathLike) and not self._places.is_left_out(os.fsdecode(path))

    def _use(self, how: str, path: Any, caller: Caller, *, takes_folders: bool = True) -> None:
        if not isinstance(path, str | bytes | os.PathLike) or caller.who in (Who.IMPORTER, Who.HOUSEKEEPER):
            return
        name = os.fsdecode(path)
        if not name or "\0" in name or (name.endswith((".py", ">")) and callers.reads_source()):
            return
        is_moved = not os.path.isabs(name) and not (self._places.is_in_its_directory and _cwd() == self._places.start)
        name = os.path.join(_cwd(), name) if is_moved else name
        full = self._places.full(name)
        if how not in CHANGES and f"{full}/".startswith(self._links):
            name = full = os.path.realpath(full)
        if self.uploads and self._places.shows_other_upload(full, self.uploads, is_listed=how == records.LISTING):
            self._note(records.UNFIT, _OTHERS_FILE, caller)
        if (how, caller.is_lasting) in self._seen.get(name, ()) or not self._places.counts(full):
            return
        if caller.who is Who.LIBRARY and self._is_librarys_own(how, full, caller):
            if how not in (WRITTEN, APPENDED):
                return
            how = TEMPORARY
        if caller.who is Who.LIBRARY and how == WRITTEN and self._places.is_new_temporary(full):
            how = TEMPORARY_FOLDER
        if len(self._seen) > records.MOST_FILES:
            self._note(records.UNFIT, TOO_MANY, caller)
            return
        state = self._state_of(how, name)
        if state == path_states.FOLDER and not takes_folders:
            return
        if is_moved:
            self._note(records.DIRECTORY, "", caller)
        may_be_written = how in (HANDED_OVER, IN_COMMAND) or (
            how in NAMINGS and self.has_unseen_code and path_states.is_file(state)
        )
        if self.first_uses and state and may_be_written and not self._places.holds_the_program(full):
            self.first_uses.watch(full)
        seen = self._seen.setdefault(name, set())
        # A call may be waiting for a missing file, so that is looked at again, and reported once more if it comes.
        key = _MISSED if (how, state) == (LOOKED_FOR, path_states.MISSING) else how, caller.is_lasting
        if key not in seen:
            seen.add(key)
            self._report(Sighting(how, name, state, caller.is_lasting), caller)

    def _is_librarys_own(self, how: str, path: str, caller: Caller) -> bool:
        """A library also looks at what the machine has, and keeps caches."""
        if how in (WRITTEN, APPENDED):
            return caller.imports_a_library or self._places.is_in_a_cache(path)
        if caller.imports_a_library:
            return not self._places.is_near(path)
        return how == PASSED_ON and self._places.is_the_machines(path)

    def _state_of(self, how: str, path: str) -> str:
        if how in (records.LISTING, records.LINK):
            return path_states.of_listing(path) if how == records.LISTING else path_states.of_link(path)
        if how in CHANGES:
            return EXISTS if os.path.lexists(path) else path_states.MISSING
        if how in (READ, CODE):
            return path_states.of_path(path)
        state = path_states.of_path(path, most_hashed=self._may_hash)
        self._may_hash -= path_states.hashed_bytes(state)
        return state

    def _note(self, kind: str, name: str, caller: Caller) -> None:
        if (kind, caller.is_lasting) not in (seen := self._seen.setdefault(name, set())):
            seen.add((kind, caller.is_lasting))
            self._report(Sighting(kind, name, "", caller.is_lasting), None)

    # Programs and code

    def run_program(self, words: list[Any], directory: Any) -> None:
        if (caller := callers.find()).imports_a_library:
            return
        if threading.current_thread().name.startswith("slurmfun-"):  # It is slurmfun's helper.
            self._note(records.UNFIT, _NESTED, caller._replace(is_lasting=True))
            return
        self._note(UNSEEN_CODE, "", caller)
        command = names.in_command([os.fsdecode(word) for word in words if word], os.fsdecode(directory or ""))
        for how, path in command.uses:
            self._use(how, path, caller._replace(who=Who.USER))
        for name in command.variables:
            self._note(records.VARIABLE, name, caller)
        for name, path in command.programs.items():
            self._use(PASSED_ON, path, caller._replace(who=Who.USER))
            self._report(Sighting(records.PROGRAM, name, path, caller.is_lasting), None)

    def load_compiled(self, file: Any) -> None:
        caller = callers.find()._replace(who=Who.USER, is_lasting=True)
        path = os.fsdecode(file or "")
        if "/lib-dynload/" not in path and (path or not caller.imports_a_library):
            self.has_unseen_code = True
            self._note(UNSEEN_CODE, "", caller)
        if "/" in path and not caller.imports_a_library and self._plan["counts_code"]:
            self._use(CODE, path, caller)

    def _load_source(self, path: Any, caller: Caller) -> None:
        source = _COMPILED_SOURCE.sub(r"\1.py", os.fsdecode(path))
        if in_run := self._places.in_run(source):
            self._note(records.MODULE, in_run[1], caller)
        elif self._plan["counts_code"] or not source.endswith(".py"):
            self._use(CODE, source, caller._replace(who=Who.USER))

    def _read_description(self, path: Any) -> None:
        """To ask for a library's version is as good as to import it."""
        if (match := _DESCRIPTION.search(os.fsdecode(path))) and not callers.find().imports_a_library:
            self.import_module(match[1].lower())

    def import_module(self, name: str) -> None:
        if name not in _NOT_LIBRARIES and self._plan["counts_code"]:
            searched = self._places.search_path()
            state = self._importable.state_of(name, searched)
            self._report(Sighting(records.IMPORT, "\0".join([name, *searched]), state, True), None)

    # Variables

    def read_variable(self, name: str) -> None:
        """A library may keep the value, or keep what a function of the user's has made of it, as `jax.jit` does."""
        caller = callers.find()
        caller = caller._replace(is_lasting=caller.is_lasting or bool(caller.libraries))
        if name == "PWD":
            self.ask_for_directory()
        elif caller.who is Who.USER or (caller.who is Who.LIBRARY and not variables.OF_THE_SESSION.fullmatch(name)):
            self._note(records.VARIABLE, name, caller)

    def list_variables(self) -> None:
        """Many libraries go through them all as they are imported, and only look for their own."""
        caller = callers.find()
        if caller.who in (Who.USER, Who.LIBRARY) and not caller.imports_a_library:
            self._note(records.VARIABLE_NAMES, "", caller)


def _cwd() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/proc"  # The call has deleted its directory, so no relative path leads anywhere.
