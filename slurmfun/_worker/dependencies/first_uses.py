"""Whether a file that compiled code or a program was given is first read or first written.

An output that is written over, and an input that is edited during the call, look the same afterwards. Linux's inotify
tells them apart, since it reports what any process on this node does with a file. Without it, both count as changed.
"""

from __future__ import annotations

import contextlib
import os
import struct
import sys
from collections.abc import Iterator

from slurmfun._worker.dependencies.sightings import FIRST_READ, FIRST_WRITTEN

_ACCESS, _MODIFY, _CLOSE_NOWRITE, _MOVED_TO, _CREATE, _DELETE_SELF = 0x1, 0x2, 0x10, 0x80, 0x100, 0x400
_ONLY_ONCE = 0x80000000
_EVENT = struct.Struct("iIII")  # The watch, what has happened, a cookie, and the size of the name that follows.
_MOST_WATCHED = 200


class FirstUses:
    def __init__(self) -> None:
        self._descriptor = -1
        self._paths: dict[int, str] = {}  # By their watches.
        self._seen: set[str] = set()

    def watch(self, path: str) -> None:
        """Of a folder, it is also noted which files are made in it."""
        if sys.platform != "linux" or path in self._seen or len(self._seen) >= _MOST_WATCHED:
            return
        import ctypes

        self._seen.add(path)
        library = ctypes.CDLL(None)
        if self._descriptor < 0:
            self._descriptor = library.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        is_folder = os.path.isdir(path)
        mask = _CREATE | _MOVED_TO if is_folder else _ACCESS | _CLOSE_NOWRITE | _MODIFY | _DELETE_SELF | _ONLY_ONCE
        if (watch := library.inotify_add_watch(self._descriptor, os.fsencode(path), ctypes.c_uint32(mask))) >= 0:
            self._paths[watch] = path
        for name in os.listdir(path)[:_MOST_WATCHED] if is_folder else ():
            self.watch(f"{path}/{name}")

    def take(self) -> dict[str, str]:
        """How each path was first used. The watches end, but the descriptor is slow to close, and is kept."""
        found: dict[str, str] = {}
        for watch, what, name in self._events():
            if watch in self._paths and what & (_ACCESS | _CLOSE_NOWRITE):
                found.setdefault(self._paths[watch], FIRST_READ)
            elif watch in self._paths and what & (_MODIFY | _DELETE_SELF | _CREATE | _MOVED_TO):
                found.setdefault(f"{self._paths[watch]}/{name}".removesuffix("/"), FIRST_WRITTEN)
        if self._paths:
            library = sys.modules["ctypes"].CDLL(None)
            for watch in self._paths:
                library.inotify_rm_watch(self._descriptor, watch)
        self._paths, self._seen = {}, set()
        return found

    def _events(self) -> Iterator[tuple[int, int, str]]:
        with contextlib.suppress(OSError):  # There are no more.
            while self._paths and (data := os.read(self._descriptor, 1 << 16)):
                offset = 0
                while offset < len(data):
                    watch, what, _, size = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + size
                    yield watch, what, os.fsdecode(data[offset - size : offset].rstrip(b"\0"))
