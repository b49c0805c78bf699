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

from slurmfun._modules import ownership
from slurmfun._modules.module_files import imported_in, top_level
from slurmfun._modules.modules import ROOT_MARK, is_named
from slurmfun._modules.ownership import is_users_script, script
from slurmfun._program.script import users_names
from slurmfun._provision.packages.requirement_files import GUESSED, IMPORTED, Line, without_credentials
from slurmfun._provision.packages.requirements import Requirements

_CARRIED = {"slurmfun", "cloudpickle"}  # Every job has these from slurmfun's own package.
# packaging's `Requirement` would refuse a line with --hash, and the loose versions that old packages have.
_NAME_AND_EXTRAS = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[(.*?)\])?")
_EXTRA = re.compile(r"\bextra\s*==\s*['\"]([^'\"]+)")
_FOR_DEVELOPERS = re.compile(r"test|dev|doc|lint|check|cov|bench|example|maint|build|typ(e|ing)|^(all|ci)$")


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

    def needs(self, extra: str) -> Iterator[tuple[str, str]]:
        """What this extra adds, or with "" the distribution itself. Each name comes with "" and with its extras."""
        for requirement in self._requires:
            conditions: set[str] = set(map(canonicalize_name, _EXTRA.findall(requirement)))
            if extra in (conditions or {""}) and (match := _NAME_AND_EXTRAS.match(requirement)):
                for each in ("", *re.findall(r"[\w.-]+", match[2] or "")):
                    yield canonicalize_name(match[1]), canonicalize_name(each)

    def optional_needs(self) -> set[str]:
        """What its extras add, apart from those that are for its own developers."""
        extras = {canonicalize_name(extra) for each in self._requires for extra in _EXTRA.findall(each)}
        return {name for extra in extras if not _FOR_DEVELOPERS.search(extra) for name, _ in self.needs(extra)}

    @functools.cached_property
    def _requires(self) -> list[str]:
        return self.distribution.requires or []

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
    """setuptools also leaves a description beside a project's own code, which must not pass for an installation."""
    found = ((root, each) for root, _ in roots for each in Distribution.discover(path=[root]))
    return [Installed(each) for root, each in found if ownership.is_installed(root) or each.read_text("RECORD")]


def code_to_ship(requirements: Requirements, imported: Collection[str]) -> list[str]:
    """The modules of local projects, for `ship=`. Those of an editable install count as the user's own anyway."""
    copied = (each for each in _installed() if each.is_local_project and each.name not in _CARRIED)
    in_use = {name for each in copied for name in each.modules if name in sys.modules or name in imported}
    return [*sorted(in_use), *(path for folder in requirements.local_projects for path in _package_of(folder))]


def _package_of(project: Path) -> Iterator[str]:
    """Where build tools look by default: for the project's own name, beside pyproject.toml or in src."""
    names = [project.name]
    with contextlib.suppress(OSError, ValueError, KeyError):
        names.append(tomllib.loads((project / "pyproject.toml").read_text("utf-8-sig"))["project"]["name"])
    for name in {canonicalize_name(name).replace("-", "_") for name in names} - _CARRIED:
        places = (f"{project / folder}{ROOT_MARK}{name}{end}" for folder in ("", "src") for end in ("", ".py"))
        yield from filter(os.path.exists, places)


def named_in(data: bytes) -> set[str]:
    """The installed modules that some data names, as "sklearn.svm.SVC" does. "ruamel.yaml" is no file of settings."""
    names = [(name, each.name.replace("-", ".")) for each in _installed() for name in each.modules]
    return {name for name, whole in names if is_named(name, data) or (name in whole and is_named(whole, data))}


def add_needed(requirements: Requirements, imported: Iterable[str], data: bytes) -> None:
    """Pin what the user's code imports or its data names, and what that needs, unless the user has named it."""
    modules, in_data = top_level([*imported, *_imported_by_script()]), named_in(data)
    named = {*(line.name for line in requirements.of_kind("requirement")), *_CARRIED}
    by_name = {name: each for name, each in _by_name().items() if name not in named}
    usable = {name: each for name, each in by_name.items() if not each.is_local_project}
    places = {name: GUESSED for name, each in usable.items() if each.modules & in_data}
    places |= {name: IMPORTED for name, each in usable.items() if each.modules & modules}
    waiting, reached = [(name, "") for name in places], set()
    while waiting:
        name, extra = pair = waiting.pop()
        if pair in reached or name not in by_name:
            continue
        reached.add(pair)
        waiting += by_name[name].needs(extra)
        # A library may work otherwise when an optional one is loaded, as pandas does with pyarrow.
        for optional in by_name[name].optional_needs() & usable.keys():
            if not usable[optional].modules.isdisjoint(sys.modules):
                places.setdefault(optional, GUESSED)
                waiting.append((optional, ""))
    needed = [usable[name] for name in sorted({name for name, _ in reached} & usable.keys())]
    for each in needed:  # Some only constrain, since the cluster's platform may need fewer than this one, or more.
        kind = "requirement" if each.name in places else "constraint"
        requirements.lines.append(Line(kind, each.requirement, places.get(each.name, IMPORTED)))
    requirements.remarks = {each.name: remark for each in needed if (remark := each.remark())}


def requirement_for(module: str) -> str | None:
    """That of the library which has this top-level module here."""
    found = (each for each in _by_name().values() if module in each.modules and not each.is_local_project)
    return next((without_credentials(each.requirement) for each in found), None)


def _by_name() -> dict[str, Installed]:
    """As with an import, the first on the path wins."""
    return {each.name: each for each in reversed(_installed()) if each.modules}


def _imported_by_script() -> Iterator[str]:
    """A notebook has no file, so its names are looked at too. So are those of modules that `ship=False` leaves."""
    if is_users_script() and os.path.isfile(path := script().get("__file__", "")):
        yield from imported_in(Path(path).read_bytes())
    for names in (users_names(), *map(vars, ownership.users_modules().values())):
        for value in list(names.values()):
            if issubclass(type(value), ModuleType):
                yield value.__name__.partition(".")[0]
            elif issubclass(type(value), type | FunctionType):
                yield str(value.__module__).partition(".")[0]
