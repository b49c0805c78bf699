"""The versions of installed libraries, for an error to name when the job's differ from the driver's."""

import functools
import os
import re
import sys
import traceback

from slurmfun._modules import ownership

Versions = dict[str, str]  # By the name that is imported.


def of_installed() -> Versions:
    return _of_installed(tuple(sys.path), len(sys.modules))


@functools.lru_cache(maxsize=1)
def _of_installed(path: tuple[str, ...], module_count: int) -> Versions:
    """`importlib.metadata` would take far longer than all the rest of a map, so this goes by the names of folders."""
    found: Versions = {}
    for root in reversed(path):
        for entry in os.listdir(root) if os.path.isdir(root) and os.access(root, os.R_OK) else ():
            if entry.endswith(".dist-info"):
                name, _, version = entry.removesuffix(".dist-info").partition("-")
                found[name.lower()] = version
    # Some libraries are imported by another name than they are installed by, as scikit-learn is.
    for name, module in sys.modules.copy().items():
        if "." not in name and name not in sys.stdlib_module_names and name.lower() not in found:
            own = getattr(module, "__dict__", {}).get("__version__")
            found |= {name.lower(): own} if isinstance(own, str) and not ownership.is_users(name) else {}
    return found


def explain(error: BaseException, at_home: Versions) -> str | None:
    """In a job, the difference between the two sides' libraries that may have caused this error."""
    here = of_installed()
    for name in _libraries_in(error):
        if (home := at_home.get(name.lower())) is None:
            continue
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return (
                f"{name} is not installed for the job's Python, {sys.executable}, while the process that submitted the "
                f"run has {name} {home}. Give it with packages=, or choose another Python with python= or setup=."
            )
        if (own := here.get(name.lower(), home)) != home:
            return (
                f"the job's Python, {sys.executable}, has {name} {own}, while the process that submitted the run has "
                f"{name} {home}. Install the same version on both sides."
            )
    return None


def _libraries_in(error: BaseException) -> list[str]:
    """The top-level modules that an error speaks of or has passed through, the likeliest first."""
    about = getattr(error, "obj", None)
    names = [getattr(error, "name", None) if isinstance(error, ImportError) else None]
    names += [getattr(about, "__name__", None), type(about).__module__]
    names += re.findall(r"module '([\w.]+)'", str(error))
    names += [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    return [name.partition(".")[0] for name in names if isinstance(name, str)]
