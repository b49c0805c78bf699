"""Running one stored call in the user's own process, much as a job would, so that a debugger can follow it."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
import pickle
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import CoroutineType
from typing import Any

from slurmfun._errors import SerializationError
from slurmfun._format import upgrades
from slurmfun._format.layout import Layout, Manifest
from slurmfun._format.settings import Settings
from slurmfun._modules import history, library_options, module_files, modules, ownership
from slurmfun._modules.reach import Reach
from slurmfun._program import inputs, other_python, setting_up, values
from slurmfun._program.change_log import ChangeLog
from slurmfun._program.pickling.packing import Packer
from slurmfun._program.surroundings import library_setup, module_changes
from slurmfun._worker import context, process, spawned
from slurmfun._worker.program import StoredProgram

_one_at_a_time = threading.RLock()  # A call takes over `__main__` and `current()`, which all threads share.


@dataclass(frozen=True)
class StoredCall:
    manifest: Manifest
    settings: Settings
    index: int
    layout: Layout  # That of the run or, over SSH, of a copy of the files that the call needs.
    arguments: bytes


def run_stored(call: StoredCall) -> Any:
    """The stored function runs in a `__main__` of its own that leaves the caller's script as it is."""
    version = call.settings.program.function.python_version
    if version != other_python.THIS_VERSION:
        raise SerializationError(
            f"the function was stored by Python {version}, and this is Python {other_python.THIS_VERSION}. Use "
            f"Python {version}, or give the function itself, as in call.run_here(fn)."
        )
    with _one_at_a_time, _as_in_a_job(call):
        return contextvars.copy_context().run(_run_stored, call)


def run_other(call: StoredCall, fn: Callable[..., Any], initializer: Any, load_arguments: Callable[[], Any]) -> Any:
    with _one_at_a_time, _as_in_a_job(call):
        if initializer:
            _finish(initializer())
        arguments = load_arguments()
        return _finish(fn(*inputs.values_for(arguments, call.manifest["columns"]), **arguments.kwargs))


@contextlib.contextmanager
def _as_in_a_job(call: StoredCall) -> Iterator[None]:
    """This process's modules are used, so that a fix can be tried. The stored ones make up for those that it lacks."""
    stored = call.settings.program.modules
    folders = [
        *modules.roots(stored.sources).values(),
        *([] if stored.folder is None else [call.layout.code(stored.folder)]),
    ]
    added = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    start = process.StartingPoint()
    active, argv = context.active, sys.argv.copy()
    limits = sys.getrecursionlimit(), sys.get_int_max_str_digits()
    with tempfile.TemporaryDirectory(prefix="slurmfun-call-") as scratch, warnings.catch_warnings():
        context.active = context.Context(Layout(scratch), "here", 0, 1, None, None, {})
        context.active.position, context.active.attempt = call.index, 1
        sys.path += added
        os.environ.update(call.settings.environment.env)
        try:
            yield
        finally:
            context.active, sys.argv[:] = active, argv
            sys.setrecursionlimit(limits[0])
            sys.set_int_max_str_digits(limits[1])
            sys.path[:] = [folder for folder in sys.path if folder not in added]
            start.restore()


class _ProgramHere(StoredProgram):
    """This takes back what the script has done to its modules and libraries, and afterwards what the call has."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._reach, self._taken_back = Reach(), ChangeLog()
        self._resources: history.Changes = {}  # The changes that stay while the call runs.
        self._own_options = library_options.changed()
        self._own_setup = library_setup.actions(module_files.top_level(sys.modules.copy()), ())
        _reset_options({})

    def start_for(self, manifest: Manifest) -> Callable[[], object] | None:
        """Only here can a function be of format 1, since a job runs the slurmfun that has stored its function.

        Such a file has the function, then tables of classes until an empty one, and then the script's names.
        """
        if self._folder is None or not upgrades.is_old_function(manifest, path := self._layout.function(self._folder)):
            return self.start()
        with open(path, "rb") as file:
            unpickler = pickle.Unpickler(file)
            self.function = unpickler.load()
            while table := unpickler.load():
                self.loader.add_table(table)
            vars(self.loader.module).update(unpickler.load())
        self._take_table()
        return None

    def before_loading(self, state: dict[str, Any]) -> None:
        if self._reach.add(state.get("modules", ())):
            self._taken_back.revert(module_changes.travelling(self._reach.changes()))
            self._resources = self._reach.changes()

    def restore(self) -> None:
        self.loader.module_changes.undo()
        self.loader.kept_changes.undo()
        now = self._reach.changes()
        ChangeLog().revert({entry: value for entry, value in now.items() if entry not in self._resources})
        self._taken_back.undo()
        self.options.use({})
        _reset_options(self._own_options)
        for action in self._own_setup.values() if self.loader.has_set_up else ():
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                setting_up.take_back(action())


def _reset_options(wanted: library_options.ValuesByLibrary) -> None:
    now = library_options.changed()
    for name in now.keys() | wanted.keys():
        defaults = library_options.LIBRARIES[name].defaults(sys.modules[name])
        values = {option: defaults.get(option) for option in now.get(name, ())} | wanted.get(name, {})
        for option, value in values.items():
            with contextlib.suppress(RuntimeError):  # Some cannot be changed once the library has begun to work.
                library_options.write(name, {option: value})


def _run_stored(call: StoredCall) -> Any:
    function, script = call.settings.program.function, sys.modules["__main__"]
    folder = None if function.named_by_calls else function.folder
    program = _ProgramHere(call.layout, folder, spawned.Spec(), is_in_job=False)
    sys.modules["__main__"] = program.loader.module
    try:
        args = _load(call, program)
        spawned.offer(call.layout.root, folder, program.offsets)
        value = _finish(program.function(*args, **getattr(args, "kwargs", {})))
        pickled = None
        has_classes = any(isinstance(each, type) for each in program.loader.definitions.values())
        if has_classes or not history.by_id.keys().isdisjoint(ownership.held_by_user([value])):
            with contextlib.suppress(Exception):
                pickled = b"".join(Packer().pack(value))
    except BaseException as error:
        sys.modules["__main__"] = script
        _give_live_class(error)
        raise
    finally:
        sys.modules["__main__"] = script
        program.restore()
    # As with a result from a job, its instances should be those of the caller's own classes.
    return value if pickled is None else contextvars.Context().run(pickle.loads, pickled)


def _load(call: StoredCall, program: _ProgramHere) -> Any:
    if initializer := program.start_for(call.manifest):
        _finish(initializer())
    program.started()
    args = program.load_arguments(call.arguments, is_executor=call.manifest["executor"])
    args = args[call.index % sharing] if (sharing := call.manifest["calls_per_pickle"]) > 1 else args
    return inputs.values_for(args, columns) if (columns := call.manifest["columns"]) else args


def _give_live_class(error: BaseException) -> None:
    """So that `except MyError` in the caller's script catches it."""
    cls = type(error)
    if cls in values.keys and (
        live := contextvars.Context().run(values.find, values.keys[cls], cls.__module__, cls.__qualname__)
    ):
        with contextlib.suppress(TypeError):
            BaseException.__setattr__(error, "__class__", live)


def _finish(value: Any) -> Any:
    if type(value) is not CoroutineType:
        return value
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # A notebook's own loop is running on this thread.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.copy_context().run, asyncio.run, value).result()
    return asyncio.run(value)
