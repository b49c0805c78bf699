"""The rule by which jobs size themselves. It is the same for memory, in MiB, and for time, in seconds.

A call is expected to need what all but one in 200 of the latest calls have needed. With `size=`, that is measured
along a straight line through their figures. It asks for a margin on top, which narrows as more figures come in.

Earlier runs count too, until this run's own figures are enough and show that much less will do. They are enough only
when they are no longer just those of the quickest calls, which tend to be the smallest.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

GROWTH = 2  # A killed call shows only that it needs more. It gets, and counts as needing, this many times as much.

_LATEST = 1000
_ONE_IN = 200
_FEWEST = 3
_MARGIN = {"mem": 1.05, "time": 1.5}  # Spare time is not paid for, and only makes the wait longer.
_MARGIN_OF_ONE_FIGURE = 0.5
_LEAST = {"mem": 100, "time": 60}
_MUCH_LESS, _A_LITTLE_LESS = 0.8, 0.95
_MORE_FIGURES = 4
_MOST_CLASSES, _CLASS_WIDTH = 8, 0.7
_WIDE_ENOUGH, _REACH_OF_A_SLOPE = 2, 100


class Figure(NamedTuple):
    """What one call, or one worker, has needed."""

    size: float  # What `size=` has given for it, or else 0.
    amount: float
    is_guess: bool = False  # Whether it was killed.


class Need(NamedTuple):
    bare: float
    request: int  # With the margin, and rounded up.
    own: int  # How many figures of this run it rests on,
    earlier: int  # and how many of earlier runs.
    may_lower: bool  # Whether those are enough to ask for less than before.
    is_guess: bool  # Whether a kill has decided it.


class Needs:
    """What calls need of one resource, as far as these figures show. The latest come last."""

    def __init__(self, option: str, own: Sequence[Figure], earlier: Sequence[Figure]) -> None:
        self._option, self._count, self._earlier = option, len(own), len(earlier)
        self._measured = sum(not figure.is_guess for figure in own)
        self._own = _Evidence(own[-_LATEST:])
        self._all = _Evidence([*earlier, *own[-_LATEST:]]) if earlier else self._own

    def of(self, size: float, running: int, so_far: float = 0) -> Need:
        """`running` is how many jobs are, and `so_far` is the most that one of them is known to need."""
        own, both = self._own.at(size), self._all.at(size)
        has_enough = self._measured >= max(_FEWEST, running) and so_far <= round_up(self._option, max(own))
        has_enough &= self._own.reaches(size)
        earlier = 0 if has_enough and max(own) < max(both) * _MUCH_LESS else self._earlier
        measured, guessed = map(max, own, both) if earlier else own
        margin = _MARGIN[self._option] + _MARGIN_OF_ONE_FIGURE / max(1, self._measured + earlier)
        request = round_up(self._option, max(measured * margin, guessed))
        may_lower = self._all.reaches(size) if earlier else has_enough
        return Need(max(measured, guessed), request, self._count, earlier, may_lower, guessed >= measured * margin)


class _Evidence:
    """The figures of the calls that have returned, and the guesses for those that were killed."""

    def __init__(self, figures: Sequence[Figure]) -> None:
        self._line = _Line([each for each in figures if not each.is_guess])
        self._guesses = [each for each in figures if each.is_guess]
        self._outliers = len(figures) // _ONE_IN

    def reaches(self, size: float) -> bool:
        return size <= self._line.reach

    def at(self, size: float) -> tuple[float, float]:
        """What each of the two says. A guess holds for larger calls too, and for smaller ones in proportion."""
        guesses = [each.amount * (size / each.size) if size < each.size else each.amount for each in self._guesses]
        return self._line.at(size), max(sorted(guesses, reverse=True)[self._outliers :], default=0)


class _Line:
    """A line that rises with the size, at most in proportion to it, and that nearly all the figures lie under."""

    def __init__(self, figures: Sequence[Figure]) -> None:
        sizes, amounts = [each.size for each in figures] or [0], [max(1, each.amount) for each in figures] or [1]
        self._largest, self._least = max(sizes), min(amounts)
        self._is_wide = self._largest >= _WIDE_ENOUGH * min(sizes)
        self.reach = self._largest * (_REACH_OF_A_SLOPE if self._is_wide else _WIDE_ENOUGH)  # Beyond it, it is level.
        self._unit = self._largest or 1  # Sizes may be of any magnitude.
        shares = [size / self._unit for size in sizes]
        self._share, self._amount, self._slope = statistics.fmean(shares), statistics.fmean(amounts), 0.0
        if min(shares) < max(shares):
            self._slope = min(max(0, statistics.linear_regression(shares, amounts).slope), self._amount / self._share)
        ratios = sorted(each.amount / self._middle(each.size) for each in figures)
        self._factor = ratios[-1 - len(ratios) // _ONE_IN] if ratios else 0

    def _middle(self, size: float) -> float:
        return max(self._least, self._amount + self._slope * (size / self._unit - self._share))

    def at(self, size: float) -> float:
        size = min(size, self.reach)
        if size <= self._largest or self._is_wide:
            return self._factor * self._middle(size)
        return self.at(self._largest) * (size / self._largest)  # Sizes that are much alike do not show the slope.


def round_up(option: str, amount: float) -> int:
    """Whole minutes, or MiB in steps of about 2%."""
    amount = min(max(_LEAST[option], amount), 1 << 40)
    step = 60 if option == "time" else 1 << int(math.log2(amount)) - 5
    return math.ceil(amount / step) * step


def first_request(need: Need, default: int | None) -> int | None:
    """What a new job asks for. None leaves it to the site."""
    return need.request if need.may_lower or need.bare > (default or math.inf) else None


def is_worth_changing(need: Need, request: int, figures_then: int) -> bool:
    """Whether waiting jobs should get a new request. Theirs was made when the run had `figures_then`."""
    if need.bare > request:
        return True
    knows_much_more = need.own >= _MORE_FIGURES * figures_then
    return need.may_lower and need.request < request * (_A_LITTLE_LESS if knows_much_more else _MUCH_LESS)


def after_kill(option: str, had: int, default: int | None) -> int:
    """The least that a killed call gets next. If it was given less than the site's default, it now has that."""
    return round_up(option, max(GROWTH * had, default or 0))


def to_remember(figures: Sequence[Figure]) -> list[Figure]:
    """A fair sample of a whole run's figures, with the highest among them."""
    return sorted(figures, key=lambda each: each.amount, reverse=True)[:: math.ceil(len(figures) / _LATEST) or 1]


def classes(calls: Iterable[int], sizes: Sequence[float]) -> list[list[int]]:
    """The calls in a few classes of similar size, the largest first. Each class shares its requests and arrays."""
    found: list[list[int]] = []
    for index in sorted(calls, key=sizes.__getitem__, reverse=True):
        if not found or (sizes[index] < sizes[found[-1][0]] * _CLASS_WIDTH and len(found) < _MOST_CLASSES):
            found.append([])
        found[-1].append(index)
    return [sorted(each) for each in found]
