"""Failing a call that would see the data files of the user's packages otherwise than as they were submitted.

On a shared disk a module keeps its `__file__`, so that it finds large files, and so that what a call writes beside it
lands there. It therefore reads the originals. Python's audit events say when it does.
"""

import contextlib
import os
import sys
import time
from typing import Any

from slurmfun._errors import SlurmfunError

_CLOCK_TICK_SECONDS = 0.01  # The times of files come from a coarser clock.


def refuse_changed(stored: str, origins: dict[str, str], written: str) -> None:
    """A file must be as its copy in `stored` is, unless one of the run's calls has changed it, as `written` notes."""
    names = {os.path.basename(origin) for origin in origins.values()}
    by_real_path: dict[str, str] = {}
    checked: set[object] = set()
    programs_started: list[float] = []  # What another program writes raises no event.

    def relative_of(file: Any) -> str | None:
        if isinstance(file, int) or os.path.basename(path := os.fsdecode(file)) not in names:
            return None
        if not by_real_path:
            by_real_path.update({os.path.realpath(origin): relative for relative, origin in origins.items()})
        return by_real_path.get(os.path.realpath(path))

    def note_write(relative: str) -> None:
        os.makedirs(f"{written}/files/{relative}", exist_ok=True)

    def check(relative: str) -> None:
        with contextlib.suppress(OSError):
            status = os.stat(origins[relative])
            if (version := (relative, status.st_ctime_ns, status.st_size)) in checked:
                return None
            checked.add(version)  # Reading it here is an event too.
            if _read(origins[relative]) == _read(f"{stored}/{relative}"):
                return None
            checked.remove(version)
            if programs_started and status.st_ctime >= programs_started[0] - _CLOCK_TICK_SECONDS:
                return note_write(relative)
        raise SlurmfunError(
            f"{origins[relative]} has changed since the run was submitted. To run the call with the file as it is now, "
            "resubmit it. Files that compiled code writes belong outside the package."
        )

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("subprocess.Popen", "os.system", "os.posix_spawn") and not programs_started:
            programs_started.append(time.time())
        if event not in ("open", "os.rename", "os.remove", "os.truncate"):
            return
        for relative in filter(None, map(relative_of, arguments[: 2 if event == "os.rename" else 1])):
            if event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
                note_write(relative)
            elif not os.path.exists(f"{written}/files/{relative}"):
                check(relative)

    sys.addaudithook(audit)


def refuse_listing(stored: str, skipped: list[str]) -> None:
    """Without a shared disk, a folder that lacks files for which there was no room must not pass for the whole."""
    lacking = {os.path.normpath(f"{stored}/{os.path.dirname(relative)}"): relative for relative in skipped}

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("os.listdir", "os.scandir") or not isinstance(arguments[0], str | os.PathLike):
            return
        is_import = "importlib" in sys._getframe(1).f_code.co_filename
        if (relative := lacking.get(os.path.abspath(arguments[0]))) and not is_import:
            raise SlurmfunError(f"{relative} has not travelled with your modules. To send it, name it in ship=.")

    sys.addaudithook(audit)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
