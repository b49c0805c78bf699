"""The writing end of a journal.

NFS accepts a write into its cache, and reports a full disk only at a later write or at `fsync`, having dropped the
data by then. So records are kept in memory until they have been synced, and after any error all of those are written
again.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

from slurmfun._format import journal, logs
from slurmfun._format.layout import EXIT_CANNOT_STORE
from slurmfun._worker import process
from slurmfun._worker.post import Post, node_name

_MOST_UNSYNCED_BYTES = 16 << 20
_MOST_COPIED_BYTES = 4 << 20
_BETWEEN_SYNCS = 0.05


class Recorder:
    def __init__(self, post: Post) -> None:
        path = post.journal(post.restart, post.rank)
        self._post, self._timeout = post, post.assignment["fs_timeout"]
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(path))
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        # Under srun or a container the log is a pipe. The descriptor is copied, since the call may redirect it.
        self._log = os.dup(1) if stat.S_ISREG(os.fstat(1).st_mode) else None
        self._unsynced: list[bytes] = []
        self._synced_bytes = self._written_bytes = 0
        self._syncing = threading.Lock()
        self._writing = threading.Lock()  # Another thread may write in the middle of a call.
        self._wants_sync = threading.Event()
        self._is_closed = False
        self.log_offset = logs.size(post.log) if post.restart else 0  # Where the log stood at the last record.
        if self._log is not None:
            os.lseek(self._log, 0, os.SEEK_END)
        _open.add(self)

    def note_start(self, **fields: Any) -> None:
        if self._post.assignment["needs_sbatch"] and not process.has_sbatch():
            fields["lacks_sbatch"] = True
        if not self._post.assignment["is_local"]:
            fields["cpus"] = int(os.environ.get("SLURM_CPUS_ON_NODE") or 1)
        self.note(journal.START, size=self._post.size, time=time.time(), node=node_name(), **fields)

    def value(self, index: int, seconds: float, parts: Sequence[bytes]) -> None:
        self.look_at_log()
        pieces = journal.frame_parts(journal.VALUE, index, seconds, self.log_offset, parts)
        if sum(map(len, parts)) <= _MOST_COPIED_BYTES:
            self.append(b"".join(pieces))
        else:
            self.append(*pieces)
            self.sync()  # The pieces are views of a large result, which must not be kept, and which may change.

    def note(self, kind: int, index: int = 0, seconds: float = 0, rest: bytes = b"", **fields: object) -> None:
        self.look_at_log()
        self.append(journal.frame(kind, index, seconds, self.log_offset, journal.note(fields) + rest))

    def note_during_call(self, kind: int, **fields: object) -> None:
        """This leaves the start of the call's output where it is."""
        self.append(journal.frame(kind, 0, 0, self.log_offset, journal.note(fields)))
        self.sync()

    def append(self, *pieces: bytes) -> None:
        with self._writing:
            for piece in () if self._is_closed else pieces:  # A call may have left a thread running.
                self._write(piece)

    def append_from(self, pieces: Iterable[bytes]) -> None:
        """Add one record as its pieces arrive. If they break off with EOFError, nothing of it stays."""
        start = self._written_bytes
        try:
            for piece in pieces:
                self.append(piece)
        except EOFError:
            self.sync()
            with self._syncing:
                os.ftruncate(self._file, start)
                self._synced_bytes = self._written_bytes = os.lseek(self._file, start, os.SEEK_SET)
            raise

    def look_at_log(self) -> None:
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

    def keep_syncing(self) -> None:
        """Workers that wait for calls serve somebody who waits for each result. Others can spare the disk."""
        pause = 0 if self._post.assignment["has_inbox"] else _BETWEEN_SYNCS

        def sync_until_closed() -> None:
            while not self._is_closed:
                self._wants_sync.wait(1)
                self._wants_sync.clear()
                self.sync()
                time.sleep(pause)

        threading.Thread(target=sync_until_closed, name="slurmfun-sync", daemon=True).start()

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


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:  # noqa: SIM105 - `suppress` would slow down a short call.
            stream.flush()  # type: ignore[union-attr]
        except Exception:
            pass  # A full disk, or what a call has done to them, must not cost the result.


def say(text: str) -> None:
    """Write to the log, whatever the call has done to `sys.stderr`."""
    say_bytes(text.encode(errors="backslashreplace"))


def say_bytes(data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(2, data) :]


def give_up(error: OSError) -> None:
    say(f"slurmfun: cannot write to the run directory: {error}\n")
    os._exit(EXIT_CANNOT_STORE)
