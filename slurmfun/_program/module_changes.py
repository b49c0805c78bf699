"""Which of the script's changes to the user's modules travel, and making those changes in a job."""

from __future__ import annotations

import functools
import io
from types import FunctionType, GeneratorType, ModuleType
from typing import TYPE_CHECKING, Any

from slurmfun._errors import SerializationError
from slurmfun._modules import history, places
from slurmfun._modules.places import ABSENT, ALL_ITEMS, Place
from slurmfun._program.missing import Missing

if TYPE_CHECKING:
    from slurmfun._modules.history import Changes
    from slurmfun._modules.places import Key, Path

_BEAR_ON_NO_VALUE = {"concurrent", "multiprocessing", "threading", "queue", "logging", "tqdm"}
_REGISTRY = ((places.ATTRIBUTE, "registry"), (places.ATTRIBUTE, "mapping"))


def travelling(changes: Changes) -> Changes:
    """The values to send. One that cannot be pickled is left to the job, made an error to use, or refused."""
    from slurmfun._program import unpicklable
    from slurmfun._program.packing import can_pickle

    found = {}
    for (place, key), value in changes.items():
        if type(value) in places.ATOMS or value is ABSENT or can_pickle(value):
            found[place, key] = value
            continue
        unpicklable.renew_locks(value)
        if can_pickle(value) or (unpicklable.find_substitutes([value]) and can_pickle(value)):
            found[place, key] = value
            continue
        words = (
            f"{places.label_of((*place.path, key))} has been given another value, of the type {type(value).__name__}, "
            "which cannot be pickled. Set it in an initializer instead."
        )
        if not _is_for_a_resource(place.original(key), key, value):
            raise SerializationError(words)
        if not _is_jobs_own(place, key, value):
            found[place, key] = _missing(words)
    return found


def _is_empty(original: object) -> bool:
    """Whether the import has left nothing in an entry, as far as that is known."""
    return original is None or original is ABSENT or original is places.UNKNOWN


def _is_for_a_resource(original: object, key: Key, value: object) -> bool:
    """Whether the module has left the entry empty, or has put a resource, such as a connection, there itself."""
    if _is_empty(original) or original is value:
        return True
    if key == ALL_ITEMS or type(original) in (dict, list):
        return not original or places.checksum_of(original) is None
    return not places.is_open(original) and places.checksum_of(original) is None


def _is_jobs_own(place: Place, key: Key, value: Any) -> bool:
    """Whether a job may do without this resource, or with the one that its own import of the module gives.

    It may not if the script has exchanged one database for another, or if the resource is only a part of the value.
    """
    original = place.original(key)
    was_empty = _is_empty(original)
    if not isinstance(place.obj, ModuleType) or original is value or _sets_itself(place, key[1], was_empty=was_empty):
        return True
    if type(value) is GeneratorType or places.is_open(value):
        return False
    is_output = isinstance(value, io.IOBase) and (value.closed or not value.readable())
    return was_empty or is_output or type(value).__module__.partition(".")[0] in _BEAR_ON_NO_VALUE


def _sets_itself(place: Place, name: str, *, was_empty: bool) -> bool:
    """Whether a function of the module sets this name without being given anything, or fills it when it is needed."""
    from slurmfun._modules.bytecode import words_in

    record = history.records[place.path[0]]
    for code in (each.obj.__code__ for each in record.open if type(each.obj) is FunctionType):
        if f"{name}=" in words_in(code, is_certain=False):
            parameters = code.co_argcount + code.co_kwonlyargcount
            certain = words_in(code, is_certain=True)
            looks_first = f"{name}=" not in certain or not certain.isdisjoint((name, f".{name}"))
            if not parameters or (was_empty and looks_first):
                return True
    return False


@functools.cache  # An executor tells by identity that a change is still the same.
def _missing(words: str) -> object:
    from slurmfun._program.definitions import Step

    return Step(Missing, words)


class ChangeLog:
    """Changes the entries of modules, and can take that back."""

    def __init__(self) -> None:
        self._replaced: list[tuple[object, Key, Any]] = []

    def change(self, path: Path, key: Key, value: object = ABSENT) -> None:
        self.write(history.find(path), key, value)

    def write(self, obj: object, key: Key, value: object) -> None:
        self._replaced.append((obj, key, places.read(obj, key)))
        _write(obj, key, value)

    def revert(self, changes: Changes) -> None:
        """Give these entries the values that they had after their imports."""
        for place, key in changes:
            if (original := place.original(key)) is not places.UNKNOWN:
                self.write(place.obj, key, original)

    def suspend(self, other: ChangeLog) -> None:
        """Take back what another log has done, until this one is undone."""
        for change in reversed(other._replaced):
            self.write(*change)

    def undo(self) -> None:
        while self._replaced:
            _write(*self._replaced.pop())


def _write(obj: object, key: Key, value: object) -> None:
    """A function under `functools.singledispatch` remembers what it has found in its registry."""
    places.write(obj, key, value)
    if (place := history.by_id.get(id(obj))) and place.path[-2:] == _REGISTRY:
        getattr(history.find(place.path[:-2]), "_clear_cache", tuple)()


def as_arguments(changes: Changes) -> list[tuple[Any, ...]]:
    """For each change, the arguments of `ChangeLog.change`."""
    return [(place.path, key, *([] if value is ABSENT else [value])) for (place, key), value in changes.items()]
