"""What slurmfun needs to know of a local project. Its code travels with the run, and uv installs only what it needs."""

import contextlib
import glob
import os
import tomllib
from collections.abc import Mapping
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
    project = read_toml(folder / "pyproject.toml")
    if "project" in project:
        return any("dependencies" in name for name in project["project"].get("dynamic", ()))
    has_backend = "build-system" in project or "poetry" in project.get("tool", ())
    return has_backend or any((folder / name).exists() for name in ("setup.py", "setup.cfg"))


def members_of(folder: Path) -> list[Path]:
    """Those of the workspace whose root this is."""
    workspace = uv_table(read_toml(folder / "pyproject.toml")).get("workspace", {})
    listed, excluded = (
        {(folder / path).resolve() for each in workspace.get(key, ()) for path in glob.glob(each, root_dir=folder)}
        for key in ("members", "exclude")
    )
    return sorted(path for path in listed - excluded - {folder} if (path / "pyproject.toml").exists())


def root_of(folder: Path) -> Path:
    """The root of the workspace that a project is a member of, or else the project. The lock is there."""
    for parent in folder.parents:
        with contextlib.suppress(OptionError):  # uv passes over a file that is not valid.
            if folder in members_of(parent):
                return parent
    return folder


def needed_by(folder: Path) -> list[Path]:
    """The local projects that a project's settings name, and the other members of its workspace."""
    root, paths = root_of(folder), []
    for each in dict.fromkeys([folder, root]):
        for sources in uv_table(read_toml(each / "pyproject.toml")).get("sources", {}).values():
            listed = sources if isinstance(sources, list) else [sources]
            paths += [(each / source["path"]).resolve() for source in listed if "path" in source]
    return [*filter(os.path.isdir, paths), root, *members_of(root)]


def default_groups(project: dict[str, Any], variables: Mapping[str, str]) -> list[str]:
    """The dependency groups that `uv sync` installs."""
    wanted = [] if is_on(variables.get("UV_NO_DEFAULT_GROUPS")) else uv_table(project).get("default-groups", ["dev"])
    unwanted = variables.get("UV_NO_GROUP", "").split()
    if is_on(variables.get("UV_NO_DEV")):
        unwanted.append("dev")
    names = dict.fromkeys(["dev", *project.get("dependency-groups", ())])
    return [name for name in names if (wanted == "all" or name in wanted) and name not in unwanted]


def is_on(setting: str | None) -> bool:
    return (setting or "").strip().lower() in ("1", "true", "yes", "on", "t", "y")
