"""What a job is told about the script before it loads the function: its other names, its settings and its imports."""

import os
import pickle
from typing import Any

from slurmfun._errors import SerializationError
from slurmfun._modules import library_options
from slurmfun._modules.ownership import is_users_script, script
from slurmfun._program import change_log, process_settings, versions
from slurmfun._program.pickling.packing import Packer
from slurmfun._program.surroundings import module_changes
from slurmfun._program.surroundings.other_names import OtherNames
from slurmfun._program.surroundings.reached import Surroundings


class StatePickler:
    """An executor keeps one, since pickling the script for each call would be slow."""

    def __init__(self) -> None:
        self._names = OtherNames()
        self._latest: tuple[dict[str, Any], bytes] = {}, b""

    def pack(self, surroundings: Surroundings) -> tuple[bytes, list[bytes]]:
        """The pickle, and those parts of it that the function may read: values that it looks up, and the arguments."""
        is_users = is_users_script()
        names, left_behind = self._names.pack(surroundings.looked_up)
        attributes = {name: script()[name] for name in ("__file__", "__package__", "__doc__") if name in script()}
        settings = process_settings.capture() | {"libraries": _pack_options(library_options.changed())}
        argv: list[str] = []
        if is_users and "__file__" in script():
            settings["argv"] = argv = surroundings.command_line()
        state = {
            "names": names,
            "left_behind": left_behind,
            "attributes": attributes if is_users else {},
            "settings": settings,
            "versions": versions.of_installed(),
            "modules": sorted(surroundings.reach.sources),
            "imports": _imports(surroundings),
            "conditions": _conditions(surroundings, has_options=bool(settings["libraries"])),
            "variables": surroundings.variables_read(),
        }
        if state != self._latest[0]:
            self._latest = state, pickle.dumps(state)
        readable = [data for name, data in names.items() if name in surroundings.looked_up]
        return self._latest[1], [*readable, *map(os.fsencode, argv[1:])]


def _imports(surroundings: Surroundings) -> list[tuple[str, bool]]:
    """The modules to import first, each with whether the script has imported it only for its effect.

    Where one import has changed another module, the order matters. So all up to the last such import are among them.
    """
    reach, for_effect = surroundings.reach, surroundings.imports_for_effect
    records = reach.records()
    with_effects = {name for record in records for name in record.changed_by}
    names = [record.module.__name__ for record in records]
    count = max((number for number, name in enumerate(names, 1) if name in with_effects), default=0)
    own = [*names[:count], *(name for name in names[count:] if name in for_effect)]
    return [(name, name in for_effect) for name in (*(name for name in for_effect if name not in own), *own)]


def _conditions(surroundings: Surroundings, *, has_options: bool) -> dict[str, tuple[Any, bytes]]:
    """For each module, the options and the changes that were in force when it was imported, as it may have copied some.

    There are none if the script has never changed anything.
    """
    reach, found = surroundings.reach, {}
    moments = {record.module.__name__: record.moment for record in reach.records()}
    for moment in dict.fromkeys(moments.values()):
        changes = {entry: value for entry, value in moment.values.items() if reach.has(entry[0])} if moment else {}
        options = moment.options if moment else {}
        if has_options or surroundings.changes or options or changes:
            arguments = change_log.as_arguments(module_changes.travelling(changes))
            found[moment] = _pack_options(options), b"".join(Packer().pack(arguments)) if arguments else b""
    return {name: found[moment] for name, moment in moments.items() if moment in found}


def _pack_options(options: "library_options.ValuesByLibrary") -> dict[str, dict[str, bytes]]:
    """Each value has a pickle of its own, which a job loads only if it imports the library."""
    return {
        library: {name: _pack_option(library, name, each) for name, each in values.items()}
        for library, values in options.items()
    }


def _pack_option(library: str, name: str, value: object) -> bytes:
    try:
        return b"".join(Packer().pack(value))
    except Exception as error:
        raise SerializationError(
            f"the option {name} of {library} cannot be pickled: {error}. Set it in an initializer instead."
        ) from error
