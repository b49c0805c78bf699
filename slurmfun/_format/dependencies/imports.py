"""What a top-level name would be imported from, found from the files alone: nothing, some libraries, or a module."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence

from slurmfun._format.dependencies import path_states

# Among the folders that are searched, these stand for those of whichever run is meant.
DRIVERS_PATH, PACKAGES = "<path>", "<packages>"

_DESCRIPTION = re.compile(r"([^-]+)(?:-([^-]+).*)?\.(?:dist|egg)-info")
_LISTED_MODULE = re.compile(rb"^([A-Za-z_]\w*)(?:[/.]|\r?$)", re.MULTILINE)
# Scripts and the description itself differ from one installation to the next.
_LISTED_HASH = re.compile(rb"^\w+[/.](?!.*\.dist-info/).*,\w+=([\w-]+),", re.MULTILINE)


class Importable:
    """It looks at each folder only once."""

    def __init__(self, directory: str, meanings: Mapping[str, Sequence[str]]) -> None:
        """`meanings` has the folders that `DRIVERS_PATH` and `PACKAGES` stand for."""
        self._directory, self._meanings = directory, meanings
        self._folders: dict[str, _Folder] = {}

    def state_of(self, name: str, searched: Iterable[str]) -> str:
        """As in an import, a plain folder of that name counts only if no module follows."""
        states = []
        for path in (path for each in searched for path in self._meanings.get(each, [each])):
            if path not in self._folders:
                self._folders[path] = _Folder(os.path.join(self._directory, path))
            folder = self._folders[path]
            if file := folder.file_of(name):
                return folder.libraries_with(name) or f"{file} {path_states.of_path(file).rpartition(' ')[2]}"
            if name in folder.names:
                states.append(folder.libraries_with(name))
        return ",".join(filter(None, states))


def describe_change(name: str, before: str, now: str) -> str:
    old, new = (dict(re.findall(r"([^,=]+)==([^,#]*)#", each)) for each in (before, now))
    for library in old:
        if new.get(library, old[library]) != old[library]:
            return f"{library} was {old[library]} and is {new[library]}"
    if not before:
        return f"{next(iter(new), name)} has been installed"
    return f"{next(iter(old), name)} {'has changed' if now else 'is no longer installed'}"


class _Folder:
    def __init__(self, path: str) -> None:
        self._path = path
        self.names = _names_in(path)
        self._files = {name.partition(".")[0]: name for name in sorted(self.names) if name.endswith((".py", ".so"))}
        self._descriptions = sorted(name for name in self.names if _DESCRIPTION.fullmatch(name))
        self._modules: dict[str, set[bytes]] = {}  # For each description, the top-level names that it lists.

    def file_of(self, name: str) -> str | None:
        if name in self.names and os.path.isfile(package := f"{self._path}/{name}/__init__.py"):
            return package
        return f"{self._path}/{self._files[name]}" if name in self._files else None

    def libraries_with(self, name: str) -> str:
        """Most libraries have the name of their module, which spares reading what all the others list."""
        namesakes = [each for each in self._descriptions if each.lower().startswith(f"{name.lower()}-")]
        for candidates in namesakes, self._descriptions:
            if found := [each for each in candidates if os.fsencode(name) in self._modules_of(each)]:
                return ",".join(map(self._version_of, found))
        return ""

    def _modules_of(self, description: str) -> set[bytes]:
        if description not in self._modules:
            listed = self._read(description, "top_level.txt") or self._read(description, "RECORD")
            self._modules[description] = set(_LISTED_MODULE.findall(listed))
        return self._modules[description]

    def _version_of(self, description: str) -> str:
        """A library from git, or one that was built again, may have other files under the same version."""
        match = _DESCRIPTION.fullmatch(description)
        assert match
        hashes = sorted(_LISTED_HASH.findall(self._read(description, "RECORD")))
        checksum = zlib.crc32(b"".join(hashes) or self._read(description, "PKG-INFO"))
        return f"{match[1].replace('_', '-')}=={match[2] or ''}#{checksum:08x}"

    def _read(self, description: str, name: str) -> bytes:
        with contextlib.suppress(OSError), open(f"{self._path}/{description}/{name}", "rb") as file:
            return file.read()
        return b""


def _names_in(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except (OSError, ValueError):
        return set()
