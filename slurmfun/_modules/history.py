"""What the script has changed in the user's modules since they were imported.

A job imports each module afresh, so what a module works out on import is the job's own. All that has happened to it
since must be sent. To tell the two apart, each module's places are recorded when its import ends.

A change that is made during the import of another module, as when a plugin registers itself, is that import's *effect*.
It is not sent, since the job repeats the import. Until that import has ended, it counts as the script's.

This runs inside the user's imports. So it must not raise, and it holds no lock while it pickles the user's objects.
"""

from __future__ import annotations

import _thread
import contextlib
import gc
import itertools
import operator
import os
import sys
from types import ModuleType

from slurmfun._modules import places
from slurmfun._modules.places import ABSENT, ALL_ITEMS, ITEM, Place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from slurmfun._modules.library_options import ValuesByLibrary
    from slurmfun._modules.places import Key, Path

Changes = dict[tuple[Place, "Key"], "Any"]  # The values that entries have now.

_MOST_PLACES = 20_000  # Past this many in a module, containers and instances are sealed.
# Looking at every module around every import takes quadratic time. So past this many modules, the effects of an inner
# import count as those of the import that it is a part of.
_MOST_MODULES = 100
_CALLS_AND_STORES = ("CALL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "BINARY_OP")

records: dict[str, ModuleRecord] = {}  # By the name of the module.
by_id: dict[int, Place] = {}
variables_set_by_imports: set[str] = set()
lock = _thread.RLock()

os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]

_imports: dict[int, list[_RunningImport]] = {}  # Those that are under way, for each thread.
_numbers = itertools.count()
SCRIPTS_THREAD = _thread.get_ident()  # While another thread imports, the script goes on, and may change anything.


class Moment:
    """How things stood when the script began an import. A module may copy from that as it is imported."""

    def __init__(self) -> None:
        self.changes = _all_changes()
        # The script may go on to change what it has put into a module.
        self.values = {entry: places.shallow_copy(value) for entry, value in self.changes.items()}
        self.made = {id(value) for value in self.changes.values() if type(value) not in places.ATOMS}
        self.variables = dict(os.environ)
        self.options: ValuesByLibrary = {}
        with contextlib.suppress(Exception):  # `map` will report it.
            self.options = _library_options().changed()


class _RunningImport:
    """An import that is under way. `earlier` are the changes that are not its effects, if it is to have any."""

    def __init__(self, name: str, moment: Moment, earlier: Changes | None) -> None:
        self.name, self.moment, self.earlier = name, moment, earlier
        self.number = next(_numbers)


class ModuleRecord:
    """The places of one module. Without `imported`, its import was not watched, and the script may have changed it."""

    def __init__(
        self, module: ModuleType, imported: _RunningImport | None = None, *, is_doubtful: bool = False
    ) -> None:
        forget(module.__name__)
        self.module, self.is_doubtful = module, is_doubtful
        self.moment = imported.moment if imported else None
        self.number = imported.number if imported else next(_numbers)  # This is the order in which the imports began.
        self.is_exact = bool(imported)  # Whether it is known to be as its own import has left the module.
        self.changes: Changes = {}  # As `settle` has last found them, apart from those inside sealed places.
        self.changed_by: set[str] = set()  # The modules whose imports have had an effect on it.
        self.open: list[Place] = []
        self.sealed: list[Place] = []
        self._held: list[object] = []
        self.add(module, (module.__name__,))
        records[module.__name__] = self

    def add(self, first: object, path: Path) -> None:
        waiting = [(first, path)]
        for obj, path in waiting:
            with contextlib.suppress(Exception):  # No odd object may make the user's import fail.
                if id(obj) not in by_id and obj is not places.UNKNOWN and (obj is self.module or places.has_state(obj)):
                    inner = self._add_place(obj, path).items()
                    waiting += [(value, (*path, key)) for key, value in inner if type(value) not in places.ATOMS]
        self.rescan()

    def _add_place(self, obj: object, path: Path) -> dict[Key, Any]:
        """This gives the entries that lead on from it."""
        has_room = len(self.open) < _MOST_PLACES or callable(obj)
        is_open = obj is self.module or (has_room and places.is_open(obj))
        by_id[id(obj)] = place = Place(obj, path, is_sealed=not is_open)
        (self.open if is_open else self.sealed).append(place)
        place.entries |= {key: places.UNKNOWN for key, value in place.entries.items() if self._is_scripts(value)}
        return place.entries if is_open else _wrapped_by(obj)

    def _is_scripts(self, value: object) -> bool:
        """Whether the import has taken this from the script. It is sent, so that the job has it only once as well."""
        is_made = self.moment is not None and id(value) in self.moment.made
        return (is_made or type(value).__module__ == "__main__") and id(value) not in by_id

    def drop(self, is_dropped: Callable[[Place], bool]) -> None:
        for place in filter(is_dropped, (*self.open, *self.sealed)):
            by_id.pop(id(place.obj), None)
        self.open = list(itertools.filterfalse(is_dropped, self.open))
        self.sealed = list(itertools.filterfalse(is_dropped, self.sealed))
        self.rescan()

    def rescan(self) -> None:
        """Have the next `settle` compare every place."""
        self._objects = [place.obj for place in self.open]
        self._dicts = [each for each in self._objects if isinstance(each, dict)]
        self._dicts += map(places.namespace_of, self._objects)
        self._per_thread = [each for each in self._objects if isinstance(each, places.PER_THREAD)]
        self._held = []

    def settle(self) -> None:
        """Bring `changes` up to date."""
        # This runs for each call of an executor, so it first looks at all that the places hold in one quick sweep.
        held = [*gc.get_referents(*self._objects, *self._dicts), *itertools.chain.from_iterable(self._dicts)]
        for each in self._per_thread:
            held += itertools.chain.from_iterable((key[1], value) for key, value in places.entries_of(each).items())
        if len(held) != len(self._held) or not all(map(operator.is_, held, self._held)):
            self.changes = {(place, key): value for place in self.open for key, value in place.differences().items()}
            self._held = held

    def accept(self, place: Place, key: Key, importer: str) -> None:
        """Take a change for the effect of another module's import."""
        with lock:
            new = {key: self.changes.pop((place, key), ABSENT)}
            if key == ALL_ITEMS:
                new = {each: value for each, value in places.entries_of(place.obj).items() if each[0] == ITEM}
                place.entries = {each: value for each, value in place.entries.items() if each[0] != ITEM}
            place.entries = {each: value for each, value in (place.entries | new).items() if value is not ABSENT}
            self.changed_by.add(importer)
        for each, value in new.items():
            if value is not ABSENT:
                self.add(value, (*place.path, each))


def _wrapped_by(sealed: object) -> dict[Key, Any]:
    """A library's wrapper, such as `functools.cache`, leads on to the user's function."""
    attributes = places.namespace_of(sealed) if callable(sealed) else {}
    return {(places.ATTRIBUTE, name): attributes[name] for name in attributes.keys() & {"__wrapped__"}}


def start(modules: list[ModuleType]) -> None:
    """Record the modules that were imported before slurmfun."""
    is_doubtful = bool(modules) and not _script_has_only_imported()
    for module in modules:
        ModuleRecord(module, is_doubtful=is_doubtful)
    with contextlib.suppress(Exception):
        if modules:
            _library_options().note_effects({})


def _library_options() -> Any:
    """A script that imports none of the user's modules need not wait for this one."""
    from slurmfun._modules import library_options

    return library_options


def _script_has_only_imported() -> bool:
    import opcode

    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "__main__":
        frame = frame.f_back
    if not frame or frame.f_code.co_name != "<module>" or "__file__" not in frame.f_globals:
        return False
    done = frame.f_code.co_code[: frame.f_lasti : 2]
    return not any(opcode.opname[operation].startswith(_CALLS_AND_STORES) for operation in set(done))


def begin_import(name: str) -> None:
    under_way = _imports.setdefault(_thread.get_ident(), [])
    moment, earlier = under_way[0].moment if under_way else Moment(), None
    if _thread.get_ident() == SCRIPTS_THREAD and (not under_way or len(records) <= _MOST_MODULES):
        earlier = _all_changes() if under_way else moment.changes
    under_way.append(_RunningImport(name, moment, earlier))


def end_import(name: str) -> None:
    under_way = _imports.get(_thread.get_ident(), [])
    if not (ended := next((each for each in under_way if each.name == name), None)):
        return
    under_way.remove(ended)
    if isinstance(module := sys.modules.get(name), ModuleType):  # Otherwise it has failed, and no job repeats it.
        if ended.earlier is not None:
            _take_effects(name, ended.earlier)
        if module.__name__ == name:
            ModuleRecord(module, ended)
    if not under_way:
        with contextlib.suppress(Exception):
            _library_options().note_effects(ended.moment.options)
        variables_set_by_imports.update(name for name, _ in dict(os.environ).items() ^ ended.moment.variables.items())


def _take_effects(importer: str, earlier: Changes) -> None:
    """An entry that had been changed before the import stays a change, even if the import has had a part in it."""
    for (place, key), value in _all_changes().items():
        if not (record := records.get(place.path[0])) or place.original(key) is places.UNKNOWN:
            continue
        if (place, key) not in earlier:
            record.accept(place, key, importer)
        elif not places.is_same(key, value, earlier[place, key]):
            record.changed_by.add(importer)


def _all_changes() -> Changes:
    """A module that has been taken out of `sys.modules` does not count, since its name may now be another's."""
    return changes_in([each for name, each in list(records.items()) if sys.modules.get(name) is each.module])


def forget(name: str) -> None:
    with lock:
        if record := records.pop(name, None):
            record.drop(lambda place: True)


def changes_in(chosen: Iterable[ModuleRecord]) -> Changes:
    """The changes that these modules have now, apart from those inside sealed places."""
    found: Changes = {}
    with lock:
        for record in chosen:
            record.settle()
            found |= record.changes
    return found


def find(path: Path) -> Any:
    """The object that a path leads to in this process. That imports its module."""
    __import__(path[0])
    obj = sys.modules[path[0]]
    for key in path[1:]:
        place = by_id.get(id(obj))
        obj = (place.entries if place and place.entries else places.entries_of(obj)).get(key, ABSENT)
        if obj is ABSENT:
            raise LookupError(f"the script has {places.label_of(path)}, and a fresh import of {path[0]} does not")
    return obj
