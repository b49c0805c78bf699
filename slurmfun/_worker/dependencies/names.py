"""Finding the paths that a value, a function or a command names, since compiled code opens files with no event."""

from __future__ import annotations

import contextlib
import gc
import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from slurmfun._format.dependencies import path_states
from slurmfun._program.values import NUMBERS, Arguments
from slurmfun._worker.dependencies import callers
from slurmfun._worker.dependencies.sightings import APPENDED, HANDED_OVER, IN_COMMAND, WRITTEN

FEW = 16  # So many paths can be looked at for each call.

_LONGEST_PATH = 4096
_MOST_MISSING = 1000  # More texts than this that look like paths and lead nowhere are taken for data.
_MOST_LOOKED_UP = 100  # For more texts than this, one listing of the directory is quicker.
_LARGEST_STATE_BYTES = 1 << 20
_LOOKS_LIKE_A_PATH = re.compile(r"(?!\w+://)(\S*\w/\S*|/\w\S*|\S*\.[A-Za-z]\w{0,9})")
_QUOTED = re.compile(r"""['"]([^'"\s]+\.\w+)['"]""")
_RUN_OF_TEXT = re.compile(r"[^\x00-\x1f\ufffd]{4,}")
_WORD = re.compile(r"""\s*(>>|>|\bcd |\bmkdir (?:-p )?)?\s*(?:'([^']*)'|"([^"]*)"|([^\s;&|<>()'"=]+))""")
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_EXPANDED = re.compile(r"\$?\{[^{}]*\}|\$\w+")  # A shell puts a word in the place of each.
_MACHINERY = ("logging", "loguru", "threading", "slurmfun", "weakref", "_io", "os")


def has_wildcard(text: str) -> bool:
    return any(each in text for each in "*?[")


class Command(NamedTuple):
    uses: list[tuple[str, str]]  # How it may use each path.
    variables: list[str]
    programs: dict[str, str]  # Where each of its words is found on the PATH, if it is.


def in_command(words: list[str], directory: str) -> Command:
    """What a command names. Any word may be a line for a shell, or an option such as `--input=a.csv`."""
    uses, texts, directories = [], set(words), [directory]
    for before, *spellings in (match for word in words for match in _WORD.findall(word)):
        text = os.path.expanduser(os.path.expandvars("".join(spellings)))
        if before.startswith("cd"):
            directories.append(os.path.join(directories[-1], text))
        elif before:
            uses.append((APPENDED if before == ">>" else WRITTEN, os.path.join(directories[-1], text)))
        else:
            texts.update([text, *text.split(","), text[2:] if re.match(r"-\w", text) else text])
            texts.update(filter(_LOOKS_LIKE_A_PATH.fullmatch, [_EXPANDED.sub("*", text)]))
    paths = {os.path.join(start, text) for start in directories for text in texts if text and "\0" not in text}
    # Some tools are given "reference" and read "reference.fa" and "reference.index".
    prefixes = (path for path in paths if "/" in path.strip("/") and not os.path.lexists(path))
    paths |= {match for path in prefixes for match in glob.glob(f"{glob.escape(path)}.*")}
    uses += [(IN_COMMAND, path) for path in _that_lead_somewhere(paths, set())]
    uses += [(HANDED_OVER, each) for each in directories if each]
    search_path, names = os.environ.get("PATH", ""), (text for text in texts if re.fullmatch(r"[\w.+-]+", text))
    programs = {name: path for name in names if (path := path_states.program_for(name, search_path, os.getcwd()))}
    return Command(uses, [name for word in words for name in _VARIABLE.findall(word)], programs)


class Found(NamedTuple):
    in_data: list[str]
    in_code: list[str]
    classes: list[type]  # Those of the user's that were met, and not looked into.


def in_arguments(arguments: object) -> Found:
    return _Walk(arguments, enters=(FunctionType,)).found()


def in_result(value: object) -> list[str]:
    return [] if type(value) in NUMBERS else _Walk(value, enters=()).found().in_data


def reached_by(function: object) -> Found:
    return _Walk(function, enters=(FunctionType, type)).found()


class _Walk:
    def __init__(self, value: object, *, enters: tuple[type, ...]) -> None:
        """`enters` says whether to look into the user's functions, and into the user's classes."""
        self.paths: set[str] = set()  # Those of `Path` objects.
        self.texts: set[str] = set()
        self.constants: set[str] = set()
        self._classes: list[type] = []
        self._enters = enters
        self._seen: dict[int, object] = {}
        self._add(value)

    def found(self) -> Found:
        """A path that the code puts together, as with f"data/{name}.h5", is known by its folder."""
        folders = filter(os.path.isdir, {os.path.dirname(text) for text in self.constants if "\0" not in text})
        in_code = [*_that_lead_somewhere(self.constants, set(), most_missing=FEW), *folders]
        return Found(_that_lead_somewhere(self.texts, self.paths), in_code, self._classes)

    def _add(self, value: object) -> None:
        waiting = [value]
        while waiting:
            if (cls := type(obj := waiting.pop())) in NUMBERS:
                continue
            if cls is str:
                self.texts.add(obj)  # type: ignore[arg-type]
            elif id(obj) not in self._seen:
                self._seen[id(obj)] = obj
                waiting += self._parts_of(obj)

    def _parts_of(self, obj: Any) -> Iterable[object]:
        cls = type(obj)
        if cls in (list, tuple, set, frozenset):
            return () if NUMBERS.issuperset(map(type, obj)) else obj
        if cls is dict:
            return [*obj.values(), *(key for key in obj if type(key) is not str or _LOOKS_LIKE_A_PATH.fullmatch(key))]
        if issubclass(cls, str):
            return [str.__str__(obj)]
        if cls is bytes and len(obj) < _LONGEST_PATH:
            return [os.fsdecode(obj)]
        if issubclass(cls, os.PathLike):
            with contextlib.suppress(Exception):
                self.paths.add(os.fsdecode(obj))
            return ()
        if issubclass(cls, self._enters):
            return self._parts_of_code(obj) if _is_users(obj) else [obj.__closure__] if cls is FunctionType else ()
        if issubclass(cls, FunctionType | type):
            self._classes += [obj] if issubclass(cls, type) and _is_users(obj) else []
            return ()
        if issubclass(cls, ModuleType | CodeType | BuiltinFunctionType | bytes | bytearray) or _is_machinery(cls):
            return ()
        if cls.__module__ == "numpy" or cls.__name__ == "ArrowStringArray":
            return [obj.tolist()] if hasattr(cls, "tolist") and obj.dtype.kind in "OUST" else ()
        parts = [each for each in gc.get_referents(obj) if each is not cls]
        has_own_state = not parts or any("__getstate__" in vars(each) for each in cls.__mro__[:-1])
        is_librarys = str(cls.__module__).partition(".")[0] not in sys.stdlib_module_names and not _is_users(cls)
        if has_own_state and is_librarys and not hasattr(cls, "__len__"):  # One that has a length is mere data.
            self.texts.update(_in_compiled_object(obj))
        return [*parts, cls]

    def _parts_of_code(self, obj: Any) -> Iterator[object]:
        if isinstance(obj, type):
            yield from (value for name, value in vars(obj).items() if name not in ("__doc__", "__module__"))
            yield from obj.__bases__
            return
        yield from (obj.__defaults__, obj.__kwdefaults__, obj.__closure__)
        codes = [obj.__code__]
        for code in codes:
            codes += [each for each in code.co_consts if type(each) is CodeType]
            self.constants.update(each for each in code.co_consts if type(each) is str and each != obj.__doc__)
        used = {name for code in codes for name in code.co_names}
        imported = [sys.modules[name] for name in used if name in sys.modules]
        namespaces = [obj.__globals__]
        for namespace in namespaces:
            values = [namespace[name] for name in used if name in namespace and not name.startswith("__")]
            yield from values
            modules = (each for each in (*values, *imported) if type(each) is ModuleType and _is_users(each))
            namespaces += [vars(each) for each in modules if not any(vars(each) is known for known in namespaces)]


def _is_users(obj: Any) -> bool:
    return callers.is_users(obj.__name__ if isinstance(obj, ModuleType) else obj.__module__)


def _is_machinery(cls: type) -> bool:
    """Such objects lead to all of the process, and hold no input."""
    return str(cls.__module__).partition(".")[0] in _MACHINERY and cls is not Arguments


def _in_compiled_object(obj: object) -> Iterator[str]:
    """Its state has a format of its own, as a lazy frame's plan does. A text there may touch a length or a tag."""
    with contextlib.suppress(Exception):
        for part in obj.__reduce_ex__(2)[1:3]:
            for each in part if type(part) is tuple else [part]:
                if type(each) is bytes and len(each) <= _LARGEST_STATE_BYTES:
                    each = each.decode(errors="replace")
                for text in _RUN_OF_TEXT.findall(each) if type(each) is str else ():
                    found = (text, text[1:], text[:-1], text[1:-1])
                    paths = (each for each in found if "*" in each or set("./") & set(each))
                    yield from (each for each in paths if has_wildcard(each) or os.path.exists(each))


def _that_lead_somewhere(texts: set[str], paths: set[str], most_missing: int = _MOST_MISSING) -> list[str]:
    """These paths, and those of the texts that name something or look as if they might."""
    if not texts:
        return list(paths)
    texts = {text for text in texts if 0 < len(text) < _LONGEST_PATH and "\0" not in text}
    texts |= {name for text in texts if " " in text for name in _QUOTED.findall(text)}  # As in a query.
    here = {"", ".", "..", *os.listdir()} if len(texts) > _MOST_LOOKED_UP else None
    found, missing = list(paths), []
    for text in texts:
        path = os.path.expanduser(text.removeprefix("file://")) if text.startswith(("~/", "file://")) else text
        if (here is None or path.partition("/")[0] in here) and os.path.lexists(path):
            found.append(path)
        elif _LOOKS_LIKE_A_PATH.fullmatch(path) or re.fullmatch(r"[\w.-]*\*[\w.*-]*", path):
            missing.append(path)
    return found + (missing if len(missing) <= most_missing else [])
