"""The objects that a function uses, found by following the names in its code from one object to the next."""

import functools
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from slurmfun._modules import ownership, places
from slurmfun._modules.bytecode import words_in
from slurmfun._program.pickling import definitions, reductions

PICKED = "[...]"  # In a name, this stands for one of several items, of which each call may pick another.

_MOST_ITEMS = 1000  # A larger container holds data, and is not searched.

Named = tuple[str, Any]


class Found(NamedTuple):
    obj: object
    names: list[str]  # The ways in which the code leads to it, such as `self.rng`.


class Usage:
    """What the code may use or, with `is_certain`, what it uses whatever its arguments are.

    `words` are those of the code that is in use, as `words_in` gives them. `found` has the wanted objects by id.
    """

    def __init__(
        self,
        roots: list[Any],
        is_wanted: Callable[[type], bool],
        named: Iterable[str] = (),
        *,
        is_certain: bool = False,
    ) -> None:
        self.words = {".__call__", *(f".{name}" for name in named)}
        self.found: dict[int, Found] = {}
        self._is_wanted: Callable[[type], bool] = functools.cache(is_wanted)
        self._is_certain = is_certain
        count = 0
        while count < len(self.words):  # A method that is reached later may use more of an object.
            count = len(self.words)
            self._walk([(each.__name__ if isinstance(each, ModuleType | type) else "self", each) for each in roots])

    def _walk(self, waiting: list[Named]) -> None:
        self.found, seen = {}, set()
        for name, obj in waiting:
            if self._is_wanted(type(obj)):
                self.found.setdefault(id(obj), Found(obj, [])).names.append(name)
            elif id(obj) not in seen:
                seen.add(id(obj))
                waiting += [each for each in self._held_by(name, obj) if type(each[1]) not in places.ATOMS]

    def _held_by(self, name: str, obj: Any) -> Iterator[Named]:
        cls = type(obj)
        if cls is FunctionType:
            yield from self._variables(obj)
        elif cls is functools.partial:
            yield from ((name, each) for each in (obj.func, *obj.args, *obj.keywords.values()))
        elif cls in (MethodType, BuiltinFunctionType):
            yield from ((name, each) for each in (obj.__self__, getattr(obj, "__func__", None)))
        elif cls is ownership.CACHED_FUNCTION:
            yield name, obj.__wrapped__
            yield from ((f"{name}()", result) for *_, result in reductions.cached_results(obj) if not self._is_certain)
        elif issubclass(cls, dict | list | tuple):
            yield from self._items(name, obj) if len(obj) <= _MOST_ITEMS else ()
        elif cls in (staticmethod, classmethod, property):
            yield name, obj.fget if cls is property else obj.__func__
        elif issubclass(cls, ModuleType):
            yield from self._attributes(name, obj) if ownership.is_users(obj.__name__) else ()
        elif issubclass(cls, type):
            for base in obj.__mro__:
                yield from self._attributes(name, base) if ownership.is_users(base.__module__) else ()
        elif ownership.is_users(cls.__module__) or places.is_open(obj):
            yield from (*self._attributes(name, obj), (name, cls))
        elif cls.__name__ == "DataLoader" and not getattr(obj, "num_workers", True):  # Its own draws seed workers.
            yield from ((name, each) for each in (obj.dataset, obj.sampler, obj.batch_sampler) if not self._is_certain)
        elif not self._is_certain:  # What a library does with its object is not known.
            yield from ((name, each) for each in places.namespace_of(obj).values())

    def _variables(self, function: FunctionType) -> Iterator[Named]:
        if not ownership.is_users(function.__globals__.get("__name__")):
            yield from definitions.closure_of(function).items() if not self._is_certain else ()
            return
        self.words |= (own := words_in(function.__code__, is_certain=self._is_certain))
        variables = definitions.globals_of(function) | definitions.closure_of(function)
        yield from ((name, value) for name, value in variables.items() if name in own)
        yield from definitions.defaults_of(function).items() if not self._is_certain else ()

    def _items(self, name: str, container: Any) -> Iterator[Named]:
        is_picked = len(container) > 1 and f"in {name.rpartition('.')[2]}" not in self.words
        for key, value in dict.items(container) if isinstance(container, dict) else enumerate(container):
            if type(key) is str and (repr(key) in self.words or f".{key}" in self.words):
                yield f"{name}[{key!r}]", value
            elif not self._is_certain or len(container) == 1:
                yield name + PICKED * is_picked, value

    def _attributes(self, name: str, owner: object) -> Iterator[Named]:
        for (kind, key), value in places.entries_of(owner).items():
            if kind == places.ATTRIBUTE and self._is_used(name, owner, key):
                yield f"{name}.{key}", value

    def _is_used(self, name: str, owner: object, attribute: str) -> bool:
        if self._is_certain:
            return (f"{name}.{attribute}" if isinstance(owner, ModuleType) else f".{attribute}") in self.words
        # Python and libraries use the attributes of classes and instances without the code naming them.
        return not isinstance(owner, ModuleType) or not self.words.isdisjoint((f".{attribute}", repr(attribute)))
