"""Capturing a function and its arguments, on the caller's thread, before `map` returns."""

import itertools
import operator
import os
import pickle
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from types import CodeType, FunctionType
from typing import Any

from slurmfun._errors import OptionError, SerializationError
from slurmfun._format import function_parts
from slurmfun._format.descriptions import CALLS_PER_BLOCK
from slurmfun._format.layout import RELATIVE, Files
from slurmfun._format.settings import Function
from slurmfun._log import logger
from slurmfun._modules.modules import PickledCode
from slurmfun._options import Layer, Options
from slurmfun._program import values
from slurmfun._program.inputs import Handle
from slurmfun._program.local_files import Route
from slurmfun._program.other_python import THIS_VERSION
from slurmfun._program.pickling import lazy_annotations, unpicklable
from slurmfun._program.pickling.function_packing import FunctionPacker
from slurmfun._program.pickling.packing import can_pickle
from slurmfun._program.sending import Sender, initializer_of, runs_code
from slurmfun._program.surroundings.reached import SEARCHED_BYTES
from slurmfun._program.surroundings.script_state import StatePickler
from slurmfun._provision import bundle
from slurmfun._submit.argument_records import RecordWriter
from slurmfun._submit.describing import Describer

MAX_CALLS = 10_000_000
MAX_JOBS = 100_000

Rows = Iterator[tuple[Any, ...]]


def check_count(count: int, *, packed: bool) -> None:
    if count > MAX_CALLS or (count > MAX_JOBS and not packed):
        advice = "split the input" if packed else f"with workers=N it can have {MAX_CALLS:,}"
        raise OptionError(
            f"the input is endless or too long: a run can have {MAX_CALLS if packed else MAX_JOBS:,} calls; {advice}"
        )


def check_iterable(iterable: Iterable[Any], *, packed: bool) -> None:
    if isinstance(iterable, Handle) and not isinstance(iterable, Sized):
        raise OptionError(
            "a Call has one result, so it cannot be mapped over. To give that result to every call, put the Call in "
            "functools.partial; to map over the items in it, wait for its result()."
        )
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


def star_rows(items: Iterable[Iterable[Any]]) -> Rows:
    checked: set[type] = {tuple}
    for item in items:
        if (cls := type(item)) not in checked:
            checked.add(cls)
            if isinstance(item, Handle) and not isinstance(item, Iterable):
                raise OptionError(
                    "starmap can spread the results of a whole run, as in starmap(fn, run), but not of single calls"
                )
            if not isinstance(item, Iterable):
                raise OptionError(f"starmap takes tuples of arguments, not {cls.__name__} items; map takes single ones")
            if isinstance(item, Mapping):
                logger.warning(
                    "starmap was given a %s, so it passes the keys as arguments and leaves out the values. "
                    "To pass them as keyword arguments, use sweep(fn, dicts).",
                    cls.__name__,
                )
        yield tuple(item)


def calls_per_pickle(iterables: tuple[Iterable[Any], ...]) -> int:
    """Numbers are small, and cannot change or fail to load. So calls may share a pickle, which is far faster."""
    numbers = all(
        type(column) is range or (type(column) in (list, tuple) and set(map(type, column)) <= values.NUMBERS)
        for column in iterables
    )
    return CALLS_PER_BLOCK if numbers else 1


def pack_numbers(rows: Rows) -> tuple[Files, int]:
    data, index, count, describer = bytearray(), array("Q", [0]), 0, Describer()
    while shared := list(itertools.islice(rows, CALLS_PER_BLOCK)):
        describer.add_numbers(shared)
        data += pickle.dumps(shared)
        index.append(len(data))
        count += len(shared)
    return {RELATIVE.arguments: data, RELATIVE.argument_index: index.tobytes(), **describer.files()}, count


def pack_arguments(rows: Rows, sender: Sender, *, packed: bool) -> tuple[Files, int]:
    records, index, describer = RecordWriter(), array("Q", [0]), Describer()
    for number, row in enumerate(itertools.islice(describer.add_each(rows), (MAX_CALLS if packed else MAX_JOBS) + 1)):
        try:
            size = records.add_pickle(sender.pack_arguments(row))
        except Exception as error:
            what = unpicklable.argument_in(row, f" of call {number}") or f"the arguments of call {number}"
            raise SerializationError(f"{what} cannot be pickled: {error}") from error
        index.append(size)
        if size > values.MAX_VALUE_BYTES:
            raise OptionError(
                f"the arguments of the first {number + 1:,} calls pass {values.MAX_VALUE_BYTES >> 30} GiB. Put "
                "large data in files, and pass their paths."
            )
    check_count(len(index) - 1, packed=packed)
    files: Files = {RELATIVE.arguments: records.take(), RELATIVE.argument_index: index.tobytes(), **describer.files()}
    return files, len(index) - 1


def initializer(options: Layer) -> FunctionType | None:
    if options.get("initializer") is None:
        return None
    return initializer_of(options["initializer"], tuple(options.get("initargs") or ()))


def check_function(fn: object) -> None:
    if not callable(fn):
        raise OptionError(f"the first argument must be a function, not a {type(fn).__name__}")


def new_sender(fn: Callable[..., Any], options: Layer, iterables: tuple[Any, ...] = (), *, remote: bool) -> Sender:
    check_function(fn)
    route: Route = "copy" if remote else "unchanged" if options.get("cache") else "as it is"
    return Sender(fn, initializer(options), copies_globals=runs_code(iterables), route=route)


def pack_function(
    sender: Sender,
    calls: int,
    folder: int = 0,
    earlier: Sequence[Function] = (),
    *,
    keeps_initializer: bool = False,
    in_parts: bool = False,
) -> tuple[Function, Files]:
    """The function, with the definitions that it and the arguments carry, `earlier` ones included."""
    # The arguments of a resubmitted call should get today's classes and functions, which may be what was corrected.
    names = {key: name for function in earlier for key, name in function.classes.items()}
    names = {key: name for key, name in names.items() if not key.startswith(values.INITIALIZER)}
    kept = initializer_key(earlier) if keeps_initializer else None
    names |= {kept: ["", ""]} if kept else {}
    today = {key: values.named(*name) or values.find(key, *name) for key, name in names.items()}
    try:
        aliases = {key: each for key, each in today.items() if each is not None}
        pickles = sender.pack_function(StatePickler(), calls, aliases, kept)
        function, files = pack_definitions(sender.table, folder)
    except SerializationError:
        raise
    except Exception as error:
        if not can_pickle(sender.function, takes_inputs=True) or not (sender.initializer or sender.named_by_arguments):
            raise unpicklable.refusal(sender.function, error) from error
        what = "the initializer, or one of initargs," if sender.initializer else "a class or function in the arguments"
        raise SerializationError(f"{what} cannot be pickled: {error}") from error
    path = RELATIVE.function(folder)
    files |= function_parts.split(path, pickles) if in_parts else {path: b"".join(pickles)}
    return function._replace(classes=function.classes | ({kept: ["", ""]} if kept else {})), files


def initializer_key(earlier: Sequence[Function]) -> str | None:
    """That of the latest function. An executor's run stores it only with its first calls."""
    functions = earlier if earlier[-1].named_by_calls else earlier[-1:]
    return next((key for each in functions for key in each.classes if key.startswith(values.INITIALIZER)), None)


def pack_definitions(table: values.Table, folder: int, *, named_by_calls: bool = False) -> tuple[Function, Files]:
    """They get a file of their own, for a process that loads results or arguments but does not have the function."""
    files: Files = {}
    if table:
        (packer := FunctionPacker()).inputs = {}  # An initializer may hold handles.
        files[RELATIVE.classes(folder)] = b"".join(packer.pack(table))
    names = {key: list(values.name_of(definition)) for key, definition in table.items()}
    return Function(folder, names, bundle.name(), THIS_VERSION, named_by_calls), files


def pickled_code(files: Files, code: Collection[CodeType], imported: Collection[str], searched: bytes) -> PickledCode:
    """The function's file is not searched whole, since it has many words of our own, such as "settings"."""
    return PickledCode(code, imported, b"\n".join([files.get(RELATIVE.arguments, b"")[:SEARCHED_BYTES], searched]))


def new_folder() -> int:
    """It is not a count, since two processes may resubmit at once."""
    return int.from_bytes(os.urandom(5)) + 1


def check_keywords(fn: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    """`submit(f, mem="4G")` looks like a request for memory, but every keyword is the function's."""
    for name in kwargs.keys() & Options.__annotations__.keys():
        try:
            if signature := lazy_annotations.signature(fn):
                signature.bind_partial(**{name: None})
        except TypeError:
            raise OptionError(
                f"submit passes every keyword to the function, which takes no {name!r}. "
                f"For the option, write options({name}=...).submit(...)."
            ) from None
