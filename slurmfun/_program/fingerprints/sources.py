"""Which files of the user's own modules some code depends on, and their digests.

A module counts by its syntax tree, so comments and layout do not count. A job has only the modules that something in it
imports, so it is enough to follow import statements, wherever they stand, and strings that name a module.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from slurmfun._program import module_files, modules, ownership
from slurmfun._program.module_files import File
from slurmfun._program.package import CARRIED_PACKAGES
from slurmfun._program.script import script

_DOTTED_NAME = re.compile(r"\.*[^\W\d]\w*([.:]\w+)*")
_LONGEST_NAME = 300
_FIND_MODULES = {"iter_modules", "walk_packages", "run_module", "run_path", "spec_from_file_location"}


@dataclass
class Uses:
    """What some code says that may lead to modules."""

    imported: set[str] = field(default_factory=set)  # Full names, which may go on to something inside the module.
    words: set[str] = field(default_factory=set)  # The names of its variables, attributes and functions.
    texts: set[str] = field(default_factory=set)  # Strings that look like names, such as "models.Big".
    imports_by_name: bool = False  # Whether it works out the name of a module as it runs, so that any may be meant.

    def add_import(self, module: str, names: Iterable[str], package: str) -> None:
        """As in `from module import names`, in a file of this package."""
        with contextlib.suppress(ImportError):
            full = importlib.util.resolve_name(module, package)
            self.imported.update([full, *(f"{full}.{name}" for name in names)])

    def add_texts(self, texts: Iterable[str]) -> None:
        self.texts.update(text for text in texts if len(text) < _LONGEST_NAME and _DOTTED_NAME.fullmatch(text))

    def update(self, other: "Uses") -> None:
        self.imported |= other.imported
        self.words |= other.words
        self.texts |= other.texts
        self.imports_by_name |= other.imports_by_name


class Sources:
    """The user's modules as they are on the disk. Each file is read once."""

    def __init__(self) -> None:
        self.read: dict[str, bytes] = {}  # By path below the import root.
        self._files: dict[str, dict[str, str]] = {}
        self._digests: dict[object, tuple[dict[str, str], Uses]] = {}
        self._script = os.path.abspath(str(script().get("__file__")))

    def digests(self, uses: Uses) -> dict[str, str]:
        """By path, those of the files that the code depends on. What they use in turn is added to `uses`."""
        key = frozenset(uses.imported), frozenset(uses.words), frozenset(uses.texts), uses.imports_by_name
        if key not in self._digests:
            found: dict[str, str] = {}
            while new := [file for file in self._used(uses) if file[0] not in found]:
                for relative, origin in new:
                    found[relative], more = self.summary(relative, origin)
                    uses.update(more)
            self._digests[key] = found, uses
        uses.update(self._digests[key][1])
        return self._digests[key][0]

    def summary(self, relative: str, origin: str) -> tuple[str, Uses]:
        if origin == self._script:  # Only what the function reaches in it counts.
            return "", Uses()
        if relative not in self.read:
            self.read[relative] = Path(origin).read_bytes()
        return _summarise(relative, self.read[relative])

    def named_by(self, values: Iterable[object]) -> list[str]:
        """The strings among these that name something in a module of the user's, as "models.Big" does."""
        texts = [each for each in values if type(each) is str and each.startswith(self._prefixes)]
        return list(filter(self._names_something, texts))

    def _names_something(self, text: str) -> bool:
        """The name of a file, such as "models.csv", looks much the same."""
        if len(text) >= _LONGEST_NAME or not _DOTTED_NAME.fullmatch(text):
            return False
        top, word = re.split("[.:]", text)[:2]
        files = self._files_of(top)
        if any(path.startswith((f"{top}/{word}.py", f"{top}/{word}/")) for path in files if path.endswith(".py")):
            return True
        main = files.keys() & {f"{top}.py", f"{top}/__init__.py"}
        return any(word == "py" or word in self.summary(path, files[path])[1].words for path in main)

    @functools.cached_property
    def _top_level_names(self) -> set[str]:
        roots = [root for root in modules.import_path(same_interpreter=False) if os.access(root, os.R_OK)]
        listed = {entry.removesuffix(".py") for root in roots for entry in os.listdir(root)}
        loaded = {module.__name__ for module in ownership.users_modules()}
        return {name for name in listed | loaded if name.isidentifier()}

    @functools.cached_property
    def _prefixes(self) -> tuple[str, ...]:
        return tuple(name + mark for name in self._top_level_names for mark in ".:")

    def _used(self, uses: Uses) -> Iterator[File]:
        names = uses.imported | {text.replace(":", ".") for text in self.named_by(uses.texts)}
        if not uses.words.isdisjoint({"import_module", "__import__"}):
            names |= uses.texts & self._top_level_names
        whole = set()
        if uses.imports_by_name or not uses.words.isdisjoint(_FIND_MODULES):
            # A folder without `__init__.py` may be anything, such as one of results, so it must be mentioned.
            mentioned = {name.partition(".")[0] for name in names | uses.texts}
            whole = {name for name in self._top_level_names if name in mentioned or _is_module(name)}
        with_parents = {name.rsplit(".", up)[0] for name in names for up in range(name.count(".") + 1)}
        for top in whole | {name.partition(".")[0] for name in names}:
            for relative, origin in self._files_of(top).items():
                if top in whole or not relative.endswith(".py") or _module_in(relative) in with_parents:
                    yield relative, origin

    def _files_of(self, name: str) -> dict[str, str]:
        """Those of a top-level module or package. There are none if it is installed, or does not exist."""
        if name not in self._files:
            is_ours = name in (*CARRIED_PACKAGES, "__main__", "")
            code = [] if is_ours else list(module_files.source_files(name, None))
            files = [] if is_ours else [*code, *_other_files(name, has_code=bool(code))]
            self._files[name] = {relative: origin for relative, origin in files if origin != self._script}
        return self._files[name]


def _is_module(name: str) -> bool:
    return bool((spec := module_files.find(name)) and spec.origin)


def _module_in(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _other_files(name: str, *, has_code: bool) -> Iterator[File]:
    """Compiled modules, and the data files that travel with a package."""
    spec = module_files.find(name)
    if spec and (origin := spec.origin or "").endswith(".so") and not ownership.is_installed(os.path.dirname(origin)):
        yield os.path.basename(origin), origin
    for directory in spec.submodule_search_locations or () if spec and has_code else ():
        with contextlib.suppress(OSError):
            files = module_files.walk(name, directory, code_only=False)
            for relative, origin in itertools.islice(files, modules.MAX_DATA_FILES_SEARCHED):
                is_small = os.path.getsize(origin) <= modules.MAX_DATA_FILE_BYTES
                if origin.endswith(".so") or (is_small and modules.is_data(os.path.basename(origin))):
                    yield relative, origin


def _summarise(path: str, content: bytes) -> tuple[str, Uses]:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        if path.endswith(".py"):
            return _summarise_code(path, content)
    uses = Uses()  # A file of settings may name a class.
    uses.add_texts(name.decode() for name in re.findall(rb"\b\w+(?:[.:]\w+)+", content[: modules.MAX_DATA_FILE_BYTES]))
    return hashlib.sha256(content).hexdigest(), uses


@functools.lru_cache(maxsize=1024)
def _summarise_code(path: str, source: bytes) -> tuple[str, Uses]:
    tree, uses = ast.parse(source), Uses(imports_by_name=bool(modules.IMPORTS_BY_NAME.search(source)))
    for node in tree.body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            node.body = []  # No job runs this.
    package = os.path.dirname(path).replace("/", ".")
    for inner in ast.walk(tree):
        match inner:
            case ast.Import(names):
                uses.imported.update(alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                uses.add_import("." * level + (module or ""), (alias.name for alias in names), package)
            case (
                ast.alias(word) | ast.Attribute(attr=word) | ast.Name(word) | ast.FunctionDef(word) | ast.ClassDef(word)
            ):
                uses.words.add(word)
            case ast.Subscript(ast.Attribute(attr="modules"), ast.Constant("__main__")):
                uses.imported.add("__main__")
            case ast.Constant(str(text)):
                uses.add_texts([text])
    # `import_module` takes relative names, and `from package import *` imports the modules that `__all__` names.
    for text in uses.texts:
        if text.startswith(".") or (path.endswith("/__init__.py") and "__all__" in uses.words):
            uses.add_import(text if text.startswith(".") else f".{text}", (), package)
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest(), uses
