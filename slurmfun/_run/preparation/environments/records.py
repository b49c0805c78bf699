"""What is kept of a resolution, so that later runs need none, and so that a lost environment can be built again.

The work directory gets each package's version and hashes. Its address may have a token in any part, so that is kept
only on the driver's machine, as uv's cache does too.
"""

import contextlib
import dataclasses
import os
import re
from pathlib import Path
from typing import TypedDict

from slurmfun._errors import SetupError
from slurmfun._format.settings import Environment
from slurmfun._program.local_files import digest_of
from slurmfun._provision.file_digests import own_cache
from slurmfun._provision.packages import locks, projects, requirements, settings
from slurmfun._provision.packages.locks import Lock
from slurmfun._provision.packages.requirement_files import without_credentials
from slurmfun._provision.packages.requirements import Requirements


class Record(TypedDict):
    name: str  # That of the settings which have asked for it.
    key: str  # That of the environment.
    lock: list[str]  # The lines of a requirements file.
    directory: str  # Where uv has found its settings.
    build: str  # A digest of those for building packages from source, which may hold secrets.
    read: dict[str, str]  # The state of each of the driver's files that the resolution has read.
    is_dynamic: bool  # Whether a project's build backend has taken part, which may have read any file.


def states_before(asked: Requirements) -> dict[str, str]:
    """Those of the files that uv is known to read. If one is edited while uv runs, the next map then sees that."""
    folders = [Path(line.text) for line in asked.of_kind("find-links") if os.path.isdir(line.text)]
    return _states([*folders, *_files_of([] if asked.is_pylock else asked.local_projects)])


def make(asked: Requirements, before: dict[str, str], lock: Lock, environment: Environment, machine: object) -> Record:
    """`machine` is whatever tells the base interpreter and the platform."""
    sources = [source for package in lock.packages for source in locks.sources_of(package)]
    unhashed = [without_credentials(locks.address_of(source)) for source in sources if not source.get("hashes")]
    lines = [*settings.flags(asked.lines, "no-binary", "only-binary"), *sorted(map(locks.pin_of, lock.packages))]
    build = _build_digest(asked)
    key = digest_of([lines, unhashed, build, machine, environment.setup])
    folders = [] if asked.is_pylock else [*asked.local_projects, *lock.projects]
    paths = [Path(source["path"]) for source in sources if "path" in source]
    paths += [Path(each["path"]).parent for it in lock.packages for each in it.get("wheels", ()) if "path" in each]
    text = re.sub(r'https?://[^"]*', lambda address: without_credentials(address[0]), locks.as_toml(lock.packages))
    with contextlib.suppress(OSError):  # Without it, the packages are looked for by their hashes.
        own_cache("locks").joinpath(key).write_text(text, "utf-8")
    return Record(
        name=environment.name(),
        key=key,
        lock=lines,
        directory=str(asked.directory),
        build=build,
        read=_states([*paths, *_files_of(folders)]) | before,
        is_dynamic=any(map(projects.is_dynamic, folders)),
    )


def _files_of(folders: list[Path]) -> list[Path]:
    return [folder / name for folder in folders for name in ("pyproject.toml", "uv.lock")]


def _states(paths: list[Path]) -> dict[str, str]:
    return {str(path): locks.state_of(str(path)) for path in paths}


def _build_digest(asked: Requirements) -> str:
    found = settings.for_builds(asked.uv_tables)
    return digest_of(found) if found else ""


def is_current(record: Record, asked: Requirements) -> bool:
    """From another directory, the same relative path leads to other files."""
    named = tuple(f"{line.text.rstrip('/')}/" for line in asked.of_kind("find-links"))
    is_alike = record["directory"] == str(asked.directory) or all(f"{it}/".startswith(named) for it in record["read"])
    return is_alike and record["read"] == _states(list(map(Path, record["read"])))


def requirements_of(record: Record) -> Requirements:
    """Those that give the same packages again. They get this process's settings, and with those its credentials."""
    found = requirements.read(record["lock"], Path(record.get("directory", ".")).absolute())
    if "build" in record and record["build"] != _build_digest(found):
        raise SetupError(f"uv's settings for building packages are no longer those of {record['directory']}.")
    # A lock of format 2 names its indexes. The same ones in this process's settings have their passwords too.
    pips = [line for line in found.lines if line.place == settings.PIPS_SETTINGS]
    known = without_credentials(" ".join(settings.with_options(found.variables, pips).values())).split()
    found.lines = [line for line in found.lines if line in pips or line.text not in known]
    found.is_complete = True
    with contextlib.suppress(OSError):
        text = own_cache("locks").joinpath(record["key"]).read_text("utf-8")
        return dataclasses.replace(found, file=Path("pylock.toml"), text=text)
    if loose := [line.text for line in found.of_kind("requirement") if not re.search(" @ |--hash", line.text)]:
        raise SetupError(f"{loose[0]} has no hash, so a package of that name on an index may be another one.")
    return found
