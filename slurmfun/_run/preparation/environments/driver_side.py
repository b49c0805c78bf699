"""uv on the driver's machine, which has the user's index settings and credentials: it resolves, and fetches wheels."""

import asyncio
import os
import re
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, Self

from packaging.markers import default_environment
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from slurmfun._errors import SetupError
from slurmfun._jobs.site import local_link
from slurmfun._program.other_python import THIS_VERSION
from slurmfun._provision.packages import locks, projects, settings
from slurmfun._provision.packages.locks import Lock, Package
from slurmfun._provision.packages.requirement_files import Line, without_credentials
from slurmfun._provision.packages.requirements import Requirements
from slurmfun._run.preparation.environments import wheels
from slurmfun._site import store
from slurmfun._site.link import Output

UV_SECONDS = 3600
_MOST_WORDS = 3000  # Characters, of what uv has said.
_MOST_LINES = 5  # Of the user's, in an error.
_LINUX = {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux", "platform_release": ""}


class Interpreter(NamedTuple):
    version: str
    threading: str  # "t" for a free-threaded build, whose compiled packages are others.
    path: str


def words_of(output: Output) -> str:
    words = output.err.strip() if output.code is not None else f"uv had not ended after {UV_SECONDS} s"
    return without_credentials(words)[-_MOST_WORDS:]


class DriverSide:
    """uv writes only in a temporary folder and in the user's own cache, whatever a project's settings say."""

    def __init__(self, requirements: Requirements, platform: str | None) -> None:
        """`platform` is uv's name for the cluster's, or None if the jobs' is this machine's."""
        self.requirements, self._platform = requirements, platform
        self._temporary = tempfile.TemporaryDirectory(prefix="slurmfun-", ignore_cleanup_errors=True)
        self._folder = Path(self._temporary.name).resolve()
        self._write("pyproject.toml", settings.for_installing(requirements.uv_tables, {}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._temporary.cleanup()

    async def resolve(self, python: Interpreter, earlier: list[str]) -> Lock:
        """The lock for the jobs' Python. uv keeps the versions in the `earlier` pins where it can."""
        asked, markers = self.requirements, self._markers(python)
        name = str(asked.file or "the lock")
        if asked.file and asked.is_pylock:
            return locks.choose(asked.text, asked.directory, markers, name)
        versions = filter(None, (re.match(r"([\w.-]+)==(\S+)", line) for line in earlier))
        output = self._write("pylock.toml", locks.as_toml([{"name": each[1], "version": each[2]} for each in versions]))
        arguments = ["--format=pylock.toml", f"--output-file={output}"]
        arguments += ["--refresh"] * any(map(projects.is_dynamic, asked.local_projects))  # uv would not see a change.
        if asked.file and projects.lock_of(asked.directory):
            check = [] if asked.variables.get("UV_FROZEN") else ["--locked"]
            own = settings.with_options(asked.variables, asked.of_kind("trusted-host", "cert", "proxy"))
            await self._resolve(["export", *check, *arguments, "--python", sys.executable], own)
        else:
            arguments += settings.flags(asked.lines, "no-index", "pre", "no-binary", "only-binary")
            arguments += ["--no-universal", *["--no-deps"] * asked.is_complete, *self._target(python)]
            await self._resolve(["pip", "compile", *self._sources(markers), *arguments], asked.variables_for_uv())
        text = output.read_text("utf-8")
        if left_out := text.partition("excluded from the output:")[2].replace("#", "").split():
            raise SetupError(
                f"uv's setting no-emit-package leaves out {left_out[0]}. Give it on uv's command line instead."
            )
        lock = locks.choose(text, self._folder, markers, name)
        if not asked.file:
            locks.follow_pips_options(lock.packages, asked.lines)
        return lock

    def _sources(self, markers: dict[str, str]) -> list[str]:
        asked, arguments = self.requirements, []
        lines = [line.text for line in asked.of_kind("requirement")]
        if asked.file:
            project = projects.read_toml(asked.directory / "pyproject.toml")
            table = projects.uv_table(project)
            locks.check_fits(project.get("project", {}) | table, markers, str(asked.file))
            groups, declared = projects.default_groups(project, asked.variables), project.get("dependency-groups", ())
            arguments = [str(asked.file), *(f"--group={name}" for name in groups if name in declared)]
            lines += table.get("dev-dependencies", ()) if "dev" in groups else ()
        constraints = self._write("constraints.txt", "\n".join(line.text for line in asked.of_kind("constraint")))
        return [*arguments, str(self._write("requirements.txt", "\n".join(lines))), f"--constraint={constraints}"]

    async def _resolve(self, arguments: list[str], variables: dict[str, str]) -> None:
        """This runs where the user's settings are. A build backend is kept from leaving its files in a project."""
        asked = self.requirements
        cache = await self._uv(["cache", "dir"], variables, self._folder)
        setuptools = self._write("setup.cfg", f"[egg_info]\negg_base = {self._folder}\n")
        own = {"UV_CACHE_DIR": cache.out.strip(), "DIST_EXTRA_CONFIG": str(setuptools), "PYTHONDONTWRITEBYTECODE": "1"}
        output = await self._uv(arguments, variables | own, asked.directory)
        if output.code != 0:
            raise self._error(f"the packages{f' of {asked.file}' if asked.file else ''} cannot be resolved", output)

    async def fetch_wheels(self, packages: list[Package], python: Interpreter) -> Path:
        """Gives a folder that has one for each of these packages."""
        lock = self._write("pylock.toml", locks.as_toml(packages))
        flags = settings.flags(self.requirements.lines, "no-index", "no-binary", "only-binary")
        prefix = await self._install([f"--requirements={lock}", *flags], python, "the packages cannot be fetched")
        await asyncio.to_thread(wheels.repack, prefix, folder := self._folder / "wheels")
        return folder

    async def uv_for_cluster(self) -> str:
        """The path of a uv that runs there."""
        is_alike = sys.platform == "linux" and (self._platform or "").startswith(f"{os.uname().machine}-manylinux")
        if is_alike or self._platform is None:
            return find_uv_bin()
        failure = f"the cluster has no uv, and none can be fetched for {self._platform}"
        python = Interpreter(THIS_VERSION, _own_threading(), "")
        return str(await self._install([f"uv=={metadata.version('uv')}"], python, failure) / "bin/uv")

    async def _install(self, what: list[str], python: Interpreter, failure: str) -> Path:
        """uv's cache may have been purged in part too, and uv does not notice that."""
        for caching in [], ["--no-cache"]:
            prefix = Path(tempfile.mkdtemp(dir=self._folder))
            arguments = ["pip", "install", *what, "--no-deps", f"--prefix={prefix}", *self._target(python), *caching]
            output = await self._uv(arguments, self.requirements.variables_for_uv(), self._folder)
            if output.code == 0 and (caching or await asyncio.to_thread(store.has_listed_files, str(prefix))):
                return prefix
        raise self._error(failure, output)

    def _target(self, python: Interpreter) -> list[str]:
        """uv takes the kind of threading from its own interpreter, so for the other kind it must find another."""
        other = f"{THIS_VERSION}{python.threading or '+gil'}"
        own = sys.executable if python.threading == _own_threading() else other
        platform = [f"--python-platform={self._platform}"] if self._platform else []
        return [f"--python={own}", f"--python-version={python.version}", *platform]

    def _markers(self, python: Interpreter) -> dict[str, str]:
        found = {name: str(value) for name, value in default_environment().items()}
        found |= {"python_full_version": python.version, "implementation_version": python.version}
        return found | (_LINUX | {"platform_machine": self._platform.partition("-")[0]} if self._platform else {})

    def _write(self, name: str, text: str) -> Path:
        (path := self._folder / name).write_text(text, "utf-8")
        return path

    async def _uv(self, arguments: list[str], variables: dict[str, str], directory: Path) -> Output:
        command = [find_uv_bin(), *arguments, "--color=never"]
        return await local_link().run(command, variables, UV_SECONDS, cwd=str(directory))

    def _error(self, failure: str, output: Output) -> SetupError:
        """uv's words, and then the user's own lines that they are about."""
        asked, words = self.requirements, words_of(output)
        lines: list[Line] = []
        for kind, number in re.findall(rf"{re.escape(str(self._folder))}/(requirement|constraint)s\.txt:(\d+)", words):
            lines += asked.of_kind(kind)[int(number) - 1 :][:1]
        words = re.sub(rf"`?{re.escape(str(self._folder))}/\w+\.txt[:\d]*`?( at position \d+)?", "the list", words)
        names: set[str] = set(map(canonicalize_name, re.findall(r"[\w.-]*\w", words)))
        lines += [each for each in asked.of_kind("requirement", "constraint") if locks.is_among(each, names)]
        parts = [f"{failure}. uv says:", words]
        parts += [f"{line.place}: {without_credentials(line.text)[:200]}" for line in lines[:_MOST_LINES]]
        if remarks := [text for name, text in asked.remarks.items() if name in names]:
            advice = 'To take another version or index, name it beside "auto", as in packages=["auto", "torch==2.5.1"]'
            parts.append(f"{'. '.join(remarks)}. {advice}.")
        return SetupError("\n".join(dict.fromkeys(parts)))


def _own_threading() -> str:
    return "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
