"""Pickling values. A job that returns only numbers never pays for importing this.

cloudpickle does the plain work. Classes and functions that go by value are taken apart by `definitions.py`, and what
cloudpickle would get wrong is in `reductions.py` and `sharing.py`. Most values are pickled in one pass. One that has a
class by value is first surveyed, so that its parts can be put in the right order.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import marshal
import pickle
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import cloudpickle

from slurmfun._modules.ownership import CACHED_FUNCTION
from slurmfun._program import inputs, loader, rebuilding, script, values
from slurmfun._program.loader import Loader
from slurmfun._program.pickling import definitions, reductions, sharing
from slurmfun._program.pickling.definitions import LOADER, Part, Step
from slurmfun._program.pickling.ordering import Contents, Survey

if TYPE_CHECKING:
    from slurmfun._program.file_sets import FileSet

_IMPORTABLE = (type, FunctionType, BuiltinFunctionType)
_ATOMS = values.NUMBERS | {str, bytes}
# Nearly every pickle names several of these, which plain pickle can do without any of the checks.
_PLUMBING = {
    id(each)
    for each in (
        *vars(Loader).values(),
        *vars(rebuilding).values(),
        loader.current,
        values.class_by_key,
        inputs.value_of,
        marshal.loads,
    )
    if type(each) in (FunctionType, BuiltinFunctionType)
}
_dump = pickle.Pickler.dump  # Without cloudpickle's wrapper, which doubles the cost of a small value.


class _NeedsSurveyError(Exception):
    """The first pass has met a class that goes by value."""


class Pass(cloudpickle.Pickler):  # type: ignore[misc]
    """One pass over a value. A function is followed by its parts, unless it is among those that were `surveyed`."""

    def __init__(
        self, packer: Packer, surveyed: dict[int, Any] | None = None, links: sharing.Links | None = None
    ) -> None:
        self.pieces: list[Any] = []
        self.definitions: dict[int, Any] = {}  # Those that it has pickled by value.
        self.parts: dict[tuple[object, ...], Part] = {}
        self.views: list[Any] = []
        self.classes: dict[int, type] = {}  # By id, those of the objects that it has pickled.
        self._packer, self._surveyed, self._links = packer, surveyed, links or {}
        self._memo_copy: dict[int, Any] | None = None
        self._storages: dict[object, Any] = {}
        super().__init__(SimpleNamespace(write=self.pieces.append), protocol=5)

    def reducer_override(self, obj: Any) -> Any:
        if (cls := type(obj)) is Step or id(obj) in _PLUMBING:
            return NotImplemented
        if sharing.is_view(cls):
            self.views.append(obj)
            if id(obj) in self._links or cls not in sharing.WEAK_CONTAINERS:
                return self._links.get(id(obj), NotImplemented)
            return sharing.reduce_weak(obj)
        if (files := self._packer.files) and cls is files.marker:
            return files.reduce(obj)
        if (callable(obj) or cls is CellType) and (reference := self._packer.reference(obj)):
            return reference
        if issubclass(cls, inputs.Handle) and self._packer.inputs is not None:
            if result := inputs.target_of(obj).stand_in:
                return rebuilding.first, result
            self._packer.inputs[input := inputs.target_of(obj).input] = obj
            return inputs.value_of, tuple(input)
        if reductions.is_member(obj) and self._packer.reference(cls) is None and definitions.is_definition(cls):
            state = Step(Loader.update_attributes, LOADER, obj, vars(obj).copy())
            return *definitions.member_shell(obj), state, None, None, rebuilding.first
        if cls.__name__ == "TypedStorage":  # PyTorch makes a new one for each tensor, although they share its memory.
            shared = self._storages.setdefault((obj._untyped_storage._cdata, obj.dtype), obj)
            return NotImplemented if shared is obj else (rebuilding.first, (shared,))
        if cls is CACHED_FUNCTION and (special := self._packer.reduce_cached(obj)):
            return special
        if definitions.is_definition(obj):
            self.definitions[id(obj)] = obj
            return self._reduce_definition(obj)
        self.classes[id(cls)] = cls
        special = reductions.reduce(obj)
        if issubclass(cls, ModuleType):
            self._packer.imported.add(obj.__name__)
        elif special and special[0] is rebuilding.imported:
            self._packer.imported.add(special[1][0])
        elif issubclass(cls, _IMPORTABLE) or (callable(obj) and not definitions.is_definition(cls)):
            self._packer.imported.add(f"{getattr(obj, '__module__', '')}.{getattr(obj, '__name__', cls.__name__)}")
        return special or (NotImplemented if cls is FunctionType else super().reducer_override(obj))

    def _reduce_definition(self, definition: Any) -> tuple[Any, ...]:
        if self._surveyed is None and isinstance(definition, type):
            raise _NeedsSurveyError
        shell = self._packer.shell(definition)
        if id(definition) in (self._surveyed or ()):
            return shell
        return *shell, self.steps(self._packer.parts(definition)) + _finishing(definition), None, None, rebuilding.first

    def steps(self, parts: list[Part]) -> tuple[Step, ...]:
        new = {part.id: part for part in parts if part.id not in self.parts}
        self.parts |= new
        return tuple(part.step() for part in new.values())

    def memo_copy(self) -> dict[int, Any]:
        """For the id of all that was pickled, its place and itself. That is slow to get, and so it is kept."""
        if self._memo_copy is None:
            was_collecting = gc.isenabled()
            gc.disable()  # It would go through all objects again and again, while the copy makes a tuple for each.
            try:
                self._memo_copy = self.memo.copy()
            finally:
                if was_collecting:
                    gc.enable()
        return self._memo_copy

    def objects(self) -> list[object]:
        """All that was pickled, apart from numbers."""
        return [each for _, each in self.memo_copy().values()]

    def reset(self) -> bool:
        """Get ready for another value, if this pass has been a small and plain one."""
        if self.definitions or self._links or self._surveyed is not None or len(self.pieces) > 1:
            return False
        self.clear()
        return True

    def clear(self) -> None:
        """Forget all that was pickled.

        While Python empties the memo, its garbage collector still follows the entries that are gone, and crashes. It
        can run then if an object has a finalizer, as a tensor does. So objects are kept alive until the memo is empty.
        """
        kept = self.memo_copy() if self.classes else None
        self.memo: dict[int, Any] = {}
        self._memo_copy = None
        self.pieces.clear()
        self.views.clear()
        self.classes.clear()
        self._storages.clear()
        del kept

    def add(self, value: object) -> None:
        """Append a second pickle, which may refer to the objects of the first."""
        self._surveyed = self._surveyed or {}
        _dump(self, value)

    def note_instance(self, cls: type) -> None:
        """Only a survey cares."""


class _SurveyPass(Pass):
    """Notes what a value holds, without looking inside definitions. Its pickles are thrown away."""

    def contents_of(self, value: object) -> Contents:
        self.contents = Contents([], [])
        if type(value) not in _ATOMS:
            _dump(self, value)
            self.clear()
        return self.contents

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, type) and definitions.is_definition(type(obj)):
            self.note_instance(type(obj))
        return super().reducer_override(obj)

    def note_instance(self, cls: type) -> None:
        self.contents.instances_of.append(cls)

    def _reduce_definition(self, definition: Any) -> tuple[Any, ...]:
        self.contents.definitions.append(definition)
        return tuple, ()


class Packer:
    """Pickles values one by one. The definitions in `keys` are named by key, and all others go by value.

    Subclasses change how a definition is referred to, and what becomes of a function's globals.
    """

    def __init__(self, keys: dict[Any, str] | None = None) -> None:
        self.keys = {} if keys is None else keys
        self.inputs: dict[inputs.Input, inputs.Handle] | None = None  # The handles that it has met, if it takes any.
        self.files: FileSet | None = None  # Without one, a File is pickled as itself.
        self.imported: set[str] = set()  # The full names of what loading its pickles imports.
        self.namespaces: dict[int, tuple[dict[str, Any], Step]] = {}
        self._names: dict[str, tuple[str, str]] = {}  # By key.
        self._plain: Pass | None = None  # Making a pickler costs more than pickling a small value, so one is kept.

    def pack(self, value: object) -> list[Any]:
        """The pickle in pieces. Large buffers are not copied."""
        return self.finish(self.pickle(value))

    def pickle(self, value: object) -> Pass:
        """The pass that has pickled the value. Its memo is still there to be looked at, or to be added to."""
        latest, self._plain = self._plain or self.new_pass(), None
        survey = None
        try:
            _dump(latest, value)
        except _NeedsSurveyError:
            survey = self._survey(value)
            latest = self._pickle_again(value, survey, {})
        if latest.views and self._may_need_links(latest.views):
            roots, always = [value, *(part.value for part in latest.parts.values())], isinstance(self, ScriptPacker)
            links = sharing.find_links(latest.views, latest.memo_copy(), self.is_there_already, roots, always=always)
            latest = self._pickle_again(value, survey, links) if links else latest
        return latest

    def _may_need_links(self, found: list[Any]) -> bool:
        """This is quick, since most results that have a view in them are one array."""
        return len(found) > 1 or type(found[0]).__name__ != "ndarray"

    def finish(self, latest: Pass) -> list[Any]:
        pieces = latest.pieces.copy() if len(latest.pieces) == 1 else checked(latest.pieces)
        self._plain = latest if latest.reset() else None
        return pieces

    def pack_exception(self, error: BaseException) -> bytes:
        """A pickle that gives back the same type and text, or nothing if there is none."""
        for candidate in (error, reductions.Rebuilt(error)):
            with contextlib.suppress(Exception):
                copy = pickle.loads(data := b"".join(self.pack(candidate)))
                if type(copy) is type(error) and (candidate is not error or str(copy) == str(error)):
                    return data
        return b""

    def _survey(self, value: object) -> Survey:
        survey = Survey(self.new_pass(_SurveyPass).contents_of, self.parts)
        survey.add(value)
        return survey

    def _pickle_again(self, value: object, survey: Survey | None, links: sharing.Links) -> Pass:
        latest: Pass = self.new_pass(Pass, survey and survey.definitions, links)
        if survey:
            script = vars(sys.modules["__main__"]).copy()
            positions = {id(each): position for position, each in enumerate(script.values())}
            # Classes are made in the script's order, which `__subclasses__` shows.
            shells = tuple(sorted(survey.definitions.values(), key=lambda each: positions.get(id(each), 0)))
            steps = latest.steps(survey.ordered_parts(list(script)))
            finishing = tuple(step for each in shells for step in _finishing(each))
            value = Step(rebuilding.last, shells, steps, finishing, value)
        _dump(latest, value)
        return latest

    # What subclasses change

    def new_pass(self, cls: Any = Pass, *arguments: object) -> Any:
        return cls(self, *arguments)

    def reference(self, obj: Any) -> tuple[Any, ...] | None:
        """How to name a class or function that the other side has already."""
        if reductions.can_have_key(obj) and obj in self.keys:
            if (key := self.keys[obj]) not in self._names:
                self._names[key] = values.name_of(obj)
            return values.class_by_key, (key, *self._names[key])
        return None

    def reduce_cached(self, cached: Any) -> Any:
        """How to pickle a function under `functools.cache`, if not in the usual way."""
        return None

    def is_there_already(self, obj: object) -> bool:
        """Whether the other side has this object without being sent it."""
        return False

    def shell(self, definition: Any) -> tuple[Any, ...]:
        if isinstance(definition, type):
            return definitions.class_shell(definition)
        return definitions.function_shell(definition, self.namespace(definition), self.key_of(definition))

    def key_of(self, function: FunctionType) -> str | None:
        """A function in a result has no key, as it must keep the globals that it had in the job."""
        return None

    def namespace(self, function: FunctionType) -> object:
        return self.namespace_for(function.__globals__)

    def namespace_for(self, namespace: dict[str, Any]) -> Step:
        if id(namespace) not in self.namespaces:
            names = {key: namespace[key] for key in ("__name__", "__package__", "__file__") if key in namespace}
            self.namespaces[id(namespace)] = (
                namespace,
                Step(Loader.namespace, LOADER, definitions.module_of(namespace), names),
            )
        return self.namespaces[id(namespace)][1]

    def parts(self, definition: Any) -> list[Part]:
        if isinstance(definition, type):
            return list(definitions.class_parts(definition))
        return [*definitions.function_parts(definition), *self.global_parts(definition)]

    def global_parts(self, function: FunctionType) -> Iterator[Part]:
        for name, value in definitions.globals_of(function).items():
            yield Part(Loader.set_global, (self.namespace(function), name), value)


class ScriptPacker(Packer):
    """For pickles that are loaded into one `__main__`. What has a name in the script is made only once there."""

    @functools.cached_property
    def _cells(self) -> dict[int, str]:
        return script.shared_cells()

    def reference(self, obj: Any) -> tuple[Any, ...] | None:
        if type(obj) is CellType and id(obj) in self._cells:
            return Loader.named_cell, (LOADER, self._cells[id(obj)])
        return None

    def key_of(self, function: FunctionType) -> str | None:
        """A lambda or closure has none, so that an equal one gives an equal pickle."""
        is_named = function.__qualname__ == function.__name__ and values.name_of(function)[1]
        return values.key_for(function) if is_named else None


def _finishing(definition: Any) -> tuple[Any, ...]:
    is_class = isinstance(definition, type)
    return tuple(definitions.class_finishing(definition) if is_class else definitions.submodules(definition))


def checked(pieces: list[Any]) -> list[Any]:
    buffers = [pickle.PickleBuffer(piece).raw() for piece in pieces]
    if sum(map(len, buffers)) > values.MAX_VALUE_BYTES:
        raise pickle.PicklingError(
            f"it is over {values.MAX_VALUE_BYTES >> 30} GiB; write it to a file, and pass the path"
        )
    return buffers


def can_pickle(value: object, *, takes_inputs: bool = False) -> bool:
    packer = Packer()
    packer.inputs = {} if takes_inputs else None
    try:
        packer.pack(value)
    except Exception:
        return False
    return True
