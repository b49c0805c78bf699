"""Capturing a function, its arguments and the user's modules, on the caller's thread, before `map` returns."""

import contextlib
import functools
import inspect
import itertools
import json
import operator
import os
import pickle
from array import array
from collections.abc import Callable, Iterable, Iterator, Sized
from types import CodeType
from typing import Any

from slurmfun._errors import OptionError, SerializationError
from slurmfun._format.layout import RELATIVE, Files
from slurmfun._format.settings import Environment, Function, Modules
from slurmfun._options import Options
from slurmfun._program import lazy_annotations, modules, package, values
from slurmfun._program.packing import Sender, first_unpicklable, pack_classes

MAX_CALLS = 10_000_000
MAX_JOBS = 100_000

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
    data, index, count = bytearray(), array("Q", [0]), 0
    while shared := list(itertools.islice(rows, calls_per_pickle)):
        data += pickle.dumps(shared)
        index.append(len(data))
        count += len(shared)
    return {RELATIVE.arguments: data, RELATIVE.argument_index: index.tobytes()}, count


def pack_arguments(rows: Rows, sender: Sender, *, packed: bool) -> tuple[Files, int]:
    data, index = bytearray(), array("Q", [0])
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
    return {RELATIVE.arguments: data, RELATIVE.argument_index: index.tobytes()}, len(index) - 1


def _unpicklable(call: int, row: tuple[Any, ...], error: Exception) -> SerializationError:
    named = first_unpicklable({**dict(enumerate(row)), **getattr(row, "kwargs", {})})
    what = "argument {!r} of call {call}, a {},".format(*named, call=call) if named else f"the arguments of call {call}"
    return SerializationError(f"{what} cannot be pickled: {error}")


def _unpicklable_part(fn: object) -> str:
    used: dict[Any, object] = {}
    if isinstance(fn, functools.partial):
        used = {**dict(enumerate(fn.args)), **fn.keywords}
    elif inspect.isfunction(fn):
        with contextlib.suppress(ValueError):  # One of its variables may have no value yet.
            variables = inspect.getclosurevars(fn)
            used = {**variables.globals, **variables.nonlocals}
    named = first_unpicklable(used)
    return "the function uses {!r}, a {}, which".format(*named) if named else "the function, or something that it uses,"


def store_function(
    fn: Callable[..., Any], sender: Sender, files: Files, folder: int, earlier: dict[str, list[str]] | None = None
) -> Function:
    """Add the function to `files`, with the classes that it and the arguments carry, `earlier` ones included."""
    if not callable(fn):
        raise OptionError(f"the first argument must be a function, not a {type(fn).__name__}")
    # The arguments of a resubmitted call should get today's classes, which may be what was corrected.
    today = {key: values.class_named(*name) or values.find_class(key, *name) for key, name in (earlier or {}).items()}
    try:
        files[RELATIVE.function(folder)], classes = sender.pack_function(
            fn, {k: cls for k, cls in today.items() if cls}
        )
        return store_classes(classes, files, folder)
    except Exception as error:
        raise SerializationError(f"{_unpicklable_part(fn)} cannot be pickled: {error}") from error


def store_classes(classes: dict[str, type], files: Files, folder: int, *, named_by_calls: bool = False) -> Function:
    """The classes get a file of their own, for a process that loads results but does not have the function."""
    if classes:
        files[RELATIVE.classes(folder)] = pack_classes(classes)
    names = {key: [cls.__module__, cls.__qualname__] for key, cls in classes.items()}
    return Function(folder, names, package.name(), package.python_version(), named_by_calls)


def store_modules(
    code: Iterable[CodeType],
    environment: Environment,
    files: Files,
    folder: int,
    earlier: Modules | None = None,
    *,
    shared_disk: bool,
    same_python: bool,
) -> Modules:
    """Add the user's modules to `files` as they are now, those that the run had `earlier` included."""
    ship, roots = environment.ship, modules.roots(earlier.sources if earlier else {})
    found = modules.SourceFiles() if ship is False else modules.collect(code, ship, roots)
    if found.files:
        files[RELATIVE.origins(folder)] = json.dumps(found.origins).encode()
        files |= {f"{RELATIVE.code(folder)}/{relative}": data for relative, data in found.files.items()}
    path = modules.import_path(same_interpreter=same_python) + (earlier.path if earlier else []) if shared_disk else []
    return Modules(folder if found.files else None, found.sources(), list(dict.fromkeys(path)), shared_disk)


def new_folder() -> int:
    """It is not a count, since two processes may resubmit at once."""
    return int.from_bytes(os.urandom(5)) + 1


def check_keywords(fn: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    """`submit(f, mem="4G")` looks like a request for memory, but every keyword is the function's."""
    for name in kwargs.keys() & Options.__annotations__.keys():
        try:
            signature = lazy_annotations.signature(fn)
        except (TypeError, ValueError):
            return
        try:
            signature.bind_partial(**{name: None})
        except TypeError:
            raise OptionError(
                f"submit passes every keyword to the function, which takes no {name!r}. "
                f"For the option, write options({name}=...).submit(...)."
            ) from None
