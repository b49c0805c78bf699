"""What slurmfun needs to know of a local project. Its code travels with the run, and uv installs only what it needs."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from slurmfun._errors import OptionError
from slurmfun._provision.packages.requirement_files import text_of


def read_toml(path: Path) -> dict[str, Any]:
    """It is empty if there is no such file."""
    try:
        return tomllib.loads(text_of(str(path))) if os.access(path, os.R_OK) else {}
    except ValueError as error:
        raise OptionError(f"packages: {path} is not valid TOML: {error}") from None


def uv_table(project: dict[str, Any]) -> dict[str, Any]:
    table: dict[str, Any] = project.get("tool", {}).get("uv", {})
    return table


def is_dynamic(folder: Path) -> bool:
    """Whether only the project's build backend knows its dependencies. That may read any file."""
    table = read_toml(folder / "pyproject.toml").get("project")
    return table is None or any("dependencies" in name for name in table.get("dynamic", ()))


def lock_of(folder: Path) -> Path | None:
    """The uv.lock that `uv sync` would use here. That of a workspace lies in a folder above its members."""
    locks = (each / "uv.lock" for each in (folder, *folder.parents) if os.access(each / "uv.lock", os.R_OK))
    return next((lock for lock in locks if lock.parent == folder or folder in in_lock(lock)), None)


def in_lock(lock: Path) -> list[Path]:
    """The local projects of a uv.lock. To parse all of a large one would delay `map`."""
    paths = re.findall(r'^source = \{ (?:editable|directory|virtual) = "(.*)" \}', text_of(str(lock)), re.MULTILINE)
    return [(lock.parent / path).resolve() for path in paths]


def needed_by(folder: Path) -> Iterator[Path]:
    """The local projects that a project's settings name."""
    table = uv_table(read_toml(folder / "pyproject.toml"))
    listed = (each if isinstance(each, list) else [each] for each in table.get("sources", {}).values())
    paths = [folder / source["path"] for sources in listed for source in sources if "path" in source]
    paths += [path for pattern in table.get("workspace", {}).get("members", ()) for path in folder.glob(pattern)]
    return (path.resolve() for path in sorted(paths) if path.is_dir())


def default_groups(project: dict[str, Any], variables: Mapping[str, str]) -> list[str]:
    """The dependency groups that `uv sync` installs."""
    wanted = uv_table(project).get("default-groups", ["dev"])
    names = (
        [] if variables.get("UV_NO_DEFAULT_GROUPS") else dict.fromkeys(["dev", *project.get("dependency-groups", ())])
    )
    unwanted = [*variables.get("UV_NO_GROUP", "").split(), *["dev"] * bool(variables.get("UV_NO_DEV"))]
    return [name for name in names if (wanted == "all" or name in wanted) and name not in unwanted]
