"""Stands in for the user's script in a process that a call starts with multiprocessing's spawn or forkserver.

Such a process looks up the script's functions and classes by name. They are loaded from the run when it first does.
"""

from __future__ import annotations

import json
import os
import sys
from importlib.machinery import ModuleSpec

from slurmfun._errors import RELAUNCH_ADVICE
from slurmfun._format.layout import INPUTS_VARIABLE, PROGRAM_VARIABLE, SCRIPT_VARIABLE, Layout
from slurmfun._worker.input_reader import InputReader
from slurmfun._worker.program import StoredProgram


class Spec(ModuleSpec):
    """That of a job's `__main__`. multiprocessing gives a child the module that it names."""

    def __init__(self) -> None:
        super().__init__("slurmfun._worker.spawned", None)

    @property
    def parent(self) -> str | None:
        """A relative import in the script starts from here."""
        return sys.modules["__main__"].__package__


def offer(root: str, folder: int | None, offsets: tuple[int, ...] = ()) -> None:
    """The worker calls this, so that its children can find the function, and know if they are a copy of the script."""
    os.environ[PROGRAM_VARIABLE] = json.dumps([root, folder, offsets])
    os.environ[SCRIPT_VARIABLE] = json.dumps([os.path.basename(sys.argv[0]), *sys.argv[1:]])


def __getattr__(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    if vars(sys.modules["__main__"]).pop("__getattr__", None):
        root, folder, offsets = json.loads(os.environ[PROGRAM_VARIABLE])
        program = StoredProgram(Layout(root), folder, Spec())
        sys.modules["__main__"] = sys.modules["__mp_main__"] = program.loader.module
        if INPUTS_VARIABLE in os.environ:
            InputReader(Layout(root), program, fs_timeout=0).use(json.loads(os.environ[INPUTS_VARIABLE]))
        program.start()
        program.started()
        program.switch_to(tuple(offsets))
    return getattr(sys.modules["__main__"], name)


if __name__ == "__main__":
    sys.exit(f"slurmfun: {RELAUNCH_ADVICE}")
