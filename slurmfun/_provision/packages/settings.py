"""The settings of pip and of uv. uv reads its own but not pip's, so those are handed to it as variables and flags."""

import configparser
import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from slurmfun._errors import OptionError
from slurmfun._provision.packages import projects, requirement_files
from slurmfun._provision.packages.requirement_files import SWITCHES, Line, is_remote

PIPS_SETTINGS = "pip's settings"
# An installation from a lock would refuse these, or would add packages of its own.
NOT_FOR_INSTALLING = ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_EXCLUDE", "UV_REQUIRE_HASHES", "UV_VENV_SEED")

# For each setting of pip, uv's variable and what separates the values in that. None means that the last one wins.
_VARIABLES = {
    "index-url": ("UV_DEFAULT_INDEX", None),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", None),
    "proxy": ("ALL_PROXY", None),
}
_FOLLOWED = (*_VARIABLES, *SWITCHES, "no-binary", "only-binary", "constraint")
_SAYS_WHERE = re.compile(r"UV_(DEFAULT_INDEX|(EXTRA_)?INDEX(_URL)?|FIND_LINKS)")
_SAYS_HOW = re.compile(r"UV_(INSECURE_HOST|INDEX_\w+)")
_CHANGES_NOTHING = re.compile(r"UV_((CACHE|RUN|HTTP|CONCURRENT|INTERNAL)_\w+|OFFLINE|\w+_(USERNAME|PASSWORD|TOKEN))")
_BUILDS = re.compile(r"config-settings.*|(no|extra)-build-.*|build-constraint-.*|no-build|(no|only)-binary.*")
_GIVES_ACCESS = re.compile(r"(extra-)?index(-url)?|allow-insecure-host|keyring-provider|native-tls|system-certs")
_NAMES_FILES = re.compile(r"UV_\w*(CONSTRAINT|OVERRIDE|EXCLUDE)")


def pip_files(variables: Mapping[str, str], prefix: str) -> list[str]:
    """Later ones win. `prefix` is that of the Python whose pip is meant."""
    named, home = variables.get("PIP_CONFIG_FILE", ""), variables.get("HOME", "")
    if named == os.devnull:
        return []
    folders = [f"{each}/pip" for each in (variables.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    folders += ["/etc", "/Library/Application Support/pip", f"{home}/.pip", f"{home}/Library/Application Support/pip"]
    folders += [f"{variables.get('XDG_CONFIG_HOME') or f'{home}/.config'}/pip", prefix]
    return [*(f"{folder}/pip.conf" for folder in folders if folder), *filter(None, [named])]


def pip_lines(texts: Iterable[bytes | None], variables: Mapping[str, str]) -> Iterator[Line]:
    """pip's settings, as the lines of a requirements file that would say the same. uv's own variables outrank them."""
    parser = configparser.RawConfigParser(strict=False)
    for text in filter(None, texts):
        with contextlib.suppress(configparser.Error):
            parser.read_string(text.decode("utf-8-sig", "replace"))
    sections = (parser.items(section) for section in ("global", "install") if parser.has_section(section))
    found = {name.replace("_", "-"): value for items in sections for name, value in items}
    found |= {name[4:].lower().replace("_", "-"): value for name, value in variables.items() if name.startswith("PIP_")}
    for name in (each for each in _FOLLOWED if each in found):
        is_outranked = name in _VARIABLES and _VARIABLES[name][0] in variables and not _VARIABLES[name][1]
        is_off = name in SWITCHES and not projects.is_on(found[name])
        if not (is_outranked or is_off or (name == "index-url" and "UV_INDEX_URL" in variables)):
            yield from (Line(name, value, PIPS_SETTINGS) for value in found[name].split())


def pip_lines_here(variables: Mapping[str, str], uv_tables: list[dict[str, Any]]) -> Iterator[Line]:
    paths = (Path(path) for path in pip_files(variables, sys.prefix) if os.access(path, os.R_OK))
    tables = with_pip_tables(uv_tables)
    has_index = any("index-url" in each or any(i.get("default") for i in each.get("index", ())) for each in tables)
    for line in pip_lines([path.read_bytes() for path in paths], variables):
        is_missing = not is_remote(line.text) and not os.path.exists(line.text.removeprefix("file://"))
        if line.kind == "constraint":
            yield from requirement_files.read(line.text, "constraint")
        elif line.kind in ("extra-index-url", "find-links") and is_missing:
            continue  # pip passes over a folder that is missing, where uv would stop.
        elif line.kind != "index-url" or not has_index:
            yield line


def uv_tables(directory: Path, variables: Mapping[str, str]) -> list[dict[str, Any]]:
    """What is in the files that uv reads: the nearest project's, the user's, and the system's."""
    if named := variables.get("UV_CONFIG_FILE"):
        return [projects.read_toml(Path(named))]
    if projects.is_on(variables.get("UV_NO_CONFIG")):
        return []
    own = variables.get("XDG_CONFIG_HOME") or f"{variables.get('HOME', '')}/.config"
    folders = [own, *(variables.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
    tables = [_nearest_table(directory), *(projects.read_toml(Path(each, "uv/uv.toml")) for each in folders)]
    return list(filter(None, tables))


def with_pip_tables(tables: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """These tables and the part of each that is for `uv pip`. Later ones win."""
    return [each for table in reversed(tables) for each in (table, table.get("pip", {}))]


def _nearest_table(directory: Path) -> dict[str, Any]:
    start = next((each for each in (directory, *directory.parents) if os.path.exists(each / "pyproject.toml")), None)
    if start and (root := projects.root_of(start)) != start:
        directory = root
    for folder in directory, *directory.parents:
        if os.path.exists(folder / "uv.toml"):
            return projects.read_toml(folder / "uv.toml")
        with contextlib.suppress(OptionError):  # uv passes over a pyproject.toml that is not valid.
            if "uv" in (project := projects.read_toml(folder / "pyproject.toml")).get("tool", ()):
                return projects.uv_table(project)
    return {}


def uv_variables(variables: Mapping[str, str]) -> Iterator[object]:
    """Those that may have a bearing on a resolution, with the lines of the files that they name."""
    for name in sorted(each for each in variables if each.startswith("UV_") and not _CHANGES_NOTHING.fullmatch(each)):
        yield name, variables[name]
        for path in variables[name].split() if _NAMES_FILES.fullmatch(name) else ():
            yield [line.text for line in requirement_files.read(path)]


def with_options(variables: Mapping[str, str], lines: Iterable[Line]) -> dict[str, str]:
    """The variables that make uv follow these options."""
    found = dict(variables)
    for kind, value, _ in lines:
        if kind in _VARIABLES:
            name, separator = _VARIABLES[kind]
            found[name] = f"{found[name]}{separator}{value}" if separator and found.get(name) else value
        if kind == "index-url":
            found.pop("UV_INDEX_URL", None)
    return found


def flags(lines: Iterable[Line], *kinds: str) -> list[str]:
    """The options of these kinds, for which uv has flags of the same names."""
    found = []
    for kind, value, _ in (line for line in lines if line.kind in kinds):
        found += [f"--{kind}"] if kind in SWITCHES else [f"--{kind}={each}" for each in value.split(",") if each]
    return list(dict.fromkeys(found))


def for_another_machine(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that say how to reach the user's indexes, without the folders that only this machine has."""
    found = {name: value for name, value in variables.items() if _SAYS_HOW.fullmatch(name)}
    for name in filter(_SAYS_WHERE.fullmatch, variables):
        separator = "," if name == "UV_FIND_LINKS" else " "
        found[name] = separator.join(each for each in variables[name].split(separator) if re.search("https?://", each))
    return {name: value for name, value in found.items() if value}


def for_builds(tables: list[dict[str, Any]]) -> dict[str, Any]:
    """The settings that say how packages are built from source."""
    return _chosen(tables, _BUILDS)


def for_installing(tables: list[dict[str, Any]], setups: Mapping[str, str]) -> str:
    """A pyproject.toml with the settings that an installation needs. Others could make it write somewhere else.

    uv's cache keeps what it has compiled. `setups` gives packages a value by which it tells their builds apart.
    """
    found = _chosen(tables, _BUILDS) | _chosen(tables, _GIVES_ACCESS)
    own = {name: found.pop(name) for name in ("no-binary", "only-binary") if isinstance(found.get(name), list)}
    variables = found.get("extra-build-variables", {})
    marked = {name: variables.get(name, {}) | {"SLURMFUN_SETUP": setup} for name, setup in setups.items()}
    found["extra-build-variables"] = variables | marked
    found["index"] = [each for each in found.get("index", ()) if is_remote(each.get("url", ""))]
    return tomli_w.dumps({"tool": {"uv": found | {"pip": own}}})


def _chosen(tables: list[dict[str, Any]], names: re.Pattern[str]) -> dict[str, Any]:
    return {name: value for table in with_pip_tables(tables) for name, value in table.items() if names.fullmatch(name)}
