"""The distributions that the driver has: which of them `packages="auto"` means, and which travel as code."""

import contextlib
import functools
import json
import os
import re
import sys
import tomllib
from collections.abc import Collection, Iterable, Iterator
from importlib.metadata import Distribution
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from packaging.utils import canonicalize_name

from slurmfun._program import ownership
from slurmfun._program.module_files import imported_in
from slurmfun._program.requirements import Requirements
from slurmfun._program.script import is_users_script, script, users_names

_CARRIED = {"slurmfun", "cloudpickle"}  # Every job has these from slurmfun's own archive.
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*")


class Installed:
    """This reads as little as it can, since it delays `map`."""

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution
        listed = distribution.read_text("RECORD") or distribution.read_text("top_level.txt") or ""
        self.modules = set(re.findall(r"^([A-Za-z_]\w*)(?:/.*\.(?:py|so),|\.(?:py|.*so),|$)", listed, re.MULTILINE))
        self.is_from_conda = (distribution.read_text("INSTALLER") or "").strip() == "conda"
        # For conda, this names a folder on the machine that built the package.
        self.source: dict[str, Any] = (
            {} if self.is_from_conda else json.loads(distribution.read_text("direct_url.json") or "{}")
        )

    @functools.cached_property
    def name(self) -> str:
        # To parse all of the metadata, with its long description, would take far longer.
        text = self.distribution.read_text("METADATA") or self.distribution.read_text("PKG-INFO") or ""
        return canonicalize_name(found[1]) if (found := re.search(r"^Name: *(\S+)", text, re.MULTILINE)) else ""

    @property
    def is_local_project(self) -> bool:
        return "dir_info" in self.source

    @functools.cached_property
    def needs(self) -> set[str]:
        required = (each for each in self.distribution.requires or () if not re.search(r"\bextra\s*==", each))
        return set(filter(None, map(_name_in, required)))

    @functools.cached_property
    def requirement(self) -> str:
        source = self.source
        below = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        if vcs := source.get("vcs_info"):
            return f"{self.name} @ {vcs['vcs']}+{source['url']}@{vcs['commit_id']}{below}"
        if source and not source["url"].startswith("file:"):  # A wheel that was downloaded by hand may be long gone.
            return f"{self.name} @ {source['url']}{below}"
        return f"{self.name}=={self.distribution.version}"

    def remark(self) -> str | None:
        if self.is_from_conda:
            return f"{self.requirement} was installed here by conda, and an index may not have it"
        if "+" in self.requirement.partition("==")[2]:
            return f"{self.requirement} is a special build, which only its maker's own index has"
        return None


def _installed() -> list[Installed]:
    return _installed_in(tuple((root, os.stat(root).st_mtime_ns) for root in sys.path if os.path.isdir(root)))


@functools.lru_cache(maxsize=1)
def _installed_in(roots: tuple[tuple[str, int], ...]) -> list[Installed]:
    return list(map(Installed, Distribution.discover(path=[root for root, _ in roots])))


def _name_in(requirement: str) -> str | None:
    return canonicalize_name(match[0]) if (match := _NAME.match(requirement)) else None


def code_to_ship(requirements: Requirements, imported: Collection[str]) -> list[str]:
    """The modules of local projects, for `ship=`. Those of an editable install count as the user's own anyway."""
    copied = (each for each in _installed() if each.is_local_project and each.name not in _CARRIED)
    in_use = {name for each in copied for name in each.modules if name in sys.modules or name in imported}
    return [*sorted(in_use), *(path for folder in requirements.local_projects for path in _package_of(Path(folder)))]


def _package_of(project: Path) -> Iterator[str]:
    """Where build tools look by default: for the project's own name, beside pyproject.toml or in src."""
    names = [project.name]
    with contextlib.suppress(OSError, ValueError, KeyError):
        names.append(tomllib.loads((project / "pyproject.toml").read_text("utf-8-sig"))["project"]["name"])
    for name in {canonicalize_name(name).replace("-", "_") for name in names} - _CARRIED:
        places = (project / folder / f"{name}{suffix}" for folder in ("", "src") for suffix in ("", ".py"))
        yield from (str(place) for place in places if place.exists())


def add_imported(requirements: Requirements, imported: Iterable[str], sources: Iterable[bytes]) -> None:
    """Pin what the user's code imports, and what that needs. A package that the user has named is left to them."""
    modules = {*imported, *_imported_by_script(), *(name for source in sources for name in imported_in(source))}
    named = {*map(_name_in, requirements.lines), *_CARRIED}
    wanted = [each for each in _installed() if each.modules & modules and not each.is_local_project]
    by_name = _by_name()
    wanted = [each for each in wanted if each.name not in named and by_name.get(each.name, each) is each]
    requirements.lines += [each.requirement for each in wanted]
    # These only constrain, since the cluster's platform may need fewer of them than this one, or more.
    needed = wanted.copy()
    for each in needed:
        needed += [by_name[name] for name in each.needs & by_name.keys() - named if by_name[name] not in needed]
    requirements.constraints += [each.requirement for each in needed[len(wanted) :] if not each.is_local_project]
    requirements.remarks = {each.name: remark for each in needed if (remark := each.remark())}


def _by_name() -> dict[str, Installed]:
    """As with an import, the first on the path wins."""
    return {each.name: each for each in reversed(_installed()) if each.modules}


def _imported_by_script() -> Iterator[str]:
    """A notebook has no file, so its names are looked at too. So are those of modules that `ship=False` leaves."""
    if is_users_script() and os.path.isfile(path := script().get("__file__", "")):
        yield from imported_in(Path(path).read_bytes())
    for names in (users_names(), *map(vars, ownership.users_modules())):
        for value in list(names.values()):
            if issubclass(type(value), ModuleType):
                yield value.__name__.partition(".")[0]
            elif issubclass(type(value), type | FunctionType):
                yield str(value.__module__).partition(".")[0]
