"""Sets of call indices, kept as ranges so that ten million calls cost a few integers."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain


class Ranges:
    """A set of integers. `edges`, its stored form, alternates starts and (excluded) stops."""

    __slots__ = ("edges",)

    def __init__(self, edges: Iterable[int] = ()) -> None:
        self.edges = list(edges)

    @classmethod
    def of(cls, indices: Iterable[int]) -> Ranges:
        result = cls()
        for index in indices:
            result.add(index, index + 1)
        return result

    def add(self, start: int, stop: int) -> None:
        self._set(start, stop, member=True)

    def remove(self, start: int, stop: int) -> None:
        self._set(start, stop, member=False)

    def _set(self, start: int, stop: int, *, member: bool) -> None:
        if start < stop:
            left, right = bisect_left(self.edges, start), bisect_right(self.edges, stop)
            self.edges[left:right] = [start] * (left % 2 != member) + [stop] * (right % 2 != member)

    def within(self, start: int, stop: int) -> Ranges:
        if start >= stop:
            return Ranges()
        left, right = bisect_right(self.edges, start), bisect_left(self.edges, stop)
        return Ranges([start] * (left % 2) + self.edges[left:right] + [stop] * (right % 2))

    def first(self, count: int) -> Ranges:
        result = Ranges()
        for span in self.spans():
            taken = span[:count]
            result.add(taken.start, taken.stop)
            count -= len(taken)
            if not count:
                break
        return result

    def spans(self) -> Iterator[range]:
        edges = self.edges.copy()  # The set may change while it is walked.
        return map(range, edges[::2], edges[1::2])

    def update(self, other: Ranges) -> None:
        for span in other.spans():
            self.add(span.start, span.stop)

    def __ior__(self, other: Ranges) -> Ranges:
        self.update(other)
        return self

    def __or__(self, other: Ranges) -> Ranges:
        return Ranges(self.edges).__ior__(other)

    def __isub__(self, other: Ranges) -> Ranges:
        for span in other.spans():
            self.remove(span.start, span.stop)
        return self

    def __sub__(self, other: Ranges) -> Ranges:
        return Ranges(self.edges).__isub__(other)

    def __and__(self, other: Ranges) -> Ranges:
        few, many = sorted((self, other), key=lambda ranges: len(ranges.edges))
        return Ranges(chain.from_iterable(many.within(span.start, span.stop).edges for span in few.spans()))

    def __contains__(self, index: int) -> bool:
        return bisect_right(self.edges, index) % 2 == 1

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.spans())

    def __len__(self) -> int:
        return sum(self.edges[1::2]) - sum(self.edges[::2])

    def __bool__(self) -> bool:
        return bool(self.edges)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranges) and self.edges == other.edges

    def __repr__(self) -> str:
        return f"Ranges({self.edges})"
