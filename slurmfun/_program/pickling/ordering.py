"""Choosing the order in which the parts of definitions are loaded.

Loading an instance runs code of its class, such as `__new__`, `__setstate__` and `__hash__`. A class's methods may in
turn use its own instances. So all that needs no such code is loaded first, methods included, and the instances follow.
"""

import enum
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from slurmfun._program.loader import Loader
from slurmfun._program.pickling.definitions import Part
from slurmfun._program.script_loader import ScriptLoader

_METHODS = (type, FunctionType, staticmethod, classmethod, property, functools.cached_property)


class Stage(enum.IntEnum):
    PLAIN_DATA = 0
    METHODS = 1
    DATA_WITH_DEFINITIONS = 2  # A library's object, such as a sorted list, may call a function as it is loaded.
    INSTANCES = 3


class Contents(NamedTuple):
    """What a value holds, not counting what is inside the definitions that it holds."""

    definitions: list[Any]
    instances_of: list[type]  # The classes among those definitions of which it has instances.


class Survey:
    """Finds all the definitions that a value leads to, and their parts."""

    def __init__(self, contents_of: Callable[[object], Contents], parts_of: Callable[[Any], list[Part]]) -> None:
        self.definitions: dict[int, Any] = {}
        self._contents_of, self._parts_of = contents_of, parts_of
        self._parts: dict[object, tuple[Part, Contents]] = {}
        self._owned: dict[int, list[Contents]] = {}  # For each definition, what its parts hold.
        self._reach: dict[int, int] = {}

    def add(self, value: object) -> None:
        waiting = list(self._contents_of(value).definitions)
        for definition in waiting:
            if id(definition) in self.definitions:
                continue
            self.definitions[id(definition)] = definition
            parts = self._parts_of(definition)
            for part in parts:
                if part.id not in self._parts:
                    self._parts[part.id] = part, self._contents_of(part.value)
            owned = [self._parts[part.id][1] for part in parts]
            if isinstance(definition, type):
                owned.append(self._contents_of((type(definition), definition.__bases__)))
            self._owned[id(definition)] = owned
            waiting += [each for contents in owned for each in contents.definitions]

    def ordered_parts(self, script: list[str]) -> list[Part]:
        """`script` has the script's names, in the order in which it has made them."""
        positions = {name: position for position, name in enumerate(script)}

        def rank(entry: tuple[Part, Contents]) -> tuple[int, ...]:
            part, contents = entry
            if part.method is ScriptLoader.require:  # That may load instances too.
                return (Stage.INSTANCES,)
            if not contents.definitions and not contents.instances_of:
                return (Stage.PLAIN_DATA,)
            if not contents.instances_of:
                return (Stage.METHODS if isinstance(part.value, _METHODS) else Stage.DATA_WITH_DEFINITIONS,)
            # If one class needs another but not the other way round, it reaches more definitions, and so comes later.
            reach = max(map(self._reach_of, contents.instances_of))
            is_global = part.method in (Loader.set_global, Loader.set_global_if_missing)
            return Stage.INSTANCES, reach, positions.get(part.place[1], 0) if is_global else -1

        return [part for part, _ in sorted(self._parts.values(), key=rank)]

    def _reach_of(self, cls: type) -> int:
        if id(cls) not in self._reach:
            reached, waiting = {id(cls)}, [id(cls)]
            while waiting:
                found = {id(each) for contents in self._owned.get(waiting.pop(), ()) for each in contents.definitions}
                waiting += found - reached
                reached |= found
            self._reach[id(cls)] = len(reached)
        return self._reach[id(cls)]
