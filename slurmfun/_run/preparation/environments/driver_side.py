"""uv on the driver's machine, which has the user's index settings and credentials: it resolves, and fetches wheels."""

import asyncio
import os
import re
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Self

from uv import find_uv_bin

from slurmfun._errors import SetupError
from slurmfun._jobs.site import local_link
from slurmfun._program.other_python import THIS_VERSION
from slurmfun._provision.requirements import Requirements, lines_of_pylock, without_credentials
from slurmfun._run.preparation.environments import indexes, wheels
from slurmfun._site.link import Output

UV_SECONDS = 3600
_MOST_WORDS = 3000  # Characters, of what uv has said.


def words_of(output: Output) -> str:
    words = output.err.strip()[-_MOST_WORDS:] if output.code is not None else f"uv had not ended after {UV_SECONDS} s"
    return without_credentials(words)


class DriverSide:
    def __init__(self, requirements: Requirements, platform: str | None) -> None:
        """`platform` is uv's name for the cluster's, or None if the jobs' is this machine's."""
        self._requirements, self._platform = requirements, platform
        self._temporary = tempfile.TemporaryDirectory(prefix="slurmfun-", ignore_cleanup_errors=True)
        self._folder = Path(self._temporary.name)
        self._pip = indexes.pip_settings_here(requirements.variables)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._temporary.cleanup()

    async def resolve(self, version: str) -> list[str]:
        """The lock, for this version of Python. It starts with the options that say where its packages are."""
        asked, failure = self._requirements, "the packages cannot be resolved"
        if asked.is_locked:
            lines = asked.lines
        elif asked.project.lower().endswith(".lock"):
            export = ["export", "--frozen", "--format=pylock.toml", "--no-default-groups", "--python", sys.executable]
            lines = list(lines_of_pylock(await self._uv(export, failure), Path(asked.directory)))
        else:
            sources = [asked.project] if asked.project else [self._write("requirements.txt", asked.lines)]
            sources += ["--constraint", self._write("constraints.txt", asked.constraints)] if asked.constraints else []
            options = ["--generate-hashes", "--no-header", "--no-annotate", "--emit-index-url", "--emit-find-links"]
            options += ["--refresh"] * bool(asked.local_projects)  # uv would not notice every change to what they need.
            text = await self._uv(["pip", "compile", *sources, *options, *self._target(version)], failure)
            lines = [" ".join(line.split()) for line in text.replace("\\\n", "").splitlines() if line.strip()]
            lines[:0] = [f"--extra-index-url {url}" for url in asked.indexes]  # uv leaves out the explicit ones.
        is_offline = "no-index" in self._pip or "--no-index" in asked.lines
        return ["--no-index"] * is_offline + [line for line in lines if not _is_local_project(line)]

    async def fetch_wheels(self, lock: list[str], version: str) -> Path:
        """Gives a folder that has them."""
        failure = "the packages cannot be fetched for the cluster"
        await self._install(["--requirement", self._write("lock.txt", lock)], self._folder / "all", version, failure)
        await asyncio.to_thread(wheels.repack, self._folder / "all", folder := self._folder / "wheels")
        return folder

    async def uv_for_cluster(self) -> str:
        """The path of a uv that runs there."""
        is_alike = sys.platform == "linux" and (self._platform or "").startswith(f"{os.uname().machine}-manylinux")
        if is_alike or self._platform is None:
            return find_uv_bin()
        failure = f"the cluster has no uv, and none can be fetched for {self._platform}"
        await self._install([f"uv=={metadata.version('uv')}"], self._folder / "uv", THIS_VERSION, failure)
        return str(self._folder / "uv/bin/uv")

    async def _install(self, what: list[str], prefix: Path, version: str, failure: str) -> None:
        await self._uv(["pip", "install", *what, "--no-deps", "--prefix", str(prefix), *self._target(version)], failure)

    def _target(self, version: str) -> list[str]:
        platform = ["--python-platform", self._platform] if self._platform else []
        return ["--python", sys.executable, "--python-version", version, *platform]

    def _write(self, name: str, lines: list[str]) -> str:
        (path := self._folder / name).write_text("\n".join(lines), "utf-8")
        return str(path)

    async def _uv(self, arguments: list[str], failure: str) -> str:
        asked = self._requirements
        command = [find_uv_bin(), *arguments, "--color=never", *["--no-index"] * ("no-index" in self._pip)]
        variables = asked.variables | indexes.as_variables(self._pip, asked.variables)
        if any(line.startswith("--extra-index-url") for line in asked.lines) or arguments[1] == "install":
            variables = {"UV_INDEX_STRATEGY": "unsafe-best-match"} | variables
        output = await local_link().run(command, variables, UV_SECONDS, cwd=asked.directory)
        if output.code == 0:
            return output.out
        words = words_of(output)
        remarks = [text for name, text in asked.remarks.items() if re.search(rf"(?<![\w-]){name}(?![\w-])", words)]
        advice = ' To take another version or index, name it beside "auto", as in packages=["auto", "torch==2.5.1"].'
        raise SetupError(f"{failure}. uv says:\n{words}" + (f"\n{'. '.join(remarks)}.{advice}" if remarks else ""))


def _is_local_project(line: str) -> bool:
    """It travels as code, so only what it needs is installed."""
    is_local = line.startswith("-e ") or not re.match(r"-|[\w.-]+(==| @ (?!file:))", line)
    return is_local and not re.search(r"--hash=|\.(whl|tar\.gz|zip)\b", line)
