"""Which files of the user's own modules some code depends on, and their digests.

A module counts by its syntax tree, so comments and layout do not count. A job has only the modules that something in it
imports, so it is enough to follow import statements, wherever they stand, and strings that name a module.
"""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from slurmfun._modules import module_files, modules, ownership
from slurmfun._modules import uses as reading
from slurmfun._modules.bytecode import ANY
from slurmfun._modules.module_files import File
from slurmfun._modules.ownership import CARRIED_PACKAGES, is_users_script, script
from slurmfun._modules.uses import Uses

_FIND_MODULES = {"iter_modules", "resolve_name", "walk_packages", "run_module", "run_path", "spec_from_file_location"}


class ModuleDigests:
    """The user's modules as they are on the disk. Each file is read once."""

    def __init__(self) -> None:
        self.read: dict[str, bytes] = {}  # By path below the import root.
        self._files: dict[str, dict[str, str]] = {}
        self._digests: dict[object, tuple[dict[str, str], Uses]] = {}
        self.script = os.path.abspath(str(script().get("__file__")))

    def digests(self, uses: Uses) -> dict[str, str]:
        """By path, those of the files that the code depends on. What they use in turn is added to `uses`."""
        key = frozenset(uses.imported), frozenset(uses.words), frozenset(uses.texts)
        if key not in self._digests:
            found: dict[str, str] = {}
            while new := [file for file in self._used(uses) if file[0] not in found]:
                for relative, origin in new:
                    summary = self.summary(relative, origin)
                    # A file that is named in a string may be run as a program.
                    found[relative] = summary.digest_as_program if relative in uses.texts else summary.digest
                    uses.update(summary.uses)
            self._digests[key] = found, uses
        uses.update(self._digests[key][1])
        return self._digests[key][0]

    def summary(self, relative: str, origin: str) -> reading.Summary:
        if relative not in self.read:
            self.read[relative] = Path(origin).read_bytes()
        return reading.of_file(relative, self.read[relative])

    def named_by(self, values: Iterable[object]) -> list[str]:
        """The strings among these that name something in a module of the user's, as "models.Big" does."""
        texts = [each for each in values if type(each) is str and each.startswith(self._prefixes)]
        return list(filter(self._names_something, texts))

    def _names_something(self, text: str) -> bool:
        """The name of a file, such as "models.csv", looks much the same."""
        if not reading.is_name(text):
            return False
        top, word = re.split("[.:]", text)[:2]
        files = self._files_of(top)
        if any(path.startswith((f"{top}/{word}.py", f"{top}/{word}/")) for path in files if path.endswith(".py")):
            return True
        main = files.keys() & {f"{top}.py", f"{top}/__init__.py"}
        known = (self.summary(path, files[path]).uses for path in main)
        return (
            bool(files) if not word else any(word == "py" or word in {*each.words, *each.functions} for each in known)
        )

    @functools.cached_property
    def chosen_names(self) -> set[str]:
        """A notebook has no file, and so none."""
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            return reading.chosen_names(Path(self.script).read_bytes()) if is_users_script() else set()
        return set()

    @functools.cached_property
    def _top_level_names(self) -> set[str]:
        return {name for name, _ in modules.beside_script()} | set(filter(str.isidentifier, ownership.users_modules()))

    @functools.cached_property
    def _prefixes(self) -> tuple[str, ...]:
        return tuple(name + mark for name in self._top_level_names for mark in ".:")

    def _used(self, uses: Uses) -> Iterator[File]:
        names = uses.imported | {text.replace(":", ".") for text in self.named_by(uses.texts)}
        if not uses.words.isdisjoint({"import_module", "__import__"}):
            names |= uses.texts & self._top_level_names
        if uses.unpickles:
            names |= self._modules_with_classes
        whole = {name.partition(".")[0] for name in names if name.endswith(".")}
        if ANY in uses.imported or not uses.words.isdisjoint(_FIND_MODULES):
            # A folder without `__init__.py` may be anything, such as one of results, so it must be mentioned.
            mentioned = {name.partition(".")[0] for name in names | uses.texts}
            whole |= {name for name in self._top_level_names if name in mentioned or _is_module(name)}
        used, imported = _with_parents(names), _with_parents(uses.imported)
        for top in whole | {name.partition(".")[0] for name in names}:
            for relative, origin in self._files_of(top).items():
                is_used = top in whole or not relative.endswith(".py") or module_in(relative) in used
                # Of the script, only what the function reaches counts, unless it is also imported as a module.
                if module_in(relative) in imported if origin == self.script else is_used:
                    yield relative, origin

    @functools.cached_property
    def _modules_with_classes(self) -> set[str]:
        """Among the user's modules that this process has imported."""
        loaded = set(ownership.users_modules())
        files = (file for top in {name.partition(".")[0] for name in loaded} for file in self._files_of(top).items())
        return {
            module_in(file[0]) for file in files if module_in(file[0]) in loaded and self.summary(*file).has_classes
        }

    def _files_of(self, name: str) -> dict[str, str]:
        """Those of a top-level module or package. There are none if it is installed, or does not exist."""
        if name not in self._files:
            is_ours = name in (*CARRIED_PACKAGES, "__main__", "")
            code = [] if is_ours else list(module_files.source_files(name, None))
            files = [] if is_ours else [*code, *_other_files(name, has_code=bool(code))]
            self._files[name] = dict(files)
        return self._files[name]


def _with_parents(names: Iterable[str]) -> set[str]:
    return {name.rsplit(".", up)[0] for name in names for up in range(name.count(".") + 1)}


def _is_module(name: str) -> bool:
    return bool((spec := module_files.find(name)) and spec.origin)


def module_in(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _other_files(name: str, *, has_code: bool) -> Iterator[File]:
    """Compiled modules, and the data files that travel with a package."""
    spec = module_files.find(name)
    if spec and (origin := spec.origin or "").endswith(".so") and not ownership.is_installed(os.path.dirname(origin)):
        yield os.path.basename(origin), origin
    for directory in spec.submodule_search_locations or () if spec and has_code else ():
        for size, relative, origin in modules.other_files(name, directory, with_compiled=True):
            if origin.endswith(".so") or size <= modules.MAX_DATA_FILE_BYTES:
                yield relative, origin
