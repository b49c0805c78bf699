"""What is kept of a resolution, so that later runs need none, and so that a lost environment can be built again.

The work directory gets each package's version and hashes. Its address may have a token in any part, so that is kept
only on the driver's machine, as uv's cache does too.
"""

import contextlib
import dataclasses
import re
from pathlib import Path
from typing import Any, TypedDict

from slurmfun._errors import SetupError
from slurmfun._format.settings import Environment
from slurmfun._provision.file_digests import own_cache
from slurmfun._provision.packages import locks, projects, requirements, settings
from slurmfun._provision.packages.locks import Lock
from slurmfun._provision.packages.requirement_files import without_credentials
from slurmfun._provision.packages.requirements import Requirements, digest_of


class Record(TypedDict):
    name: str  # That of the settings which have asked for it.
    key: str  # That of the environment.
    lock: list[str]  # The lines of a requirements file.
    build: dict[str, Any]  # uv's settings for building packages from source.
    read: dict[str, str]  # The state of each of the driver's files that the resolution has read.
    is_dynamic: bool  # Whether a project's build backend has taken part, which may have read any file.


def make(asked: Requirements, lock: Lock, environment: Environment, machine: object) -> Record:
    """`machine` is whatever tells the base interpreter and the platform."""
    choices, build = settings.flags(asked.lines, "no-binary", "only-binary"), settings.for_builds(asked.uv_tables)
    sources = [source for package in lock.packages for source in locks.sources_of(package)]
    unhashed = [without_credentials(locks.address_of(source)) for source in sources if not source.get("hashes")]
    lines = [*choices, *sorted(map(locks.pin_of, lock.packages))]
    key = digest_of([lines, unhashed, build, machine, environment.setup])  # What is compiled depends on that.
    folders = [] if asked.is_pylock else [*asked.local_projects, *lock.projects]
    read = [folder / name for folder in folders for name in ("pyproject.toml", "uv.lock")]
    read += [lock_file] if asked.file and (lock_file := projects.lock_of(asked.directory)) else []
    read += [Path(source["path"]) for source in sources if "path" in source]
    read += [Path(each["path"]).parent for it in lock.packages for each in it.get("wheels", ()) if "path" in each]
    with contextlib.suppress(OSError):  # Without it, the packages are looked for by their hashes.
        own_cache("locks").joinpath(key).write_text(_without_credentials(lock), "utf-8")
    return Record(
        name=environment.name(),
        key=key,
        lock=lines,
        build=build,
        read={str(path): locks.state_of(str(path)) for path in read},
        is_dynamic=any(map(projects.is_dynamic, folders)),
    )


def _without_credentials(lock: Lock) -> str:
    return re.sub(r'"(https?://[^"]*)"', lambda url: f'"{without_credentials(url[1])}"', locks.as_toml(lock.packages))


def is_current(record: Record) -> bool:
    return all(locks.state_of(path) == state for path, state in record["read"].items())


def requirements_of(record: Record) -> Requirements:
    """Those that give the same packages again. They get this process's settings, and with those its credentials."""
    found = requirements.read(record["lock"])
    found.is_complete, found.uv_tables = True, [record.get("build", {}), *map(settings.for_access, found.uv_tables)]
    with contextlib.suppress(OSError):
        text = own_cache("locks").joinpath(record["key"]).read_text("utf-8")
        return dataclasses.replace(found, file=Path("pylock.toml"), text=text)
    for line in (each for each in found.of_kind("requirement") if not re.search(" @ |--hash", each.text)):
        raise SetupError(f"{line.text} has no hash, so a package of that name on an index may be another one.")
    return found
