"""What the pickles of `reductions.py` call as they load. So these names are part of the stored format."""

import functools
import importlib
from collections.abc import Callable
from typing import Any


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def imported(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def named_tuple(cls: Any, fields: tuple[str, ...], values: tuple[Any, ...]) -> object:
    if getattr(cls, "_fields", None) in (fields, ()):  # A class that is still being loaded has no fields yet.
        return tuple.__new__(cls, values)
    return cls(**dict(zip(fields, values, strict=True)))


def complete_enum(cls: Any, parts: tuple[Callable[..., object], object, dict[str, dict[str, Any]]]) -> None:
    """Give its members what their `__init__` had set."""
    set_state, state, members = parts
    set_state(cls, state)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes | vars(cls[name]))


def exception(cls: type[BaseException], builtin: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    """As its built-in base would make it, without its own constructor."""
    error = builtin.__new__(cls, *args)
    builtin.__init__(error, *args)
    return error


def fill(error: BaseException, attributes: dict[str, Any]) -> None:
    """Set attributes, even of a frozen dataclass."""
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)
