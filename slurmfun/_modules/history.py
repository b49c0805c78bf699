"""What the script has changed in the user's modules since they were imported.

A job imports each module afresh, so what a module works out on import is the job's own. All that has happened to it
since must be sent. To tell the two apart, each module's places are recorded when its import ends.

A change that is made during the import of another module, as when a plugin registers itself, is that import's *effect*.
It is not sent, since the job repeats the import.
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

    from slurmfun._modules.places import Key, Path

Changes = dict[tuple[Place, "Key"], "Any"]  # The values that entries have now.

_MOST_PLACES = 20_000  # Past this many in a module, containers and instances are sealed.
_CALLS_AND_STORES = ("CALL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "BINARY_OP")

records: dict[str, Record] = {}  # By the name of the module, in the order in which their imports have ended.
by_id: dict[int, Place] = {}
variables_set_by_imports: dict[str, str | None] = {}
lock = _thread.RLock()

os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]

_imports: dict[int, list[tuple[str, Moment]]] = {}  # Those that are under way, for each thread.


class Moment:
    """How things stood when the script began an import. A module may copy from that as it is imported."""

    def __init__(self) -> None:
        from slurmfun._modules import library_options

        self.changes = {entry: value for record in records.values() for entry, value in record.changes.items()}
        self.options = library_options.changed()
        self.variables = dict(os.environ)


class Record:
    """The places of one module. It is `doubtful` if the script may have changed them before they were recorded."""

    def __init__(self, module: ModuleType, moment: Moment | None, *, is_doubtful: bool = False) -> None:
        forget(module.__name__)
        self.module, self.moment, self.is_doubtful = module, moment, is_doubtful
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
                if id(obj) not in by_id and (obj is self.module or places.has_state(obj)):
                    inner = self._add_place(obj, path).items()
                    waiting += [(value, (*path, key)) for key, value in inner if type(value) not in places.ATOMS]
        self.rescan()

    def _add_place(self, obj: object, path: Path) -> dict[Key, Any]:
        """This gives the entries that lead on from it."""
        has_room = len(self.open) < _MOST_PLACES or callable(obj)
        is_open = obj is self.module or (has_room and places.is_open(obj))
        by_id[id(obj)] = place = Place(obj, path, is_sealed=not is_open)
        (self.open if is_open else self.sealed).append(place)
        return place.entries if is_open else _wrapped_by(obj)

    def drop(self, is_dropped: Callable[[Place], bool]) -> None:
        for place in filter(is_dropped, (*self.open, *self.sealed)):
            del by_id[id(place.obj)]
        self.open = list(itertools.filterfalse(is_dropped, self.open))
        self.sealed = list(itertools.filterfalse(is_dropped, self.sealed))
        self.rescan()

    def rescan(self) -> None:
        """Have the next `settle` compare every place."""
        self._objects = [place.obj for place in self.open]
        self._dicts = [each for each in self._objects if isinstance(each, dict)]
        self._dicts += map(places.namespace_of, self._objects)
        self._held = []

    def settle(self, importing: str | None) -> None:
        """Find the changes since the last time. They are the script's, or an effect of the module `importing`."""
        # This runs for each call of an executor, so it first looks at all that the places hold in one quick sweep.
        held = [*gc.get_referents(*self._objects, *self._dicts), *itertools.chain.from_iterable(self._dicts)]
        if len(held) == len(self._held) and all(map(operator.is_, held, self._held)):
            return
        found = {(place, key): value for place in self.open for key, value in place.differences().items()}
        effects = {entry: found.pop(entry) for entry in found.keys() - self.changes.keys()} if importing else {}
        for (place, key), value in effects.items():
            self.changed_by.add(str(importing))
            self._accept(place, key, value)
        self.changes, self._held = found, held

    def _accept(self, place: Place, key: Key, value: object) -> None:
        new = {key: value}
        if key == ALL_ITEMS:
            new = {each: value for each, value in places.entries_of(place.obj).items() if each[0] == ITEM}
            place.entries = {each: value for each, value in place.entries.items() if each[0] != ITEM}
        for key, value in new.items():
            if value is ABSENT:
                del place.entries[key]
            else:
                place.entries[key] = value
                self.add(value, (*place.path, key))


def _wrapped_by(sealed: object) -> dict[Key, Any]:
    """A library's wrapper, such as `functools.cache`, leads on to the user's function."""
    attributes = places.namespace_of(sealed) if callable(sealed) else {}
    return {(places.ATTRIBUTE, name): attributes[name] for name in attributes.keys() & {"__wrapped__"}}


def start(modules: list[ModuleType]) -> None:
    """Record the modules that were imported before slurmfun."""
    is_doubtful = bool(modules) and not _script_has_only_imported()
    for module in modules:
        Record(module, None, is_doubtful=is_doubtful)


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
    with lock:
        under_way = _imports.setdefault(_thread.get_ident(), [])
        settle(list(records.values()), under_way[-1][0] if under_way else None)
        under_way.append((name, under_way[0][1] if under_way else Moment()))


def end_import(name: str) -> None:
    under_way = _imports.get(_thread.get_ident())
    if not under_way or name not in dict(under_way):
        return
    with lock:
        moment = under_way.pop([each for each, _ in under_way].index(name))[1]
        settle(list(records.values()), name)
        if isinstance(module := sys.modules.get(name), ModuleType) and module.__name__ == name:
            Record(module, moment)
        if not under_way:
            from slurmfun._modules import library_options

            library_options.note_effects(moment.options)
            now = dict(os.environ)
            variables_set_by_imports.update({name: now.get(name) for name, _ in now.items() ^ moment.variables.items()})


def forget(name: str) -> None:
    with lock:
        if record := records.pop(name, None):
            record.drop(lambda place: True)


def settle(chosen: Iterable[Record], importing: str | None = None) -> None:
    with lock:
        for record in chosen:
            record.settle(importing)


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
