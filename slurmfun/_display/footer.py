"""Lines that stay below whatever else is written to a terminal.

The cursor is never hidden, and rests where the program's own output left it. So a prompt, a half-written
line and a child's output all survive, and however the process ends, the terminal needs no restoring.
"""

import atexit
import contextlib
import os
import sys
import threading
from typing import Any, TextIO

_ERASE_RIGHT, _ERASE_BELOW = "\x1b[K", "\x1b[J"
_DOWN, _SAVE_CURSOR, _RESTORE_CURSOR = "\x1bD", "\x1b7", "\x1b8"


class Footer:
    def __init__(self, terminal: TextIO) -> None:
        self._terminal, self._write = terminal, terminal.write
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._shown: list[str] = []
        self._closed = False
        self._hooked: list[tuple[Any, Any]] = []
        for stream in {sys.stdout, sys.stderr}:
            with contextlib.suppress(AttributeError, ValueError):  # It may be closed, or not a real file.
                if stream.isatty():
                    self._make_way_for(stream)
        atexit.register(self.close)

    def show(self, lines: list[str]) -> None:
        """The lines must fit the terminal's width and height."""
        with self._lock:
            if lines != self._shown and not self._closed and self._in_foreground():
                self._draw(lines)

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._process:
            with self._lock:
                self._closed = True
                while self._hooked:
                    stream, earlier = self._hooked.pop()
                    del stream.write
                    if earlier:
                        stream.write = earlier
                with contextlib.suppress(OSError, ValueError):
                    self._erase()

    def _make_way_for(self, stream: Any) -> None:
        """Hook the stream itself: replacing `sys.stderr` would miss the log handlers that already hold it."""
        write, earlier = stream.write, vars(stream).get("write")

        def write_above(text: str) -> Any:
            if os.getpid() != self._process:  # A forked child's copy of the lock may be held for good.
                return write(text)
            with self._lock:
                self._erase()
                return write(text)

        stream.write = write_above
        self._hooked.append((stream, earlier))

    def _erase(self) -> None:
        if self._shown:
            self._draw([])

    def _draw(self, lines: list[str]) -> None:
        self._shown, height = lines, max(1, len(lines))
        # Going down and up first does any scrolling before the cursor's place is saved.
        room = f"{_DOWN * height}\x1b[{height}A"
        # Erasing below starts on the next line: from the top corner, tmux would keep each frame in its history.
        text = f"\r\n{_ERASE_BELOW}" + "\r\n".join(lines)
        self._write(f"{_ERASE_RIGHT}{room}{_SAVE_CURSOR}{text}{_RESTORE_CURSOR}")
        self._terminal.flush()

    def _in_foreground(self) -> bool:
        """After `&` or `bg`, the screen is the shell's."""
        try:
            return os.tcgetpgrp(self._terminal.fileno()) == os.getpgrp()
        except OSError:
            return True
