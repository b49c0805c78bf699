"""Finding the user's own modules, and freezing them for a run.

A module is the user's own if it is neither in the standard library nor in an installed distribution. Those that are
loaded travel, and so does whatever they, or the pickled functions, import, even inside a function. A package travels
whole.

Two kinds of file are *optional*, since it cannot be known whether the call needs them: modules that may be imported by
a name that is worked out in the job, and the data files of packages. They travel as far as they are small.
"""

import contextlib
import functools
import glob
import hashlib
import itertools
import json
import os
import re
import sys
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType

from slurmfun._errors import OptionError
from slurmfun._modules.bytecode import names_in
from slurmfun._modules.module_files import (
    IMPORTS_BY_NAME,
    File,
    find,
    imported_by,
    imported_in,
    imports_by_name,
    source_files,
    top_level,
    walk,
)
from slurmfun._modules.ownership import CARRIED_PACKAGES, is_installed

MAX_BYTES = 50 << 20
MAX_DATA_FILE_BYTES = 1 << 20
MAX_OPTIONAL_BYTES, MAX_OPTIONAL_FILES = 10 << 20, 500
MAX_DATA_FILES_SEARCHED = 10 * MAX_OPTIONAL_FILES

ROOT_MARK = "/./"  # As for rsync, this marks where the part of a path begins that is kept.

_OPTIONAL = "~"  # The digest of an optional file starts with this.
_NOT_DATA = (".py", ".pyc", ".pyi", ".so", ".dylib", ".ipynb", "~")

Sources = dict[str, list[str]]  # For each relative path, where the file came from and its digest.


@dataclass
class SourceFiles:
    files: dict[str, bytes] = field(default_factory=dict)  # By path relative to the import root.
    origins: dict[str, str] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)
    skipped: list[str] = field(default_factory=list)  # The data files that there was no room for.
    size: int = 0

    def sources(self) -> Sources:
        return {
            path: [self.origins[path], _OPTIONAL * (path in self.optional) + _digest(data)]
            for path, data in self.files.items()
        }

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

    def add_optional(self, files: Iterable[File]) -> bool:
        """All of them or, if there is no room or one cannot be read, none."""
        room = MAX_OPTIONAL_BYTES - sum(len(self.files[path]) for path in self.optional)
        with contextlib.suppress(OSError):
            new = [each for each in itertools.islice(files, MAX_OPTIONAL_FILES + 1) if each[0] not in self.files]
            is_few = len(self.optional) + len(new) <= MAX_OPTIONAL_FILES
            if is_few and sum(os.path.getsize(origin) for _, origin in new) <= room:
                contents = {relative: _read(origin) for relative, origin in new}
                self.files |= contents
                self.origins |= dict(new)
                self.optional |= contents.keys()
                return True
        return False


def collect(
    code: Iterable[CodeType], reached: Iterable[str], extra: Iterable[str], pickles: bytes, earlier: Sources
) -> SourceFiles:
    """A module whose name is in `pickles` may be imported by that name. Those of `earlier` are taken again.

    A package that only the driver has imported, and that is not `reached`, goes without its data files.
    """
    found, code, places = SourceFiles(), list(code), roots(earlier)
    wanted = {name for name in list(sys.modules) if "." not in name}
    unreached = wanted - top_level(reached) - {path.partition("/")[0] for path in earlier if not path.endswith(".py")}
    wanted |= roots({path: entry for path, entry in earlier.items() if not is_optional(entry)}).keys()
    wanted |= top_level(name for function in code for name in imported_by(function))
    for path in extra:
        for relative, origin in shipped_files(path):
            source = found.add(relative, origin)
            wanted |= top_level(imported_in(source) if relative.endswith(".py") else ())
    seen = {"__main__", "__mp_main__", "sitecustomize", "usercustomize", *CARRIED_PACKAGES}
    while fresh := wanted - seen:
        seen |= fresh
        for name in sorted(fresh):
            for relative, origin in source_files(name, places.get(name)):
                wanted |= top_level(imported_in(found.add(relative, origin)))
    if any(b"metadata" in source for source in found.files.values()):  # A package may look up its own version.
        for path in _editable_metadata(list(found.origins.values())):
            found.add("/".join(path.split("/")[-2:]), path)
    _add_data(found, unreached)
    mentioned = [names_in(each) for each in code]
    used = " ".join(" ".join(names.all) + ascii(names.texts) for names in mentioned).encode()
    data = [content for path, content in found.files.items() if not path.endswith(".py")]
    sources = (source for source in found.files.values() if b"import_" in source)  # This is far quicker to look for.
    by_name = any(map(imports_by_name, code)) or any(map(IMPORTS_BY_NAME.search, sources))
    guessed = [*places, *_named_modules(b"\n".join([pickles, used, *data]), seen, or_all=by_name)]
    for name in guessed:
        if name not in seen:
            seen.add(name)
            before = set(found.files)
            found.add_optional(source_files(name, places.get(name)))
            imported = (each for path in found.files.keys() - before for each in imported_in(found.files[path]))
            guessed += sorted(top_level(imported))
    _add_data(found, unreached)
    return found


def _named_modules(text: bytes, seen: set[str], *, or_all: bool) -> list[str]:
    """The user's other top-level modules that this text names and, with `or_all`, all the rest after them."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    named, others = [], []
    for root in import_path(same_interpreter=False):
        for entry in sorted(os.listdir(root)) if os.access(root, os.R_OK) else ():
            name, path = entry.removesuffix(".py"), f"{root}/{entry}"
            if not name.isidentifier() or name in seen or path == script:
                continue
            # A folder without `__init__.py` may be anything, so it counts only if a module inside it is named.
            is_module = name != entry or os.path.isfile(f"{path}/__init__.py")
            if os.fsencode(name) in text and _is_named(os.fsencode(name), text, is_module=is_module):
                named.append(name)
            elif is_module and or_all:
                others.append(name)
    return named + others


def names_any(text: bytes, names: Iterable[str]) -> bool:
    """Whether the text may name one of these top-level modules."""
    found = (os.fsencode(name) for name in names if name.isidentifier())
    return any(name in text and _is_named(name, text, is_module=True) for name in found)


def _is_named(name: bytes, text: bytes, *, is_module: bool) -> bool:
    """What ends a string is a quote, the end of a line, or the code with which pickle remembers it."""
    ending = rb"[.:'\"\x94\r\n]|\Z" if is_module else rb"\.\w"
    return bool(re.search(rb"%s(%s)" % (re.escape(name), ending), text))


def _add_data(found: SourceFiles, unreached: set[str]) -> None:
    """The smallest come first, so that a folder of samples cannot crowd out a file of settings."""
    code = {path: origin for path, origin in found.origins.items() if "/" in path and path.endswith(".py")}
    packages = {(top := path.partition("/")[0], origin.removesuffix(path) + top) for path, origin in code.items()}
    guessed = found.optional & code.keys()
    data: list[tuple[int, str, str]] = []
    for name, directory in (each for each in packages if each[0] not in unreached):
        if f"{name}/__init__.py" not in found.files and any(path.startswith(f"{name}/") for path in guessed):
            continue  # It may be any folder that happens to have a script in it.
        with contextlib.suppress(OSError):
            files = (each for each in walk(name, directory, code_only=False) if is_data(os.path.basename(each[0])))
            for relative, origin in itertools.islice(files, MAX_DATA_FILES_SEARCHED):
                data += [(os.path.getsize(origin), relative, origin)] if relative not in found.files else []
    found.skipped = [
        relative
        for size, relative, origin in sorted(data)
        if size > MAX_DATA_FILE_BYTES or not found.add_optional([(relative, origin)])
    ]


def is_data(name: str) -> bool:
    return not name.endswith(_NOT_DATA)


def is_optional(entry: list[str]) -> bool:
    return entry[1].startswith(_OPTIONAL)


def sources_in_use(sources: Sources, files: Mapping[str, bytes], pickles: bytes) -> Iterator[bytes]:
    """This leaves out the modules that travel only because they lie beside the others. `pickles` may name some."""
    wanted = set(roots({path: entry for path, entry in sources.items() if not is_optional(entry)}))
    wanted |= {name for name in roots(sources).keys() - wanted if names_any(pickles, [name])}
    left = {path: path.partition("/")[0].removesuffix(".py") for path in sources if path.endswith(".py")}
    while paths := [path for path, name in left.items() if name in wanted]:
        for path in paths:
            del left[path]
            yield files[path]
            wanted |= top_level(imported_in(files[path]))


def roots(sources: Sources) -> dict[str, str]:
    """Each top-level name in the stored modules, with the directory that it was imported from."""
    return {
        path.partition("/")[0].removesuffix(".py"): origin.removesuffix(path)
        for path, (origin, _) in sources.items()
        if path.endswith(".py")
    }


def changed(sources: Sources) -> list[str]:
    """The stored files that now read differently on this machine."""
    today = {path: origin for path, (origin, _) in sources.items() if os.path.isfile(origin)}
    today |= {path: origin for name, root in roots(sources).items() for path, origin in source_files(name, root)}
    paths = sorted(today.keys() & sources.keys())
    return [path for path in paths if _digest(_read(today[path])) != sources[path][1].removeprefix(_OPTIONAL)]


def has_other_content(sources: Sources) -> bool:
    return any(_digest(_read(origin)) != digest.removeprefix(_OPTIONAL) for origin, digest in sources.values())


def import_path(*, same_interpreter: bool) -> list[str]:
    """What of `sys.path` a job on the same disk should have. Another Python has its own libraries."""
    path = [os.path.abspath(entry) for entry in sys.path]
    return path if same_interpreter else without_libraries(path)


def without_libraries(path: list[str]) -> list[str]:
    return [entry for entry in path if os.path.isdir(entry) and not is_installed(entry)]


def _location(name: str) -> str:
    spec = find(name)
    assert spec
    return next(iter(spec.submodule_search_locations or [str(spec.origin)]))


def _editable_metadata(origins: list[str]) -> Iterator[str]:
    """The METADATA of the editable installs that these files belong to."""
    for root in filter(os.path.isdir, map(os.path.abspath, sys.path)):
        for metadata, project in _editable_installs(root, os.stat(root).st_mtime_ns).items():
            if any(path.startswith(f"{project}/") for path in origins):
                yield metadata


@functools.lru_cache(maxsize=64)
def _editable_installs(root: str, changed_at: int) -> dict[str, str]:
    """The folder of each project, by the path of its METADATA."""
    found = {}
    for record in glob.glob(f"{glob.escape(root)}/*.dist-info/direct_url.json"):
        source = json.loads(_read(record))
        if source.get("dir_info", {}).get("editable"):
            found[f"{os.path.dirname(record)}/METADATA"] = urllib.parse.unquote(source["url"].removeprefix("file://"))
    return found


def shipped_files(path: str) -> Iterable[File]:
    """A path from `ship=` keeps its place below its import root, so that it stays beside its module."""
    names_a_module = path.isidentifier() and not os.path.exists(path) and find(path)  # That may be installed.
    roots = [path.partition(ROOT_MARK)[0]] if ROOT_MARK in path else sys.path
    path = os.path.abspath(os.path.expanduser(_location(path) if names_a_module else path))
    if not os.path.exists(path):
        raise OptionError(f"ship: {path} does not exist")
    above = [root for root in map(os.path.abspath, roots) if path.startswith(f"{root}/")]
    relative = os.path.relpath(path, max(above, key=len, default=os.path.dirname(path)))
    return walk(relative, path, code_only=False) if os.path.isdir(path) else [(relative, path)]


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
