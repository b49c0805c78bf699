"""The files that make up a module or package of the user's, and the modules that a piece of code imports."""

import contextlib
import functools
import importlib.util
import os
import re
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType

from slurmfun._modules.bytecode import ANY, names_in
from slurmfun._modules.ownership import is_installed

_IMPORTS_BY_NAME = re.compile(rb"""\b(import_module|__import__)\((?!\s*["'][\w.]+["']\s*[,)])""")

_IMPORT = re.compile(r"(?m)(?:^|[;:])[ \t]*(?:from[ \t]*([\w.]+)[ \t]*)?\bimport\b[ \t]*(\([^)]*|[\w., \t*]+)")
_COMMENT_OR_CONTINUATION = re.compile(r"#[^'\"\n]*$|#.*\).*$|\\\r?\n", re.MULTILINE)

File = tuple[str, str]  # Its path below the import root, and its full path.


def source_files(name: str, root: str | None) -> Iterator[File]:
    """Nothing if the module is installed. `root` is a directory to try if it is not importable."""
    spec = find(name) or (PathFinder.find_spec(name, [root]) if root else None)
    if spec is None or spec.name != name:
        return
    if spec.submodule_search_locations is not None:
        for directory in spec.submodule_search_locations:
            if os.path.isdir(directory) and not is_installed(os.path.dirname(directory), name):
                yield from walk(name, os.path.abspath(directory), code_only=True)
    elif (
        (file := spec.origin or "").endswith(".py")
        and not is_installed(os.path.dirname(file), name)
        and os.path.isfile(file)
    ):
        yield f"{name}.py", os.path.abspath(file)


def find(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except (ValueError, ImportError, AttributeError):  # sys.modules may hold things that no import made.
        return None


def walk(relative: str, directory: str, *, code_only: bool) -> Iterator[File]:
    with os.scandir(directory) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.is_file() and (entry.name.endswith(".py") or not code_only):
            yield f"{relative}/{entry.name}", entry.path
        elif (
            entry.is_dir() and (entry.name.isidentifier() or not code_only) and not _links_to_a_parent(entry, directory)
        ):
            yield from walk(f"{relative}/{entry.name}", entry.path, code_only=code_only)


def _links_to_a_parent(entry: os.DirEntry[str], directory: str) -> bool:
    return entry.is_symlink() and f"{os.path.realpath(directory)}/".startswith(f"{os.path.realpath(entry.path)}/")


def source_of(module: ModuleType) -> bytes:
    """Nothing if it has no source."""
    with contextlib.suppress(OSError):
        if (file := vars(module).get("__file__") or "").endswith(".py"):
            return Path(file).read_bytes()
    return b""


@functools.lru_cache(maxsize=1024)  # A loop of submissions reads the same files again and again.
def imported_in(source: bytes, package: str = "") -> tuple[str, ...]:
    """The full names that a file of this package imports. They may go on to something inside a module.

    This uses a pattern, as parsing is slow. A name that it wrongly finds in a string does no harm.
    """
    found = [ANY] if b"import_" in source and _IMPORTS_BY_NAME.search(source) else []  # The first test is far quicker.
    for module, listed in _IMPORT.findall(_COMMENT_OR_CONTINUATION.sub(" ", source.decode("utf-8-sig", "replace"))):
        names = re.findall(r"(?:^|[,(\n])\s*([\w.]+)", listed)
        found += full_names(module, names, package) if module else names
    return tuple(found)


@functools.lru_cache(maxsize=4096)
def imported_by(code: CodeType, package: str = "") -> tuple[str, ...]:
    """The same for a function's code."""
    return tuple(full for module, names in names_in(code).imports for full in full_names(module, names, package))


def full_names(module: str, names: Iterable[str], package: str) -> list[str]:
    """What `from module import names` imports, in a file of this package."""
    try:
        full = importlib.util.resolve_name(module, package)
    except ImportError:
        return []
    return [full, *(f"{full}.{name}" for name in names)]


def top_level(names: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for name in names}
