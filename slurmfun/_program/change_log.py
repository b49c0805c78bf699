"""Making the script's changes to the user's modules in a job, and taking them back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from slurmfun._modules import history, places
from slurmfun._modules.places import ABSENT

if TYPE_CHECKING:
    from slurmfun._modules.history import Changes
    from slurmfun._modules.places import Key, Path

_REGISTRY = ((places.ATTRIBUTE, "registry"), (places.ATTRIBUTE, "mapping"))


class ChangeLog:
    """Changes the entries of modules, and can take that back."""

    def __init__(self) -> None:
        self.replaced: list[tuple[object, Key, Any]] = []  # Each entry that was written, with its earlier value.

    def change(self, path: Path, key: Key, value: object = ABSENT) -> None:
        self.write(history.find(path), key, value)

    def write(self, obj: object, key: Key, value: object) -> None:
        self.replaced.append((obj, key, places.read(obj, key)))
        _write(obj, key, value)

    def revert(self, changes: Changes) -> None:
        """Give these entries the values that they had after their imports."""
        for place, key in changes:
            if (original := place.original(key)) is not places.UNKNOWN:
                self.write(place.obj, key, original)

    def suspend(self, other: ChangeLog) -> None:
        """Take back what another log has done, until this one is undone."""
        for change in reversed(other.replaced):
            self.write(*change)

    def undo(self) -> None:
        while self.replaced:
            _write(*self.replaced.pop())


def _write(obj: object, key: Key, value: object) -> None:
    """A function under `functools.singledispatch` remembers what it has found in its registry."""
    places.write(obj, key, value)
    if (place := history.by_id.get(id(obj))) and place.path[-2:] == _REGISTRY:
        getattr(history.find(place.path[:-2]), "_clear_cache", tuple)()


def as_arguments(changes: Changes) -> list[tuple[Any, ...]]:
    """For each change, the arguments of `ChangeLog.change`."""
    return [(place.path, key, *([] if value is ABSENT else [value])) for (place, key), value in changes.items()]
