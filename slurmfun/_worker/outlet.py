"""Where the process that runs calls puts what becomes of them: in the journal itself, or with its parent."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

# The places in `Outlet.figures`. A parent shares those with its slot, and so sees them even while a call hangs.
CALL = 0  # The call that it has come to.
BEGAN = 1  # When the function was called, on the monotonic clock. Outside the function it lies in the future.
USED = 2  # Where the results in the shared memory end.
SAMPLED_CALL, SAMPLED = 3, 4  # The parent writes these: a call, and the most that it has held with its children.
PID = 5  # The parent writes this too, for as long as the slot has a process.
GROWN = 6  # How many more bytes the slot's process held before this call than before its first.
FIGURES = 7

# No system call is quicker, so a call of fewer seconds has printed nothing, and changed no directory or variable.
TOO_SHORT_FOR_EFFECTS = 3e-7


class Outlet(abc.ABC):
    figures: Any
    name = ""  # What tells the files of this process from those of the others in its job.

    @property
    @abc.abstractmethod
    def in_forked_child(self) -> bool:
        """Whether this process is one that a call has forked, and that has returned into the worker."""

    @abc.abstractmethod
    def value(self, index: int, seconds: float, parts: Sequence[bytes]) -> None:
        """Hand over a result, as the pieces of its pickle."""

    @abc.abstractmethod
    def note(self, kind: int, index: int = 0, seconds: float = 0, rest: bytes = b"", **fields: object) -> None:
        """Hand over any other record that ends a call, or the start."""

    @abc.abstractmethod
    def note_during_call(self, kind: int, **fields: object) -> None:
        """Any thread may hand over such a record, at any time."""

    @abc.abstractmethod
    def own_output(self) -> str:
        """The last lines that the present call has printed."""

    def between_calls(self, seconds: float) -> None:  # noqa: B027
        """A call of so many seconds has ended, and its arguments and its result have been let go."""
