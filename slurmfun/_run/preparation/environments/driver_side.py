"""uv on the driver's machine, which has the user's index settings and credentials: it resolves, and fetches wheels."""

import asyncio
import dataclasses
import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, Self

from packaging.markers import default_environment
from uv import find_uv_bin

from slurmfun._errors import SetupError
from slurmfun._jobs.site import local_link
from slurmfun._log import logger
from slurmfun._program.other_python import THIS_VERSION
from slurmfun._provision.packages import locks, projects, settings
from slurmfun._provision.packages.locks import Lock, Package
from slurmfun._provision.packages.requirement_files import GUESSED, Line, normal_name, shown
from slurmfun._provision.packages.requirements import Requirements
from slurmfun._run.preparation.environments import wheels
from slurmfun._site.link import Output
from slurmfun._site.shared.environments import has_listed_files

UV_SECONDS = 3600
_NO_SOLUTION = 1  # uv ends with another code if an index does not answer.
_MOST_WORDS = 3000  # Characters, of what uv has said.
_MOST_LINES = 5  # Of the user's, in an error.
_LINUX = {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux", "platform_release": "0"}


class Interpreter(NamedTuple):
    version: str
    threading: str  # "t" for a free-threaded build, whose compiled packages are others.
    path: str


def words_of(output: Output) -> str:
    words = output.err.strip() if output.code is not None else f"uv had not ended after {UV_SECONDS} s"
    words, half = shown(words), _MOST_WORDS // 2
    return words if len(words) <= _MOST_WORDS else f"{words[:half]}\n...\n{words[-half:]}"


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
        if asked.is_pylock:
            return locks.choose(asked.text, asked.directory, markers, name)
        versions = filter(None, (re.match(r"([\w.-]+)==(\S+)", line) for line in earlier))
        output = self._write("pylock.toml", locks.as_toml([{"name": each[1], "version": each[2]} for each in versions]))
        arguments = ["--format=pylock.toml", f"--output-file={output}"]
        if any(
            map(projects.is_dynamic, asked.local_projects)
        ):  # uv would not see that their dependencies have changed.
            arguments.append("--no-cache" if asked.lock else "--refresh")
        if asked.lock:
            own = settings.with_options(asked.variables, asked.of_kind("trusted-host", "cert", "proxy"))
            check = "--frozen" if projects.is_on(own.pop("UV_FROZEN", "")) else "--locked"
            ending = await self._in_project(["export", check, *arguments, "--python", sys.executable], own)
        else:
            arguments += settings.flags(asked.lines, "no-index", "pre", "no-binary", "only-binary")
            arguments += ["--no-universal", "--no-deps" if asked.is_complete else "--deps", *self._target(python)]
            ending = await self._compile(arguments, markers)
        if ending.code != 0:
            raise self._error(f"the packages{f' of {asked.file}' if asked.file else ''} cannot be resolved", ending)
        text = output.read_text("utf-8")
        if left_out := text.partition("excluded from the output:")[2].replace("#", "").split():
            raise SetupError(f"uv's setting no-emit-package leaves out {left_out[0]}. Give it to uv as a flag instead.")
        lock = locks.choose(text, self._folder, markers, name)
        if not asked.file:
            locks.follow_pips_options(lock.packages, asked.lines)
        return lock

    async def _compile(self, arguments: list[str], markers: dict[str, str]) -> Output:
        """A word in the data may only look like the name of a package, so one that no index has is left out."""
        while True:
            asked = self.requirements
            command = ["pip", "compile", *self._sources(markers), *arguments]
            output = await self._in_project(command, asked.variables_for_resolving())
            guessed = [line for line in self._lines_in(output) if line.place == GUESSED]
            if output.code != _NO_SOLUTION or not guessed:
                return output
            logger.warning("the jobs do without %s, which cannot be installed for them", guessed[0].name)
            self.requirements = dataclasses.replace(asked, lines=[line for line in asked.lines if line != guessed[0]])

    def _sources(self, markers: dict[str, str]) -> list[str]:
        """`uv sync` would write a lock, so for a project without one this names all that it would install."""
        asked, arguments = self.requirements, []
        lines = [line.text for line in asked.of_kind("requirement")]
        folders = [asked.directory] if asked.file else []
        for folder in folders:
            project = projects.read_toml(path := folder / "pyproject.toml")
            locks.check_fits(project.get("project", {}) | projects.uv_table(project), markers, str(path))
            if "project" in project or projects.is_dynamic(folder):
                arguments.append(str(path))
            else:
                folders += projects.members_of(folder)
            groups = projects.default_groups(project, asked.variables)
            arguments += [f"--group={path}:{name}" for name in groups if name in project.get("dependency-groups", ())]
            lines += projects.uv_table(project).get("dev-dependencies", ()) if "dev" in groups else ()
        constraints = self._write("constraints.txt", "\n".join(line.text for line in asked.of_kind("constraint")))
        return [*arguments, str(self._write("requirements.txt", "\n".join(lines))), f"--constraint={constraints}"]

    async def _in_project(self, arguments: list[str], variables: dict[str, str]) -> Output:
        """This runs where the user's settings are. A build backend is kept from leaving its files in a project."""
        asked = self.requirements
        cache = await self._uv(["cache", "dir"], variables, self._folder)
        setuptools = self._write("setup.cfg", f"[egg_info]\negg_base = {self._folder}\n")
        own = {"DIST_EXTRA_CONFIG": str(setuptools), "PYTHONDONTWRITEBYTECODE": "1"}
        own["UV_CACHE_DIR"] = str(self._folder / cache.out.strip())
        return await self._uv(arguments, variables | own, asked.directory)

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
            output = await self._uv(arguments, self.requirements.variables_for_installing(), self._folder)
            if output.code == 0 and (caching or await asyncio.to_thread(has_listed_files, str(prefix))):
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
        return await local_link().run(command, variables | {"UV_NO_WRAP": "1"}, UV_SECONDS, cwd=str(directory))

    def _error(self, failure: str, output: Output) -> SetupError:
        """uv's words, and then the user's own lines that they are about."""
        words = re.sub(r"(?m)^warning: .*(does not contain any|is experimental).*\n", "", words_of(output))
        own_files = rf"`?{re.escape(str(self._folder))}/\w+\.txt[:\d]*`?( at position \d+)?"
        parts, lines = [f"{failure}. uv says:", re.sub(own_files, "the requirements", words)], self._lines_in(output)
        parts += [f"{line.place}: {shown(line.text)[:200]}" for line in lines[:_MOST_LINES]]
        if remarks := list(filter(None, (self.requirements.remarks.get(line.name) for line in lines))):
            advice = 'To take another version or index, name it beside "auto", as in packages=["auto", "torch==2.5.1"]'
            parts.append(f"{'. '.join(remarks)}. {advice}.")
        return SetupError("\n".join(dict.fromkeys(parts)))

    def _lines_in(self, output: Output) -> list[Line]:
        """The user's lines that uv's words are about, by their numbers in our files, their names or their paths."""
        numbered = re.findall(rf"{re.escape(str(self._folder))}/(requirement|constraint)s\.txt:(\d+)", output.err)
        lines = [line for kind, number in numbered for line in self.requirements.of_kind(kind)[int(number) - 1 :][:1]]
        names = set(map(normal_name, re.findall(r"[\w.-]*\w", output.err.replace(str(self._folder), ""))))
        return lines + [it for it in self._own_lines() if it.name in names or (it.address and it.address in output.err)]

    def _own_lines(self) -> Iterator[Line]:
        asked = self.requirements
        yield from asked.of_kind("requirement", "constraint")
        if asked.file and asked.file.name == "pyproject.toml":
            for number, text in enumerate(asked.text.splitlines(), 1):
                for item in re.findall(r"""(?:^|[\[,])\s*["'](\w[^"']*)""", text):
                    yield Line("requirement", item, f"{asked.file}, line {number}")


def _own_threading() -> str:
    return "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
