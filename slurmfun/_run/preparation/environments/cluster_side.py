"""The login node's part in a build: finding the base interpreter and uv there, and installing a lock."""

import asyncio
import os
import re
from typing import NamedTuple, Self

from slurmfun._errors import SetupError
from slurmfun._format.settings import Environment
from slurmfun._jobs.site import Site
from slurmfun._log import logger, plural
from slurmfun._program.local_files import list_files
from slurmfun._program.other_python import THIS_VERSION
from slurmfun._provision.requirements import Requirements, packages_in
from slurmfun._run.directory import RunDirectory
from slurmfun._run.preparation import file_upload
from slurmfun._run.preparation.environments import indexes
from slurmfun._run.preparation.environments.driver_side import UV_SECONDS, DriverSide, words_of
from slurmfun._run.preparation.file_upload import Tell
from slurmfun._site import files
from slurmfun._site.link import Output
from slurmfun._submit.settings import default_python

_OLDEST_UV = (0, 8)
_GLIBC_KNOWN_TO_UV = (17, 28, *range(31, 41))
# A login node limits its users' threads, and one without a way out should say so soon.
_UV_DEFAULTS = {"RAYON_NUM_THREADS": "4", "UV_CONCURRENT_INSTALLS": "4", "UV_HTTP_RETRIES": "1"}

# Any Python can run this.
_PROBE = "import sys; print('slurmfun python %d.%d.%d %s' % (sys.version_info[:3] + (sys.executable,)))"
_EVERY_PYTHON = """\
IFS=: read -r -a slurmfun_path <<< "$PATH"
for slurmfun_directory in "${slurmfun_path[@]}"; do
    for slurmfun_python in "$slurmfun_directory"/python{3,3.[0-9],3.[0-9][0-9],}; do
        test -x "$slurmfun_python" && "$slurmfun_python" -c "$1"
    done
done"""
_MACHINE = """\
echo "slurmfun uv $(uv --version 2>/dev/null) at $(type -P uv)"
echo "slurmfun machine $(uname -m) $(getconf GNU_LIBC_VERSION)\""""


class Interpreter(NamedTuple):
    version: str
    path: str


class ClusterSide:
    platform: str | None = None  # uv's name for it. It is None where the driver runs on the cluster.

    def __init__(self, site: Site, run: RunDirectory, environment: Environment, tell: Tell) -> None:
        self._site, self._run, self._environment, self._tell = site, run, environment, tell
        self._variables: dict[str, str] = {}
        self._pythons: list[Interpreter] = []
        self._complaints = ""
        self._uv_path: str | None = None

    @classmethod
    async def inspect(
        cls, site: Site, run: RunDirectory, environment: Environment, requirements: Requirements, tell: Tell
    ) -> Self:
        self, link = cls(site, run, environment, tell), site.link
        await link.call(files.make_private, run.layout.environments)
        variables = ((await link.connect()).environment if site.host else requirements.variables) | environment.env
        self._variables = _UV_DEFAULTS | variables
        probe = _EVERY_PYTHON if self._may_choose_python else f'{environment.python} -c "$1"'
        output = await self._shell(f"{probe}\n{_MACHINE}", [_PROBE])
        self._pythons = [Interpreter(*each) for each in re.findall(r"slurmfun python (\S+) (.+)", output.out)]
        self._complaints = output.err.strip()[-500:]
        if not (machine := re.search(r"slurmfun machine (\S+) (?:glibc 2\.(\d+))?", output.out)):
            raise SetupError(f"setup= has failed on {self._place}, with exit code {output.code}. {self._complaints}")
        if site.host:
            glibc = max((each for each in _GLIBC_KNOWN_TO_UV if each <= int(machine[2] or 0)), default=None)
            self.platform = f"{machine[1]}-{f'manylinux_2_{glibc}' if glibc else 'unknown-linux-musl'}"
            own = re.search(r"slurmfun uv uv (\d+)\.(\d+).* at (/.+)", output.out)
            self._uv_path = own[3] if own and (int(own[1]), int(own[2])) >= _OLDEST_UV else None
        return self

    @property
    def _may_choose_python(self) -> bool:
        return self._environment.python == default_python(remote=True)

    @property
    def _place(self) -> str:
        return self._site.host or "this machine"

    async def base_python(self, driver: DriverSide) -> Interpreter:
        for python in self._pythons:
            if python.version.startswith(f"{THIS_VERSION}."):
                return python
        found = ", ".join(f"{each.version} at {each.path}" for each in dict.fromkeys(self._pythons))
        words = f"Found: {found}." if found else self._complaints
        if self._may_choose_python:
            self._tell(f"getting Python {THIS_VERSION}")
            # To make an environment, uv takes an interpreter that it has installed before, or downloads one.
            folder = f"{self._run.layout.environments}/{THIS_VERSION}-{os.urandom(4).hex()}"
            if (output := await self._uv(driver, ["venv", "--no-project", "--python", THIS_VERSION, folder])).code == 0:
                probe = _PROBE.replace("sys.executable", "sys._base_executable")
                output = await self._shell('"$@"', [f"{folder}/bin/python", "-c", probe])
            await self._site.link.call(files.remove, folder)
            if provided := re.search(r"slurmfun python (\S+) (.+)", output.out):
                return Interpreter(*provided.groups())
            words += f"\nuv could not provide one either:\n{words_of(output)}"
        lack = f"{self._place} has none" if self._may_choose_python else f"{self._environment.python} is not that"
        raise SetupError(
            f"the function is pickled by Python {THIS_VERSION}, so the environment needs that too, and "
            f"{lack}. Name one with python=, load one with setup=, "
            f"or use one of the cluster's versions here. {words}"
        )

    async def install(self, driver: DriverSide, python: Interpreter, lock: list[str], folder: str) -> None:
        packages = packages_in(lock)
        self._tell(f"installing {plural(len(packages), 'package')}")
        self._check(await self._uv(driver, ["venv", "--no-project", "--python", python.path, folder]))
        await self._site.link.call(files.write, folder, f"{folder}/lock.txt", "\n".join(packages).encode())
        install = ["pip", "install", "--python", f"{folder}/bin/python", "--no-deps", "--compile-bytecode"]
        if not packages or await self._install_from_index(driver, [*install, "-r", f"{folder}/lock.txt"], lock):
            return
        self._tell("fetching the wheels here, as the cluster cannot")
        wheels = await asyncio.to_thread(list_files, str(await driver.fetch_wheels(lock, python.version)))
        [copy] = await file_upload.upload(self._run, [wheels], self._tell, remember=False)
        self._tell(f"installing {plural(len(packages), 'package')}")
        if paths := [copy + path for path, entry in wheels.entries.items() if entry]:
            self._check(await self._uv(driver, [*install, "--offline", "--no-config", "--reinstall", *paths]))

    async def _install_from_index(self, driver: DriverSide, command: list[str], lock: list[str]) -> bool:
        """The cluster's own settings apply where the user's say nothing. The lock's hashes make any index safe."""
        link, settings = self._site.link, indexes.settings_in(lock)
        if not self._site.host:
            own = await asyncio.to_thread(indexes.pip_settings_here, self._variables)
        elif (remote := indexes.seen_from_elsewhere(settings)) is None:
            return False
        else:
            texts = await link.each(files.read_if_allowed, [(path,) for path in indexes.pip_files(self._variables)])
            own, settings = indexes.pip_settings(texts, self._variables), remote
        # These are variables, and not arguments, since any user of a login node can see those.
        variables = indexes.as_variables(own, self._variables) | indexes.as_variables(settings, {})
        variables |= {"UV_DEFAULT_INDEX": variables["UV_INDEX_URL"]} if "index-url" in settings else {}
        offline = ["--no-index"] * ("no-index" in own | settings)
        output = await self._uv(driver, [*command, "--index-strategy=unsafe-best-match", *offline], variables)
        if output.code != 0:
            logger.info("%s cannot install the packages from an index: %s", self._place, words_of(output))
        return output.code == 0

    def _check(self, output: Output) -> None:
        if output.code != 0:
            raise SetupError(f"the environment cannot be built on {self._place}. uv says:\n{words_of(output)}")

    async def _uv(self, driver: DriverSide, arguments: list[str], variables: dict[str, str] | None = None) -> Output:
        if self._uv_path is None:
            self._uv_path = await driver.uv_for_cluster()
            if self._site.host:
                listing = await asyncio.to_thread(list_files, self._uv_path)
                [self._uv_path] = await file_upload.upload(self._run, [listing], self._tell, remember=False)
        return await self._shell('exec "$@"', [self._uv_path, *arguments, "--color=never"], variables)

    async def _shell(self, script: str, arguments: list[str], variables: dict[str, str] | None = None) -> Output:
        """`setup` comes first, since the interpreter that it loads may need its variables."""
        setup = f'slurmfun_arguments=("$@")\nset --\nset -e\n{self._environment.setup}\nset +e'
        command = ["/bin/bash", "-c", f'{setup}\nset -- "${{slurmfun_arguments[@]}}"\n{script}', "slurmfun", *arguments]
        cwd = await self._site.full_path(self._environment.cwd)
        return await self._site.link.run(command, self._variables | (variables or {}), UV_SECONDS, cwd=cwd)
