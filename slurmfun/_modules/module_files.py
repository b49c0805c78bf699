"""The files that make up a module or package of the user's, and the modules that a piece of code imports."""

import dis
import functools
import importlib.util
import os
import re
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType

from slurmfun._modules.ownership import is_installed

_IMPORT = re.compile(rb"(?:^|[;:])[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import\b|import[ \t]+([\w., \t]+))", re.MULTILINE)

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


@functools.lru_cache(maxsize=1024)  # A loop of submissions reads the same files again and again.
def imported_in(source: bytes) -> tuple[str, ...]:
    """This uses a pattern, as parsing is slow. A name that it wrongly finds in a string does no harm."""
    statements = (package or modules for package, modules in _IMPORT.findall(source))
    return tuple(name.decode() for each in statements for name in re.findall(rb"(?:^|,)\s*(\w+)", each))


def imported_by(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME" and instruction.argval:
            yield instruction.argval.partition(".")[0]
        elif isinstance(instruction.argval, CodeType):
            yield from imported_by(instruction.argval)


def imports_by_name(code: CodeType) -> bool:
    """Whether it imports a module whose name is not simply written out."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "PUSH_NULL"]
    for at, each in enumerate(instructions):
        if each.argval in ("import_module", "__import__") and each.opname.startswith("LOAD"):
            following = [later.opname for later in instructions[at + 1 : at + 3]]
            if following not in (["LOAD_CONST", "PRECALL"], ["LOAD_CONST", "CALL"]):
                return True
    return any(imports_by_name(each) for each in code.co_consts if isinstance(each, CodeType))
