"""What the pickles that `pickling/` makes call as they load. So these names are part of the format."""

import functools
import gc
import importlib
import operator
from collections.abc import Callable
from types import CellType, MemberDescriptorType
from typing import Any

CachedResult = tuple[tuple[Any, ...], dict[str, Any], object]  # The arguments, the keywords and the result.


def first(*items: object) -> object:
    """The other items are there for what loading them does."""
    return items[0]


def last(*items: object) -> object:
    return items[-1]


def cell() -> CellType:
    return CellType()


def sentinel(module: str, name: str) -> object:
    """The bare `object()` that has this name, or a new one if this process has none."""
    try:
        found = imported(module, name)
    except Exception:
        return object()
    return found if type(found) is object else object()


def flags(cls: Any, names: tuple[str, ...]) -> object:
    if missing := [name for name in names if name not in cls.__members__]:
        raise ValueError(f"{cls.__name__} no longer has the flag {missing[0]}")
    return functools.reduce(operator.or_, (cls[name] for name in names), cls(0))


def set_fields(instance: object, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        object.__setattr__(instance, name, value)


def set_state(instance: object, state: Any) -> None:
    """Do as pickle does for a class without `__setstate__`, except that a true slot is filled directly."""
    attributes, slots = state if type(state) is tuple else (state, {})
    if attributes:
        object.__getattribute__(instance, "__dict__").update(attributes)
    for name, value in (slots or {}).items():
        is_slot = isinstance(getattr(type(instance), name, None), MemberDescriptorType)
        (object.__setattr__ if is_slot else setattr)(instance, name, value)


def empty(cls: type) -> object:
    return object.__new__(cls)


def attribute_dict(cls: Any) -> object:
    """A dict whose items are also its attributes, by `self.__dict__ = self`."""
    instance = dict.__new__(cls)
    object.__setattr__(instance, "__dict__", instance)
    return instance


def fill_weak(container: Any, state: tuple[list[Any], list[Any]]) -> None:
    contents, kept = state
    container.update(contents)
    container._slurmfun_kept = kept  # noqa: SLF001


def array_view(memory: Any, offset: int, shape: Any, dtype: Any, strides: Any, is_writeable: bool) -> object:
    if dtype.hasobject:  # NumPy makes no array of objects from bare memory.
        start = memory.ravel("K")[offset // dtype.itemsize :]
        view = importlib.import_module("numpy.lib.stride_tricks").as_strided(start, shape, strides)
    else:
        view = type(memory)(shape, dtype, memory, offset, strides)
    if not is_writeable:
        view.flags.writeable = False
    return view


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


class _Remembering:
    """Stands between a cache and its function, since only a call can put a result in the cache."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.known: list[object] = []

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        return self.known[0] if self.known else self.function(*arguments, **keywords)


def cached_for_results(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    wrapper = functools.lru_cache(**parameters)(_Remembering(function))
    del vars(wrapper)["function"], vars(wrapper)["known"]
    return functools.update_wrapper(wrapper, function)


def fill_cache(wrapper: Any, state: tuple[dict[str, Any], list[CachedResult]]) -> None:
    vars(wrapper).update(state[0])
    remembering = next(each for each in gc.get_referents(wrapper) if type(each) is _Remembering)
    for arguments, keywords, result in state[1]:
        remembering.known = [result]
        wrapper(*arguments, **keywords)
    remembering.known = []


def memory_view(memory: Any, format: Any, shape: tuple[int, ...], is_read_only: bool) -> memoryview:
    view = memoryview(memory)
    if (view.format, view.shape) != (format, shape):
        view = view.cast("B").cast(format, shape)
    return view.toreadonly() if is_read_only else view


def imported(module: str, name: str) -> object:
    return operator.attrgetter(name)(importlib.import_module(module))


def named_tuple(cls: Any, fields: tuple[str, ...], values: tuple[Any, ...]) -> object:
    if getattr(cls, "_fields", None) in (fields, ()):  # In format 1, a class that is being loaded has no fields.
        return tuple.__new__(cls, values)
    return cls(**dict(zip(fields, values, strict=True)))


def complete_enum(cls: Any, parts: tuple[Callable[..., object], object, dict[str, dict[str, Any]]]) -> None:
    """Give its members what their `__init__` had set. Only pickles of format 1 use this."""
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
