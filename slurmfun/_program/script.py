"""The user's script or notebook, as the driver sees it."""

import json
import os
import re
import sys
from types import FunctionType, ModuleType
from typing import Any

from slurmfun._errors import RELAUNCH_ADVICE, SlurmfunError
from slurmfun._format.layout import SCRIPT_VARIABLE
from slurmfun._modules.bytecode import names_in
from slurmfun._modules.ownership import is_users_script, script
from slurmfun._program.pickling import lazy_annotations

_LOOKUP_FUNCTIONS = {"globals", "eval", "exec"}
_LOOKUP_ATTRIBUTES = {"__main__", "f_globals", "__globals__"}


def refuse_second_copy() -> None:
    """A script that its own call has started again would submit that call again, and so on without end."""
    if SCRIPT_VARIABLE in os.environ and script().get("__file__") and type(sys.modules["__main__"]) is ModuleType:
        command = json.loads(os.environ[SCRIPT_VARIABLE])
        if command == [os.path.basename(sys.argv[0]), *sys.argv[1:]]:
            raise SlurmfunError(RELAUNCH_ADVICE)


def users_names() -> dict[str, Any]:
    """The script's names, without those that Python or IPython have put there."""
    names = script().copy() if is_users_script() else {}
    hidden = getattr(names["get_ipython"](), "user_ns_hidden", {}) if "get_ipython" in names else {}
    return {
        name: value
        for name, value in names.items()
        if type(name) is str and name[:2] != "__" and not (name in hidden and hidden[name] is value)
    }


def names_in_annotations(definition: Any) -> list[str]:
    """The script's names that `typing.get_type_hints` would look up for this class or function."""
    is_class = isinstance(definition, type) and not lazy_annotations.ARE_LAZY
    annotations = vars(definition).get("__annotations__", {}) if is_class else lazy_annotations.of(definition)
    if definition.__module__ != "__main__" or not isinstance(annotations, dict):
        return []
    texts = (each if type(each) is str else " ".join(repr(each).split("'")[1::2]) for each in annotations.values())
    return [name for name in dict.fromkeys(re.findall(r"\w+", " ".join(texts))) if name in script()]


def shared_cells() -> dict[int, str]:
    """By id, a name for each closure variable that several of the script's functions share."""
    names: dict[int, list[str]] = {}
    for name, value in users_names().items():
        for cell in value.__closure__ or () if type(value) is FunctionType else ():
            names.setdefault(id(cell), []).append(f"{name}.{id(cell)}")
    return {key: found[0] for key, found in names.items() if len(found) > 1}


def looks_up_names(function: FunctionType) -> bool:
    """Whether it can reach a global of the script by a name that is known only when it runs."""
    names = names_in(function.__code__)
    if function.__globals__ is not script():
        return False
    uses_modules = "modules" in names.all and "__name__" in names.globals
    is_named = "__main__" in names.texts or not _LOOKUP_ATTRIBUTES.isdisjoint(names.all)
    return uses_modules or is_named or not _LOOKUP_FUNCTIONS.isdisjoint(names.globals)


def is_handle(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "slurmfun"
