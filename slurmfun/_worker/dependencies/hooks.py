"""Hearing what this process does with files, programs, variables and imports.

Python's audit events tell most of it. There is none for asking whether a file exists, for reading a variable, or for
handing a path to compiled code. So the functions of `os` through which those pass are wrapped.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

from slurmfun._modules import import_hook
from slurmfun._worker.dependencies import callers, variable_hook
from slurmfun._worker.dependencies.observer import Observer
from slurmfun._worker.dependencies.sightings import TEMPORARY, TEMPORARY_FOLDER

# Of the standard library's functions that take a path, these are the last step before compiled code gets it.
_PASS_PATHS_ON = {"expanduser", "abspath", "realpath", "fsencode"}


def install(observer: Observer) -> None:
    _listen_to_audit_events(observer)
    _wrap_file_functions(observer)
    _wrap_path_functions(observer)
    variable_hook.install(
        lambda name, _: observer.safely(observer.read_variable, name),
        lambda: observer.safely(observer.list_variables),
    )
    sys.meta_path.insert(0, _Finder(observer))


def _listen_to_audit_events(observer: Observer) -> None:
    def run_program(program: Any, words: Any, directory: Any = None, *_: object) -> None:
        observer.run_program([program, *words] if isinstance(words, list | tuple) else [program, words], directory)

    handlers: dict[str, Callable[..., None]] = {
        "open": lambda path, _, flags: observer.open(path, flags),
        "os.listdir": lambda path: observer.list_folder(path, with_entries=False),
        "os.scandir": lambda path: observer.list_folder(path, with_entries=True),
        "os.rename": lambda old, new, old_at, new_at: observer.move(_at(old, old_at), _at(new, new_at)),
        "os.link": lambda old, new, old_at, new_at: observer.link(_at(old, old_at), _at(new, new_at)),
        "os.symlink": lambda target, new, at: observer.make_link(target, _at(new, at)),
        "os.remove": lambda path, at: observer.write(_at(path, at)),
        "os.rmdir": lambda path, at: observer.write(_at(path, at)),
        "os.mkdir": lambda path, _, at: observer.write(_at(path, at)),
        "os.truncate": lambda path, _: observer.write(path),
        "tempfile.mkstemp": lambda path: observer.make_temporary(TEMPORARY, path),
        "tempfile.mkdtemp": lambda path: observer.make_temporary(TEMPORARY_FOLDER, path),
        "glob.glob": lambda pattern, _: observer.match(pattern),
        "pathlib.Path.glob": lambda _, pattern: observer.match(pattern),
        "pathlib.Path.rglob": lambda _, pattern: observer.match(pattern),
        "sqlite3.connect": observer.open_database,
        "ctypes.dlopen": observer.load_compiled,
        "import": lambda _, file, *__: observer.load_compiled(file) if file else None,
        "subprocess.Popen": run_program,
        "os.posix_spawn": lambda program, words, _: run_program(program, words),
        "os.exec": lambda program, words, _: run_program(program, words),
        "os.system": lambda command: run_program("/bin/sh", command),
    }

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:
            observer.safely(handlers[event], *arguments)

    sys.addaudithook(audit)


def _at(path: Any, folder: int | None) -> Any:
    """The path from the folder with this descriptor, if there is one."""
    if folder is None or folder < 0 or isinstance(path, int):
        return path
    return os.path.join(os.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(path))


class _Wrapper:
    """It passes for the builtin function that it replaces, since libraries such as PyTorch check what they are given.

    Like that one, it can be pickled, and does not become a method in a class.
    """

    __class__ = BuiltinFunctionType  # type: ignore[assignment]

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        real = getattr(os, name)
        functools.update_wrapper(self, real)
        self.__module__, self._name, self._function = "os", name, function
        self.__self__, self.__text_signature__ = real.__self__, real.__text_signature__
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            able.update([self] if real in able else [])
        setattr(os, name, self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)

    def __reduce__(self) -> str:
        return self._name


def _wrap_file_functions(observer: Observer) -> None:
    def wrap(name: str, note: Callable[[Any], None]) -> None:
        def function(path: Any, *arguments: Any, **keywords: Any) -> Any:
            observer.safely(lambda: note(_at(path, keywords.get("dir_fd"))))
            return real(path, *arguments, **keywords)

        real = getattr(os, name)
        _Wrapper(name, function)

    def open_at(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        """Its audit event does not say which folder the path starts from."""
        observer.safely(lambda: observer.open(_at(path, dir_fd), flags))
        with callers.not_looking():
            return real_open(path, flags, mode, dir_fd=dir_fd)

    def getcwd() -> str:
        observer.safely(observer.ask_for_directory)
        return real_getcwd()

    for name in "stat", "lstat", "access":
        wrap(name, observer.look_for)
    wrap("readlink", observer.read_link)
    real_open, real_getcwd = os.open, os.getcwd
    _Wrapper("open", open_at)
    _Wrapper("getcwd", getcwd)


def _wrap_path_functions(observer: Observer) -> None:
    """A library in Python that wraps compiled code nearly always passes a path through one of these."""
    real_fspath, real_join = os.fspath, os.path.join

    def note(path: Any, is_joined: bool = False) -> None:
        frame = callers.innermost()
        if frame.f_code.co_name in _PASS_PATHS_ON or not callers.is_standard(frame):
            observer.handle_path(path, is_joined=is_joined)

    pass_on = variable_hook.untraced(functools.partial(observer.safely, note))

    def fspath(path: Any) -> Any:
        text = real_fspath(path)
        if observer.has_unseen_code:
            pass_on(text)
        return text

    @functools.wraps(real_join)
    def join(a: Any, *parts: Any) -> Any:
        path = real_join(a, *parts)
        if observer.has_unseen_code:
            pass_on(path, True)
        return path

    def wrap_paths() -> None:
        cls = sys.modules["pathlib"].PurePath
        real_text = cls.__str__

        @functools.wraps(real_text)
        def as_text(path: Any) -> str:
            text: str = real_text(path)
            if observer.has_unseen_code:
                pass_on(text)
            return text

        cls.__str__ = as_text

    _Wrapper("fspath", fspath)
    os.path.join = join
    import_hook.when_imported("pathlib", wrap_paths)


class _Finder:
    """It finds nothing. Unlike the audit event, it also hears of `importlib.import_module` and `find_spec`."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if path is None:
            self._observer.safely(self._observer.import_module, name)
