"""Pickling definitions for a job, where they go into the script's `__main__`, perhaps after an initializer has run."""

from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

from slurmfun._modules import places
from slurmfun._modules.history import Changes
from slurmfun._program import change_log, rebuilding
from slurmfun._program.loader import Loader
from slurmfun._program.pickling import definitions, reductions, unpicklable
from slurmfun._program.pickling.definitions import Part, Step
from slurmfun._program.pickling.packing import Pass, ScriptPacker


class Initialized:
    """What an executor's initializer has taken to the job. Later functions refer to that, instead of sending it.

    What the initializer makes of a variable stays, unless the script gives that variable another value.
    """

    def __init__(self, packer: "FunctionPacker", pickled: Pass, module_changes: Changes, initializer: object) -> None:
        self.initializer = initializer
        self.memo = pickled.memo.copy()
        self.parts = pickled.parts
        self.namespaces = packer.namespaces
        self._definitions = list(pickled.definitions.values())
        self._globals = {id(namespace): namespace.copy() for namespace, _ in self.namespaces.values()}
        self.module_changes = module_changes
        self.imported = packer.imported.copy()
        self._ever_changed: set[object] = set()

    def has_global(self, namespace: dict[str, Any], name: str, value: object) -> bool:
        earlier = self._globals.get(id(namespace), {})
        return name in earlier and earlier[name] is value

    def changes(self) -> Iterator[Step]:
        """For the globals, closure variables and class attributes of its definitions that have new values."""
        packer = FunctionPacker()
        packer.namespaces = self.namespaces
        for part in (part for definition in self._definitions for part in packer.parts(definition)):
            is_global = part.method is Loader.set_global
            if not (is_global or isinstance(part.place[0], type | CellType)) or part.place[1:] == ("__annotations__",):
                continue
            is_changed = part.id not in self.parts or self.parts[part.id].value is not part.value
            # A job resets its globals for each function. The others keep the last value that they were sent.
            if is_changed or part.id in self._ever_changed:
                self._ever_changed.update([] if is_global else [part.id])
                yield part.step()


class FunctionPacker(ScriptPacker):
    def __init__(self, initialized: Initialized | None = None) -> None:
        super().__init__()
        self.paths: dict[int, tuple[Any, ...]] = {}  # By id, the objects that the job is to take from their modules.
        self.replaced: set[int] = set()  # The ids of the objects of modules that have changed, and so go by value.
        self._initialized = initialized
        self.imported = initialized.imported.copy() if initialized else set()
        self.namespaces = initialized.namespaces.copy() if initialized else {}

    def pickle_function(self, function: object, others: tuple[Any, ...]) -> Pass:
        """The pickle gives the function, and has `others` in it too."""
        changes = tuple(self._initialized.changes()) if self._initialized else ()
        value = Step(rebuilding.first, function, others, changes)
        try:
            return self.pickle(value)
        except Exception:
            if not unpicklable.find_substitutes([function, *others]):
                raise
        return self.pickle(value)

    def to_send(self, changes: Changes) -> list[tuple[Any, ...]]:
        """What an initializer has made of a module's entry stays, unless the script gives that another value."""
        earlier = self._initialized.module_changes if self._initialized else {}
        now = {(place, key): places.read(place.obj, key) for place, key in earlier} | changes
        new = {
            entry: value
            for entry, value in now.items()
            if entry not in earlier or not places.is_same(entry[1], value, earlier[entry])
        }
        return change_log.as_arguments(new)

    def reduce_cached(self, cached: Any) -> Any:
        return reductions.reduce_cached(cached) if id(cached) in self.replaced else None

    def is_there_already(self, obj: object) -> bool:
        return self._reference_to(obj) is not None

    def new_pass(self, cls: Any = Pass, *arguments: object) -> Any:
        latest = cls(self, *arguments)
        if self._initialized or self.paths:
            latest.persistent_id = self._reference_to
        return latest

    def _reference_to(self, obj: object) -> int | list[Any] | None:
        """What the job has already is named by its place in the initializer's memo, or by its path in a module."""
        if self._initialized and id(obj) in self._initialized.memo:
            return self._initialized.memo[id(obj)][0]  # type: ignore[no-any-return]
        return list(self.paths[id(obj)]) if id(obj) in self.paths else None

    def parts(self, definition: Any) -> list[Part]:
        known = self._initialized.parts if self._initialized else {}
        return [part for part in super().parts(definition) if part.id not in known]

    def global_parts(self, function: FunctionType) -> Iterator[Part]:
        for name, value in definitions.globals_of(function).items():
            is_unchanged = self._initialized and self._initialized.has_global(function.__globals__, name, value)
            method = Loader.set_global_if_missing if is_unchanged else Loader.set_global
            yield Part(method, (self.namespace(function), name), value)
