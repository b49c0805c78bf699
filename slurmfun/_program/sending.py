"""Pickling a function and its arguments, so that in the job they share the script's classes and globals."""

import dataclasses
import enum
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from slurmfun._program import definitions, ownership, rebuilding, reductions, script_state, values
from slurmfun._program.definitions import LOADER, Part, Step
from slurmfun._program.loader import Loader
from slurmfun._program.packing import Packer, Pass, checked
from slurmfun._program.script_loader import ScriptLoader
from slurmfun._program.script_state import StatePickler, script

_CONTAINERS = (list, dict, set, bytearray, deque)
_ATOMS = values.NUMBERS | {str, bytes}
_LOOKUP_FUNCTIONS = {"globals", "eval", "exec"}
_LOOKUP_ATTRIBUTES = {"__main__", "f_globals", "__globals__"}

_stand_ins: weakref.WeakValueDictionary[tuple[int, int], FunctionType] = weakref.WeakValueDictionary()


class Initialized:
    """What an executor's initializer has taken to the job. Later functions refer to that, instead of sending it."""

    def __init__(self, packer: "FunctionPacker", done: Pass) -> None:
        self.memo = done.memo.copy()
        self.parts = done.parts
        self.namespaces = packer._namespaces
        self.bindings = {id(namespace): namespace.copy() for namespace, _ in self.namespaces.values()}
        self.bindings[id(script())] = script().copy()

    def place_of(self, obj: object) -> int | None:
        return self.memo[id(obj)][0] if id(obj) in self.memo else None

    def rebound(self) -> Iterator[Step]:
        """The globals of its functions that have been given new values since."""
        namespaces = {id(step): namespace for namespace, step in self.namespaces.values()}
        for part in self.parts.values():
            if part.method is Loader.set_global:
                value = namespaces[id(part.place[0])].get(part.place[1], part.value)
                yield from [part._replace(value=value).step()] if value is not part.value else []


class FunctionPacker(Packer):
    """Pickles definitions for a job, where the script's globals go into `__main__`."""

    def __init__(self, initialized: Initialized | None = None) -> None:
        super().__init__()
        self._initialized = initialized
        self._namespaces = initialized.namespaces.copy() if initialized else {}

    def new_pass(self, cls: Any = Pass, *arguments: object) -> Any:
        latest = cls(self, *arguments)
        if self._initialized:
            latest.persistent_id = self._initialized.place_of
        return latest

    def key_of(self, function: FunctionType) -> str | None:
        return values.key_for(function)

    def parts(self, definition: Any) -> list[Part]:
        """What the initializer has made of a variable stays, unless the script has since given it another value."""
        known = self._initialized.parts if self._initialized else {}
        return [
            part for part in super().parts(definition) if part.id not in known or known[part.id].value is not part.value
        ]

    def global_parts(self, function: FunctionType) -> Iterator[Part]:
        earlier = self._initialized.bindings.get(id(function.__globals__), {}) if self._initialized else {}
        for name, value in definitions.globals_of(function).items():
            method = Loader.set_global_if_missing if earlier.get(name, earlier) is value else Loader.set_global
            yield Part(method, (self.namespace(function), name), value)


class _ArgumentPacker(Packer):
    """Classes, and the functions that the script has named, go with the run's function and are given keys."""

    def __init__(self, in_function: dict[int, Any], *, copies_globals: bool) -> None:
        super().__init__()
        self.code: set[CodeType] = set()
        self._in_function, self._copies_globals = in_function, copies_globals

    def reference(self, obj: Any) -> tuple[Any, ...] | None:
        if reductions.can_have_key(obj) and obj not in self.keys and self._goes_with_the_function(obj):
            self.keys[obj] = values.key_for(obj)
        return super().reference(obj)

    def _goes_with_the_function(self, obj: Any) -> bool:
        if not (definitions.is_definition(obj) or reductions.is_cached_by_value(obj)):
            return False
        is_named = not self._copies_globals and any(value is obj for value in list(script().values()))
        return isinstance(obj, type) or id(obj) in self._in_function or is_named

    def namespace(self, function: FunctionType) -> object:
        """A closure stays with its call. A stand-in with the same code takes the globals that it needs to the job."""
        self.code.add(function.__code__)
        if not self._shares_globals(function):
            return super().namespace(function)
        code, key = function.__code__, (id(function.__code__), id(function.__globals__))
        if (stand_in := _stand_ins.get(key)) is None:
            cells = tuple(CellType() for _ in code.co_freevars)
            stand_in = _stand_ins[key] = FunctionType(code, function.__globals__, None, None, cells)
        self.keys[stand_in] = values.key_for(stand_in)
        return Step(getattr, stand_in, "__globals__")

    def global_parts(self, function: FunctionType) -> Iterator[Part]:
        return iter(()) if self._shares_globals(function) else super().global_parts(function)

    def _shares_globals(self, function: FunctionType) -> bool:
        return not self._copies_globals and definitions.module_of(function.__globals__) is not None


class Sender:
    """Pickles the arguments of some calls, and then their function.

    With `copies_globals`, a function among the arguments takes along its globals as they are at that moment. That is
    for arguments that come from a generator, which may change those between one call and the next.
    """

    def __init__(
        self,
        function: object,
        initializer: FunctionType | None = None,
        initialized: Initialized | None = None,
        *,
        copies_globals: bool = False,
    ) -> None:
        script_state.refuse_second_copy()
        self.function = function
        self.table: values.Table = {}  # What results and arguments name by key. It keeps those alive.
        self.code: set[CodeType] = set()
        self.warnings: list[str] = []
        self.initializer = initializer
        self._initialized, self._copies_globals = initialized, copies_globals
        self._packer = FunctionPacker(initialized)
        self._pickled: Pass | None = None
        self._arguments: _ArgumentPacker | None = None
        self._held: dict[int, Any] = {}  # All that the function holds, by id.
        self._changeable: set[int] | None = None  # The ids of the function's objects that a call could change.

    def pack_arguments(self, row: tuple[Any, ...]) -> list[Any]:
        if self._arguments is None:
            self._arguments = _ArgumentPacker(self._look_at_function(), copies_globals=self._copies_globals)
        done = self._arguments.pickle(row)
        if type(row) is tuple and _ATOMS.issuperset(map(type, row)):
            return self._arguments.finish(done)
        if self._changeable is None:
            changeable = set(filter(_is_changeable, set(map(type, self._held.values()))))
            self._changeable = {key for key, obj in self._held.items() if type(obj) in changeable}
        if self._changeable and not self._changeable.isdisjoint(memo := done.memo.copy()):
            self._warn_of_sharing(row, self._changeable.intersection(memo))
        return self._arguments.finish(done)

    def restart(self) -> None:
        """Forget the arguments so far, and go on to another call of the same function."""
        if self._arguments:
            self._arguments.keys.clear()

    @property
    def named_by_arguments(self) -> dict[Any, str]:
        return self._arguments.keys if self._arguments else {}

    def pack_function(
        self, states: StatePickler, aliases: values.Table | None = None, initializer_key: str | None = None
    ) -> tuple[bytes, bytes]:
        """The pickles of the script's state and of the function. `aliases` gives earlier keys today's definitions."""
        table = (aliases or {}) | {key: definition for definition, key in self.named_by_arguments.items()}
        if self.initializer:
            table[initializer_key := values.key_for(self.initializer, values.INITIALIZER)] = self.initializer
        done = self._pickled
        if done is None or any(id(each) not in done.definitions for each in table.values()):
            done = self._pickle(tuple(table.values()))
        if subclasses := self._subclasses_asked_for(done):
            done = self._pickle((*table.values(), *subclasses))
        found = list(done.definitions.values())
        self.table = {values.key_for(each): each for each in found if isinstance(each, type)} | table
        self.code = {each.__code__ for each in found if isinstance(each, FunctionType)}
        self.code |= self._arguments.code if self._arguments else set()
        looks_up_names = any(_looks_up_names(each) for each in found if isinstance(each, FunctionType))
        names = states.names(all_data=looks_up_names)
        steps = [*self._bindings(done), *self._shared_with_modules(done)]
        if looks_up_names:
            steps.append(Step(ScriptLoader.require_all, LOADER))
            self._warn_of_missing_names(done, names.left_behind)
        for name in dict.fromkeys(name for each in found for name in script_state.names_in_annotations(each)):
            steps.append(Step(ScriptLoader.require, LOADER, name))
        done.add(Step(rebuilding.last, tuple(steps), (initializer_key, self.table)))
        self.warnings += self._packer.warnings + (self._arguments.warnings if self._arguments else [])
        self._finished, self._pickled = done, None
        return states.pack(names), b"".join(checked(done.pieces))

    def forget_function(self) -> None:
        """It may have changed while the arguments were read, and is to be pickled again."""
        self._pickled = None

    def as_initialized(self) -> Initialized:
        return Initialized(self._packer, self._finished)

    def _pickle(self, others: tuple[Any, ...]) -> Pass:
        rebound = tuple(self._initialized.rebound()) if self._initialized else ()
        return self._packer.pickle(Step(rebuilding.first, self.function, others, rebound))

    def _look_at_function(self) -> dict[int, Any]:
        """All that it holds, by id. If it cannot be pickled, that is reported after the arguments."""
        try:
            self._pickled = self._pickle((self.initializer,) if self.initializer else ())
        except Exception:
            return {}
        self._held = {key: entry[1] for key, entry in self._pickled.memo.copy().items()}
        self._roots = [self.function, *self._pickled.roots()]
        self._parts = list(self._pickled.parts.values())
        return self._held

    def _warn_of_sharing(self, row: tuple[Any, ...], shared: set[int]) -> None:
        self._changeable = (self._changeable or set()) & ownership.held_by_user(self._roots).keys()
        own = ownership.held_by_user([row])
        self._changeable -= {key for key in shared if key not in own}
        for key in shared & self._changeable:
            variables = (part for part in self._parts if part.method is Loader.set_global)
            name = next((part.place[1] for part in variables if key in ownership.held_by_user([part.value])), None)
            self.warnings.append(
                f"an argument and {f'the global {name}' if name else 'the function'} hold the same "
                f"{type(self._held[key]).__name__}, and in the job each has its own copy of it. That matters only if "
                "the call changes it, or compares it by identity."
            )
            self._changeable = set()
            return

    def _warn_of_missing_names(self, done: Pass, left_behind: dict[str, str]) -> None:
        sent, names = done.memo.copy(), script()
        missing = [name for name in left_behind if id(names.get(name)) not in sent and not _is_handle(names.get(name))]
        if missing:
            self.warnings.append(
                f"the function can look up the script's names as it runs, but the job will not have "
                f"{', '.join(missing[:10])}. For {missing[0]} that is because {left_behind[missing[0]]}"
            )

    def _bindings(self, done: Pass) -> Iterator[Step]:
        """Whatever has travelled gets the names that it has in the script, though the function may not use them."""
        sent, namespace = done.memo.copy(), self._packer.namespace_for(script())
        for name, value in script_state.users_names().items():
            if id(value) in sent and type(value) not in (str, bytes, tuple):
                yield Step(Loader.set_global_if_missing, LOADER, namespace, name, value)

    def _shared_with_modules(self, done: Pass) -> Iterator[Step]:
        namespace = self._packer.namespace_for(script())
        variables = [part for part in done.parts.values() if part.place[0] is namespace]
        names = {id(part.value): part.place[1] for part in variables if _can_be_copied_into(type(part.value))}
        for module in ownership.users_modules() if names else ():
            for attribute, value in vars(module).copy().items():
                if id(value) in names:
                    yield Step(ScriptLoader.share_with_module, LOADER, names[id(value)], module.__name__, attribute)

    def _subclasses_asked_for(self, done: Pass) -> list[type]:
        """Code that calls `__subclasses__` finds classes that nothing refers to."""
        functions = (each for each in done.definitions.values() if isinstance(each, FunctionType))
        if not any("__subclasses__" in definitions.names_in(each.__code__).all for each in functions):
            return []
        classes = [each for each in done.definitions.values() if isinstance(each, type)]
        for value in script_state.users_names().values():
            if isinstance(value, type) and any(ownership.is_users(base.__module__) for base in value.__bases__):
                classes.append(value)
        for cls in classes:
            classes += type.__subclasses__(cls)
        return classes


def initializer_of(function: Callable[..., object], arguments: tuple[Any, ...]) -> FunctionType:
    """As a closure, it travels with the run's function, and so shares all that the two hold."""

    def initialize() -> object:
        return function(*arguments)

    return initialize  # type: ignore[return-value]


def _looks_up_names(function: FunctionType) -> bool:
    """Whether it can reach a global of the script by a name that is known only when it runs."""
    names = definitions.names_in(function.__code__)
    if function.__globals__ is not script():
        return False
    uses_modules = "modules" in names.all and "__name__" in names.globals
    is_named = "__main__" in names.texts or not _LOOKUP_ATTRIBUTES.isdisjoint(names.all)
    return uses_modules or is_named or not _LOOKUP_FUNCTIONS.isdisjoint(names.globals)


def _is_changeable(cls: type) -> bool:
    if issubclass(cls, _CONTAINERS) or cls is CellType or cls.__name__ == "ndarray":
        return True
    if cls.__module__ == "builtins":
        return False
    is_frozen = dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]
    is_constant = is_frozen or issubclass(cls, type | enum.Enum | tuple | str | int | float | frozenset)
    return not is_constant and ownership.is_users(cls.__module__)


def _can_be_copied_into(cls: type) -> bool:
    has_hooks = reductions.pickles_itself(cls) or any("__getstate__" in vars(base) for base in cls.__mro__[:-1])
    return _is_changeable(cls) and not (ownership.is_users(cls.__module__) and has_hooks)


def _is_handle(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "slurmfun"
