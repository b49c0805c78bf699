"""Capturing the user's modules as they are now, and what `packages=` asks for. Each has a bearing on the other."""

import dataclasses
import json
import re
import shlex
from typing import NamedTuple

from slurmfun._errors import OptionError
from slurmfun._format.layout import RELATIVE, Files
from slurmfun._format.settings import Environment, Modules
from slurmfun._modules import modules
from slurmfun._modules.modules import PickledCode
from slurmfun._options import Layer
from slurmfun._provision.prerequisites import Prerequisites
from slurmfun._submit.settings import default_python

_SETTINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")  # Such a file may name a class of a library.


class Code(NamedTuple):
    modules: Modules
    environment: Environment
    needed: Prerequisites  # This has the packages, if the options ask for any.
    files: Files  # Those to add to the run.


def capture_code(
    pickled: PickledCode,
    options: Layer,
    environment: Environment,
    folder: int = 0,
    earlier: Modules | None = None,
    *,
    remote: bool,
) -> Code:
    """The modules that the run had `earlier` are included."""
    packages, found = None, modules.SourceFiles()
    if options.get("packages") is not None:
        from slurmfun._provision.packages import distributions, requirements

        packages = requirements.read(options["packages"])
        _check_is_interpreter(environment.python)
    if environment.ship is not False:
        paths = environment.ship
        if packages:
            paths = list(dict.fromkeys([*paths, *distributions.code_to_ship(packages, pickled.imported())]))
            environment = dataclasses.replace(environment, ship=paths)
        found = modules.collect(pickled, paths, earlier.sources if earlier else {})
    if packages:
        if packages.is_auto:
            data = [pickled.pickles, *(text for path, text in found.files.items() if path.endswith(_SETTINGS))]
            distributions.add_needed(packages, pickled.imported() | found.imported, b"\n".join(data))
        asked = requirements.as_shown(options["packages"])
        environment = dataclasses.replace(environment, packages=packages.digest(), asked=asked)

    files: Files = {f"{RELATIVE.code(folder)}/{relative}": data for relative, data in found.files.items()}
    if found.files:
        files[RELATIVE.origins(folder)] = json.dumps(found.origins).encode()
    if found.skipped and remote:
        files[RELATIVE.skipped(folder)] = json.dumps(found.skipped).encode()
    is_default_python = options.get("python") is None and environment.python == default_python(remote=remote)
    is_same_python = is_default_python and not environment.packages
    path = [] if remote else modules.import_path(same_interpreter=is_same_python) + (earlier.path if earlier else [])
    stored = Modules(folder if found.files else None, found.sources(), list(dict.fromkeys(path)), not remote)
    return Code(stored, environment, Prerequisites(packages), files)


def _check_is_interpreter(python: str) -> None:
    if len(shlex.split(python)) > 1 or re.match(r"\w+=", python):
        raise OptionError(
            f"with packages=, python= must be just the name or the path of an interpreter, and not {python!r}. "
            "Variables go in env=. A container has to bring its own packages."
        )
