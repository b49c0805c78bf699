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
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from slurmfun._errors import OptionError
from slurmfun._modules.bytecode import ANY, names_in
from slurmfun._modules.module_files import File, find, imported_by, imported_in, source_files, top_level, walk
from slurmfun._modules.ownership import CARRIED_PACKAGES, is_installed

MAX_BYTES = 50 << 20
MAX_DATA_FILE_BYTES = 1 << 20
MAX_OPTIONAL_BYTES, MAX_OPTIONAL_FILES = 10 << 20, 500
_MAX_DATA_FILES_SEARCHED = 10 * MAX_OPTIONAL_FILES

ROOT_MARK = "/./"  # As for rsync, this marks where the part of a path begins that is kept.

_OPTIONAL = "~"  # The digest of an optional file starts with this.
_NOT_DATA = (".py", ".pyc", ".pyi", ".dylib", ".ipynb", "~")

# In a pickle, \x8c and a length start a string, and \x94 ends it. If \x93 follows, it names a class or a function.
_WORD_START = re.compile(rb"(?s)(\x8c.|(?<![\w./-]))\Z")
_MEMBER = rb"[.:](?!(?:ya?ml|json|toml|ini|cfg|txt|[ct]sv|log|py)\b)[A-Za-z_]"  # "config.yaml" is a file.
_VALUE_START = re.compile(rb"""(?s)(\x8c.|\A|[\n'"=]|[:=-] |-m )\Z""")
_VALUE_END = rb"""(?=['"\r\n]|\x94(?!\x93)|\Z)"""

Sources = dict[str, list[str]]  # For each relative path, where the file came from and its digest.


class PickledCode(NamedTuple):
    """What the pickles of a function and its arguments say about the modules that they need."""

    code: Collection[CodeType] = ()  # That of the functions which go by value.
    modules: Collection[str] = ()  # Those that loading the pickles imports, and the user's modules that those reach.
    pickles: bytes = b""  # A module whose name is in here may be imported by that name.

    def imported(self) -> set[str]:
        return top_level([*self.modules, *(name for each in self.code for name in imported_by(each))])


@dataclass
class SourceFiles:
    files: dict[str, bytes] = field(default_factory=dict)  # By path relative to the import root.
    origins: dict[str, str] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)
    skipped: list[str] = field(default_factory=list)  # The data files that there was no room for.
    imported: set[str] = field(default_factory=set)  # What the modules import, unless they are only guessed at.
    size: int = 0

    def sources(self) -> Sources:
        return {
            path: [self.origins[path], _OPTIONAL * (path in self.optional) + _digest(data)]
            for path, data in self.files.items()
        }

    def add(self, files: Iterable[File]) -> None:
        for relative, origin in (each for each in files if each[0] not in self.files):
            self.size += os.path.getsize(origin)
            if self.size > MAX_BYTES:
                raise OptionError(
                    f"the files to ship pass {MAX_BYTES >> 20} MiB at {origin}. Keep data on the cluster and pass "
                    "its path; or give ship=False if the cluster has your code."
                )
            self.files[relative], self.origins[relative] = _read(origin), origin

    def imports(self, first: int) -> set[str]:
        """The top-level modules that the files import, from the one with this number on."""
        files = itertools.islice(self.files.items(), first, None)
        return top_level(name for path, source in files if path.endswith(".py") for name in imported_in(source))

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


def collect(pickled: PickledCode, extra: Iterable[str], earlier: Sources) -> SourceFiles:
    """`extra` are the paths of `ship=`. The modules of `earlier` are taken again.

    A package that only the driver has imported, and that the pickles do not lead to, goes without its data files.
    """
    found, places = SourceFiles(), roots(earlier)
    found.add(file for path in extra for file in shipped_files(path))
    imported = found.imports(0) | top_level(name for each in pickled.code for name in imported_by(each))
    seen = {ANY, "__main__", "__mp_main__", "sitecustomize", "usercustomize", *CARRIED_PACKAGES}

    def follow(names: list[str], add: Callable[[Iterable[File]], object]) -> None:
        """Add these top-level modules, and those that they import."""
        for name in names:
            if name not in seen:
                seen.add(name)
                count = len(found.files)
                add(source_files(name, places.get(name)))
                if len(found.files) > count:
                    imported.update(new := found.imports(count))
                    names += sorted(new)

    loaded = {name for name in list(sys.modules) if "." not in name}
    had_data = {path.partition("/")[0] for path in earlier if not path.endswith(".py")}
    unreached = loaded - top_level(pickled.modules) - had_data
    needed_before = roots({path: entry for path, entry in earlier.items() if not is_optional(entry)})
    follow(sorted({*loaded, *needed_before, *imported}), found.add)
    if any(b"metadata" in source for source in found.files.values()):  # A package may look up its own version.
        found.add(("/".join(path.split("/")[-2:]), path) for path in _own_metadata(list(found.origins.values())))
    _add_data(found, unreached)

    texts = {text for each in pickled.code for text in names_in(each).texts}
    variables = {name for each in pickled.code for name in (each.co_name, *each.co_varnames, *names_in(each).all)}
    variables -= texts  # The pickles have these as strings too, which does not make them the names of modules.
    data = (content for path, content in found.files.items() if not path.endswith(".py"))
    text = b"\n".join([pickled.pickles, "\n".join(texts).encode(errors="replace"), *data])
    script = getattr(sys.modules["__main__"], "__file__", None)
    others = [(name, _is_module(path)) for name, path in beside_script() if name not in seen and path != script]
    candidates = [*((name, True) for name in places), *others]
    named = [name for name, is_module in candidates if is_named(name, text, alone=is_module and name not in variables)]
    follow(named, found.add_optional)
    found.imported = imported.copy()
    follow([*places, *(name for name, is_module in others if is_module and ANY in imported)], found.add_optional)
    _add_data(found, unreached)
    return found


def beside_script() -> Iterator[tuple[str, str]]:
    """The name and the path of all that may be a top-level module of the user's."""
    for root in import_path(same_interpreter=False):
        for entry in sorted(os.listdir(root)) if os.access(root, os.R_OK) else ():
            if (name := entry.removesuffix(".py")).isidentifier():
                yield name, f"{root}/{entry}"


def _is_module(path: str) -> bool:
    return path.endswith(".py") or os.path.isfile(f"{path}/__init__.py")


def is_named(name: str, text: bytes, *, alone: bool = True) -> bool:
    """Whether the text names something in this module, as "nets.Small" does, or with `alone` the module itself.

    A folder that is no module may be anything, so its name alone does not count.
    """
    if (word := os.fsencode(name)) not in text:
        return False
    forms = [(_WORD_START, _MEMBER), (_VALUE_START, _VALUE_END)][: 1 + alone]
    return any(
        start.search(text, max(0, found.start() - 3), found.start())
        for start, end in forms
        for found in re.finditer(re.escape(word) + end, text)
    )


def _add_data(found: SourceFiles, unreached: set[str]) -> None:
    """The smallest come first, so that a folder of samples cannot crowd out a file of settings."""
    code = {path: origin for path, origin in found.origins.items() if "/" in path and path.endswith(".py")}
    packages = {(top := path.partition("/")[0], origin.removesuffix(path) + top) for path, origin in code.items()}
    guessed = found.optional & code.keys()
    data: list[tuple[int, str, str]] = []
    for name, directory in (each for each in packages if each[0] not in unreached):
        if f"{name}/__init__.py" not in found.files and any(path.startswith(f"{name}/") for path in guessed):
            continue  # It may be any folder that happens to have a script in it.
        data += [each for each in other_files(name, directory) if each[1] not in found.files]
    found.skipped = [
        relative
        for size, relative, origin in sorted(data)
        if size > MAX_DATA_FILE_BYTES or not found.add_optional([(relative, origin)])
    ]


def other_files(name: str, directory: str, *, with_compiled: bool = False) -> Iterator[tuple[int, str, str]]:
    """The size and both paths of each of a package's data files."""
    left_out = _NOT_DATA if with_compiled else (*_NOT_DATA, ".so")
    with contextlib.suppress(OSError):
        files = (each for each in walk(name, directory, code_only=False) if not each[0].endswith(left_out))
        for relative, origin in itertools.islice(files, _MAX_DATA_FILES_SEARCHED):
            yield os.path.getsize(origin), relative, origin


def is_optional(entry: list[str]) -> bool:
    return entry[1].startswith(_OPTIONAL)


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
    return [path for path in sorted(today.keys() & sources.keys()) if has_other_content(today[path], sources[path][1])]


def has_other_content(origin: str, digest: str) -> bool:
    return _digest(_read(origin)) != digest.removeprefix(_OPTIONAL)


def import_path(*, same_interpreter: bool) -> list[str]:
    """What of `sys.path` a job on the same disk should have. Another Python has its own libraries."""
    path = [os.path.abspath(entry) for entry in sys.path]
    return path if same_interpreter else without_libraries(path)


def without_libraries(path: list[str]) -> list[str]:
    """The path may be that of another Python, whose standard library lies elsewhere than ours."""
    standard = tuple(f"{entry}/" for entry in path if os.path.isfile(f"{entry}/os.py"))
    own = (entry for entry in path if not f"{entry}/".startswith(standard))
    return [entry for entry in own if os.path.isdir(entry) and not is_installed(entry)]


def _location(name: str) -> str:
    spec = find(name)
    assert spec
    return next(iter(spec.submodule_search_locations or [str(spec.origin)]))


def _own_metadata(origins: list[str]) -> Iterator[str]:
    """The METADATA of the installed local projects that these files belong to."""
    for root in filter(os.path.isdir, map(os.path.abspath, sys.path)):
        for metadata, project in _local_installs(root, os.stat(root).st_mtime_ns).items():
            if any(path.startswith(f"{project}/") for path in origins):
                yield metadata


@functools.lru_cache(maxsize=64)
def _local_installs(root: str, changed_at: int) -> dict[str, str]:
    """For each project that was installed from a folder, where its code is, by the path of its METADATA."""
    found = {}
    for record in glob.glob(f"{glob.escape(root)}/*.dist-info/direct_url.json"):
        source = json.loads(_read(record))
        if "dir_info" in source:
            project = urllib.parse.unquote(source["url"].removeprefix("file://"))
            found[f"{os.path.dirname(record)}/METADATA"] = project if source["dir_info"].get("editable") else root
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
    """Going through `pathlib` would add a tenth to the time of a map."""
    with open(path, "rb") as file:
        return file.read()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
