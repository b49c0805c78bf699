"""What a job is told about the script before it loads the function: its other names, its settings and its imports."""

import pickle
from typing import Any

from slurmfun._errors import SerializationError
from slurmfun._modules import library_options
from slurmfun._program import module_changes, process_settings, versions
from slurmfun._program.other_names import OtherNames
from slurmfun._program.packing import Packer
from slurmfun._program.script import is_users_script, script
from slurmfun._program.surroundings import Surroundings


class StatePickler:
    """An executor keeps one, since pickling the script for each call would be slow."""

    def __init__(self) -> None:
        self._names = OtherNames()
        self._latest: tuple[dict[str, Any], bytes] = {}, b""

    def pack(self, surroundings: Surroundings) -> bytes:
        is_users = is_users_script()
        names, left_behind = self._names.pack(surroundings.looked_up)
        attributes = {name: script()[name] for name in ("__file__", "__package__", "__doc__") if name in script()}
        settings = process_settings.capture() | {"libraries": _pack_options(library_options.changed())}
        if is_users and "__file__" in script():
            settings["argv"] = surroundings.command_line()
        state = {
            "names": names,
            "left_behind": left_behind,
            "attributes": attributes if is_users else {},
            "settings": settings,
            "versions": versions.of_installed(),
            "modules": sorted(surroundings.reach.sources),
            "imports": _imports(surroundings, has_options=bool(settings["libraries"])),
            "variables": surroundings.variables(),
        }
        if state != self._latest[0]:
            self._latest = state, pickle.dumps(state)
        return self._latest[1]


def _imports(surroundings: Surroundings, *, has_options: bool) -> list[tuple[Any, ...]]:
    """The modules to import first, in order, each with the options and changes that were in force when it was at home.

    A module may have copied a value as it was imported, and so the order matters once the script has changed anything.
    """
    reach, records = surroundings.reach, surroundings.reach.records()
    is_plain = not (has_options or surroundings.changes or any(record.changed_by for record in records))
    moments = [record.moment for record in records if record.moment]
    is_plain &= not any(moment.options or any(reach.has(place) for place, _ in moment.changes) for moment in moments)
    for_effect = surroundings.imports_for_effect
    found: list[tuple[Any, ...]] = [(name, True, {}, b"") for name in for_effect if name not in reach.sources]
    for record in records:
        name, changes, options = record.module.__name__, {}, {}
        if record.moment:
            changes = {entry: value for entry, value in record.moment.changes.items() if reach.has(entry[0])}
            options = _pack_options(record.moment.options)
        if name in for_effect or not is_plain:
            arguments = module_changes.as_arguments(module_changes.travelling(changes))
            found.append((name, name in for_effect, options, b"".join(Packer().pack(arguments)) if arguments else b""))
    return found


def _pack_options(options: "library_options.Options") -> dict[str, dict[str, bytes]]:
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
