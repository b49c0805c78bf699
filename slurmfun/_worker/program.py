"""A run's stored function and arguments, as they are loaded in a job, in a child of its call, or by `run_here`."""

from __future__ import annotations

import _thread
import contextlib
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from slurmfun._errors import SerializationError
from slurmfun._format import arguments, function_parts
from slurmfun._format.layout import RUN_VARIABLE, Layout
from slurmfun._modules import history, import_hook
from slurmfun._program import copies, process_settings, values
from slurmfun._program.change_log import ChangeLog
from slurmfun._program.script_loader import ScriptLoader, load_apart


class StoredProgram:
    def __init__(
        self, layout: Layout, folder: int | None, spec: ModuleSpec | None = None, *, is_in_job: bool = True
    ) -> None:
        """`folder` is None in an executor's run, where each call names its own function."""
        self.loader = ScriptLoader(spec, imports_afresh=is_in_job)
        self.function: Any = None
        self.offsets: tuple[int, ...] = ()  # In an executor's run, where the script's state and the function are.
        self.keys: dict[Any, str] = {}  # The definitions that results name by key.
        self.folders: list[copies.CopiedFolder] = []  # The uploaded ones that the next call has.
        self._functions_folders: list[copies.CopiedFolder] = []
        self._initializers_folders: list[copies.CopiedFolder] = []
        self.options = process_settings.OptionSetter()
        self._filters: tuple[object, list[Any]] = None, []  # As the state has them, and as `warnings` does.
        self._layout, self._folder, self._is_in_job = layout, folder, is_in_job
        self._loaded = [(0, b""), (0, b"")]  # The size and the digest of the two pickles that were loaded from there.
        self._importing: tuple[object, ChangeLog] = None, ChangeLog()  # An import's conditions, and their changes.
        if is_in_job:
            os.environ[RUN_VARIABLE] = layout.root
            import_hook.conditions_for = self._around_import

    def before_loading(self, state: dict[str, Any]) -> None:
        """`run_here` makes its process more like a fresh one here."""

    def start(self) -> Callable[[], object] | None:
        """Load what all calls share. This gives the initializer, if there is one."""
        path = self._layout.call_functions if self._folder is None else self._layout.function(self._folder)
        with function_parts.open_function(path) as file:
            self._load_state(file)
            self._load_function(file)
        self._initializers_folders = self.folders
        self._set_up_messages()
        if (key := self.loader.initializer_key) is None:
            return None
        if key not in self.loader.table:
            self.fill_gaps()
        initializer: Callable[[], object] = self.loader.table[key]
        return initializer

    def started(self) -> None:
        """The initializer has run."""
        self.loader.generators_drawn_from()  # It draws the same numbers in every job, as it is meant to.
        if self._folder is None:
            self.loader.keep()
        self.loader.release()

    def switch_to(self, offsets: tuple[int, ...]) -> None:
        """Only the latest function is kept, since arguments find their classes by keys that all functions share."""
        if self._folder is not None or offsets == self.offsets:
            return
        earlier, self.offsets = self.offsets, ()
        with open(self._layout.call_functions, "rb") as file:
            if not earlier:
                earlier = tuple(_place_of(known, file, at) for known, at in zip(self._loaded, offsets, strict=True))
            loaded, self._loaded = self._loaded, [(0, b""), (0, b"")]
            if offsets[:1] != earlier[:1]:
                file.seek(offsets[0])
                self._load_state(file)
                loaded[0] = _identify(file, offsets[0], file.tell() - offsets[0])
            # While the function is the same, what its calls have cached in the script's globals stays.
            if offsets[1:] != earlier[1:] or self.loader.has_other_names:
                file.seek(offsets[1])
                self._load_function(file)
                loaded[1] = _identify(file, offsets[1], file.tell() - offsets[1])
                self.loader.release()
        self._set_up_messages()
        self.offsets, self._loaded = offsets, loaded

    def move_to(self, layout: Layout) -> None:
        """Go on in an executor's next run. If that has the same function, it is not loaded again.

        The run that it leaves may have been deleted already, so nothing is read there.
        """
        self._layout, self.offsets = layout, ()
        os.environ[RUN_VARIABLE] = layout.root

    def load_arguments(self, data: bytes | memoryview, *, is_executor: bool) -> Any:
        if is_executor:
            offsets, data = arguments.split_function(data)
            self.switch_to(offsets)
        try:
            loaded = pickle.loads(data)
        except values.UnknownClassError:  # A corrected function may lack classes that the arguments were made with.
            self.fill_gaps()
            loaded = pickle.loads(data)
        finally:
            self.folders = [*self._functions_folders, *copies.take_found()]
        return loaded

    def check_folders(self) -> None:
        for folder in self.folders:
            folder.check()

    def fill_gaps(self) -> None:
        self.add_classes(map(self._layout.classes, sorted(map(int, os.listdir(self._layout.programs)))))

    def add_classes(self, paths: Iterable[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                self.loader.fill_gaps(file)
        self._take_table()

    def _load_state(self, file: Any) -> None:
        self.loader.load_state(file)
        self.before_loading(self.loader.state)
        state = self.loader.state
        process_settings.apply(state["settings"])
        for name in state.get("variables", ()) if self._is_in_job else ():
            if name not in os.environ:
                raise SerializationError(
                    f"the call reads the variable {name}, which the script has and the job does not. Give it with "
                    "env=, or export it in setup=."
                )
        self.options.use(state["settings"].get("libraries", {}))
        for name, is_for_effect in state.get("imports", ()):
            if name not in sys.modules:
                _import(name, is_for_effect=is_for_effect)

    @contextlib.contextmanager
    def _around_import(self, name: str) -> Iterator[None]:
        with self._as_at_import(name):
            yield
        if self._importing[0] is None:
            self.loader.make_waiting_changes()

    @contextlib.contextmanager
    def _as_at_import(self, name: str) -> Iterator[None]:
        """Make libraries' options and the user's modules as they were when the script imported this module.

        An import in another thread leaves them alone, as the rest of the call goes on meanwhile.
        """
        conditions = self.loader.state.get("conditions", {}).get(name)
        outer, outer_log = self._importing
        if conditions is None or conditions is outer or _thread.get_ident() != history.SCRIPTS_THREAD:
            yield
            return
        suspended, log = ChangeLog(), ChangeLog()
        for other in [outer_log] if outer else [self.loader.module_changes, self.loader.kept_changes]:
            suspended.suspend(other)
        self._importing = conditions, log
        try:
            with self.options.for_a_while(conditions[0]):
                for change in load_apart(conditions[1]) if conditions[1] else ():
                    log.change(*change)
                yield
        finally:
            self._importing = outer, outer_log
            log.undo()
            suspended.undo()

    def _load_function(self, file: Any) -> None:
        self.function = None
        copies.take_found()
        self.function = self.loader.load_function(file)
        self.folders = self._functions_folders = [*self._initializers_folders, *copies.take_found()]
        self._take_table()

    def _set_up_messages(self) -> None:
        settings = self.loader.state["settings"]
        if settings.get("warnings") != self._filters[0]:
            self._filters = settings.get("warnings"), process_settings.apply_filters(settings, self._filters[1])
        if self._is_in_job:
            process_settings.apply_logging(settings)

    def _take_table(self) -> None:
        values.preferred.set(self.loader.definitions)
        self.keys.clear()
        self.keys.update({each: values.keys.get(each, key) for key, each in self.loader.table.items()})


def _import(name: str, *, is_for_effect: bool) -> None:
    """Repeat one of the script's imports. If the call needs a module that fails here, it fails there too."""
    try:
        importlib.import_module(name)
    except Exception as error:
        if is_for_effect and not isinstance(error, ImportError):
            error.add_note(f"The script imports {name} and never uses the name, so a job repeats the import.")
            raise
        print(f"slurmfun: the script has imported {name}, and this job cannot: {error}", file=sys.stderr)


def _identify(file: Any, offset: int, size: int) -> tuple[int, bytes]:
    import hashlib  # Only an executor's workers pay for this import.

    file.seek(offset)
    return size, hashlib.sha256(file.read(size)).digest()


def _place_of(known: tuple[int, bytes], file: Any, offset: int) -> int:
    """The offset, if the file has the known pickle there, and otherwise one that nothing has."""
    return offset if _identify(file, offset, known[0]) == known else -1
