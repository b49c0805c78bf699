"""Stands in for the user's script in a process that a call starts with multiprocessing's spawn or forkserver.

Such a process looks up the script's functions and classes by name. They are loaded from the run when it first does.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec

from slurmfun._program import values

_VARIABLE = "SLURMFUN_FUNCTION"


def offer(function_file: str, offset: int) -> None:
    """The worker calls this. multiprocessing gives a child the module that the spec of `__main__` names."""
    os.environ[_VARIABLE] = f"{offset}:{function_file}"
    sys.modules["__main__"].__spec__ = ModuleSpec(__name__, None)


def __getattr__(name: str) -> object:
    script = vars(sys.modules["__main__"])
    if not name.startswith("__") and script.pop("__getattr__", None):
        offset, _, path = os.environ[_VARIABLE].partition(":")
        with open(path, "rb") as file:
            file.seek(int(offset))
            values.load_function(file)
    if name not in script:
        raise AttributeError(name)
    return script[name]
