"""Reading the data files of the user's packages as they were at submission, on a disk that also has the originals.

A module keeps its `__file__` there, so that it finds files that were not frozen, and so that what a call writes beside
it lands in the right place. Only when Python opens a frozen file for reading, and the user has changed that file since,
is it given the stored copy instead. A file that the run's own calls have written is read as it is.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import resource
from collections.abc import Callable
from typing import Any

from slurmfun._worker.recorder import say

_open = builtins.open


class FrozenData:
    def __init__(self, directory: str, origins: dict[str, str], written: str) -> None:
        """`written` is a folder in which the run's jobs note which files they have written to."""
        self._directory, self._written = directory, written
        self._relative = {origin: relative for relative, origin in origins.items()}
        self._names = {os.path.basename(origin) for origin in self._relative}
        self._children = resource.getrusage(resource.RUSAGE_CHILDREN)
        self._told: set[str] = set()

    def install(self) -> None:
        with contextlib.suppress(OSError):  # Its time says when the run's first job started.
            os.makedirs(f"{self._written}/started", exist_ok=True)

        @functools.wraps(_open)
        def open_frozen(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
            if mode.strip("rbt"):
                self._note_write(file)
                return _open(file, mode, *arguments, **keywords)
            return _open(self.path_to_read(file), mode, *arguments, **keywords)

        # As with the built-in function, one that is made an attribute of a class must not become a method.
        builtins.open = io.open = _Function(open_frozen, "io", "open")
        for name in ("replace", "rename", "remove", "unlink", "truncate", "open"):
            setattr(os, name, _Function(self._noting_changes(getattr(os, name)), "os", name))

    def path_to_read(self, file: Any) -> Any:
        if (relative := self._relative_of(file)) is None or os.path.exists(self._marker(relative)):
            return file
        frozen = f"{self._directory}/{relative}"
        if (now := _read(file)) == _read(frozen):
            return file
        # What compiled code or another program writes cannot be seen here. An edit by hand would be of text.
        has_run_programs = resource.getrusage(resource.RUSAGE_CHILDREN) != self._children
        if now is not None and (b"\0" in now or has_run_programs) and self._is_newer_than_first_job(file):
            self._tell(f"{relative} has changed while the run's jobs were running, and is read as it is now")
            return file
        self._tell(f"{relative} has changed since the run was submitted, and is read as it was then")
        return frozen

    def _is_newer_than_first_job(self, file: Any) -> bool:
        with contextlib.suppress(OSError):
            return os.path.getmtime(file) >= os.path.getmtime(f"{self._written}/started")
        return False

    def _noting_changes(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def noting(*arguments: Any, **keywords: Any) -> Any:
            flags = arguments[1] if arguments[1:] else keywords.get("flags", 0)
            if function.__name__ != "open" or flags & (os.O_WRONLY | os.O_RDWR):
                for file in (*arguments, *keywords.values()):
                    self._note_write(file)
            return function(*arguments, **keywords)

        return noting

    def _note_write(self, file: Any) -> None:
        if relative := self._relative_of(file):
            with contextlib.suppress(OSError):
                os.makedirs(self._marker(relative), exist_ok=True)

    def _marker(self, relative: str) -> str:
        return f"{self._written}/files/{relative}"

    def _relative_of(self, file: Any) -> str | None:
        if (
            not isinstance(file, str | bytes | os.PathLike)
            or os.path.basename(path := os.fsdecode(file)) not in self._names
        ):
            return None
        real = os.path.realpath(path)
        alike = (origin for origin in self._relative if os.path.basename(origin) == os.path.basename(path))
        return next((self._relative[origin] for origin in alike if os.path.realpath(origin) == real), None)

    def _tell(self, words: str) -> None:
        if words not in self._told:
            self._told.add(words)
            say(f"slurmfun: {words}\n")


class _Function:
    """It pickles as the function that it stands for."""

    def __init__(self, function: Callable[..., Any], module: str, name: str) -> None:
        functools.update_wrapper(self, function)
        self._function, self.__module__, self.__qualname__ = function, module, name

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)

    def __reduce__(self) -> str:
        return self.__qualname__


def _read(path: Any) -> bytes | None:
    """Only as much as is needed to tell it from a frozen file."""
    with contextlib.suppress(OSError), _open(path, "rb") as file:
        return file.read(64 << 20)
    return None
