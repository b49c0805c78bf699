"""The calls of an executor, each of which has a function of its own. Jobs import this module."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from types import CodeType, CoroutineType
from typing import Any, NamedTuple

from slurmfun._errors import SerializationError
from slurmfun._format.arguments import OFFSET
from slurmfun._format.layout import RELATIVE, Files
from slurmfun._program.packing import Sender, can_pickle, first_unpicklable
from slurmfun._program.values import Arguments


class Constant(functools.partial[Any]):
    """A function that cannot change between its submissions, as in one `executor.map`, and so is pickled once."""


def call_each(fn: Callable[..., Any], rows: Iterable[tuple[Any, ...]]) -> Any:
    """The function of a chunk. If `fn` is async, this gives a coroutine, which the worker runs."""

    async def awaited() -> list[Any]:
        return [await result if type(result) is CoroutineType else result for result in results]

    results = [fn(*row) for row in rows]
    return awaited() if CoroutineType in map(type, results) else results


class Payload(NamedTuple):
    function: bytes
    arguments: bytes
    classes: dict[type, str]
    code: set[CodeType]


class PayloadPickler:
    """Pickles each call as it is submitted, so that a bad one fails alone and later changes cannot reach it."""

    def __init__(self) -> None:
        self._constants: dict[tuple[Constant, frozenset[type]], Payload] = {}
        self._functions: dict[bytes, bytes] = {}  # Equal functions take memory only once.

    def pack(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
        """As in `map`, the classes that the arguments name go with the function, and share its globals."""
        sender = Sender()
        try:
            arguments = b"".join(sender.pack(Arguments.of(args, kwargs) if kwargs else args))
            key = (fn, frozenset(sender.classes)) if isinstance(fn, Constant) else None
            if key in self._constants:
                known = self._constants[key]
                return known._replace(arguments=arguments, code=known.code | sender.code if sender.code else known.code)
            function = sender.pack_function(fn, {})[0]
        except Exception as error:
            named = first_unpicklable({**dict(enumerate(args)), **kwargs})
            what = "argument {!r}, a {},".format(*named) if named else "the function, or something that it refers to,"
            raise SerializationError(f"{what} cannot be pickled: {error}") from error
        payload = Payload(self._functions.setdefault(function, function), arguments, sender.classes, sender.code)
        if key:
            self._constants[key] = payload
        return payload


class PayloadWriter:
    """Works out what to add to the files of one run. Equal functions are stored once."""

    def __init__(self) -> None:
        self.code: set[CodeType] = set()
        self.classes: dict[type, str] = {}
        self._stored_classes: set[type] = set()
        self._offsets: dict[bytes, int] = {}  # For the digest of each function.
        self._sizes = dict.fromkeys([RELATIVE.call_functions, RELATIVE.arguments, RELATIVE.argument_index], 0)

    def add(self, payloads: list[Payload]) -> tuple[Files, dict[str, int]]:
        """The new bytes of each file, and where they go."""
        starts, functions, arguments, index = self._sizes, bytearray(), bytearray(), bytearray()
        index += b"" if starts[RELATIVE.argument_index] else OFFSET.pack(0)
        digests = {function: hashlib.sha256(function).digest() for function in {each.function for each in payloads}}
        for payload in payloads:
            if (digest := digests[payload.function]) not in self._offsets:
                self._offsets[digest] = starts[RELATIVE.call_functions] + len(functions)
                functions += payload.function
            arguments += OFFSET.pack(self._offsets[digest]) + payload.arguments
            index += OFFSET.pack(starts[RELATIVE.arguments] + len(arguments))
            self.classes |= payload.classes
            self.code |= payload.code
        files: Files = dict(zip(starts, (functions, arguments, index), strict=True))
        self._sizes = {path: starts[path] + len(data) for path, data in files.items()}
        return files, starts

    def new_classes(self) -> dict[str, type]:
        """The classes that have come since the last time. One may have become unpicklable since its call was."""
        new = {key: cls for cls, key in self.classes.items() if cls not in self._stored_classes and can_pickle(cls)}
        self._stored_classes.update(self.classes)
        return new
