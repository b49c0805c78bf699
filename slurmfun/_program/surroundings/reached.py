"""All that a function reaches besides what it holds: modules, libraries, the command line, and names that it looks up.

Each of these may bring more code along, which may reach still more. So the function is pickled again until nothing new
turns up. Most functions reach nothing that needs a second time.
"""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from slurmfun._modules import history, module_files, ownership, reach, statements
from slurmfun._modules.bytecode import ANY, names_in
from slurmfun._modules.history import Changes
from slurmfun._modules.places import Place
from slurmfun._program import generators, variables
from slurmfun._program.pickling import reductions, sharing
from slurmfun._program.pickling.definitions import LOADER, Step
from slurmfun._program.pickling.function_packing import FunctionPacker
from slurmfun._program.pickling.packing import Packer, Pass
from slurmfun._program.script import is_handle, looks_up_names, users_names
from slurmfun._program.script_loader import ScriptLoader
from slurmfun._program.surroundings import library_setup, module_changes, other_names

SEARCHED_BYTES = 256 << 10  # How much of a pickle is searched for the names of modules and variables.


class Mentions:
    """The modules and environment variables that texts name, as "nets.Small" and "${oc.env:SPLIT}" do."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.variables: set[str] = set()

    def add(self, pieces: Iterable[Any]) -> None:
        for text in (bytes(memoryview(piece)[:SEARCHED_BYTES]) for piece in pieces):
            self.modules |= reach.named_in(text)
            if b"oc.env" in text:
                self.variables.update(name.decode() for name in re.findall(rb"\$\{oc\.env:\s*(\w+)", text))


class Surroundings:
    def __init__(self, packer: FunctionPacker, mentions: Mentions, *, meets_later_code: bool, is_single: bool) -> None:
        """Code that is loaded later, in an executor's worker, may reach whatever the function holds."""
        self.reach = reach.Reach()
        self.code: set[CodeType] = set()
        self.named: set[str] = set()  # The classes and functions of modules that the pickles name.
        self.extras: tuple[object, ...] = ()  # What must be in the function's pickle too.
        self.changes: Changes = {}
        self._statements = statements.read()
        self.imports_for_effect = self._statements.imports_for_effect
        self.looks_up_names = False
        self.looked_up: set[str] = set()  # The names that it may look up, apart from those among the extras.
        self._packer, self._mentions = packer, mentions
        self._meets_later_code, self._is_single = meets_later_code, is_single
        self._looked_up_data: list[object] = []
        self._held: dict[int, Place] = {}  # The objects of modules that the pickles have had in them.
        self._viewed: set[int] = set()
        self._size = -1

    def grow(self, pickled: Pass, code: Collection[CodeType], imported: Collection[str]) -> bool:
        """Take in what a pickle reaches, with the arguments' code and imports. This gives whether to pickle again."""
        definitions = list(pickled.definitions.values())
        functions = [each for each in definitions if isinstance(each, FunctionType)]
        self.code |= {*code, *(each.__code__ for each in functions)}
        self.named.update(name.rpartition(".")[2] for name in imported)
        self._mentions.add(pickled.pieces[:1])
        self.reach.add([*imported, *self.imports_for_effect, *self._mentions.modules, *_imported_by(functions, code)])
        if not self.looks_up_names and any(map(looks_up_names, functions)):
            self._take_all_names()
        self._held |= {key: history.by_id[key] for key in pickled.memo_copy().keys() & history.by_id.keys()}
        held = self._held.values()
        self.reach.add(place.path[0] for place in held if self._needs_its_module(place, pickled))
        if self._size == (size := len(self.reach.names) + len(self.code) + len(definitions) + len(held)):
            return False
        self._size = size
        self._find_changes(pickled)
        paths = {id(each.obj): each.path for each in held if module_changes.goes_by_path(each, self.reach)}
        self._packer.paths |= paths
        actions = library_setup.actions(module_files.top_level(self.reach.names), definitions)
        self.extras = (
            *self._looked_up_data,
            *self._subclasses_asked_for(definitions),
            *(_viewed_from(pickled) if self.looks_up_names or self._meets_later_code else ()),
            *module_changes.steps(self._packer.to_send(self.changes), self.reach, pickled),
            *(Step(ScriptLoader.repeat, LOADER, *each) for each in actions.items()),
        )
        return bool(paths or self.extras)

    def _needs_its_module(self, place: Place, pickled: Pass) -> bool:
        """Plain data that the script has imported goes by value, as long as nothing else leads to its module."""
        is_code = id(place.obj) in pickled.definitions
        return (
            is_code
            or id(place.obj) in reductions.substitutes
            or (self._meets_later_code and type(place.obj) is not tuple)
        )

    def _find_changes(self, pickled: Pass) -> None:
        """A module's array travels if the function has a view of it, so that the two stay linked."""
        arrays = (each for each in pickled.views if type(each).__name__ == "ndarray" and id(each) not in history.by_id)
        self._viewed.update(id(each.base) for each in arrays)
        changes = self.reach.changes(self._viewed)
        if not self._is_single:  # Unlike a copy of it, such a generator gives each job other numbers.
            own = {id(value) for value in changes.values() if generators.is_jobs_own(value)}
            changes = {entry: value for entry, value in changes.items() if id(value) not in own}
            self.reach.replaced -= own
        self.changes = module_changes.travelling(changes)
        self._packer.replaced = self.reach.replaced

    def _take_all_names(self) -> None:
        """Data goes with the function, and so shares what it shares at home, unless the job may lack its libraries."""
        self.looks_up_names = True
        names = {name: value for name, value in users_names().items() if not is_handle(value)}
        self.looked_up = set(names)
        for name, value in names.items():
            try:
                held = (packer := Packer()).pickle(value).objects()
            except Exception:
                continue
            self.reach.add(filter(ownership.is_users, packer.imported))
            libraries = module_files.top_level(packer.imported) - sys.stdlib_module_names
            needs_library = libraries - {*self.reach.names, *ownership.CARRIED_PACKAGES, ""}
            if not (other_names.is_code(value) or needs_library or variables.are_in(held)):
                self._looked_up_data.append(Step(ScriptLoader.set_name, LOADER, name, value))
                self.looked_up.remove(name)

    def _subclasses_asked_for(self, definitions: list[Any]) -> list[type]:
        """Code that calls `__subclasses__` finds classes that nothing refers to."""
        if not (
            self.reach.mentions(b"__subclasses__") or any("__subclasses__" in names_in(each).all for each in self.code)
        ):
            return []
        classes = [each for each in definitions if isinstance(each, type)]
        for value in users_names().values():
            if isinstance(value, type) and any(ownership.is_users(base.__module__) for base in value.__bases__):
                classes.append(value)
        for cls in classes:
            classes += type.__subclasses__(cls)
        return classes

    def command_line(self) -> list[str]:
        """The name of the script is always known."""
        is_read = len(sys.argv) > 1 and (self.looks_up_names or self.reach.reads_command_line(self.code, self.named))
        return sys.argv.copy() if is_read else sys.argv[:1]

    def variables_read(self) -> list[str]:
        """The environment variables that are set here, and that a job must not take for unset."""
        named = {name for name in self._statements.variables if self._has_text(name)}
        return sorted(name for name in named | self._mentions.variables if os.environ.get(name))

    def _has_text(self, text: str) -> bool:
        return self.reach.mentions(re.escape(text.encode())) or any(text in names_in(each).texts for each in self.code)


def _imported_by(functions: list[FunctionType], code: Collection[CodeType]) -> Iterator[str]:
    """The modules that this code imports as it runs."""
    packages = {each.__code__: each.__globals__.get("__package__") or "" for each in functions}
    for each, package in (dict.fromkeys(code, "") | packages).items():
        yield from (imported := module_files.imported_by(each, package))
        if ANY not in imported and not {"import_module", "__import__", "modules"}.isdisjoint(names_in(each).all):
            yield from (text for text in names_in(each).texts if text in sys.modules)


def _viewed_from(pickled: Pass) -> list[object]:
    """The script's objects that its views show. Code that is loaded later may change them, so they must be linked."""
    shown = {id(sharing.shown_by(each)) for each in pickled.views}
    return [each for each in users_names().values() if each is not None and id(each) in shown]
