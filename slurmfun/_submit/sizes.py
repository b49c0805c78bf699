"""What a run needs in order to learn its sizes: which function it runs, and what `size=` gives for each call."""

import functools
import hashlib
import inspect
import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from types import CodeType
from typing import Any, SupportsFloat

from slurmfun._errors import OptionError
from slurmfun._format.events import Measured
from slurmfun._format.settings import Policy
from slurmfun._program.inputs import Handle
from slurmfun._program.local_files import File
from slurmfun._program.pickling.definitions import short_name

Row = tuple[Any, ...]


class CallSizes:
    def __init__(self, size: Callable[..., Any] | None) -> None:
        self._size = size
        self.sizes = array("d")

    def add_each(self, rows: Iterable[Row], with_handles: Callable[[Row], Row]) -> Iterator[Row]:
        for row in rows:
            self.sizes.append(self._size_of(with_handles(row), getattr(row, "kwargs", {})))
            yield row

    def _size_of(self, args: Row, kwargs: dict[str, Any]) -> float:
        assert self._size
        about = f"size=, for call {len(self.sizes)},"
        try:
            size = self._size(*map(_with_paths, args), **{name: _with_paths(each) for name, each in kwargs.items()})
            is_number = isinstance(size, Real | SupportsFloat) and not isinstance(size, bool)
            number = float(size) if is_number else math.nan
        except Exception as error:
            hint = ""
            if any(isinstance(each, Handle) for each in (*args, *kwargs.values())):
                hint = ". The result of an earlier stage is not known yet, so it gets the Call, which has an index"
            raise OptionError(f"{about} raised {type(error).__name__}: {error}{hint}") from error
        if not 0 <= number < math.inf:
            raise OptionError(f"{about} gave {size!r:.80}. It must give a number that is 0 or more.")
        return number

    def event(self, fn: object, policy: Policy) -> Measured:
        """Runs share a history if their functions have one name, and their figures mean the same."""
        function, code = _underlying(fn), _code_of(fn)
        name = getattr(function, "__module__", ""), getattr(function, "__qualname__", short_name(fn))
        unnamed = code if short_name(fn) == "lambda" else ""
        size = self._size and (short_name(self._size), _code_of(self._size))  # Another one may have another unit.
        function_name = _digest([name, unnamed, size, policy.slots, policy.launch])
        return Measured(function_name, code, self.sizes.tobytes())


def _with_paths(value: Any) -> Any:
    """The value with a Path for each File, also in its lists, tuples and dicts."""
    if isinstance(value, File):
        return value.path
    if type(value) in (list, tuple):
        return type(value)(map(_with_paths, value))
    return {key: _with_paths(each) for key, each in value.items()} if type(value) is dict else value


def _underlying(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn if inspect.isroutine(fn) or inspect.isclass(fn) else type(fn).__call__


def _code_of(fn: object) -> str:
    return _digest(_instructions(getattr(_underlying(fn), "__code__", None)))


def _instructions(code: CodeType | None) -> object:
    """What an edit changes, and a move to another line does not."""
    constants = code.co_consts if code else ()
    plain = [each for each in constants if isinstance(each, int | float | str)]
    inner = [_instructions(each) for each in constants if isinstance(each, CodeType)]
    return code and (code.co_code, code.co_names, plain, inner)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
