"""Whose code is using a file or a variable, and whether what it learns may outlast the call, judged from the stack."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from slurmfun._modules import ownership

# These only pass on what their caller asks for.
_PLUMBING = {"os", "genericpath", "posixpath", "pathlib", "glob", "collections", "_collections_abc", "contextlib"}
_PLUMBING |= {"codecs", "encodings"}
_IMPORTERS = {"importlib._bootstrap", "importlib._bootstrap_external", "zipimport"}
_IMPORTERS |= {"_frozen_importlib", "_frozen_importlib_external"}
# What these use is no input, or counts in another way, as the descriptions of libraries do.
_HOUSEKEEPERS = (
    "importlib.metadata",
    "importlib_metadata",
    "pkg_resources",
    "site",
    "tempfile",
    "slurmfun",
    "cloudpickle",
)
_SOURCE_READERS = {"linecache", "inspect", "tokenize"}  # They read the user's code for every warning and traceback.
_CALLS_THE_FUNCTION = "slurmfun._worker.runner"
_HOOKS = "slurmfun._worker.dependencies."


class Who(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    IMPORTER = enum.auto()
    HOUSEKEEPER = enum.auto()


class Caller(NamedTuple):
    who: Who
    is_lasting: bool  # Whether a module is being imported, or a function under `functools.cache` is running.
    imports_a_library: bool  # Whether the innermost module that is being imported is a library's.
    libraries: list[dict[str, Any]]  # The globals of the libraries' modules on the stack.


USER = Caller(Who.USER, is_lasting=False, imports_a_library=False, libraries=[])

_is_ours = threading.local()


@contextlib.contextmanager
def not_looking() -> Iterator[None]:
    """What this thread does meanwhile is slurmfun's own."""
    was_ours, _is_ours.now = is_slurmfun(), True
    try:
        yield
    finally:
        _is_ours.now = was_ours


def is_slurmfun() -> bool:
    return getattr(_is_ours, "now", False)


def is_from_other_code(error: BaseException) -> bool:
    """Whether this was raised by code that has only interrupted ours, as the handler of an alarm does."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace is not None and not (is_standard(trace.tb_frame) or _name_of(trace.tb_frame).startswith("slurmfun."))


def _name_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def find() -> Caller:
    who, is_lasting, imports_a_library, libraries = None, False, None, []
    for frame in _frames():
        module = _name_of(frame)
        its = _who_is(module)
        who = who or its
        if frame.f_code.co_name == "<module>" and module != "__main__":
            is_lasting = True
            imports_a_library = its is not Who.USER if imports_a_library is None else imports_a_library
        if its is Who.LIBRARY:
            libraries.append(frame.f_globals)
        is_lasting = is_lasting or its is Who.IMPORTER or is_cached(frame.f_globals, frame.f_code.co_qualname)
        if module == _CALLS_THE_FUNCTION:
            break
    return Caller(who or Who.USER, is_lasting, bool(imports_a_library), libraries)


def innermost() -> FrameType:
    """The frame that has asked for something. A path's own `__fspath__` does not count."""
    return next(frame for frame in _frames() if frame.f_code.co_name != "__fspath__")


def reads_source() -> bool:
    return any(frame.f_globals.get("__name__") in _SOURCE_READERS for frame in itertools.islice(_frames(), 3))


def is_standard(frame: FrameType) -> bool:
    """Whether the frame is one of the standard library's."""
    return _name_of(frame).partition(".")[0] in sys.stdlib_module_names


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if not _name_of(frame).startswith(_HOOKS):
            yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _who_is(module: str) -> Who | None:
    """The worker stands for the user, since the function that it calls may be a builtin one with no frame."""
    if module.partition(".")[0] in _PLUMBING:
        return None
    if module in _IMPORTERS:
        return Who.IMPORTER
    if module == _CALLS_THE_FUNCTION or is_users(module):
        return Who.USER
    return Who.HOUSEKEEPER if any(f"{module}.".startswith(f"{each}.") for each in _HOUSEKEEPERS) else Who.LIBRARY


def is_users(module: object) -> bool:
    """Code whose module is not imported has travelled by value, or was loaded from its file."""
    top = str(module).partition(".")[0]
    return top in ("__mp_main__", "<run_path>") or top not in sys.modules or ownership.is_users(top)


def is_cached(namespace: dict[str, Any], qualified_name: str) -> bool:
    """Whether the function of this name is under `functools.cache`. One that is made inside another is not found."""
    first, *rest = qualified_name.split(".")
    found = namespace.get(first)
    for name in rest:
        found = vars(found).get(name) if isinstance(found, type) else None
    if type(found) in (staticmethod, classmethod):
        found = found.__func__  # type: ignore[union-attr]
    return type(found) is ownership.CACHED_FUNCTION
