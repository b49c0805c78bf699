"""Describing arguments in a few words, so that a call can be named as `train(rate=0.1, seed=3)`.

A value's own `repr` is used only where it is known to be quick. That of a pandas frame, for example, takes
milliseconds, and a map may have a million of them.
"""

import dataclasses
import enum
import inspect
import itertools
import os
import pathlib
from array import array
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from slurmfun._format import descriptions
from slurmfun._format.descriptions import CALLS_PER_BLOCK, Description
from slurmfun._format.layout import RELATIVE, Files
from slurmfun._program import values
from slurmfun._program.inputs import Handle, target_of
from slurmfun._program.local_files import File
from slurmfun._program.pickling import lazy_annotations

MAX_TEXT = 200  # Characters, for one argument.

_MAX_NAME = 300  # Characters, for a whole call.
_MOST_ITEMS, _DEEPEST = 12, 3
_ATOMS = values.NUMBERS | {str}
_MODULES_WITH_QUICK_REPRS = {"datetime", "decimal", "fractions", "uuid"}


class Describer:
    """Collects the descriptions of a map's calls, in their order."""

    def __init__(self) -> None:
        self._data, self._index = bytearray(), array("Q", [0])
        self._block: list[Any] = []

    def add_each(self, rows: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
        """Each row is described as it passes, since a generator may change it before the next."""
        block, are_atoms = self._block, _ATOMS.issuperset
        for row in rows:
            block.append(row if type(row) is tuple and are_atoms(map(type, row)) else _entry(row))
            if len(block) == CALLS_PER_BLOCK:
                self._store_block()
            yield row

    def add_numbers(self, rows: list[tuple[Any, ...]]) -> None:
        """These make a whole block, or the last one."""
        self._block += rows
        self._store_block()

    def files(self) -> Files:
        if self._block:
            self._store_block()
        return {RELATIVE.descriptions: self._data, RELATIVE.description_index: self._index.tobytes()}

    def _store_block(self) -> None:
        data = descriptions.encode(self._block)
        if len(data) > len(self._block) * MAX_TEXT:  # Long strings are looked for only where there may be some.
            data = descriptions.encode([_entry(each) if _is_all_atoms(each) else each for each in self._block])
        self._data += data
        self._index.append(len(self._data))
        self._block.clear()


def parameters_of(fn: Any) -> list[str]:
    """The names of those that take positional arguments. That of `*args` keeps its star."""
    parameters = signature.parameters.values() if (signature := lazy_annotations.signature(fn)) else ()
    return [
        "*" * (each.kind is each.VAR_POSITIONAL) + each.name for each in parameters if each.kind <= each.VAR_POSITIONAL
    ]


def shown(described: Any) -> Any:
    """A stored description as a cell of a table: a number, a text or None."""
    if type(described) is tuple:
        return described[0]
    return _short(described) if type(described) is str else str(described) if type(described) is complex else described


def call_name(function: str, parameters: list[str], description: Description) -> str:
    words = []
    for name, described in descriptions.by_parameter(parameters, *description).items():
        cell = shown(described)
        text = repr(cell) if type(described) is str else str(cell)
        words.append(text if name.endswith("]") else f"{name}={text}")
    return f"{function}({_short(', '.join(words), _MAX_NAME)})"


def _is_all_atoms(entry: Any) -> bool:
    return type(entry) is tuple and _ATOMS.issuperset(map(type, entry))


def _entry(row: tuple[Any, ...]) -> Any:
    args = tuple(map(_describe, row))
    if type(row) is values.Arguments:
        return [args, {str.__str__(name): _describe(value) for name, value in row.kwargs.items()}]
    return args


def _describe(value: Any) -> Any:
    cls = type(value)
    if cls is str:
        return _short(value)
    if cls in values.NUMBERS and not (cls is int and value.bit_length() > 3 * MAX_TEXT):
        return value
    try:
        if cls.__module__ == "numpy" and getattr(value, "shape", None) == () and type(value.item()) in _ATOMS:
            return _describe(value.item())
        return (_short(_text(value, _DEEPEST)),)
    except Exception:  # A call must not fail for want of a name.
        return (f"<{cls.__name__}>",)


def _short(text: str, most: int = MAX_TEXT) -> str:
    """The middle is left out, since paths tend to differ at their ends."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-(most // 2 - 3) :]}"


def _text(value: Any, depth: int) -> str:
    cls = type(value)
    if cls in values.NUMBERS or cls is range or cls.__module__ in _MODULES_WITH_QUICK_REPRS:
        return repr(value)
    if cls in (str, bytes):
        return repr(value[: 2 * MAX_TEXT])
    if cls in (list, tuple, dict) and len(value) <= _MOST_ITEMS and _is_plain(value):
        return repr(value)
    if isinstance(value, Handle):
        return repr(target_of(value).input)
    if cls is File:
        return repr(value)
    if isinstance(value, pathlib.PurePath):
        return f"Path({str(value)!r})"
    if isinstance(value, enum.Enum):
        return f"{cls.__name__}.{value.name}"
    if isinstance(value, type) or inspect.isroutine(value):
        return str(value.__name__)
    if hasattr(cls, "shape"):
        return _array_text(value, depth)
    return _container_text(value, depth - 1) if depth else "..."


def _is_plain(container: Any) -> bool:
    are_atoms = _ATOMS.issuperset
    return are_atoms(map(type, container)) and (type(container) is not dict or are_atoms(map(type, container.values())))


def _array_text(value: Any, depth: int) -> str:
    name = type(value).__name__.replace("ndarray", "array")
    if type(value).__module__ == "numpy" and value.size <= _MOST_ITEMS:
        contents = _text(value.tolist(), depth - 1)
        return f"{name}({contents})" if value.shape else contents
    dtype = f" {value.dtype.type.__name__}" if type(value).__module__ == "numpy" else ""
    return f"{name}({'x'.join(map(str, value.shape))}{dtype})"


def _container_text(value: Any, depth: int) -> str:
    cls = type(value)
    if cls is type(os.environ):  # Descriptions are stored, and the driver's environment never is.
        return "os.environ"
    if isinstance(value, Mapping):
        return "{" + _listing(f"{_text(key, depth)}: {_text(each, depth)}" for key, each in value.items()) + "}"
    if cls in (set, frozenset):  # Their order differs from one process to the next.
        if not 0 < len(value) <= _MOST_ITEMS:
            return f"{cls.__name__}({len(value) or ''}{' items' if value else ''})"
        return "{" + _listing(sorted(_text(each, depth) for each in value)) + "}"
    if cls in (list, tuple):
        return _listing(_text(each, depth) for each in value).join("[]" if cls is list else "()")
    fields = _fields(value)
    if fields is None:
        return f"<{cls.__name__}>"
    return f"{cls.__name__}({_listing(f'{name}={_text(getattr(value, name), depth)}' for name in fields)})"


def _fields(value: Any) -> Iterable[str] | None:
    """The names of the attributes that say most about an object."""
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value) if field.repr]
    if isinstance(value, tuple):
        return getattr(value, "_fields", None)
    is_record = isinstance(value, SimpleNamespace) or hasattr(type(value), "__pydantic_fields__")
    return vars(value) if is_record or type(value).__module__ == "argparse" else None


def _listing(texts: Iterable[str]) -> str:
    first = list(itertools.islice(texts, _MOST_ITEMS + 1))
    return ", ".join(first[:_MOST_ITEMS] + ["..."] * (len(first) > _MOST_ITEMS))
