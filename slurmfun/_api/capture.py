"""Capturing a function, its arguments and the user's modules, on the caller's thread, before `map` returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import json
import operator
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import replace
from types import CodeType
from typing import Any

from slurmfun._api.parcels import Opener
from slurmfun._errors import OptionError, SerializationError
from slurmfun._format import arguments
from slurmfun._format.events import Edition
from slurmfun._format.layout import Layout
from slurmfun._program import modules, package, values
from slurmfun._program.packing import Sender, can_pickle, first_unpicklable, pack_classes
from slurmfun._runs.creation import Files

MAX_CALLS = 10_000_000
MAX_JOBS = 100_000

_LAYOUT = Layout("")
_NUMBERS_PER_PICKLE = 256

Rows = Iterator[tuple[Any, ...]]


def check_count(count: int, *, packed: bool) -> None:
    if count > MAX_CALLS or (count > MAX_JOBS and not packed):
        advice = "split the input" if packed else f"with workers=N it can have {MAX_CALLS:,}"
        raise OptionError(
            f"the input is endless or too long: a run can have {MAX_CALLS if packed else MAX_JOBS:,} calls; {advice}"
        )


def check_iterable(iterable: Iterable[Any], *, packed: bool) -> None:
    if type(iterable).__module__ == "slurmfun" and type(iterable).__name__ in ("Run", "Call"):
        raise OptionError("a Run or a Call cannot be the input of a map; pass its result()")
    if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
        raise OptionError(f"the function comes first, and then iterables; a {type(iterable).__name__} is not one")
    try:
        check_count(len(iterable) if isinstance(iterable, Sized) else 0, packed=packed)
    except OverflowError:
        check_count(MAX_CALLS + 1, packed=packed)
    endless = isinstance(iterable, itertools.repeat) and operator.length_hint(iterable, -1) < 0
    if endless or isinstance(iterable, itertools.count | itertools.cycle):
        raise OptionError("an endless iterator cannot be mapped; a constant goes in functools.partial")


def zip_rows(iterables: tuple[Iterable[Any], ...]) -> Rows:
    lengths = [len(iterable) for iterable in iterables if isinstance(iterable, Sized)]
    if len(set(lengths)) > 1:
        raise OptionError(f"the iterables have unequal lengths, {lengths}; a constant goes in functools.partial")
    return zip(*iterables, strict=True)


def star_row(item: Iterable[Any]) -> tuple[Any, ...]:
    if not isinstance(item, Iterable):
        raise OptionError(f"starmap takes tuples of arguments, not {type(item).__name__} items; map takes single ones")
    return tuple(item)


def calls_per_pickle(iterables: tuple[Iterable[Any], ...]) -> int:
    """Numbers are small, and cannot change or fail to load. So calls may share a pickle, which is far faster."""
    numbers = all(
        type(column) is range or (type(column) in (list, tuple) and set(map(type, column)) <= values.NUMBERS)
        for column in iterables
    )
    return _NUMBERS_PER_PICKLE if numbers else 1


def pack_numbers(rows: Rows, calls_per_pickle: int) -> tuple[Files, int]:
    data, index, count = bytearray(), arguments.new_index(), 0
    while shared := list(itertools.islice(rows, calls_per_pickle)):
        data += pickle.dumps(shared)
        index.append(len(data))
        count += len(shared)
    return {_LAYOUT.arguments: data, _LAYOUT.argument_index: index.tobytes()}, count


def pack_arguments(rows: Rows, sender: Sender, *, packed: bool) -> tuple[Files, int]:
    data, index = bytearray(), arguments.new_index()
    for number, row in enumerate(itertools.islice(rows, (MAX_CALLS if packed else MAX_JOBS) + 1)):
        try:
            for part in sender.pack(row):
                data += part
        except Exception as error:
            raise _unpicklable(number, row, error) from error
        index.append(size := len(data))
        if size > values.MAX_VALUE_BYTES:
            raise OptionError(
                f"the arguments of the first {number + 1:,} calls pass {values.MAX_VALUE_BYTES >> 30} GiB. What "
                "they share goes in functools.partial; large data goes in files, whose paths you pass."
            )
    check_count(len(index) - 1, packed=packed)
    return {_LAYOUT.arguments: data, _LAYOUT.argument_index: index.tobytes()}, len(index) - 1


def _unpicklable(call: int, row: tuple[Any, ...], error: Exception) -> SerializationError:
    named = first_unpicklable({**dict(enumerate(row)), **getattr(row, "kwargs", {})})
    what = "argument {!r} of call {call}, a {},".format(*named, call=call) if named else f"the arguments of call {call}"
    return SerializationError(f"{what} cannot be pickled: {error}")


def _culprit(fn: object) -> str:
    used: dict[Any, object] = {}
    if isinstance(fn, functools.partial):
        used = {**dict(enumerate(fn.args)), **fn.keywords}
    elif inspect.isfunction(fn):
        with contextlib.suppress(ValueError):  # A variable that has no value yet.
            variables = inspect.getclosurevars(fn)
            used = {**variables.globals, **variables.nonlocals}
    named = first_unpicklable(used)
    return "the function uses {!r}, a {}, which".format(*named) if named else "the function, or something that it uses,"


def with_function(edition: Edition, fn: Callable[..., Any], sender: Sender, files: Files, id: int) -> Edition:
    """Add the function, and the classes that it and the arguments carry."""
    if not callable(fn):
        raise OptionError(f"the first argument must be a function, not a {type(fn).__name__}")
    # The arguments of a resubmitted call should get today's classes, which may be what was corrected.
    today = {key: values.namesake(*name) or values.find_class(key, *name) for key, name in edition.classes.items()}
    try:
        data, table = sender.pack_function(fn, {key: cls for key, cls in today.items() if cls})
        if isinstance(fn, Opener):  # A class may have changed since its calls were pickled.
            sender.classes |= fn.classes
            table = {key: cls for cls, key in fn.classes.items() if can_pickle(cls)}
        if table:
            files[_LAYOUT.classes(id)] = pack_classes(table)
    except Exception as error:
        raise SerializationError(f"{_culprit(fn)} cannot be pickled: {error}") from error
    files[_LAYOUT.function(id)] = data
    classes = {key: [cls.__module__, cls.__qualname__] for key, cls in table.items()}
    return replace(
        edition, function=id, classes=classes, package=package.name(), python_version=package.python_version()
    )


def with_code(edition: Edition, code: Iterable[CodeType], files: Files, id: int, *, own_python: bool) -> Edition:
    """Add today's modules."""
    path = modules.import_path(same_interpreter=own_python) if edition.shared_disk else []
    taken = (
        modules.Snapshot()
        if edition.ship is False
        else modules.take(code, edition.ship, modules.roots(edition.sources))
    )
    if taken.files:
        files[_LAYOUT.origins(id)] = json.dumps(taken.origins).encode()
        files |= {f"{_LAYOUT.code(id)}/{relative}": data for relative, data in taken.files.items()}
    path = list(dict.fromkeys(path + edition.path)) if edition.shared_disk else []
    return replace(edition, code=id if taken.files else None, sources=taken.sources(), path=path)


def new_files_id() -> int:
    """Not a count, since two processes may resubmit at once."""
    return int.from_bytes(os.urandom(5)) + 1
