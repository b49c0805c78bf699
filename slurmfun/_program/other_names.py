"""The names of the script that the function does not mention.

Code can still reach them, as `pickle.load` and `typing.get_type_hints` do. So every class, function and import of the
script travels, each in a pickle of its own, with the data that it uses. Since the call will most likely never ask for
them, nothing is risked for them: a name is left behind if it is large, may be a secret, or would run the user's code to
be pickled. The job knows why, and says so if the name is asked for after all.
"""

import functools
import sys
from collections.abc import Container, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from slurmfun._modules import ownership
from slurmfun._program import definitions, reductions, secrets, values
from slurmfun._program.definitions import Part
from slurmfun._program.packing import Pass, ScriptPacker
from slurmfun._program.script import names_in_annotations, script, users_names
from slurmfun._program.script_loader import ScriptLoader

MAX_NAME_BYTES = 1 << 20
_MAX_BYTES = 16 << 20
_MOST_OBJECTS, _MOST_OBJECTS_WITH_ALL_DATA = 10_000, 200_000
_CHECKED_BYTES = 4096  # Larger data is not pickled again for each submission, but only for each group of them.
_CONSTANTS = (*values.NUMBERS, str, bytes, object)
_SECRET, _LARGE = "it may hold a secret", "it is large"


class _LeftBehindError(Exception):
    """Its text is the reason."""


class OtherNames:
    """With `all_data`, for a function that looks names up as it runs, data goes too that nothing at all mentions."""

    def __init__(self, *, all_data: bool, unstable: Container[str] = ()) -> None:
        self.pickles: dict[str, bytes] = {}
        self._all_data = all_data
        self._names = names = users_names()
        self._secrets = secrets.in_environment()
        self._data = {id(value): name for name, value in names.items() if _is_changeable_data(value)}
        self._tried: dict[str, list[int]] = {}
        self.left_behind = dict.fromkeys(names, "nothing that was sent uses it")
        waiting = [name for name, value in names.items() if all_data or _is_code(value)]
        room = _MAX_BYTES
        for name in waiting:
            if name in self._tried or name not in names:
                continue
            if name in unstable:
                self.left_behind[name] = "it keeps changing between submissions"
                continue
            self._tried[name] = _identity(names[name])
            try:
                self.pickles[name], needs = self._pack(name, min(room, MAX_NAME_BYTES))
            except Exception as error:
                is_ours = isinstance(error, _LeftBehindError)
                self.left_behind[name] = str(error) if is_ours else f"it cannot be pickled ({error})"
            else:
                del self.left_behind[name]
                room -= len(self.pickles[name])
                waiting += needs

    def changed(self) -> list[str]:
        """The names that have been added since, and those that travel and have been changed."""
        now = users_names()
        rebound = [name for name in self._tried if _identity(now.get(name)) != self._tried[name]]
        small = [name for name in self._data.values() if 0 < len(self.pickles.get(name, b"")) <= _CHECKED_BYTES]
        edited = [name for name in small if name not in rebound and self._has_other_contents(name)]
        return [*(now.keys() - self._names.keys()), *rebound, *edited]

    def has_unchecked_data(self) -> bool:
        return any(len(self.pickles.get(name, b"")) > _CHECKED_BYTES for name in self._data.values())

    def _has_other_contents(self, name: str) -> bool:
        try:
            return self._pack(name, MAX_NAME_BYTES)[0] != self.pickles[name]
        except Exception:
            return True

    def _pack(self, name: str, limit: int) -> tuple[bytes, list[str]]:
        value = self._names[name]
        if not _is_code(value) and secrets.is_secret_value(name, value):
            raise _LeftBehindError(_SECRET)
        packer = _NamePacker(self, value, limit)
        return b"".join(packer.pack(value)), packer.needs

    def check(self, obj: Any, count: int) -> None:
        """This sees each object before it is pickled. `count` says how many the name has had."""
        cls = type(obj)
        if count > (_MOST_OBJECTS_WITH_ALL_DATA if self._all_data else _MOST_OBJECTS):
            raise _LeftBehindError(_LARGE)
        if cls is str:
            if obj not in self._names and secrets.holds_secret(obj, self._secrets):
                raise _LeftBehindError(_SECRET)
        elif issubclass(cls, type | dict) or cls is FunctionType:
            if any(type(k) is str and type(v) is str and v and secrets.is_secret_value(k, v) for k, v in _entries(obj)):
                raise _LeftBehindError(_SECRET)
        elif cls.__name__ == "ndarray" and obj.nbytes > MAX_NAME_BYTES:
            raise _LeftBehindError(_LARGE)
        if cls.__module__ != "builtins" and not self._all_data and ownership.has_users_pickling_code(cls):
            raise _LeftBehindError(f"pickling it would run code of {cls.__name__}")

    def name_for(self, obj: object) -> str | None:
        """The name of a list or the like, by which all that hold it must refer to it."""
        return None if reductions.is_member(obj) else self._data.get(id(obj))


class _NamePacker(ScriptPacker):
    """Pickles one name's value. The script's data, and its globals, are referred to by name."""

    def __init__(self, names: OtherNames, own: object, limit: int) -> None:
        super().__init__()
        self.needs: list[str] = []
        self._others, self._own, self._limit = names, own, limit

    def writer(self, pieces: list[Any]) -> Any:
        def write(piece: Any) -> None:
            pieces.append(piece)
            if sum(memoryview(each).nbytes for each in pieces) > self._limit:
                raise _LeftBehindError(_LARGE)

        return write

    def new_pass(self, cls: Any = Pass, *arguments: object) -> Any:
        latest, count = cls(self, *arguments), 0

        def name_for(obj: object) -> str | None:
            nonlocal count
            if obj is not self._own and (name := self._others.name_for(obj)):
                self.needs.append(name)
                latest.note_instance(object)
                return name
            self._others.check(obj, count := count + 1)
            return None

        latest.persistent_id = name_for
        return latest

    def is_there_already(self, obj: object) -> bool:
        if (name := self._others.name_for(obj)) and obj is not self._own and type(obj).__name__ == "ndarray":
            raise _LeftBehindError(f"it holds a view of {name}")
        return name is not None

    def parts(self, definition: Any) -> list[Part]:
        return [*super().parts(definition), *self._require(names_in_annotations(definition))]

    def global_parts(self, function: FunctionType) -> Iterator[Part]:
        if function.__globals__ is not script():
            return super().global_parts(function)
        return iter(self._require(list(definitions.globals_of(function))))

    def _require(self, names: list[str]) -> list[Part]:
        self.needs += names
        return [Part(ScriptLoader.require, (sys.intern(name),), None) for name in names]


def _entries(obj: Any) -> list[tuple[object, object]]:
    """The named values of a dict, of a class that goes by value, or among the defaults of such a function."""
    if issubclass(type(obj), dict):
        return list(dict.items(obj)) if len(obj) <= _MOST_OBJECTS_WITH_ALL_DATA else []
    if not definitions.is_definition(obj):
        return []
    if isinstance(obj, type):
        return list(vars(obj).items())
    parameters = obj.__code__.co_varnames[: obj.__code__.co_argcount]
    return list(zip(parameters[::-1], (obj.__defaults__ or ())[::-1], strict=False))


def _identity(value: Any) -> list[int]:
    """For a class or function, this changes too when an attribute or a closure variable gets another value."""
    if issubclass(type(value), type):
        return list(map(id, [value, *vars(value).values()]))
    parts = definitions.function_parts(value) if type(value) is FunctionType and value.__closure__ else ()
    return [id(value), *(id(part.value) for part in parts if type(part.place[0]) is CellType)]


def _is_code(value: object) -> bool:
    cls = type(value)
    kinds = (type, FunctionType, ModuleType, type(len), reductions.CACHED_FUNCTION, functools.partial)
    return issubclass(cls, kinds) or cls.__module__ == "typing" or cls.__name__ in ("GenericAlias", "UnionType")


def _is_changeable_data(value: object) -> bool:
    return not _is_code(value) and type(value) not in _CONSTANTS and not (type(value) is tuple and not value)
