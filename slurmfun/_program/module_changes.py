"""Which of the script's changes to the user's modules travel, and making those changes in a job."""

from __future__ import annotations

from types import GeneratorType
from typing import TYPE_CHECKING, Any

from slurmfun._errors import SerializationError
from slurmfun._modules import history, places
from slurmfun._modules.places import ABSENT, ALL_ITEMS, Place

if TYPE_CHECKING:
    from slurmfun._modules.history import Changes
    from slurmfun._modules.places import Key, Path


def travelling(changes: Changes) -> Changes:
    """A resource, such as a connection, is the job's own. Anything else that cannot be pickled is refused."""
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
        elif type(value) is GeneratorType or not _is_for_a_resource(place, key, value):
            raise SerializationError(
                f"the script has given {places.label_of((*place.path, key))} another value, a {type(value).__name__}, "
                "which cannot be pickled. Set it in an initializer instead."
            )
    return found


def _is_for_a_resource(place: Place, key: Key, value: object) -> bool:
    """Whether the module has left the entry to be filled when it is needed, or has put a resource there itself."""
    original = place.original(key)
    if original is None or original is ABSENT or original is places.UNKNOWN or original is value:
        return True
    if key == ALL_ITEMS or type(original) in (dict, list):
        return not original or places.checksum_of(original) is None
    return not places.is_open(original) and places.checksum_of(original) is None


class ChangeLog:
    """Changes the entries of modules, and can take that back."""

    def __init__(self) -> None:
        self._replaced: list[tuple[object, Key, Any]] = []

    def change(self, path: Path, key: Key, value: object = ABSENT) -> None:
        self.write(history.find(path), key, value)

    def write(self, obj: object, key: Key, value: object) -> None:
        self._replaced.append((obj, key, places.read(obj, key)))
        places.write(obj, key, value)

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
            places.write(*self._replaced.pop())


def as_arguments(changes: Changes) -> list[tuple[Any, ...]]:
    """For each change, the arguments of `ChangeLog.change`."""
    return [(place.path, key, *([] if value is ABSENT else [value])) for (place, key), value in changes.items()]
