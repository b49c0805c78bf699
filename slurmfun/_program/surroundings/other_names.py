"""The names of the script that the function does not reach.

Code can still ask for them, as `pickle.load` and `typing.get_type_hints` do. So every class, function and import of the
script travels, each in a pickle of its own, with the plain numbers that it uses. All other data stays at home, whether
it is a global, an attribute of a class or a default. The job says so if it is used after all.
"""

import functools
import logging
import operator
import sys
from collections.abc import Container, Iterable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from slurmfun._modules import ownership, places
from slurmfun._modules.ownership import script
from slurmfun._program import variables
from slurmfun._program.pickling import definitions, reductions
from slurmfun._program.pickling.definitions import Part
from slurmfun._program.pickling.packing import Pass, ScriptPacker
from slurmfun._program.script import names_in_annotations, users_names
from slurmfun._program.script_loader import NOT_REACHED, ScriptLoader

_HOLDS_A_VARIABLE = "it holds the value of an environment variable, which is never stored"
_KEPT_BY_LIBRARIES = {"_fields", "_field_defaults", "_abc_impl", "model_config", "_member_names_"}


class _Pickled(NamedTuple):
    identity: list[object]
    data: bytes
    needs: list[str]
    reason: str = ""  # Why it stays at home, if it does.


class OtherNames:
    """An executor keeps one, and then only a name that has changed is pickled again."""

    def __init__(self) -> None:
        self._known: dict[str, _Pickled] = {}

    def pack(self, reached: Container[str]) -> tuple[dict[str, bytes], dict[str, str]]:
        """The pickles, and why each other name has none. Those in `reached`, which the function looks up, go whole."""
        names = users_names()
        pickles, left_behind = {}, dict.fromkeys(names, NOT_REACHED)
        waiting = [name for name, value in names.items() if name in reached or is_code(value)]
        for name in waiting:
            if name in pickles or name not in names:
                continue
            pickled = _pack(names[name], is_whole=True) if name in reached else self._without_data(name, names)
            if pickled.reason:
                left_behind[name] = pickled.reason
            else:
                pickles[name] = pickled.data
                del left_behind[name]
                waiting += pickled.needs
        return pickles, left_behind

    def _without_data(self, name: str, names: dict[str, Any]) -> _Pickled:
        if known := self._known.get(name):
            identity = _identity(names[name], known.needs)
            if len(identity) == len(known.identity) and all(map(operator.is_, identity, known.identity)):
                return known
        if _is_data(names[name]):
            return _Pickled([], b"", [], NOT_REACHED)
        self._known[name] = _pack(names[name], is_whole=False)
        return self._known[name]


def _pack(value: object, *, is_whole: bool) -> _Pickled:
    packer = _NamePacker(value, is_whole=is_whole)
    try:
        pickled = packer.pickle(value)
        holds_variable = variables.are_in({each for each in pickled.objects() if type(each) is str} - packer.words)
        pieces = packer.finish(pickled)
    except Exception as error:
        return _Pickled(_identity(value, []), b"", [], f"it cannot be pickled ({error})")
    if holds_variable:
        return _Pickled(_identity(value, []), b"", [], _HOLDS_A_VARIABLE)
    return _Pickled(_identity(value, packer.needs), b"".join(pieces), packer.needs)


class _NamePacker(ScriptPacker):
    """Pickles one name's value. The script's globals are referred to by name, and so is data that stays at home."""

    def __init__(self, own: object, *, is_whole: bool) -> None:
        super().__init__()
        self.needs: list[str] = []
        self._own, self._is_whole = own, is_whole
        names = {} if isinstance(own, (ModuleType, *places.ATOMS)) else users_names()
        self._named = {
            id(each): name for name, each in names.items() if type(each) not in places.ATOMS and _is_data(each)
        }
        self._unnamed: dict[int, str] = {}  # By id, what to call other data.
        self.words: set[str] = set()  # A text that is also a name in the code is the same object, and has to travel.

    def new_pass(self, cls: Any = Pass, *arguments: object) -> Any:
        latest = cls(self, *arguments)

        def name_for(obj: object) -> str | None:
            name = None if obj is self._own else self._named.get(id(obj)) or self._unnamed.get(id(obj))
            if name is None or (type(obj) is str and obj in self.words):
                return None
            self.needs.append(name)
            latest.note_instance(object)
            return name

        latest.persistent_id = name_for
        return latest

    def is_there_already(self, obj: object) -> bool:
        return obj is not self._own and id(obj) in self._named

    def reference(self, obj: Any) -> tuple[Any, ...] | None:
        if isinstance(obj, functools.partial):
            self._hold_back("an argument of a partial", (*obj.args, *obj.keywords.values()))
        return super().reference(obj)

    def reduce_cached(self, cached: Any) -> Any:
        return reductions.reduce_cached(cached, with_results=False) if reductions.is_cached_by_value(cached) else None

    def parts(self, definition: Any) -> list[Part]:
        self.words.update(["__main__", definition.__name__, definition.__qualname__, *vars(definition)])
        self.words.add(str(definition.__doc__))
        self.words.update(name for name in getattr(definition, "__dataclass_fields__", ()))
        for name, value in _held_by(definition):
            self.words.add(name)
            self._hold_back(f"{name} in {definition.__qualname__}", [value])
        parts = super().parts(definition)
        if hasattr(definition, "__dataclass_fields__") and not self._is_whole:  # Its docstring may show its defaults.
            parts = [part for part in parts if part.place[1:] != ("__doc__",)]
        return [*parts, *self._require(names_in_annotations(definition))]

    def global_parts(self, function: FunctionType) -> Iterator[Part]:
        used = definitions.globals_of(function)
        if function.__globals__ is script():
            return iter(self._require(list(used)))
        for name in used if ownership.is_users(function.__globals__.get("__name__")) else ():
            self._hold_back(f"{function.__globals__['__name__']}.{name}", [used[name]])
        return super().global_parts(function)

    def _hold_back(self, name: str, found: Iterable[object]) -> None:
        if not self._is_whole:
            self._unnamed |= {id(each): name for each in found if _is_data(each)}

    def _require(self, names: list[str]) -> list[Part]:
        self.needs += names
        self.words.update(names)
        return [Part(ScriptLoader.require, (sys.intern(name),), None) for name in names]


def _held_by(definition: Any) -> Iterator[tuple[str, object]]:
    """The attributes, defaults and closure variables that the script may have given it."""
    own = {name: value for name, value in vars(definition).items() if not (name[0] == name[-1] == "_")}
    if isinstance(definition, type):
        yield from ((name, value) for name, value in own.items() if name not in _KEPT_BY_LIBRARIES)
        for table in ("__pydantic_fields__", "__private_attributes__"):
            yield from ((name, field.default) for name, field in vars(definition).get(table, {}).items())
        return
    yield from definitions.defaults_of(definition).items()
    own |= definitions.closure_of(definition)
    is_users = ownership.is_users(definition.__globals__.get("__name__"))  # A library's wrapper has records of its own.
    yield from ((name, value) for name, value in own.items() if is_users or type(value) in (str, bytes))


def _identity(value: Any, needs: list[str]) -> list[object]:
    """The pickle of a name stays right while all of these are the same objects."""
    found = [value]
    if needs:
        found += [each for each in map(script().get, needs) if type(each) not in places.ATOMS]
    if issubclass(type(value), type):
        found += vars(value).values()
    elif type(value) is FunctionType:
        found += [value.__defaults__, *vars(value).values(), *definitions.closure_of(value).values()]
    return found


def is_code(value: Any) -> bool:
    cls = type(value)
    if cls in (ModuleType, FunctionType, *places.ATOMS):  # Most names have one of these.
        return cls in (ModuleType, FunctionType)
    if cls is type(len):
        return isinstance(value.__self__, ModuleType | type)
    is_wrapper = callable(value) and "__wrapped__" in places.namespace_of(value)
    is_type = cls.__module__ == "typing" or cls.__name__ in ("GenericAlias", "UnionType")
    return is_wrapper or is_type or issubclass(cls, type | FunctionType | ModuleType | functools.partial)


def _is_data(value: object) -> bool:
    """Numbers are not, and neither is what has nothing in it, such as a descriptor, a marker or a logger."""
    cls = type(value)
    if cls in (str, bytes, tuple):
        return bool(value)
    is_marker = cls in (object, CellType, type(...)) or cls.__module__ == "dataclasses" or "Undefined" in cls.__name__
    is_descriptor = hasattr(cls, "__get__") and cls.__name__ != "method"
    is_empty = is_marker or is_descriptor or reductions.is_member(value) or cls is logging.Logger
    return not (cls in places.ATOMS or is_empty or is_code(value))
