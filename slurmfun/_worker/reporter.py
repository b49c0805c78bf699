"""What becomes of `current().report(...)`. A report only updates a dict, and a thread writes that twice a second."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from slurmfun._errors import OptionError
from slurmfun._format import reports

_WRITE_EVERY = 0.5
_LARGEST_INTEGER = 10**300

PLAIN = frozenset({float, int, str, bool, type(None)})


def plain(name: str, value: Any) -> int | float | str | None:
    """NumPy's and PyTorch's single numbers have an `item` method that gives a plain one."""
    with contextlib.suppress(ValueError, RuntimeError, TypeError, OverflowError):
        item: int | float | str | None = value.item() if hasattr(value, "item") else value
        if item is None or isinstance(item, int | float | str):
            return item
        if hasattr(item, "__float__"):
            return float(item)
    raise OptionError(f"report takes single numbers and short texts, and {name} is a {type(value).__name__}")


def _shortened(value: int | float | str | None) -> int | float | str | None:
    if isinstance(value, str) and len(value) > reports.MAX_TEXT:
        return value[: reports.MAX_TEXT - 3] + "..."
    if isinstance(value, int) and abs(value) > _LARGEST_INTEGER:
        return float("inf" if value > 0 else "-inf")
    return value


def check_names(values: reports.Values) -> None:
    if len(values) > reports.MAX_NAMES or max(map(len, values)) > reports.MAX_TEXT:
        raise OptionError(
            f"a call can report {reports.MAX_NAMES} different names, of up to {reports.MAX_TEXT} characters. Use the "
            "same names each time, as in report(epoch=3, loss=0.2): only the latest value of each is kept."
        )


class Reporter:
    """Writes a job's reports. They are never worth a result, so it carries on if the disk refuses them."""

    def __init__(self, path: str, announce: Callable[[], None]) -> None:
        self._path, self._announce = path, announce
        self._process = os.getpid()
        self._file: int | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._call: tuple[int, int, reports.Values] | None = None
        self._offset = 0
        self._line = b""  # What was last written at that offset.
        self._is_synced = True
        self._is_closed = False

    def begin(self, index: int, attempt: int, values: reports.Values) -> None:
        """A call has made its first report. It goes on changing `values`."""
        if os.getpid() == self._process:
            self._call = index, attempt, values
            if self._thread is None:
                self._thread = threading.Thread(target=self._keep_writing, name="slurmfun-reports", daemon=True)
                self._announce()
                self._thread.start()

    def end(self) -> None:
        """This comes before the call's outcome is stored, so whoever sees that also sees its last report."""
        if os.getpid() == self._process:
            with self._lock:
                self._write()
                self._call, self._offset, self._line = None, self._offset + len(self._line), b""

    def sync(self) -> None:
        """A network file system shows other machines only what has been synced."""
        if self._file is not None and not self._is_synced:
            self._is_synced = True
            with contextlib.suppress(OSError):
                os.fsync(self._file)

    def close(self) -> None:
        self.sync()
        self._is_closed = True

    def _keep_writing(self) -> None:
        while not self._is_closed:
            with self._lock:
                self._write()
            self.sync()
            time.sleep(_WRITE_EVERY)
        if self._file is not None:
            os.close(self._file)

    def _write(self) -> None:
        if self._call is None:
            return
        index, attempt, values = self._call
        values = {name: _shortened(value) for name, value in values.copy().items()}
        if (line := reports.line(index, attempt, values, len(self._line))) != self._line:
            with contextlib.suppress(OSError):
                if self._file is None:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(os.path.dirname(self._path))
                    self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
                os.pwrite(self._file, line, self._offset)
                self._line, self._is_synced = line, False
