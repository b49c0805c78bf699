"""A slot's standard output and error, which each call gets as the first one did."""

from __future__ import annotations

import os
import sys
from typing import TextIO


class Streams:
    def __init__(self) -> None:
        self._output, self._errors = sys.stdout, sys.stderr
        self._copies = os.dup(1), os.dup(2)

    def restore(self) -> None:
        """A call may have closed, redirected or replaced them."""
        try:
            os.dup2(self._copies[0], 1)
            os.dup2(self._copies[1], 2)
        except OSError:
            return  # The call has closed the copies too.
        if getattr(self._output, "closed", False):
            self._output = _reopened(1, self._output)
        if getattr(self._errors, "closed", False):
            self._errors = _reopened(2, self._errors)
        sys.stdout, sys.stderr = self._output, self._errors


def _reopened(descriptor: int, closed: TextIO) -> TextIO:
    return open(descriptor, "w", buffering=1, encoding=closed.encoding, errors=closed.errors, closefd=False)
