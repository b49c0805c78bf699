"""Turning the parameters of a sweep into the keyword arguments of its calls."""

import difflib
import enum
import inspect
import itertools
import math
import sys
from collections import UserString
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Set, Sized
from typing import Any, cast

from slurmfun._errors import OptionError
from slurmfun._options import Options
from slurmfun._program.inputs import Handle
from slurmfun._program.pickling import lazy_annotations
from slurmfun._program.pickling.definitions import short_name
from slurmfun._program.values import Arguments
from slurmfun._submit import capture

_FORMS = 'a dict of lists, such as {"rate": [0.1, 0.01]}, a list of dicts, or a DataFrame'


def rows(fn: Callable[..., Any], parameters: Any, *, packed: bool) -> capture.Rows:
    """A grid is checked at once, and a table as each row is reached. Either way, nothing has been submitted yet."""
    keywords = _Keywords(fn)
    if isinstance(parameters, Mapping):
        return _grid(parameters, keywords, packed=packed)
    if isinstance(parameters, str | bytes | Handle) or not isinstance(parameters, Iterable):
        raise OptionError(f"the parameters of a sweep are {_FORMS}, and not a {type(parameters).__name__}")
    capture.check_iterable(parameters, packed=packed)
    if isinstance(parameters, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        return _table(_records(parameters, keywords), keywords)
    if isinstance(parameters, getattr(sys.modules.get("polars"), "DataFrame", ())):
        return _table(cast(Any, parameters).iter_rows(named=True), keywords)
    return _table(parameters, keywords)


def _records(frame: Any, keywords: "_Keywords") -> Any:
    """A named index is a parameter if the function has one of that name, and is otherwise only the rows' label."""
    if repeated := list(frame.columns[frame.columns.duplicated()]):
        raise OptionError(f"the DataFrame has several columns named {repeated[0]!r}; keep one")
    for name in [name for name in frame.index.names if name is not None and name not in frame.columns]:
        if name in keywords.known:
            frame = frame.assign(**{name: frame.index.get_level_values(name)})
        elif keywords.takes_any:
            raise OptionError(
                f"the DataFrame's index is named {name!r}, and may or may not be meant as a parameter. To pass it, "
                "give frame.reset_index(). To leave it out, give frame.reset_index(drop=True)."
            )
    keywords.check(tuple(frame.columns))
    # Unlike `iterrows`, this keeps an integer an integer beside a column of floats.
    return frame.to_dict("records") if len(frame.columns) else [{}] * len(frame)


def _grid(parameters: Mapping[str, Any], keywords: "_Keywords", *, packed: bool) -> capture.Rows:
    keywords.check(names := tuple(parameters))
    axes = [_values_of(name, value) for name, value in parameters.items()]
    lengths = list(map(_length, axes))
    if (count := math.prod(lengths)) > (limit := capture.MAX_CALLS if packed else capture.MAX_JOBS):
        factors = " x ".join(f"{n:,} of {name}" for name, n in zip(names, lengths, strict=True) if n > 1)
        advice = "split it" if packed else f"with workers=N it can have {capture.MAX_CALLS:,}"
        raise OptionError(f"the sweep has {count:,} combinations ({factors}), and a run can have {limit:,}; {advice}")
    return (Arguments.of((), dict(zip(names, each, strict=True))) for each in itertools.product(*axes))


def _values_of(name: str, value: Any) -> Any:
    """The values that one name takes."""
    if hasattr(type(value), "to_pylist") and not hasattr(value, "shape"):  # The items of an Arrow array are wrappers.
        value = value.to_pylist()
    if _is_one_value(value):
        return [value]
    if not isinstance(value, Sequence) and not hasattr(type(value), "shape"):
        problem = "has no fixed order" if isinstance(value, set | frozenset) else "may be meant as one value or as many"
        raise OptionError(
            f"{name} is a {type(value).__name__}, which {problem}. To sweep over it, write a list, as in "
            f"{'sorted' if isinstance(value, Set) else 'list'}(...). To give it to every call, put it in a list of one."
        )
    if not _length(value):
        raise OptionError(
            f"{name} has no values, so the sweep would have no calls. To give every call an empty list, write [[]]."
        )
    return value


def _is_one_value(value: Any) -> bool:
    """Text, records, matrices and models are one value, although they may have items."""
    if isinstance(value, str | bytes | bytearray | memoryview | UserString | Mapping) or hasattr(
        type(value), "_fields"
    ):
        return True
    if isinstance(value, Sequence | Set | MappingView | Iterator | enum.EnumType):
        return False
    if hasattr(type(value), "shape"):
        return not hasattr(type(value), "__len__") or len(value.shape) != 1
    has_items = isinstance(value, Sized) and isinstance(value, Iterable) and hasattr(value, "__getitem__")
    return not has_items or callable(value) or isinstance(value, Handle)


def _length(axis: Any) -> int:
    """`len` refuses a range of more than 2**63 numbers."""
    return max(0, -((axis.start - axis.stop) // axis.step)) if isinstance(axis, range) else len(axis)


def _table(table: Iterable[Any], keywords: "_Keywords") -> capture.Rows:
    for number, row in enumerate(table):
        if not isinstance(row, Mapping):
            raise OptionError(
                f"row {number} of the sweep is a {type(row).__name__}, and not a dict of keyword arguments. "
                f"A sweep takes {_FORMS}. For positional arguments, use map or starmap."
            )
        keywords.check(tuple(row), f"in row {number} of the sweep, ")
        yield Arguments.of((), dict(row))


class _Keywords:
    """Checks sets of keywords against a function's signature."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._name = short_name(fn)
        self._checked: set[tuple[Any, ...]] = set()
        # The function has parameters itself and, if it is a decorator's wrapper, so has what it wraps.
        signatures = (lazy_annotations.signature(fn, follow_wrapped=each) for each in (False, True))
        layers = [each.parameters for each in signatures if each]
        self.known = [name for parameters in layers for name, each in parameters.items() if _takes_a_keyword(each)]
        self.takes_any = not layers or any(each.kind is each.VAR_KEYWORD for each in layers[-1].values())
        # A decorator may fill in arguments itself, so only the outermost signature says which are needed.
        needed = (each for each in (layers[0].values() if layers else ()) if each.default is each.empty)
        self._needed = [each for each in needed if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]

    def check(self, names: tuple[Any, ...], place: str = "") -> None:
        if names not in self._checked:
            if problem := next(self._problems(names), None):
                raise OptionError(place + problem)
            self._checked.add(names)

    def _problems(self, names: tuple[Any, ...]) -> Iterator[str]:
        for name in names:
            if not isinstance(name, str):
                yield f"a sweep passes keyword arguments, so its names must be text, and {name!r} is not"
        for parameter in (each for each in self._needed if each.kind is each.POSITIONAL_ONLY):
            yield f"{self._name} takes {parameter.name} only by position, and a sweep passes keywords; use starmap"
        for name in names:
            if name not in self.known and not self.takes_any:
                yield f"{self._name} takes no keyword {name!r}. {self._advice(name)}"
        for parameter in (each for each in self._needed if each.name not in names):
            yield f"{self._name} needs the argument {parameter.name!r}, and the sweep does not give it"

    def _advice(self, name: str) -> str:
        if nearest := difflib.get_close_matches(name.strip().lower(), self.known, n=1, cutoff=0.75):
            return f"Did you mean {nearest[0]!r}?"
        if name in Options.__annotations__:
            return f"For the option, write sweep(fn, parameters, {name}=...)."
        return f"It takes {', '.join(dict.fromkeys(self.known)) or 'none'}."


def _takes_a_keyword(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
