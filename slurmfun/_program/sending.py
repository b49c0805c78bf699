"""Pickling a function and its arguments, so that in the job they share the script's classes and globals."""

import functools
import gc
import pickle
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CellType, CodeType, FunctionType, GeneratorType
from typing import Any

from slurmfun._format.arguments import LARGE_PIECE
from slurmfun._modules import history, ownership
from slurmfun._modules.ownership import script
from slurmfun._program import generators, rebuilding, values
from slurmfun._program.file_sets import FileSet, Upload
from slurmfun._program.inputs import Handle, Input
from slurmfun._program.loader import Loader
from slurmfun._program.local_files import Route
from slurmfun._program.pickling import definitions, reductions, unpicklable
from slurmfun._program.pickling.definitions import LOADER, Part, Step
from slurmfun._program.pickling.function_packing import FunctionPacker, Initialized
from slurmfun._program.pickling.packing import Packer, Pass, checked
from slurmfun._program.script import names_in_annotations, refuse_second_copy, users_names
from slurmfun._program.script_loader import ScriptLoader
from slurmfun._program.surroundings.reached import SEARCHED_BYTES, Mentions, Surroundings
from slurmfun._program.surroundings.script_state import StatePickler

_PLAIN_INPUTS = {"builtins", "collections", "itertools", "array", "numpy", "pandas"}  # Modules of such iterables.
_CALL_A_FUNCTION = {
    "map",
    "starmap",
    "filter",
    "filterfalse",
    "callable_iterator",
    "accumulate",
    "takewhile",
    "dropwhile",
    "groupby",
}
_MOST_WATCHED = 20  # Each generator that a job watches adds about 40 µs to a call.

_stand_ins: weakref.WeakValueDictionary[tuple[int, int], FunctionType] = weakref.WeakValueDictionary()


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
    for arguments that come from a generator or the like, which may change those between one call and the next.
    `scopes` are those for the files of the function and of the arguments.
    """

    def __init__(
        self,
        function: object,
        initializer: FunctionType | None = None,
        initialized: Initialized | None = None,
        *,
        copies_globals: bool = False,
        route: Route = "as it is",
        scopes: tuple[str, str] = ("", ""),
    ) -> None:
        refuse_second_copy()
        self.function, self.initializer = function, initializer
        self.table: values.Table = {}  # What results and arguments name by key. It keeps those alive.
        self.code: set[CodeType] = set()
        self.mentions = Mentions()  # Those of the arguments are for the caller to add.
        self.searched = b""  # What the function holds or may read, in which it may name a module.
        self.copies_globals = copies_globals
        self.draws = False  # Whether the function may draw from a copy of a random generator, as only one call may.
        self.call_inputs: dict[Input, Handle] = {}  # The handles in the arguments that were pickled last.
        self.function_inputs: dict[Input, Handle] = {}
        self._packer = FunctionPacker(initialized)
        self._earlier_initializer = initialized and initialized.initializer
        self._packer.inputs = self.function_inputs
        self._new_file_set = functools.partial(FileSet, route, scopes[1])
        self._packer.files = self._function_files = FileSet(route, scopes[0])
        self._argument_files = self._new_file_set()
        self._arguments: _ArgumentPacker | None = None
        self._first_try: Pass | None = None  # The function as it was pickled before the arguments, if that will do.
        self._final: tuple[Pass, Surroundings] | None = None

    def pack_arguments(self, row: tuple[Any, ...]) -> list[Any]:
        if self.call_inputs:
            self.call_inputs = {}
        if values.is_plain(row) and len(plain := pickle.dumps(row)) < LARGE_PIECE:
            return [plain]
        plain = b""  # A long text is pickled again below, as a piece of its own that calls can share.
        packer = self._arguments = self._arguments or self._new_argument_packer()
        packer.inputs, packer.files = self.call_inputs, self._argument_files
        self._argument_files.begin_call()
        try:
            return packer.pack(row)
        except Exception:
            if not unpicklable.find_substitutes([row]):
                raise
        return packer.pack(row)

    def _new_argument_packer(self) -> _ArgumentPacker:
        """It must know what the function holds. If that cannot be pickled, it is reported after the arguments."""
        try:
            pickled = self._packer.pickle_function(self.function, (self.initializer,) if self.initializer else ())
        except Exception:
            return _ArgumentPacker({}, copies_globals=self.copies_globals)
        self._first_try = None if self.copies_globals else pickled
        return _ArgumentPacker(pickled.definitions, copies_globals=self.copies_globals)

    def restart(self) -> None:
        """Forget the arguments so far, and go on to another call of the same function."""
        if self._arguments:
            self._arguments.keys.clear()
            self._argument_files = self._new_file_set()

    def files_to_upload(self) -> dict[str, Upload]:
        """This raises if a file that has been met cannot be sent."""
        return self._argument_files.uploads_with(self._function_files)

    def has_namesake_files(self) -> bool:
        """Whether a file of the function and one of the arguments differ only in their endings."""
        return not self._function_files.stems().isdisjoint(self._argument_files.stems())

    @property
    def imported(self) -> set[str]:
        """The modules that a job needs to load what has been pickled, and the user's modules that those reach."""
        found = self._packer.imported.union(self._arguments.imported if self._arguments else ())
        return found.union(self._final[1].reach.sources) if self._final else found

    @property
    def named_by_arguments(self) -> dict[Any, str]:
        return self._arguments.keys if self._arguments else {}

    def pack_function(
        self,
        states: StatePickler,
        calls: int | None,
        aliases: values.Table | None = None,
        initializer_key: str | None = None,
    ) -> tuple[bytes, bytes]:
        """The pickles of the script's state and of the function.

        `calls` is how many new calls will run it, or None if that is not known.
        `aliases` gives earlier keys today's definitions.
        """
        table = (aliases or {}) | {key: definition for definition, key in self.named_by_arguments.items()}
        if self.initializer:
            table[initializer_key := values.key_for(self.initializer)] = self.initializer
        pickled, surroundings = self._pickle_with_surroundings(tuple(table.values()), is_single=calls == 1)
        self._refuse_handles_in_code()
        found = list(pickled.definitions.values())
        self.table = {values.key_for(each): each for each in found if isinstance(each, type)} | table
        self.code = surroundings.code
        steps = list(self._bindings(pickled))
        if calls != 0 and generators.are_near(pickled.classes.values(), surroundings.reach):
            steps += self._watch_generators(pickled, surroundings, several=(calls or 1) > 1)
        if surroundings.looks_up_names:
            steps.append(Step(ScriptLoader.require_all, LOADER))
        for name in dict.fromkeys(name for each in found for name in names_in_annotations(each)):
            steps.append(Step(ScriptLoader.require, LOADER, name))
        pickled.add(Step(rebuilding.last, tuple(steps), (initializer_key, self.table)))
        self._final = pickled, surroundings
        (state, readable), function = states.pack(surroundings), b"".join(checked(pickled.pieces))
        self.searched = b"\n".join(each[:SEARCHED_BYTES] for each in (function, *readable))
        return state, function

    def _pickle_with_surroundings(self, others: tuple[Any, ...], *, is_single: bool) -> tuple[Pass, Surroundings]:
        pickled, self._first_try = self._first_try, None
        if pickled is None or any(id(each) not in pickled.definitions for each in others):
            pickled = self._packer.pickle_function(self.function, others)
        is_alone = self.function is None and bool(self.initializer)  # An executor's functions are not yet known.
        surroundings = Surroundings(self._packer, self.mentions, meets_later_code=is_alone, is_single=is_single)
        while surroundings.grow(pickled, self._arguments.code if self._arguments else (), self.imported):
            pickled = self._packer.pickle_function(self.function, (*others, *surroundings.extras))
        return pickled, surroundings

    def _watch_generators(self, pickled: Pass, surroundings: Surroundings, *, several: bool) -> Iterator[Step]:
        found, initializer = list(pickled.definitions.values()), self.initializer or self._earlier_initializer
        copied = generators.check(
            self.function, found, surroundings.reach, surroundings.named, initializer, several=several
        )
        self.draws = not all(each.is_watched for each in copied)
        for name, generator, state, is_watched in copied[:_MOST_WATCHED]:
            is_sent = id(generator) in pickled.memo_copy() or self._packer.is_there_already(generator)
            if is_watched and (is_sent or id(generator) in history.by_id):
                what = generator if is_sent else history.by_id[id(generator)].path
                yield Step(ScriptLoader.watch, LOADER, name, what, state)

    def _refuse_handles_in_code(self) -> None:
        """A function that mentions a Run means the handle, and would be surprised to find a list in its place."""
        if self.function_inputs:
            initargs = definitions.closure_of(self.initializer).values() if self.initializer else []
            held = ownership.held_by_user([self.function, *initargs])
            for handle in self.function_inputs.values():
                if id(handle) not in held:
                    handle.__reduce__()

    def as_initialized(self) -> Initialized:
        assert self._final
        pickled, surroundings = self._final
        self._packer.imported |= surroundings.reach.sources.keys()
        return Initialized(self._packer, pickled, surroundings.changes, self.initializer)

    def _bindings(self, pickled: Pass) -> Iterator[Step]:
        """Whatever has travelled gets the names that it has in the script, though the function may not use them."""
        sent, namespace = pickled.memo_copy(), self._packer.namespace_for(script())
        for name, value in users_names().items():
            if id(value) in sent and type(value) not in (str, bytes, tuple):
                yield Step(Loader.set_global_if_missing, LOADER, namespace, name, value)


def initializer_of(function: Callable[..., object], arguments: tuple[Any, ...]) -> FunctionType:
    """As a closure, it travels with the run's function, and so shares all that the two hold."""

    def initialize() -> object:
        return function(*arguments)

    values.key_for(initialize, values.INITIALIZER)
    return initialize  # type: ignore[return-value]


def runs_code(iterables: Iterable[object]) -> bool:
    """Whether reading these may run code of the user's, which could change the script's globals as it goes."""
    waiting = list(iterables)
    for each in waiting:
        module = type(each).__module__
        if isinstance(each, FunctionType | GeneratorType) or module.partition(".")[0] not in _PLAIN_INPUTS:
            return True
        if not isinstance(each, Collection | type):  # It may wrap other iterators, as `zip` does in a tuple.
            inner = gc.get_referents(each) if module in ("builtins", "itertools") else []
            waiting += [
                part for obj in inner for part in (obj if type(obj) is tuple else [obj]) if _may_be_run(part, each)
            ]
    return False


def _may_be_run(obj: object, by: object) -> bool:
    """Python's own iterators also go through any object that has `__getitem__`, and call a function for each item."""
    kind = type(by).__name__
    if isinstance(obj, Iterator) or kind in ("iterator", "reversed"):
        return True
    return callable(obj) and kind in _CALL_A_FUNCTION
