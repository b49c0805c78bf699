"""The sequence that `Run.calls` and `Run.failed` give."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, overload

from slurmfun._api.access import RunAccess

C = TypeVar("C")  # The handle of a call.


class Calls(Sequence[C]):
    """Some of a run's calls. Handles are made as they are asked for."""

    def __init__(self, access: RunAccess, call_at: Callable[[int], C], indices: Sequence[int]) -> None:
        self._access, self._call_at, self._indices = access, call_at, indices

    @overload
    def __getitem__(self, position: int) -> C: ...
    @overload
    def __getitem__(self, position: slice) -> Calls[C]: ...
    def __getitem__(self, position: int | slice) -> C | Calls[C]:
        if isinstance(position, slice):
            return Calls(self._access, self._call_at, self._indices[position])
        if not -len(self) <= position < len(self):
            raise IndexError(f"there is no call at position {position}, as there are only {len(self)}")
        return self._call_at(self._indices[position])

    def __iter__(self) -> Iterator[C]:
        with self._access.cleanup.postponed():
            yield from map(self._call_at, self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and list(self) == list(other)

    def __repr__(self) -> str:
        more = f", and {len(self) - 5:,} more" if len(self) > 5 else ""
        return f"[{', '.join(map(repr, self[:5]))}{more}]"
