"""The user's script as a job has it: a `__main__` module, into which the function and its globals are loaded.

A stored function is three pickles: the state of the script (see `surroundings/`), the function, and what is done
afterwards. The last two share a memo. The script's other names are loaded only when something asks for them, since
they may need libraries that the function does not.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import io
import pickle
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, BinaryIO

from slurmfun._errors import SerializationError
from slurmfun._modules import history, places
from slurmfun._program import setting_up, values
from slurmfun._program.change_log import ChangeLog
from slurmfun._program.loader import Loader, Namespace
from slurmfun._program.missing import Missing

NOT_REACHED = "the function does not reach it"
SAME_NUMBERS = (
    "{} is a random generator, or has one, and each job gets a copy of it, so the calls would all draw the same "
    "numbers. Pass each call a seed, and make a generator from that inside the call."
)

_repeated: dict[str, object] = {}  # What this process has registered with libraries, and what each action gave.


class ScriptLoader(Loader):
    """Unlike a plain `Loader`, this makes its own classes, whatever is live in the process."""

    def __init__(self, spec: ModuleSpec | None = None, *, imports_afresh: bool = True) -> None:
        super().__init__()
        self.imports_afresh = imports_afresh
        self.module = _module_of(self)
        self.module.__spec__ = spec
        self.namespaces["__main__"] = vars(self.module)
        self.state: dict[str, Any] = {"names": {}, "left_behind": {}, "attributes": {}, "settings": {}, "versions": {}}
        self.table: values.Table = {}  # What the run's arguments and results can name by key.
        self.initializer_key: str | None = None
        self.has_other_names = False  # Whether any have been loaded since the function was.
        self.has_set_up = False  # Whether it has registered or assigned anything in a library.
        self._unpickler: pickle.Unpickler | None = None
        self._shared: dict[int, Any] = {}  # What an executor's initializer has loaded, by its place in the memo.
        self._start = self._checkpoint()
        self.module_changes = ChangeLog()  # Those that came with the latest function.
        self.kept_changes = ChangeLog()  # Those that came with an executor's initializer.
        self.watched: list[tuple[str, object, int | None]] = []  # Generators that no call may draw from, with states.
        self._waiting_changes: dict[str, bytes] = {}  # By the name of a module that has not been imported.
        self._kept_waiting: dict[str, bytes] = {}
        self._in_progress: list[str] = []
        self._postponed: list[str] = []
        self._fills_gaps = False

    def load_state(self, file: BinaryIO) -> None:
        self.state = pickle.load(file)
        vars(self.module).update(self.state["attributes"])

    def load_function(self, file: BinaryIO) -> Callable[..., Any]:
        """Nothing that an earlier function has loaded or changed is left, except for what `keep` has kept."""
        definitions, namespaces, table = self._start
        self.module_changes.undo()
        self.has_other_names, self.watched = False, []
        self._waiting_changes = self._kept_waiting.copy()
        self.make_waiting_changes()
        self.definitions, self.table = definitions.copy(), table.copy()
        for module, namespace in self.namespaces.items():
            namespace.clear()
            namespace.update(namespaces.get(module, {}))
        vars(self.module).update(self.state["attributes"])
        self._unpickler = unpickler = self.new_unpickler(file)
        function: Callable[..., Any] = self.load(unpickler)
        with self.loading():
            self.initializer_key, table = unpickler.load()
        self.add_table(table)
        return function

    def release(self) -> None:
        """Let go of what only the loading needed."""
        self._unpickler = None

    def keep(self) -> None:
        """An executor's initializer has run. Each later function starts from here, and may refer to what it has."""
        self._shared = self._unpickler.memo.copy() if self._unpickler else {}
        for name in [name for name, value in vars(self.module).items() if type(value) is Missing]:
            del vars(self.module)[name]
        self._start = self._checkpoint()
        self.kept_changes, self.module_changes = self.module_changes, ChangeLog()
        self._kept_waiting = self._waiting_changes.copy()

    def fill_gaps(self, file: BinaryIO) -> None:
        """Load the definitions of an earlier submission, as far as the script has none of the same keys or names."""
        self._fills_gaps = True
        try:
            self.add_table(self.load(self.new_unpickler(file)) | self.table)
        finally:
            self._fills_gaps = False

    def make_waiting_changes(self) -> None:
        """Change the modules that have now been imported. Outside a job no import is watched, so none is waited for."""
        for module in [each for each in self._waiting_changes if each in sys.modules or not self.imports_afresh]:
            data = self._waiting_changes.pop(module, b"")
            for change in load_apart(data) if data else ():
                self.change(*change)

    def generators_drawn_from(self) -> list[str]:
        """The names of the watched generators that have moved on since the last time that this was asked."""
        earlier, self.watched = self.watched, [(name, each, places.checksum_of(each)) for name, each, _ in self.watched]
        return [now[0] for now, then in zip(self.watched, earlier, strict=True) if now[2] != then[2]]

    def why_missing(self, name: str) -> str | None:
        """For a name that the script has at home and not here."""
        return _why_missing(name, reason) if (reason := self.state["left_behind"].get(name)) else None

    def get(self, name: str) -> object:
        """One of the script's names, which is loaded if need be. Raises KeyError if the script has no such name."""
        namespace = vars(self.module)
        if name not in namespace and name in self.state["names"] and name not in self._in_progress:
            self._in_progress.append(name)
            fills_gaps, self._fills_gaps = self._fills_gaps, False
            try:
                namespace[name] = self.load(self.new_unpickler(io.BytesIO(self.state["names"][name])))
                self.has_other_names = True
            except Exception as error:
                self.state["left_behind"][name] = f"loading it raised {type(error).__name__}: {error}"
            finally:
                self._fills_gaps = fills_gaps
                self._in_progress.pop()
            while self._postponed and not self._in_progress:
                self.require(self._postponed.pop())
        if name not in namespace and (words := self.why_missing(name)):
            raise SerializationError(words)
        return namespace[name]

    def resolve(self, reference: int | str | list[Any] | tuple[Any, ...]) -> object:
        """A pickle names what it does not hold: by its place in the initializer's memo, its name, or its path."""
        if isinstance(reference, int):
            return self._shared[reference]
        if isinstance(reference, list):
            return history.find(tuple(reference))
        if isinstance(reference, tuple):
            return _imported_object(*reference)
        try:
            return self.get(reference)
        except (KeyError, SerializationError):
            return Missing(self.why_missing(reference) or _why_missing(reference, NOT_REACHED))

    def _checkpoint(self) -> tuple[values.Table, dict[str, Namespace], values.Table]:
        return self.definitions.copy(), {name: each.copy() for name, each in self.namespaces.items()}, self.table.copy()

    def add_table(self, table: values.Table) -> None:
        self.table |= table
        self.definitions |= table

    def new_unpickler(self, file: BinaryIO) -> pickle.Unpickler:
        unpickler = _Unpickler(file)
        unpickler.loader = self
        return unpickler

    def _existing(self, key: str, module: str, name: str) -> Any:
        found = self.definitions.get(key)
        return values.named(module, name) if found is None and self._fills_gaps else found

    def _register(self, key: str, definition: object) -> None:
        self.definitions[key] = definition
        values.keys[definition] = key

    def _may_replace(self, namespace: Namespace, name: str) -> bool:
        if self._fills_gaps and namespace is vars(self.module):
            self.require(name)
        return not self._fills_gaps or name not in namespace

    # Pickles call the methods below.

    def require(self, name: str, _: None = None) -> None:
        """Load a name if that can be done. Code that uses one which is still missing gets a NameError."""
        try:
            self.get(name)
        except (KeyError, SerializationError):
            if self._in_progress:  # It may need a name that is still being loaded.
                self._postponed.append(name)
            elif hasattr(builtins, name):
                self._mark_missing(name)

    def require_all(self) -> None:
        """The function looks names up, so one that is missing must not pass for one that the script does not have."""
        for name in self.state["names"]:
            self.require(name)
        for name in self.state["left_behind"]:
            self._mark_missing(name)

    def _mark_missing(self, name: str) -> None:
        if words := self.why_missing(name):
            vars(self.module).setdefault(name, Missing(words))

    def set_name(self, name: str, value: object) -> None:
        vars(self.module).setdefault(name, value)

    def change(self, *arguments: Any) -> None:
        """Change a module as the script has."""
        self.module_changes.change(*arguments)

    def change_when_imported(self, module: str, changes: bytes) -> None:
        self._waiting_changes[module] = changes
        self.make_waiting_changes()

    def watch(self, name: str, generator: object, state: int | None) -> None:
        """Watch a generator, or the one at a path. If it has another state than at home, it is the job's own."""
        with contextlib.suppress(ImportError, LookupError):
            generator = history.find(generator) if type(generator) is tuple else generator
            if places.checksum_of(generator) == state:
                self.watched.append((name, generator, state))

    def repeat(self, description: str, action: Callable[[], object]) -> None:
        """Set a library up as the script has. It may refuse to be told the same a second time."""
        self.has_set_up = True
        setting_up.take_back(_repeated.get(description))
        try:
            _repeated[description] = action()
        except Exception as error:
            if self.imports_afresh and description not in _repeated:
                error.add_note(f"This came from repeating the script's {description}")
                raise
        if not self.imports_afresh:  # The script's own is still in force.
            setting_up.take_back(_repeated.get(description))

    def watch_if_present(self, module: str, name: str) -> None:
        """Only the pickles of release 0.2.0 use this and `fill`."""

    def fill(self, reference: tuple[Any, ...], contents: tuple[list[Any], dict[str, Any]]) -> None:
        obj, (items, attributes) = _imported_object(*reference), contents
        if isinstance(obj, list | set):
            self.module_changes.write(obj, places.ALL_ITEMS, items)
        if isinstance(obj, dict):
            imported = history.by_id[id(obj)].entries if id(obj) in history.by_id else {}
            for key, value in (
                dict.fromkeys(imported, places.ABSENT) | {(places.ITEM, k): v for k, v in items}
            ).items():
                self.module_changes.write(obj, key, value)
        for name, value in attributes.items():
            self.module_changes.write(obj, (places.ATTRIBUTE, name), value)


def load_apart(data: bytes) -> Any:
    """Load a pickle with classes and globals of its own. An import may need it while the function is half loaded."""
    loader = ScriptLoader()
    return loader.load(loader.new_unpickler(io.BytesIO(data)))


def _why_missing(name: str, reason: str) -> str:
    missing = f"{name} is defined in the script, but the job does not have it"
    return f"{missing}, because {reason}. To send it, mention it in the function."


def _imported_object(module: str, name: str, cls: Any) -> object:
    """An object that the script has imported from a module. A module that lacks it is given an empty one."""
    owner = importlib.import_module(module)
    if type(getattr(owner, name, None)) is not cls:
        setattr(owner, name, cls.__new__(cls))
    return getattr(owner, name)


class _Unpickler(pickle.Unpickler):
    loader: ScriptLoader

    def persistent_load(self, reference: Any) -> object:
        return self.loader.resolve(reference)


def _module_of(loader: ScriptLoader) -> ModuleType:
    class ScriptModule(ModuleType):
        def __getattr__(self, name: str) -> object:
            try:
                return loader.get(name)
            except KeyError:
                raise AttributeError(f"module '__main__' has no attribute {name!r}") from None

        def __dir__(self) -> list[str]:
            return [*vars(self), *(name for name in loader.state["names"] if name not in vars(self))]

    return ScriptModule("__main__")
