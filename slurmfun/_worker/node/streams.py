"""A slot's standard output and error, which each call gets as the first one did."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TextIO

_NAMES = {1: "stdout", 2: "stderr"}


class Streams:
    def __init__(self) -> None:
        self._kept = {descriptor: (os.dup(descriptor), getattr(sys, name)) for descriptor, name in _NAMES.items()}

    def restore(self) -> None:
        """A call may have closed, redirected or replaced them."""
        for descriptor, (copy, stream) in self._kept.items():
            with contextlib.suppress(OSError):  # The call has closed the copy too.
                os.dup2(copy, descriptor)
            setattr(sys, _NAMES[descriptor], self._reopen(descriptor) if getattr(stream, "closed", False) else stream)

    def _reopen(self, descriptor: int) -> TextIO:
        copy, closed = self._kept[descriptor]
        stream = open(descriptor, "w", 1, closed.encoding, closed.errors, closefd=False)  # noqa: SIM115
        self._kept[descriptor] = copy, stream
        setattr(sys, f"__{_NAMES[descriptor]}__", stream)
        return stream
