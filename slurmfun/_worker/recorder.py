"""The writing end of a journal.

NFS accepts a write into its cache, and reports a full disk only at a later write or at `fsync`, having dropped the
data by then. So records are kept in memory until they have been synced, and after any error all of those are written
again.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import sys
import threading
import time
from collections.abc import Sequence

from slurmfun._format import journal
from slurmfun._format.layout import EXIT_CANNOT_STORE

_MOST_UNSYNCED_BYTES = 16 << 20
_MOST_COPIED_BYTES = 4 << 20
_TOO_SHORT_TO_PRINT = 1e-6  # For a call of fewer seconds than this, looking at the log would cost more than the call.


class Recorder:
    def __init__(self, path: str, timeout: float, earlier_output: int) -> None:
        """`earlier_output` is how many bytes of the log are from the job's earlier starts."""
        self._timeout = timeout
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(path))
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        # Under srun or a container the log is a pipe. The descriptor is copied, since the call may redirect it.
        self._log = os.dup(1) if stat.S_ISREG(os.fstat(1).st_mode) else None
        self._streams = (sys.stdout, sys.stderr)
        self._unsynced: list[bytes] = []
        self._synced_bytes = self._written_bytes = 0
        self._syncing = threading.Lock()
        self._writing = threading.Lock()  # Another thread may write in the middle of a call.
        self._wants_sync = threading.Event()
        self._is_closed = False
        self.log_offset = earlier_output if self._log is None else os.lseek(self._log, 0, os.SEEK_END)
        _open.add(self)

    def value(self, index: int, seconds: float, parts: Sequence[bytes]) -> None:
        if seconds > _TOO_SHORT_TO_PRINT:
            self.flush_log()
        with self._writing:
            if len(parts) == 1:
                self._write(journal.frame(journal.VALUE, index, seconds, self.log_offset, parts[0]))
            elif sum(map(len, parts)) <= _MOST_COPIED_BYTES:
                self._write(b"".join(journal.frame_parts(journal.VALUE, index, seconds, self.log_offset, parts)))
            else:
                for piece in journal.frame_parts(journal.VALUE, index, seconds, self.log_offset, parts):
                    self._write(piece)
                self.sync()  # The pieces are views of a large result, which must not be kept, and which may change.

    def note(self, kind: int, index: int = 0, seconds: float = 0, rest: bytes = b"", **fields: object) -> None:
        self.flush_log()
        with self._writing:
            self._write(
                journal.frame(kind, index, seconds, self.log_offset, json.dumps(fields).encode() + b"\n" + rest)
            )

    def note_during_call(self, kind: int, index: int = 0, **fields: object) -> None:
        """This leaves the start of the call's output where it is."""
        with self._writing:
            if not self._is_closed:  # A call may have left a thread running.
                self._write(journal.frame(kind, index, 0, self.log_offset, json.dumps(fields).encode() + b"\n"))
        self.sync()

    def flush_log(self) -> None:
        """Note where the log stands, so that each call's output can be told from the others'."""
        try:
            self._streams[0].flush()
            self._streams[1].flush()
        except (OSError, ValueError):
            pass  # A full disk or a closed stream must not cost the result.
        if self._log is not None:
            self.log_offset = os.lseek(self._log, 0, os.SEEK_CUR)

    def _write(self, data: bytes) -> None:
        self._unsynced.append(data)
        try:
            is_written = os.write(self._file, data) == len(data)
        except OSError:
            is_written = False
        if not is_written:
            self.sync(write_again=True)
            os.lseek(self._file, self._written_bytes + len(data), os.SEEK_SET)
        self._written_bytes += len(data)
        if self._written_bytes > self._synced_bytes + _MOST_UNSYNCED_BYTES:
            self.sync()

    def sync(self, *, write_again: bool = False) -> None:
        """Keep trying for a while: the result may have taken days, and a full disk may be cleared."""
        if self.in_forked_child:
            os._exit(0)  # A child that the call forked has returned into the worker.
        with self._syncing:
            deadline = time.monotonic() + self._timeout
            while records := self._unsynced.copy():
                # The last record may still be on its way to the file, and that write may yet fail.
                if not write_again and self._synced_bytes + sum(map(len, records)) > self._written_bytes:
                    records.pop()
                try:
                    if write_again:
                        self._write_at(self._synced_bytes, records)
                    os.fsync(self._file)
                except OSError as error:
                    if time.monotonic() > deadline:
                        give_up(error)
                    time.sleep(1)
                    write_again = True
                else:
                    del self._unsynced[: len(records)]
                    self._synced_bytes += sum(map(len, records))
                    return

    def _write_at(self, offset: int, records: list[bytes]) -> None:
        for record in records:
            rest = memoryview(record)
            while rest:
                written = os.pwrite(self._file, rest, offset)
                rest, offset = rest[written:], offset + written

    def sync_every_second(self) -> None:
        def keep_syncing() -> None:
            while not self._is_closed:
                self._wants_sync.wait(1)
                self._wants_sync.clear()
                self.sync()

        threading.Thread(target=keep_syncing, name="slurmfun-sync", daemon=True).start()

    def sync_soon(self) -> None:
        """A network file system shows other machines only what has been synced."""
        self._wants_sync.set()

    def close(self) -> None:
        with self._writing:
            self._is_closed = True
        self.sync()
        _open.discard(self)
        for descriptor in filter(None, (self._file, self._log)):
            os.close(descriptor)

    @property
    def in_forked_child(self) -> bool:
        return self._file < 0

    def close_in_child(self) -> None:
        self._file, self._writing = -1, threading.Lock()


_open: set[Recorder] = set()


def _close_all_in_child() -> None:
    for recorder in _open:
        recorder.close_in_child()


os.register_at_fork(after_in_child=_close_all_in_child)


def say(text: str) -> None:
    """Write to the log, whatever the call has done to `sys.stderr`."""
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


def give_up(error: OSError) -> None:
    say(f"slurmfun: cannot write to the run directory: {error}\n")
    os._exit(EXIT_CANNOT_STORE)
