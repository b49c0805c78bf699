"""What `packages=` asks for, as it is when the calls are submitted. Resolving it is left to uv, in the background."""

import contextlib
import hashlib
import json
import os
import re
import tomllib
import urllib.parse
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slurmfun._errors import OptionError
from slurmfun._program.other_python import THIS_VERSION

AUTO = "auto"

_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(?!\w+://)(\S.*)")
_LINKS = re.compile(r"(-f|--find-links)[\s=]*(\S.*)")
_PLACE = re.compile(
    r"""(?P<editable>-e\s*|--editable[\s=]+)?
    (?:[\w.-]+\s*(?P<extras>\[[^\]]*\])?\s*@\s*)?
    (?:file:(?://)?)?
    (?P<path>[^-\[;][^\[;]*?)
    (?P<rest>\s*[\[;].*|\s+--hash.*)?""",
    re.VERBOSE,
)
_ARCHIVES = (".whl", ".tar.gz", ".zip")
# The files from which build tools take a project's dependencies.
_DESCRIBE_A_PROJECT = (
    "pyproject.toml",
    "setup.cfg",
    "setup.py",
    "requirements*.txt",
    "requirements*.in",
    "requirements/*",
)


@dataclass
class Requirements:
    """The lines are those of a requirements file. They may hold credentials, so they are never stored as they are."""

    lines: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    project: str = ""  # The path of a pyproject.toml or a uv.lock, which uv must read where it is.
    is_locked: bool = False  # Whether the lines already name every package, with its version.
    is_auto: bool = False
    local_projects: list[str] = field(default_factory=list)  # Their folders. They travel as code.
    indexes: list[str] = field(default_factory=list)  # Those that the projects name.
    remarks: dict[str, str] = field(default_factory=dict)  # For a package's name, why an index may not have it.
    contents: list[str] = field(default_factory=list)  # Digests of the files that the lines and the project stand for.
    directory: str = field(default_factory=os.getcwd)  # uv finds its settings from here, and in these variables.
    variables: dict[str, str] = field(default_factory=lambda: dict(os.environ))

    def digest(self) -> str:
        asked = [sorted(map(_without_logins, each)) for each in (self.lines, self.constraints)]
        return digest_of([THIS_VERSION, asked, self.contents])


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def without_credentials(text: str) -> str:
    """The query of an address may hold a token."""
    return re.sub(r"(https?://[^\s?]*)\?[^\s#]*", r"\1", _without_logins(text))


def _without_logins(text: str) -> str:
    """The user of an SSH address is no secret, and is needed."""
    return re.sub(r"(https?://)[^/\s]*@", r"\1", text)


def packages_in(lock: list[str]) -> list[str]:
    """Its lines as they may be stored, without the options."""
    return [without_credentials(line) for line in lock if not line.startswith("-")]


def read(option: str | list[str]) -> Requirements:
    found = Requirements()
    if isinstance(option, list):
        lines = (f"-r {each}" if re.fullmatch(r"[^-].*\.txt\s*", each) else each for each in option)
        _add_lines(found, "\n".join(lines), Path.cwd(), found.lines, ())
        return found
    path = Path(option).expanduser().absolute()
    if not path.is_file():
        raise OptionError(
            f'packages: there is no file {option}. Give a list, as in packages=["numpy>=2", "scipy"]; the path of a '
            'requirements.txt, pyproject.toml, uv.lock or pylock.toml; or "auto".'
        )
    if re.fullmatch(r"pylock(\.[^.]+)?\.toml", path.name.lower()):
        found.lines, found.is_locked = list(lines_of_pylock(_text_of(path), path.parent)), True
        for package in tomllib.loads(_text_of(path)).get("packages", []):
            if "directory" in package:
                _add_project(found, (path.parent / package["directory"].get("path", "")).resolve())
    elif path.name.lower() in ("pyproject.toml", "uv.lock"):
        found.project, found.directory = str(path), str(path.parent)
        found.contents = [digest_of(_text_of(path))]
        _add_project(found, path.parent)
    elif path.suffix.lower() in (".toml", ".lock", ".yml", ".yaml"):
        raise OptionError(
            f"packages: {path.name} is not a requirements.txt, pyproject.toml, uv.lock or pylock.toml. Export one."
        )
    else:
        _add_lines(found, _text_of(path), path.parent, found.lines, (path.resolve(),))
    return found


def _text_of(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))  # That knows the byte order marks of UTF-8 and UTF-16.
    except (OSError, ValueError) as error:
        raise OptionError(f"packages: cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _add_lines(found: Requirements, text: str, folder: Path, target: list[str], reading: tuple[Path, ...]) -> None:
    """Files that are included are read now, and paths are made absolute, so that later changes do not count."""
    uncommented = "\n".join(re.sub(r"(^|\s)#.*", "", line).rstrip() for line in text.splitlines())
    for line in filter(None, map(str.strip, uncommented.replace("\\\n", " ").splitlines())):
        if line.lower() == AUTO:
            found.is_auto = True
        elif match := _INCLUDE.fullmatch(line):
            path = (folder / os.path.expanduser(match[2].strip("\"'"))).resolve()
            if path not in reading:
                into = found.constraints if match[1] in ("-c", "--constraint") else target
                _add_lines(found, _text_of(path), path.parent, into, (*reading, path))
        elif (match := _LINKS.fullmatch(line)) and (folder / match[2]).exists():
            target.append(f"--find-links {(folder / match[2]).as_uri()}")
        elif (match := _PLACE.fullmatch(line)) and _is_local(match):
            target.append(_local_line(found, match["path"], folder) + (match["extras"] or "") + (match["rest"] or ""))
        else:
            target.append(" ".join(line.split()))


def _is_local(match: re.Match[str]) -> bool:
    path = match["path"]
    return "://" not in path and bool(match["editable"] or path[0] in ".~" or "/" in path or path.endswith(_ARCHIVES))


def _local_line(found: Requirements, text: str, folder: Path) -> str:
    """pip takes such a path from the current directory, but people also write it from that of their file."""
    path = Path(urllib.parse.unquote(text)).expanduser()
    path = (path if path.exists() else folder / path).resolve()
    _add_local(found, path)
    return path.as_uri()


def _add_local(found: Requirements, path: Path) -> None:
    if path.is_dir():
        _add_project(found, path)
    elif path.is_file():
        with path.open("rb") as file:
            found.contents.append(hashlib.file_digest(file, "sha256").hexdigest())


def _add_project(found: Requirements, folder: Path) -> None:
    """With it come the local projects and wheels that it needs, and the indexes that it names."""
    if str(folder) in found.local_projects:
        return
    found.local_projects.append(str(folder))
    for path in sorted(path for pattern in _DESCRIBE_A_PROJECT for path in folder.glob(pattern) if path.is_file()):
        _add_local(found, path)
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # uv says what is wrong with the file.
        settings = uv_settings_of(folder / "pyproject.toml")
        found.indexes += [index["url"] for index in settings.get("index", ()) if "://" in index.get("url", "")]
        listed = (each if isinstance(each, list) else [each] for each in settings.get("sources", {}).values())
        paths = [folder / source["path"] for sources in listed for source in sources if "path" in source]
        paths += [path for each in settings.get("workspace", {}).get("members", ()) for path in folder.glob(each)]
        for path in sorted(paths):
            _add_local(found, path.resolve())


def uv_settings_of(project: Path) -> dict[str, Any]:
    settings: dict[str, Any] = tomllib.loads(project.read_text("utf-8-sig")).get("tool", {}).get("uv", {})
    return settings


def lines_of_pylock(text: str, folder: Path) -> Iterator[str]:
    """A lock in the syntax of a requirements file, so that a cluster can take its packages from its own mirror."""
    try:
        packages = tomllib.loads(text).get("packages", [])
        yield from dict.fromkeys(line for package in packages for line in _lines_of_package(package, folder))
    except (ValueError, KeyError, TypeError) as error:
        raise OptionError(f"packages: the lock file in {folder} is not valid: {error}") from None


def _lines_of_package(package: Mapping[str, Any], folder: Path) -> Iterator[str]:
    def address(source: Mapping[str, str]) -> str:
        return source.get("url") or (folder / source["path"]).resolve().as_uri()

    if "directory" in package:
        return
    files = [*package.get("wheels", ()), *(package[kind] for kind in ("sdist", "archive") if kind in package)]
    if vcs := package.get("vcs"):
        below = f"#subdirectory={vcs['subdirectory']}" if "subdirectory" in vcs else ""
        version = f" @ {vcs['type']}+{address(vcs)}@{vcs['commit-id']}{below}"
    elif "archive" in package:
        version = f" @ {address(package['archive'])}"
    else:
        version = f"=={package['version']}"
        if index := package.get("index"):
            yield f"--extra-index-url {index}"
        else:
            local = (address(each) for each in files if address(each).startswith("file:"))
            yield from (f"--find-links {each.rpartition('/')[0]}" for each in local)
    marker = f" ; {package['marker']}" if "marker" in package else ""
    hashes = "".join(
        f" --hash=sha256:{each['hashes']['sha256']}" for each in files if "sha256" in each.get("hashes", ())
    )
    yield f"{package['name']}{version}{marker}{hashes}"
