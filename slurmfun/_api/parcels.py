"""Calls of different functions as the input of one map. Jobs import this module, so it imports little."""

from __future__ import annotations

import functools
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any

from slurmfun._errors import SerializationError
from slurmfun._store.packing import Sender

Parcel = tuple[bytes, bytes]  # A pickled function, and its pickled arguments.
Row = tuple[bytes | int, bytes]  # The same, with a shared function as its number.


class Constant(functools.partial[Any]):
    """A function that cannot change between its submissions, as in one `map`, and so is pickled once."""


class Packing:
    """Pickles each call as it is submitted, so that a bad one fails alone and later changes cannot reach it."""

    def __init__(self) -> None:
        self._constants: dict[Constant, bytes] = {}
        self._pickles: dict[bytes, bytes] = {}
        self._definitions: set[type | CodeType] = set()

    def pack(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Parcel:
        if (function := self._constants.get(fn) if isinstance(fn, Constant) else None) is None:
            data = self._pickle(fn, "the function, or something that it refers to,")
            function = self._pickles.setdefault(data, data)
            if isinstance(fn, Constant):
                self._constants[fn] = function
        try:
            return function, self._pickle((args, kwargs), "the arguments")
        except SerializationError:
            for name, value in (*enumerate(args), *kwargs.items()):
                self._pickle(value, f"argument {name!r}, a {type(value).__name__},")
            raise

    def as_map(self, parcels: Sequence[Parcel]) -> tuple[Opener, list[Row]]:
        """Every job reads the opener, so it holds only the functions that several calls need."""
        shared = [function for function, uses in Counter(function for function, _ in parcels).items() if uses > 1]
        numbers = {function: number for number, function in enumerate(shared)}
        rows: list[Row] = [(numbers.get(function, function), arguments) for function, arguments in parcels]
        return Opener(shared, list(self._definitions)), rows

    def _pickle(self, value: object, what: str) -> bytes:
        sender = Sender()
        try:
            data = b"".join(sender.pack(value))
            if classes := sender.classes.keys() - self._definitions:  # The pickle only names them.
                sender.pack_function(classes, {})
        except Exception as error:
            raise SerializationError(f"{what} cannot be pickled: {error}") from error
        self._definitions.update(sender.classes, sender.code)
        return data


class Opener:
    """The function of such a map."""

    def __init__(self, shared: list[bytes], definitions: list[type | CodeType]) -> None:
        self._shared = shared
        self._loaded: dict[int, Callable[..., Any]] = {}
        self._definitions = definitions  # So that the run carries these classes, and the modules this code imports.

    def __call__(self, function: bytes | int, arguments: bytes) -> Any:
        if isinstance(function, int) and function not in self._loaded:
            self._loaded[function] = pickle.loads(self._shared[function])
        fn = self._loaded[function] if isinstance(function, int) else pickle.loads(function)
        args, kwargs = pickle.loads(arguments)
        return fn(*args, **kwargs)


def call_each(fn: Callable[..., Any], rows: Iterable[tuple[Any, ...]]) -> list[Any]:
    return [fn(*row) for row in rows]
