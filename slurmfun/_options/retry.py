"""When a failed call goes again, and with how much more."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from numbers import Integral, Real
from typing import TypedDict

from slurmfun._errors import OptionError
from slurmfun._options.units import parse_size, parse_time_limit


class RetryPolicy(TypedDict):
    """A Retry as it is stored with a run."""

    times: int
    mem: float
    time: float
    max_mem: int | None  # MiB
    max_time: int | None  # seconds
    on: list[str]  # "module.qualname", so that no exception need be unpickled to be matched


@dataclass(frozen=True)
class Retry:
    """Run a call up to `times` more times after a node failure, a preemption or a crash.

    A `mem` or `time` factor above 1 also retries a call that ran out of it, multiplying the request each
    time, up to `max_mem` or `max_time`. `on` names exception classes that are worth another try.
    """

    times: int
    _: KW_ONLY
    mem: float = 1
    time: float = 1
    max_mem: str | None = None
    max_time: str | timedelta | None = None
    on: type[Exception] | Iterable[type[Exception]] = ()

    def __post_init__(self) -> None:
        # A tuple can be hashed, and read more than once.
        object.__setattr__(self, "on", _exception_classes(self.on))
        self.policy()

    def policy(self) -> RetryPolicy:
        """The same in the form that a run stores, with sizes and times as numbers."""
        max_mem = parse_size(0 if self.max_mem is None else self.max_mem, "max_mem")
        max_time = parse_time_limit(0 if self.max_time is None else self.max_time, "max_time")
        return RetryPolicy(
            times=_times(self.times),
            mem=_factor(self.mem, "mem"),
            time=_factor(self.time, "time"),
            max_mem=max_mem or None,
            max_time=max_time or None,
            on=[f"{cls.__module__}.{cls.__qualname__}" for cls in _exception_classes(self.on)],
        )


def _times(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise OptionError(f"The number of retries must be a whole number, 0 or more, not {value!r}.")
    return int(value)


def _factor(value: object, field: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 1 <= float(value) < math.inf:
        raise OptionError(
            f"Retry's {field}={value!r} must be a factor of at least 1: {field}=2 doubles the request "
            f"at each retry. An amount to stop at goes in max_{field}."
        )
    return float(value)


def _exception_classes(value: object) -> tuple[type[Exception], ...]:
    classes = []
    for item in value if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
        if not (isinstance(item, type) and issubclass(item, Exception)):
            raise OptionError(f"Retry's on= takes subclasses of Exception, such as OSError, not {item!r}.")
        classes.append(item)
    return tuple(classes)
