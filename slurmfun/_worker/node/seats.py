"""How runs that overlap in time share the nodes of one allocation.

Each has its own parent and slots on a node. A slot gets calls only while its parent has a lock on its *seat*, which
is its fraction of a range of bytes in a file on the node's own disk. So the node is never fuller than one run makes it.
"""

from __future__ import annotations

import fcntl
import os
from zlib import crc32

from slurmfun._worker.post import node_name

_NODE_BYTES = 720720 * 16  # Nearly any number of slots divides this.


class Seats:
    def __init__(self, count: int) -> None:
        folder = "/dev/shm" if os.path.isdir("/dev/shm") else "/tmp"
        self._file = os.open(f"{folder}/slurmfun-seats-{os.getuid()}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._first = crc32(f"{os.environ.get('SLURM_JOB_ID')} {node_name()}".encode()) * 2 * _NODE_BYTES
        self._count = count
        self._taken: set[int] = set()
        self._awaited: set[int] = set()

    def take(self, number: int) -> bool:
        """Whoever waits for a seat has a second lock, which the last holder then cannot get. So they take turns."""
        if self._lock(number, _NODE_BYTES, fcntl.LOCK_EX):
            self._awaited.add(number)
            if self._lock(number, 0, fcntl.LOCK_EX):
                self._taken.add(number)
                self._stop_waiting_for(number)
        return number in self._taken

    def keep_only(self, numbers: set[int]) -> None:
        for number in self._taken - numbers:
            self._lock(number, 0, fcntl.LOCK_UN)
        self._taken &= numbers

    def stop_waiting(self) -> None:
        for number in list(self._awaited):
            self._stop_waiting_for(number)

    def _stop_waiting_for(self, number: int) -> None:
        self._lock(number, _NODE_BYTES, fcntl.LOCK_UN)
        self._awaited.remove(number)

    def _lock(self, number: int, offset: int, operation: int) -> bool:
        start, stop = (each * _NODE_BYTES // self._count for each in (number, number + 1))
        flags = operation if operation == fcntl.LOCK_UN else operation | fcntl.LOCK_NB
        try:
            fcntl.lockf(self._file, flags, stop - start, self._first + offset + start)
        except (BlockingIOError, PermissionError):
            return False
        return True
