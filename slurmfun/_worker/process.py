"""Setting up the worker's process before any of the user's code is imported, and again for each call."""

from __future__ import annotations

import contextlib
import os
import sys

from slurmfun._errors import SlurmfunError
from slurmfun._modules import history

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_DEFAULTS_VARIABLE = "SLURMFUN_DEFAULT_THREADS"  # By this a nested map's job tells our defaults from the user's values.

_getcwd = os.getcwd  # With `cache=`, that of `os` is replaced by one which is far slower.


def limit_threads(cpus: int | None, *, is_local: bool, ranks_here: int) -> None:
    """Numerical libraries would start a thread for each core of the node, of which the job may have only one."""
    for entry in os.environ.get(_DEFAULTS_VARIABLE, "").split():
        name, _, value = entry.partition("=")
        if os.environ.get(name) == value:
            del os.environ[name]
    if not cpus and not is_local:
        on_node = int(os.environ.get("SLURM_CPUS_ON_NODE") or 1)
        cpus = int(os.environ.get("SLURM_CPUS_PER_TASK") or on_node // ranks_here)
    # The others take precedence over OpenMP's variable, so they must not undo a value that the user has given it.
    count = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or str(cpus or 1)
    defaults = {name: count for name in THREAD_VARIABLES if not os.environ.get(name)}
    os.environ.update(defaults | {_DEFAULTS_VARIABLE: " ".join(f"{name}={count}" for name in defaults)})


def ranks_on_this_node() -> int:
    return len(os.environ.get("SLURM_GTIDS", "0").split(","))


class StartingPoint:
    """The directory and the variables with which a call starts, whatever an earlier call has done to them."""

    def __init__(self) -> None:
        self._live: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # noqa: SLF001
        self._directory, self._variables = _directory(), self._live.copy()
        history.variables_set_by_imports.clear()

    def restore(self) -> None:
        """What one of the user's modules has set on import stays, as the module is not imported a second time."""
        if _directory() != self._directory:
            with contextlib.suppress(FileNotFoundError):  # A call has deleted it, so there is no way back.
                os.chdir(self._directory)
        if self._live == self._variables:
            return
        for name, _ in self._live.items() ^ self._variables.items():
            if os.fsdecode(name) in history.variables_set_by_imports:
                continue
            if name in self._variables:
                os.environb[name] = self._variables[name]
            else:
                os.environb.pop(name, None)
        self._variables = self._live.copy()
        history.variables_set_by_imports.clear()


def _directory() -> str:
    try:
        return _getcwd()
    except FileNotFoundError:
        return ""


class Refusal(BaseException):
    """Why a call may not go on. This is no Exception, so that the call's `except Exception` cannot hide it."""

    def as_error(self) -> SlurmfunError:
        return SlurmfunError(*self.args).with_traceback(self.__traceback__)


def refuse_breakpoints() -> None:
    """A job has no terminal. PYTHONBREAKPOINT can still turn breakpoints off, or name a debugger that needs none."""

    def refuse(*_: object, **__: object) -> None:
        raise Refusal(
            "breakpoint() cannot stop in a job, which has no terminal. Remove it, or run the call where there is one, "
            "with call.run_here() or `slurmfun debug RUN INDEX`."
        )

    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = refuse


def has_sbatch() -> bool:
    import shutil

    return shutil.which("sbatch") is not None


def inspect_node() -> tuple[str, bool]:
    """The test job of `slurmfun doctor`. It gives the node's name, and whether Slurm can be used from there."""
    import subprocess

    return os.uname().nodename, has_sbatch() and not subprocess.call("squeue --me >/dev/null", shell=True)
