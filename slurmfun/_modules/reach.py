"""Which of the user's modules some code reaches, and what the script has changed in those."""

import functools
import re
import sys
from collections.abc import Container, Iterable
from types import CodeType, ModuleType

from slurmfun._modules import fresh_import, history, import_hook, module_files, ownership, places, uses
from slurmfun._modules.history import Changes, Record
from slurmfun._modules.places import Place

_ANY_COMMAND_LINE_WORD = re.compile("|".join({*uses.COMMAND_LINE_WORDS, *uses.COMMAND_LINE_LIBRARIES}).encode())


class Reach:
    """A module is reached if the code names it, or if a module that is reached imports it, even inside a function."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # Those of libraries too.
        self.sources: dict[str, bytes] = {}  # Those of the user's modules that this process has imported.
        self.replaced: set[int] = set()  # The ids of the sealed places that `changes` has found changed.
        self._records: dict[str, Record] = {}

    def add(self, names: Iterable[str]) -> bool:
        """This gives whether any was new."""
        count, waiting = len(self.names), list(set(names) - self.names)
        modules = ownership.users_modules() if waiting else {}
        for name in waiting:
            if not name or name in self.names:
                continue
            self.names.add(name)
            waiting.append(name.rpartition(".")[0])
            if module := modules.get(name):
                self.sources[name], imported = _read(module)
                waiting += imported
                if record := _record_of(module):
                    self._records[name] = record
                    waiting += record.changed_by
        return len(self.names) > count

    def records(self) -> list[Record]:
        """In the order in which the modules were imported."""
        found = [record for name, record in history.records.copy().items() if name in self._records]
        if doubtful := [record for record in found if record.is_doubtful]:
            fresh_import.remove_doubt(doubtful)
        return found

    def has(self, place: Place) -> bool:
        return place.path[0] in self._records

    def changes(self, also: Container[int] = ()) -> Changes:
        """A sealed place that has changed, or whose id is in `also`, is a new value of each entry that holds it."""
        history.settle(records := self.records())
        found = {entry: value for record in records for entry, value in record.changes.items()}
        sealed = [each for record in records for each in record.sealed]
        self.replaced = {id(each.obj) for each in sealed if id(each.obj) in also or each.is_changed()}
        done: set[int] = set()
        # A tuple cannot be changed, so one that holds something new is replaced in its turn.
        while new := self.replaced.union(id(each.obj) for each, _ in found if isinstance(each.obj, tuple)) - done:
            done |= new
            for place in (place for record in records for place in record.open):
                for entry, value in _entries_with(place, new).items():
                    found.setdefault(entry, value)
        self.replaced = done
        return {entry: value for entry, value in found.items() if not isinstance(entry[0].obj, tuple)}

    def reads_command_line(self, code: Iterable[CodeType], named: Iterable[str]) -> bool:
        """`named` are the functions of modules that are called without the code mentioning them."""
        found = uses.Uses(self.names.copy(), set(named))
        for each in code:
            found.update(uses.of_code(each, ""))
        if any(map(_mentions_command_line, self.sources.values())):  # Parsing them is slow.
            for name, source in self.sources.items():
                found.update(uses.of_file(f"{name.replace('.', '/')}.py", source).uses)
        return found.reads_command_line


def named_in(text: bytes) -> set[str]:
    """The user's modules that a pickle or other text leads into, as "nets.Small" does. A library may import those."""
    found = set()
    for module in ownership.users_modules().values():
        name = module.__name__.encode()
        words = re.findall(rb"%s[.:](\w+)" % re.escape(name), text) if name in text else ()
        found |= {module.__name__ for word in words if word.decode() in vars(module)}
    return found


def _entries_with(place: Place, changed: set[int]) -> Changes:
    keys = [key for key, value in place.entries.items() if id(value) in changed]
    if not isinstance(place.obj, dict):
        keys = [places.ALL_ITEMS if key[0] == places.ITEM else key for key in keys]
    return {(place, key): places.read(place.obj, key) for key in keys}


def _record_of(module: ModuleType) -> Record | None:
    """A module has none yet if it has been reloaded, or was imported in a way that could not be watched."""
    if import_hook.is_being_imported(module) or sys.modules.get(module.__name__) is not module:
        return None
    with history.lock:
        record = history.records.get(module.__name__)
        return record if record and record.module is module else Record(module, None, is_doubtful=True)


@functools.lru_cache(maxsize=4096)
def _read(module: ModuleType) -> tuple[bytes, list[str]]:
    """Its source, and the modules that it imports. If it works out the name of one as it runs, any may be meant."""
    source = module_files.source_of(module)
    imported = list(module_files.imported_in(source, module.__package__ or ""))
    if module_files.IMPORTS_BY_NAME.search(source):
        imported += ownership.users_modules()
    return source, imported


@functools.lru_cache(maxsize=4096)
def _mentions_command_line(source: bytes) -> bool:
    return bool(_ANY_COMMAND_LINE_WORD.search(source))
