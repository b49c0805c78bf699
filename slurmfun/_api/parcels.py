"""Calls of different functions as the input of one map. Jobs import this module, so it imports little."""

from __future__ import annotations

import functools
import io
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any

from slurmfun._errors import SerializationError
from slurmfun._program.packing import Sender, first_unpicklable
from slurmfun._program.values import load_function

Parcel = tuple[bytes, bytes]  # A pickled function, and its pickled arguments.
Row = tuple[bytes | int, bytes]  # The same, with a shared function as its number.


class Constant(functools.partial[Any]):
    """A function that cannot change between its submissions, as in one `map`, and so is pickled once."""


class Packing:
    """Pickles each call as it is submitted, so that a bad one fails alone and later changes cannot reach it."""

    def __init__(self) -> None:
        self._constants: dict[tuple[Constant, frozenset[type]], bytes] = {}
        self._functions: dict[bytes, bytes] = {}  # So that equal ones take memory once.
        self._classes: dict[type, str] = {}
        self._code: set[CodeType] = set()

    def pack(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Parcel:
        """As `map` does it: the classes that the arguments name go with the function, and share its globals."""
        sender = Sender()
        try:
            arguments = b"".join(sender.pack((args, kwargs)))
            if isinstance(fn, Constant):
                key = fn, frozenset(sender.classes)
                function = self._constants.get(key) or self._constants.setdefault(key, sender.pack_function(fn, {})[0])
            else:
                function = sender.pack_function(fn, {})[0]
        except Exception as error:
            raise SerializationError(f"{_culprit(args, kwargs)} cannot be pickled: {error}") from error
        self._classes |= sender.classes
        self._code |= sender.code
        return self._functions.setdefault(function, function), arguments

    def as_map(self, parcels: Sequence[Parcel]) -> tuple[Opener, list[Row]]:
        """Every job reads the opener, so it holds only the functions that several calls need."""
        shared = [function for function, uses in Counter(function for function, _ in parcels).items() if uses > 1]
        numbers = {function: number for number, function in enumerate(shared)}
        rows: list[Row] = [(numbers.get(function, function), arguments) for function, arguments in parcels]
        return Opener(shared, list(self._code), self._classes), rows


def _culprit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    named = first_unpicklable({**dict(enumerate(args)), **kwargs})
    return "argument {!r}, a {},".format(*named) if named else "the function, or something that it refers to,"


class Opener:
    """The function of such a map."""

    def __init__(self, shared: list[bytes], code: list[CodeType], classes: dict[type, str]) -> None:
        self.classes = classes  # For loading the results. Jobs get each class as it was at each submission instead.
        self._shared = shared
        self._code = code  # So that the run carries the modules that it imports.
        self._loaded: tuple[bytes, Callable[..., Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Opener, (self._shared, self._code, {})

    def __call__(self, function: bytes | int, arguments: bytes) -> Any:
        data = self._shared[function] if isinstance(function, int) else function
        # Only the latest is kept, since the arguments find their classes by a key that all submissions share.
        if self._loaded is None or self._loaded[0] is not data:
            self._loaded = data, load_function(io.BytesIO(data), afresh=True)
        args, kwargs = pickle.loads(arguments)
        return self._loaded[1](*args, **kwargs)


def call_each(fn: Callable[..., Any], rows: Iterable[tuple[Any, ...]]) -> list[Any]:
    return [fn(*row) for row in rows]
