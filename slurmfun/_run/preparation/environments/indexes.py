"""Where packages come from. uv reads its own settings but not pip's, so those are handed to it as variables."""

import configparser
import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from slurmfun._provision.requirements import Requirements, uv_settings_of, without_credentials

_PUBLIC = "https://pypi.org/simple"
# For each setting of pip and of a requirements file, uv's variable and what separates the values in that.
_VARIABLES = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
    "proxy": ("ALL_PROXY", " "),
}
# Only uv's own settings may choose the index, if they do.
_CHOOSE_INDEX = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")

Settings = dict[str, list[str]]  # By pip's names.


def pip_files(variables: Mapping[str, str]) -> list[str]:
    """Later ones win."""
    if variables.get("PIP_CONFIG_FILE") == os.devnull:
        return []
    home = variables.get("HOME", "")
    folders = ["/etc/xdg/pip", "/etc", f"{home}/.pip", f"{home}/Library/Application Support/pip"]
    folders += [f"{variables.get('XDG_CONFIG_HOME') or f'{home}/.config'}/pip", variables.get("VIRTUAL_ENV", "")]
    return [*(f"{folder}/pip.conf" for folder in folders if folder), *filter(None, [variables.get("PIP_CONFIG_FILE")])]


def pip_settings(texts: Iterable[bytes | None], variables: Mapping[str, str]) -> Settings:
    parser = configparser.RawConfigParser(strict=False)
    for text in filter(None, texts):
        with contextlib.suppress(configparser.Error):
            parser.read_string(text.decode("utf-8-sig", "replace"))
    sections = (parser.items(section) for section in ("global", "install") if parser.has_section(section))
    found = {name.replace("_", "-"): value for items in sections for name, value in items}
    found |= {name[4:].lower().replace("_", "-"): value for name, value in variables.items() if name.startswith("PIP_")}
    if found.get("no-index", "").strip().lower() not in ("1", "true", "yes", "on"):
        found.pop("no-index", None)
    return {name: value.split() for name, value in found.items() if name in (*_VARIABLES, "no-index") and value.split()}


def pip_settings_here(variables: Mapping[str, str]) -> Settings:
    paths = (path for path in map(Path, pip_files(variables)) if os.access(path, os.R_OK))
    settings = pip_settings([path.read_bytes() for path in paths], variables)
    # pip passes over a folder that is missing, where uv would stop.
    for name in ("extra-index-url", "find-links"):
        places = settings.pop(name, [])
        if found := [each for each in places if _is_remote(each) or os.path.exists(each.removeprefix("file://"))]:
            settings[name] = found
    return settings


def settings_in(lines: Iterable[str]) -> Settings:
    """The options among the lines of a lock."""
    settings: Settings = {}
    for match in filter(None, (re.fullmatch(r"--([\w-]+)[ =]*(.*)", line) for line in lines)):
        if match[2].rstrip("/") != _PUBLIC:
            settings.setdefault(match[1], []).append(match[2])
    return settings


def as_variables(settings: Settings, variables: Mapping[str, str]) -> dict[str, str]:
    """Those that uv lacks of these settings."""
    found = {_VARIABLES[name][0]: _VARIABLES[name][1].join(settings[name]) for name in settings.keys() & _VARIABLES}
    if any(name in variables for name in _CHOOSE_INDEX):
        found.pop("UV_INDEX_URL", None)
    if "extra-index-url" in settings:  # pip looks in every index, and uv only in the first that has the package.
        found["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    return {name: value for name, value in found.items() if name not in variables}


def seen_from_elsewhere(settings: Settings) -> Settings | None:
    """What another machine can use of these. None if they keep to folders on this one."""
    remote = {name: kept for name in _VARIABLES if (kept := list(filter(_is_remote, settings.get(name, []))))}
    has_no_index = "no-index" in settings or ("index-url" in settings and "index-url" not in remote)
    return None if has_no_index else remote


def _is_remote(place: str) -> bool:
    return place.startswith(("http://", "https://"))


def describe(requirements: Requirements) -> str:
    """With other settings, the same requirements may mean other packages."""
    variables = requirements.variables
    own = {name: variables[name] for name in variables if re.match(r"UV_\w*(INDEX(_URL)?|LINKS|NEWER|BACKEND)$", name)}
    found = [sorted(own.items()), sorted(pip_settings_here(variables).items()), list(_uv_settings(requirements))]
    return without_credentials(repr(found))


def _uv_settings(requirements: Requirements) -> Iterator[object]:
    """What is in the files that uv may read."""
    variables, directory = requirements.variables, Path(requirements.directory)
    own = variables.get("XDG_CONFIG_HOME") or f"{variables.get('HOME', '')}/.config"
    paths = [folder / name for folder in (directory, *directory.parents) for name in ("uv.toml", "pyproject.toml")]
    for path in [*paths, *map(Path, [f"{own}/uv/uv.toml", "/etc/uv/uv.toml", variables.get("UV_CONFIG_FILE", "")])]:
        with contextlib.suppress(OSError, ValueError):
            if settings := uv_settings_of(path) if path.name == "pyproject.toml" else path.read_text("utf-8"):
                yield settings
