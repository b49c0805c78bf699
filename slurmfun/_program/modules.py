"""Finding the user's own modules, and freezing them for a run.

A module is the user's own if it is neither in the standard library nor in an installed
distribution. Those that are loaded travel, and so does whatever they, or the pickled functions,
import, even inside a function. A package travels whole, but only its `.py` files.
"""

import dis
import functools
import glob
import hashlib
import importlib.util
import json
import os
import re
import sys
import urllib.parse
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType

from slurmfun._errors import OptionError
from slurmfun._program.package import CARRIED_PACKAGES

MAX_BYTES = 50 << 20

_IMPORT = re.compile(rb"(?:^|[;:])[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import\b|import[ \t]+([\w., \t]+))", re.MULTILINE)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


@dataclass
class SourceFiles:
    files: dict[str, bytes] = field(default_factory=dict)  # By path relative to the import root.
    origins: dict[str, str] = field(default_factory=dict)
    size: int = 0

    def sources(self) -> dict[str, list[str]]:
        return {path: [self.origins[path], _digest(data)] for path, data in self.files.items()}

    def add(self, relative: str, origin: str) -> bytes:
        if relative in self.files:
            return b""
        self.size += os.path.getsize(origin)
        if self.size > MAX_BYTES:
            raise OptionError(
                f"the files to ship pass {MAX_BYTES >> 20} MiB at {origin}. Keep data on the cluster and pass "
                "its path; or give ship=False if the cluster has your code."
            )
        with open(origin, "rb") as file:
            self.files[relative], self.origins[relative] = file.read(), origin
        return self.files[relative]


def collect(code: Iterable[CodeType], extra: Iterable[str], also_in: dict[str, str] | None = None) -> SourceFiles:
    """`also_in` gives top-level names to take too, each with a directory to try if it is not importable."""
    found, also_in = SourceFiles(), also_in or {}
    wanted = {name for name in list(sys.modules) if "." not in name} | also_in.keys()
    wanted.update(name for function in code for name in _imported_by(function))
    for path in extra:
        if (
            path.isidentifier() and not os.path.exists(path) and _find(path)
        ):  # It names a module, which may be installed.
            path = _location(path)
        for relative, origin in _extra_files(os.path.abspath(os.path.expanduser(path))):
            source = found.add(relative, origin)
            wanted.update(_imported_in(source) if relative.endswith(".py") else ())
    seen = {"__main__", "__mp_main__", "sitecustomize", "usercustomize", *CARRIED_PACKAGES}
    while fresh := wanted - seen:
        seen |= fresh
        for name in sorted(fresh):
            for relative, origin in _module_files(name, also_in.get(name)):
                wanted.update(_imported_in(found.add(relative, origin)))
    if any(b"metadata" in source for source in found.files.values()):  # A package may look up its own version.
        for path in _editable_metadata(list(found.origins.values())):
            found.add("/".join(path.split("/")[-2:]), path)
    return found


def roots(sources: dict[str, list[str]]) -> dict[str, str]:
    """Each top-level name in the stored modules, with the directory that it was imported from."""
    return {
        path.partition("/")[0].removesuffix(".py"): origin.removesuffix(path)
        for path, (origin, _) in sources.items()
        if path.endswith(".py")
    }


def changed(sources: dict[str, list[str]]) -> list[str]:
    """The files of the stored modules that now read differently on this machine."""
    today = {path: origin for path, (origin, _) in sources.items() if os.path.isfile(origin)}
    today |= {path: origin for name, root in roots(sources).items() for path, origin in _module_files(name, root)}
    different = []
    for path in sorted(today.keys() & sources.keys()):
        with open(today[path], "rb") as file:
            if _digest(file.read()) != sources[path][1]:
                different.append(path)
    return different


def import_path(*, same_interpreter: bool) -> list[str]:
    """What of `sys.path` a job on the same disk should have. Another Python has its own libraries."""
    path = [os.path.abspath(entry) for entry in sys.path]
    return path if same_interpreter else [entry for entry in path if os.path.isdir(entry) and not _is_installed(entry)]


def _module_files(name: str, root: str | None) -> Iterator[tuple[str, str]]:
    spec = _find(name) or (PathFinder.find_spec(name, [root]) if root else None)
    if spec is None or spec.name != name:
        return
    if spec.submodule_search_locations is not None:
        for directory in spec.submodule_search_locations:
            if os.path.isdir(directory) and not _is_installed(os.path.dirname(directory), name):
                yield from _walk(name, os.path.abspath(directory), code_only=True)
    elif (file := spec.origin or "").endswith(".py") and not _is_installed(os.path.dirname(file), name):
        yield from [(f"{name}.py", os.path.abspath(file))] if os.path.isfile(file) else []


def _find(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except (ValueError, ImportError, AttributeError):  # sys.modules may hold things that no import made.
        return None


def _location(name: str) -> str:
    spec = _find(name)
    assert spec
    return next(iter(spec.submodule_search_locations or [str(spec.origin)]))


def _is_installed(root: str, name: str = "") -> bool:
    if "-packages" in root and {"site-packages", "dist-packages"} & set(root.split("/")):
        return True
    return f"{root}/".startswith(f"{_STANDARD_LIBRARY}/") or name in _installed_in(root)


@functools.lru_cache(maxsize=64)
def _installed_in(root: str) -> frozenset[str]:
    """The top-level names that `pip install --target` has put in a directory."""
    names: set[str] = set()
    for entry in os.listdir(root) if os.path.isdir(root) else ():
        if entry.endswith(".dist-info") and os.path.isfile(record := f"{root}/{entry}/RECORD"):
            with open(record, encoding="utf-8") as file:
                names.update(re.findall(r"^\w+", file.read(), re.MULTILINE))
    return frozenset(names)


def _editable_metadata(origins: list[str]) -> Iterator[str]:
    """The METADATA of the editable installs that these files belong to."""
    for root in sys.path:
        for record in glob.glob(f"{glob.escape(os.path.abspath(root))}/*.dist-info/direct_url.json"):
            with open(record, "rb") as file:
                source = json.load(file)
            project = urllib.parse.unquote(source["url"].removeprefix("file://"))
            if source.get("dir_info", {}).get("editable") and any(path.startswith(f"{project}/") for path in origins):
                yield f"{os.path.dirname(record)}/METADATA"


def _extra_files(path: str) -> Iterable[tuple[str, str]]:
    """A path from `ship=` keeps its place below its import root, so that it stays beside its module."""
    if not os.path.exists(path):
        raise OptionError(f"ship: {path} does not exist")
    above = [root for root in map(os.path.abspath, sys.path) if path.startswith(f"{root}/")]
    relative = os.path.relpath(path, max(above, key=len, default=os.path.dirname(path)))
    return _walk(relative, path, code_only=False) if os.path.isdir(path) else [(relative, path)]


def _walk(relative: str, directory: str, *, code_only: bool) -> Iterator[tuple[str, str]]:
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
            yield from _walk(f"{relative}/{entry.name}", entry.path, code_only=code_only)


def _links_to_a_parent(entry: os.DirEntry[str], directory: str) -> bool:
    return entry.is_symlink() and f"{os.path.realpath(directory)}/".startswith(f"{os.path.realpath(entry.path)}/")


def _imported_in(source: bytes) -> Iterator[str]:
    """This uses a pattern, as parsing is slow. A name that it wrongly finds in a string does no harm."""
    for package, modules in _IMPORT.findall(source):
        yield from (name.decode() for name in re.findall(rb"(?:^|,)\s*(\w+)", package or modules))


def _imported_by(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME" and instruction.argval:
            yield instruction.argval.partition(".")[0]
        elif isinstance(instruction.argval, CodeType):
            yield from _imported_by(instruction.argval)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
