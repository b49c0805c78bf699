"""What `packages=` asks for, as it is when the calls are submitted. Resolving it is left to uv, in the background."""

import json
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slurmfun._errors import OptionError
from slurmfun._program.local_files import digest_of
from slurmfun._program.other_python import THIS_VERSION
from slurmfun._provision.packages import projects, requirement_files, settings
from slurmfun._provision.packages.requirement_files import Line, shown

AUTO = "auto"

_PYLOCK = re.compile(r"pylock(\.[^.]+)?\.toml")
_PROJECT = re.compile(r"pyproject\.toml|uv\.lock")
_FROM_CONDA = 'Activate that environment here and give packages="auto", or on the cluster and name it with python='
_FROM_POETRY = "Give the file that `poetry export --output requirements.txt` writes"
# What to give in place of the files of other tools.
_OTHER_FILES = {
    r".*\.ya?ml|pixi\.(toml|lock)|conda.*\.lock": _FROM_CONDA,
    r"pipfile(\.lock)?": "Give the file that `pipenv requirements --hash > requirements.txt` writes",
    r"poetry\.lock": _FROM_POETRY,
    r"pdm\.lock": "Give the file that `pdm export --format pylock --output pylock.toml` writes",
    r"setup\.(py|cfg)": 'Give its folder, as in packages=["-e ."]',
    r".*\.(toml|lock)": "Export it as a requirements.txt or a pylock.toml",
}


@dataclass
class Requirements:
    """The lines and the settings may hold credentials, so they are never stored."""

    lines: list[Line] = field(default_factory=list)  # pip's settings come first.
    file: Path | None = None  # A pyproject.toml, a uv.lock or a pylock.toml.
    text: str = ""  # That of the file.
    lock: Path | None = None  # The uv.lock of the project, if it has one.
    is_auto: bool = False
    is_complete: bool = False  # Whether the lines already name every package.
    local_projects: list[Path] = field(default_factory=list)
    remarks: dict[str, str] = field(default_factory=dict)  # For a package's name, why an index may not have it.
    directory: Path = field(default_factory=Path.cwd)  # uv finds its settings from here, and in the variables.
    variables: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    uv_tables: list[dict[str, Any]] = field(default_factory=list)

    def of_kind(self, *kinds: str) -> list[Line]:
        return [line for line in self.lines if line.kind in kinds]

    @property
    def is_pylock(self) -> bool:
        return bool(self.file and _PYLOCK.fullmatch(self.file.name.lower()))

    def variables_for_resolving(self) -> dict[str, str]:
        """uv takes a package from the first index that has it, and pip takes the best version in any.

        pip's way must not let a public package outrank one in an index of uv's settings. Nor may such an index outrank
        the one that a requirements file names.
        """
        found = settings.with_options(self.variables, self.lines)
        tables = settings.with_pip_tables(self.uv_tables)
        indexes = [index for table in tables for index in table.get("index", ())]
        if "UV_INDEX" in found or not all(index.get("default") or index.get("explicit") for index in indexes):
            first = [line.text for line in self.of_kind("index-url") if line.place != settings.PIPS_SETTINGS][-1:]
            found |= {"UV_INDEX": " ".join([*first, found.get("UV_INDEX", "")]).strip()} if first else {}
        elif self.of_kind("extra-index-url") and not any("index-strategy" in table for table in tables):
            found.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
        return found

    def variables_for_installing(self) -> dict[str, str]:
        """An installation is given its part of the settings in a file of our own."""
        unwanted = (*settings.NOT_FOR_INSTALLING, "UV_CONFIG_FILE", "UV_NO_CONFIG")
        return {name: value for name, value in self.variables_for_resolving().items() if name not in unwanted}

    def digest(self) -> str:
        """That of all which is known of it before the resolution. A new password does not change it."""
        options = [line[:2] for line in self.lines if line.kind not in ("requirement", "constraint")]
        wanted = sorted(line[:2] for line in self.of_kind("requirement", "constraint"))
        paths = list(map(str, self.local_projects))
        found = [options, wanted, paths, self.text, self.uv_tables, *settings.uv_variables(self.variables)]
        return digest_of([THIS_VERSION, re.sub(r"(https?://)[^/\s]*@", r"\1", json.dumps(found, default=str))])


def read(option: str | list[str], directory: Path | None = None) -> Requirements:
    """`directory` is where uv's settings are, if that is not where the file or the process is."""
    if isinstance(option, list) and len(option) == 1 and _is_whole_file(option[0]):
        option = option[0].strip()
    found = _read_list(option) if isinstance(option, list) else _read_file(Path(option).expanduser())
    found.is_auto = any(line.text.lower() == AUTO for line in found.of_kind("requirement"))
    found.lines = [line for line in found.lines if line.text.lower() != AUTO]
    paths = (line.address.removeprefix("file:").removeprefix("//") for line in found.of_kind("requirement"))
    waiting, found.local_projects = [*found.local_projects, *(Path(p).resolve() for p in paths if os.path.isdir(p))], []
    while waiting:
        if (folder := waiting.pop(0)) not in found.local_projects:
            found.local_projects.append(folder)
            waiting += projects.needed_by(folder)
    for path in found.variables.get("UV_CONSTRAINT", "").split():  # uv passes over these if it is given others.
        found.lines += requirement_files.read(path, "constraint")
    found.uv_tables = settings.uv_tables(directory or found.directory, found.variables)
    found.lines[:0] = settings.pip_lines_here(found.variables, found.uv_tables)
    return found


def as_shown(option: str | list[str]) -> list[str]:
    """The option as a list that may be stored."""
    if isinstance(option, list):
        return [shown(each.strip()) for each in option]
    return [option if option.lower().endswith((".toml", ".lock")) else f"-r {shlex.quote(option)}"]


def _is_whole_file(item: str) -> bool:
    """Whether an item names a file that is no list of requirements. An index must not be asked for that name."""
    return not item.startswith("-") and (bool(_advice_for(Path(item.strip()))) and os.path.isfile(item.strip()))


def _advice_for(path: Path) -> str | None:
    return next((text for pattern, text in _OTHER_FILES.items() if re.fullmatch(pattern, path.name.lower())), None)


def _read_list(items: list[str]) -> Requirements:
    if item := next(filter(_is_whole_file, items), None):
        raise OptionError(f"packages: {item} cannot be one of several items. Give it alone, as in packages={item!r}.")
    lines = [
        f"-r {shlex.quote(each.strip())}" if re.fullmatch(r"[^-].*\.(txt|in)\s*", each) else each for each in items
    ]
    return Requirements(list(requirement_files.read_list(lines)))


def _read_file(path: Path) -> Requirements:
    if not path.is_file():
        raise OptionError(
            f'packages: there is no file {path}. Give a list, as in packages=["numpy>=2", "scipy"]; the path of a '
            'requirements.txt, pyproject.toml, uv.lock or pylock.toml; or "auto".'
        )
    name, folder = path.name.lower(), path.parent.resolve()
    if not (_PYLOCK.fullmatch(name) or _PROJECT.fullmatch(name)):
        if advice := _advice_for(path):
            raise OptionError(f"packages: uv cannot install from {path}. {advice}.")
        return Requirements(list(requirement_files.read(str(folder / path.name))))
    found = Requirements(file=folder / path.name, text=requirement_files.text_of(str(path)), directory=folder)
    if found.is_pylock:
        packages = projects.read_toml(path).get("packages", ()) if "directory" in found.text else ()
        paths = [each["directory"].get("path", "") for each in packages if "directory" in each]
        found.local_projects = [(folder / each).resolve() for each in paths]
        return found
    project = projects.read_toml(folder / "pyproject.toml")
    if not project:
        raise OptionError(f"packages: {folder / 'pyproject.toml'} is missing or empty, and uv needs it.")
    if "project" not in project and project.get("tool", {}).get("poetry", {}).get("package-mode") is False:
        raise OptionError(f"packages: only Poetry can read the dependencies of {path}. {_FROM_POETRY}.")
    found.local_projects, found.lock = [folder], projects.root_of(folder) / "uv.lock"
    if not found.lock.exists():
        found.lock = None
        if other := next(filter(Path.exists, [folder / "poetry.lock", folder / "pdm.lock"]), None):
            anyhow = f'To take the newest versions that the project allows, give packages=["{folder}"]'
            raise OptionError(f"packages: uv cannot follow {other}. {_advice_for(other)}. {anyhow}.")
    return found
