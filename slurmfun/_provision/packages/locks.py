"""A lock: the packages that one machine is to have, each with its files and their hashes.

uv writes one as a pylock.toml, and users bring their own. PEP 751 has the format, and the rules for choosing from it.
"""

import hashlib
import os
import re
import tomllib
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
from packaging.markers import Marker
from packaging.specifiers import SpecifierSet

from slurmfun._errors import SetupError
from slurmfun._program.local_files import list_files
from slurmfun._provision import file_digests
from slurmfun._provision.packages.requirement_files import NOT_IN_A_FILE, Line, normal_name, shown, without_credentials

PUBLIC_HOST = "files.pythonhosted.org"

Package = dict[str, Any]  # One of the `packages` of a pylock.toml, without its marker and with absolute paths.

_SOURCES = ("sdist", "archive", "vcs")
_HASH = re.compile(r"(?:--hash[=\s]+|[#&])(md5|sha\d+)[:=](\w+)")


class Lock(NamedTuple):
    packages: list[Package]
    projects: list[Path]  # The local ones, which are not installed.


def choose(text: str, folder: Path, markers: Mapping[str, str], name: str) -> Lock:
    """What a pylock.toml in `folder` has for a machine with these markers. `name` is the user's for the file."""
    try:
        lock = tomllib.loads(text)
        if not lock["lock-version"].startswith("1."):
            raise ValueError(f"its lock-version is {lock['lock-version']}, and slurmfun knows version 1")
        check_fits(lock, markers, name)
        groups = {"extras": frozenset[str](), "dependency_groups": frozenset(lock.get("default-groups", ()))}
        found = Lock([], [])
        for package in lock.get("packages", ()):
            if "marker" not in package or Marker(package["marker"]).evaluate({**markers, **groups}, "lock_file"):
                check_fits(package, markers, f"{package['name']} in {name}")
                if "directory" in package:
                    found.projects.append(Path(os.path.normpath(folder / package["directory"]["path"])))
                else:
                    found.packages.append(_with_full_paths(package, folder))
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        reason = f"the key {error} is missing" if isinstance(error, KeyError) else shown(str(error))
        raise SetupError(f"{name} cannot be used: {reason}") from None
    return found


def check_fits(table: Mapping[str, Any], markers: Mapping[str, str], name: str) -> None:
    version, environments = markers["python_full_version"], table.get("environments")
    if not SpecifierSet(wanted := table.get("requires-python", "")).contains(version, prereleases=True):
        raise SetupError(
            f'{name} has requires-python = "{wanted}", and the jobs have Python {version}. Allow that version there, '
            "as `uv pip compile --python-version` does, or name another Python with python=."
        )
    environments = [environments] if isinstance(environments, str) else environments
    if environments and not any(Marker(each).evaluate(markers) for each in environments):
        raise SetupError(
            f"{name} has environments = {environments}, and the jobs run Python {version} on "
            f"{markers['sys_platform']} ({markers['platform_machine']}). Lock it for that too."
        )


def _with_full_paths(listed: Package, folder: Path) -> Package:
    package = {key: listed[key] for key in ("name", "version", "wheels", *_SOURCES) if listed.get(key)}
    if not sources_of(package):
        raise ValueError(f"it has no file for {package['name']}")
    for source in sources_of(package):
        if source.get("url", "").startswith("file:") and "type" not in source:
            source["path"] = urllib.parse.unquote(urllib.parse.urlsplit(source.pop("url")).path)
        path = os.path.normpath(folder / source.pop("path")) if "path" in source else ""
        if os.path.exists(path) or "url" not in source:
            source["path"] = path
        if os.path.isfile(path) and not source.get("hashes"):
            source["hashes"] = {"sha256": state_of(path)}
    return package


def sources_of(package: Package) -> list[dict[str, Any]]:
    return [*package.get("wheels", ()), *(package[kind] for kind in _SOURCES if kind in package)]


def address_of(source: Mapping[str, Any]) -> str:
    return Path(source["path"]).as_uri() if "path" in source else str(source["url"])


def host_of(package: Package) -> str:
    """It is empty for a file on this machine."""
    return urllib.parse.urlsplit(address_of(sources_of(package)[0])).hostname or ""


def state_of(path: str) -> str:
    """The SHA-256 of a file, or of the names in a folder. It is empty if there is neither."""
    if os.path.isdir(path):
        return hashlib.sha256(ascii(sorted(os.listdir(path))).encode()).hexdigest()
    return file_digests.digests(list_files(path))[""] if os.access(path, os.R_OK) else ""


def follow_pips_options(packages: list[Package], lines: list[Line]) -> None:
    """uv's resolution passes over the user's hashes, `--require-hashes` and `--prefer-binary`."""
    hashed = {line: line.name for line in lines if _HASH.search(line.text)}
    strict = [line for line in lines if line.kind == "require-hashes" or "--hash" in line.text]
    if any(line.kind == "requirement" and line.place in NOT_IN_A_FILE and line not in hashed for line in lines):
        strict = []  # The user has added packages to the file, and has no hashes for those.
    binary = [line for line in lines if line.kind == "prefer-binary"]
    for package in packages:
        names = {normal_name(package["name"])}
        if "archive" in package:
            names.add(Line("requirement", address_of(package["archive"]), "").name)
        if own := [line for line, name in hashed.items() if name in names]:
            _keep_hashed(package, own)
        elif strict and "vcs" not in package:
            raise SetupError(f"{package['name']} has no --hash, and all need one because of {strict[0].place}")
        if binary and "sdist" in package and "wheels" not in package:
            raise SetupError(
                f"{package['name']} {package['version']} has no wheel for the jobs' platform, and uv cannot follow "
                f"--prefer-binary ({binary[0].place}). Remove it, or give --only-binary for the package."
            )


def _keep_hashed(package: Package, lines: list[Line]) -> None:
    """Leave a package only the files whose hashes these lines list."""
    allowed = {(kind, digest.lower()) for line in lines for kind, digest in _HASH.findall(line.text)}
    if wheels := [each for each in package.pop("wheels", ()) if allowed & each.get("hashes", {}).items()]:
        package["wheels"] = wheels
    for kind in _SOURCES:
        if kind in package and not allowed & package[kind].get("hashes", {}).items():
            del package[kind]
    if not sources_of(package):
        raise SetupError(
            f"no file of {package['name']} {package.get('version', '')} for the jobs' platform has a SHA-256 hash that "
            f"is listed for it ({lines[0].place}). Either the list is for another platform, or the package has changed."
        )


def pin_of(package: Package) -> str:
    """A line of a requirements file for it. An index's address is left out, since any part of it may be a token."""
    if vcs := package.get("vcs"):
        below = f"#subdirectory={vcs['subdirectory']}" if "subdirectory" in vcs else ""
        return f"{package['name']} @ {vcs['type']}+{without_credentials(address_of(vcs))}@{vcs['commit-id']}{below}"
    hashes = {f" --hash={':'.join(pair)}" for each in sources_of(package) for pair in each.get("hashes", {}).items()}
    version = f"=={package['version']}" if "version" in package else ""
    return f"{package['name']}{version}{''.join(sorted(hashes))}"


def as_toml(packages: list[Package]) -> str:
    return tomli_w.dumps({"lock-version": "1.0", "created-by": "slurmfun", "packages": packages})
