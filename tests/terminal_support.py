"""A real terminal, and the frames that the progress display draws on it."""

import os
import pty
import re
import select
import subprocess
import sys
import termios
import textwrap

from support import ROOT, eventually

FRAME = re.compile(r"\x1b\[K(?:\x1bD)+\x1b\[\d+A\x1b7\r+\n\x1b\[J([^\x1b]*)\x1b8")
COLOUR = re.compile(r"\x1b\[[\d;]*m")


def program(code, place, stage):
    head = f"import asyncio, logging, sys, slurmfun, work\ncluster = {place.code}\n"
    return f"{head}stage = work.Stage({str(stage.path)!r})\n{textwrap.dedent(code)}"


class Terminal:
    """A Python program on a pseudo-terminal."""

    def __init__(self, code, stdout):
        self._screen, end = pty.openpty()
        termios.tcsetwinsize(end, (24, 120))
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "TERM": "xterm", "PYTHONUTF8": "1"}
        environment.pop("COLUMNS", None)
        streams = {"stdin": end, "stdout": stdout or end, "stderr": end}
        self.process = subprocess.Popen([sys.executable, "-c", code], env=environment, **streams)
        os.close(end)
        self._received = b""

    def text(self):
        """All that has been written, less its colours."""
        try:
            while select.select([self._screen], [], [], 0)[0] and (chunk := os.read(self._screen, 1 << 16)):
                self._received += chunk
        except OSError:
            pass  # The program has ended.
        return COLOUR.sub("", self._received.decode(errors="replace"))

    def frame_with(self, *words):
        def find():
            return next((frame for frame in FRAME.findall(self.text()) if all(w in frame for w in words)), None)

        return eventually(find)

    def what_stays(self):
        """The lines left at the end. Each frame must have been erased before anything else was written."""
        eventually(lambda: self.text() and self.process.poll() is not None)
        written = self.text()
        assert all(FRAME.match(written, frame.end()) for frame in FRAME.finditer(written) if frame[1])
        text = FRAME.sub("", written)
        assert "\x1b" not in text
        return text.splitlines()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)
