"""Which of the user's modules some code reaches, and what the script has changed in those."""

import functools
import re
import sys
from collections.abc import Container, Iterable
from types import CodeType, ModuleType

from slurmfun._modules import fresh_import, history, import_hook, module_files, ownership, places, uses
from slurmfun._modules.bytecode import ANY
from slurmfun._modules.history import Changes, ModuleRecord
from slurmfun._modules.places import Place

_ANY_COMMAND_LINE_WORD = "|".join({*uses.COMMAND_LINE_WORDS, *uses.COMMAND_LINE_LIBRARIES}).encode()


class Reach:
    """A module is reached if the code names it, or if a module that is reached imports it, even inside a function."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # Those of libraries too.
        self.named: set[str] = set()  # Those of them that are not reached only through ANY.
        self.sources: dict[str, bytes] = {}  # Those of the user's modules that this process has imported.
        self.replaced: set[int] = set()  # The ids of the sealed places that `changes` has found changed.
        self._records: dict[str, ModuleRecord] = {}

    def add(self, names: Iterable[str]) -> bool:
        """Take in these modules, and those that they lead to. This gives whether any was new."""
        count = len(self.names)
        self._follow(names, self.named)
        if ANY in self.named:
            self._follow(ownership.users_modules(), self.names)
        self.names |= self.named
        return len(self.names) > count

    def _follow(self, names: Iterable[str], seen: set[str]) -> None:
        waiting = list(set(names) - seen)
        modules = ownership.users_modules() if waiting else {}
        for name in waiting:
            if not name or name in seen:
                continue
            seen.add(name)
            waiting.append(name.rpartition(".")[0])
            if module := modules.get(name):
                self.sources[name], imported = _read(module)
                waiting += imported
                if record := _record_of(module):
                    self._records[name] = record
                    waiting += record.changed_by

    def records(self) -> list[ModuleRecord]:
        """The records of the user's modules that are reached, in the order in which their imports began."""
        found = sorted(self._records.values(), key=lambda record: record.number)
        unsure = [record for record in found if not record.is_exact]
        if unsure and (any(record.is_doubtful for record in unsure) or self._may_have_effects_of_others()):
            fresh_import.remove_doubt(unsure)
        return found

    def _may_have_effects_of_others(self) -> bool:
        """Whether an import that was not watched, and that a job will not repeat, may have changed these modules."""
        unwatched = (each for name, each in history.records.copy().items() if not (each.moment or name in self.names))
        return any(not self._records.keys().isdisjoint(_read(each.module)[1]) for each in unwatched)

    def has(self, place: Place) -> bool:
        return place.path[0] in self._records

    def changes(self, also: Container[int] = ()) -> Changes:
        """The changes to these modules. This also sets `replaced`.

        A sealed place that has changed, or whose id is in `also`, is a new value of each entry that holds it.
        """
        records = self.records()
        found = history.changes_in(records)
        sealed = [each for record in records for each in record.sealed]
        changed = {id(each.obj) for each in sealed if id(each.obj) in also or each.is_changed()}
        self.replaced = set()
        while True:
            # A tuple cannot be changed, so one that holds something new is replaced in its turn.
            changed.update(id(place.obj) for place, _ in found if isinstance(place.obj, tuple))
            if changed == self.replaced:
                return {entry: value for entry, value in found.items() if not isinstance(entry[0].obj, tuple)}
            new = changed - self.replaced
            for place in (place for record in records for place in record.open):
                for entry, value in _entries_with(place, new).items():
                    found.setdefault(entry, value)
            self.replaced |= changed

    def mentions(self, pattern: bytes) -> bool:
        """Whether the source of one of the user's modules has this pattern in it."""
        return any(_has(source, pattern) for source in self.sources.values())

    def reads_command_line(self, code: Iterable[CodeType], named: Iterable[str]) -> bool:
        """Whether the code can read `sys.argv`. `named` are functions of modules that it calls without a mention."""
        found = uses.Uses(self.names.copy(), set(named))
        for each in code:
            found.update(uses.of_code(each, ""))
        if self.mentions(_ANY_COMMAND_LINE_WORD):  # Parsing them is slow.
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


def _record_of(module: ModuleType) -> ModuleRecord | None:
    """A module has none yet if it has been reloaded, or was imported in a way that could not be watched."""
    if import_hook.is_being_imported(module) or sys.modules.get(module.__name__) is not module:
        return None
    record = history.records.get(module.__name__)
    return record if record and record.module is module else ModuleRecord(module, is_doubtful=True)


@functools.lru_cache(maxsize=4096)
def _read(module: ModuleType) -> tuple[bytes, tuple[str, ...]]:
    """Its source, and the modules that it imports."""
    source = module_files.source_of(module)
    return source, module_files.imported_in(source, module.__package__ or "")


@functools.lru_cache(maxsize=16384)
def _has(source: bytes, pattern: bytes) -> bool:
    return bool(re.search(pattern, source))
