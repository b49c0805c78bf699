"""Which paths count as a call's dependencies, and under which names."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable

from slurmfun._format.dependencies import imports
from slurmfun._format.layout import COPY_FILES, Layout, RecordingPlan
from slurmfun._modules import ownership

_SYSTEM = ["/proc", "/sys", "/dev", "/etc", "/bin", "/sbin", "/lib", "/lib64"]
_SYSTEM += [f"/usr/{each}" for each in ("bin", "sbin", "lib", "lib64", "libexec", "share", "include")]
# Libraries look here for what the machine has, and a node may differ from the login node in that.
_MACHINE = ("/usr/", "/opt/", "/var/", "/run/", "/.")
_STANDARD_ZIP = re.compile(r"/python\d+\.zip$")
_IN_A_COPY = re.compile(rf"\.uploads/copies/[^/]+{COPY_FILES}(?:/([^/]+).*)?", re.DOTALL)
_SLURMFUNS = (
    r"(\.(packages|environments|uploads|cache-index|follow-ups|mirrors|draft-[^/]*)|[^/]*-\d{8}-\d{6}-[0-9a-f]+)"
)


class Places:
    def __init__(self, root: str, plan: RecordingPlan, start: str) -> None:
        layout = Layout(root)
        self.start = start  # The directory in which each call starts.
        self.is_in_its_directory = _is_same(self.start, plan["directory"])  # Otherwise `setup=` has moved it.
        self._plan = plan
        self._workdirs = sorted({layout.workdir, os.path.realpath(layout.workdir)})
        self._in_a_run = re.compile(f"(?:{'|'.join(map(re.escape, self._workdirs))})/{_SLURMFUNS}(/.*)?", re.DOTALL)
        self._device = os.stat(root).st_dev
        libraries = [each for each in sys.path if ownership.is_installed(each) or _STANDARD_ZIP.search(each)]
        self._left_out = _as_prefixes([*_SYSTEM, *libraries, *map(os.path.realpath, libraries)])
        temporary = ["/tmp", "/var/tmp", "/dev/shm", os.environ.get("TMPDIR"), os.environ.get("SLURM_TMPDIR")]
        self._temporary = {os.path.normpath(each) for each in temporary if each}
        self._on_the_node = _as_prefixes(filter(self._is_on_the_node, self._temporary))
        home = os.path.expanduser("~")
        self._caches = _as_prefixes([os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache"])
        self._near = _as_prefixes([self.start, home])

    def _is_on_the_node(self, path: str) -> bool:
        """Whether this is on a disk that only the node has."""
        try:
            return not self._plan["is_local"] and os.stat(path).st_dev not in (self._device, os.stat(self.start).st_dev)
        except OSError:
            return False

    def full(self, name: str) -> str:
        """After a link, `..` leads somewhere else than it seems to."""
        path = os.path.join(self.start, name)
        folder, dots, rest = path.rpartition("/../")
        return os.path.normpath(f"{os.path.realpath(folder + dots)}/{rest}" if dots else path)

    def counts(self, path: str) -> bool:
        """False for the files of the system, of the interpreter and of slurmfun, and for the node's temporary ones."""
        if self.is_left_out(path) or path.startswith(self._on_the_node) or "/__pycache__/" in f"{path}/":
            return False
        if in_run := self.in_run(path):
            return bool(re.match(r"/calls/|/editions/\d+/code/(?!.*\.pyc?$)", in_run[1]))
        return True

    def is_left_out(self, path: str) -> bool:
        """Whether the path is the system's or the interpreter's."""
        return f"{path}/".startswith(self._left_out) and not path.startswith("/dev/shm/")

    def in_run(self, path: str) -> tuple[str, str] | None:
        """The id of the run that has this path, and the rest of the path."""
        match = self._in_a_run.fullmatch(path)
        return (match[1], match[3] or "") if match else None

    def shows_other_upload(self, path: str, own: set[str], *, is_listed: bool) -> bool:
        """Whether the path leads to an uploaded file that has none of these names, or is a folder that lists one."""
        if not (found := _IN_A_COPY.fullmatch("".join(self.in_run(path) or ()))) or not os.path.lexists(path):
            return False
        return found[1] not in own if found[1] else is_listed and not own.issuperset(os.listdir(path))

    def is_in(self, path: str, folder: str) -> bool:
        """Whether the path is this folder of a run or lies in it, however the work directory is spelt."""
        found, wanted = self.in_run(path), self.in_run(folder)
        return found is not None and wanted is not None and f"{''.join(found)}/".startswith(f"{''.join(wanted)}/")

    def is_the_machines(self, path: str) -> bool:
        return path.startswith(_MACHINE) and not self.is_near(path)

    def is_near(self, path: str) -> bool:
        """Whether it is in the job's directory or in the user's home."""
        return path.startswith(self._near)

    def may_hold_data(self, folder: str) -> bool:
        """False for those that libraries go to by themselves, such as the folders of their settings."""
        is_general = folder in self._temporary or f"{folder}/" in self._near
        return not (is_general or "/." in folder.removeprefix(self.start) or self.is_the_machines(folder)) or bool(
            self.in_run(folder)
        )

    def is_new_temporary(self, path: str) -> bool:
        return os.path.dirname(path) in self._temporary and not os.path.lexists(path)

    def is_in_a_cache(self, path: str) -> bool:
        return path.startswith(self._caches) and not self.start.startswith(self._caches)

    def holds_the_program(self, folder: str) -> bool:
        """Such a folder is named so that paths can be made from it, and never as one input."""
        inside = (self.start, *self._workdirs, *self._plan["path"])
        return any(f"{each}/".startswith(f"{folder.rstrip('/')}/") for each in inside)

    def search_path(self) -> list[str]:
        """`sys.path` as a later run can make sense of it."""
        return list(dict.fromkeys(filter(None, map(self._as_searched, sys.path))))

    def _as_searched(self, entry: object) -> str | None:
        if not isinstance(entry, str):
            return None
        if entry in self._plan["path"]:
            return imports.DRIVERS_PATH
        if self._plan["packages"] and entry.startswith(sys.prefix):
            return imports.PACKAGES
        path = self.full(entry)
        is_in_image = self._plan["container"] and self._is_on_the_node(path)
        return None if self.in_run(path) or is_in_image or path.startswith(self._on_the_node) else entry or "."


def _as_prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{folder.rstrip('/')}/" for folder in folders)


def _is_same(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)
