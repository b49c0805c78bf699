"""The login node's part in a build: finding the base interpreter and uv there, and installing a lock."""

import asyncio
import os
import re
from typing import Self

from slurmfun._errors import SetupError
from slurmfun._format.settings import Environment
from slurmfun._jobs.site import Site
from slurmfun._log import logger, plural
from slurmfun._program.local_files import list_files
from slurmfun._program.other_python import THIS_VERSION
from slurmfun._provision.packages import locks, settings
from slurmfun._provision.packages.locks import Package
from slurmfun._provision.packages.requirements import Requirements, digest_of
from slurmfun._run.directory import RunDirectory
from slurmfun._run.preparation.environments.driver_side import UV_SECONDS, DriverSide, Interpreter, words_of
from slurmfun._run.preparation.file_upload import Copy, Tell, uploaded
from slurmfun._site import files, store
from slurmfun._site.link import Output
from slurmfun._submit.settings import default_python

_OLDEST_UV = (0, 13)
_GLIBC_KNOWN_TO_UV = (17, 28, *range(31, 41))
# A login node limits its users' threads, and one without a way out should say so soon.
_UV_DEFAULTS = {"RAYON_NUM_THREADS": "4", "UV_CONCURRENT_INSTALLS": "4", "UV_HTTP_RETRIES": "1"}

# Any Python can run this.
_PROBE = (
    "import sys; print('slurmfun python %d.%d.%d%s %s' % "
    "(sys.version_info[:3] + ('t' * ('t' in getattr(sys, 'abiflags', '')), sys.executable)))"
)
_FOUND_PYTHON = re.compile(r"slurmfun python ([\d.]+)(t?) (.+)")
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
# This is given the scratch folder, the environment's folder, and the command. In a project's space, files that are
# linked from uv's cache would keep the user's own group. If the build is given up meanwhile, its scratch is gone.
_IN_SCRATCH = """\
cd "$1" || exit
[[ -g . ]] && export UV_LINK_MODE=${UV_LINK_MODE:-copy}
"${@:3}"
slurmfun_code=$?
[[ -d $1 ]] || rm -rf "$2"
exit $slurmfun_code"""


class ClusterSide:
    """uv runs in a scratch folder, where it finds only those of a project's settings that it is given."""

    platform: str | None = None  # uv's name for it. It is None where the driver runs on the cluster.

    def __init__(self, site: Site, run: RunDirectory, environment: Environment, tell: Tell) -> None:
        self._site, self._link = site, site.link
        self._run, self._environment, self._tell = run, environment, tell
        self._scratch, self._folder = (f"{run.layout.environments}/build-{os.urandom(8).hex()}" for _ in range(2))
        self._variables: dict[str, str] = {}
        self._pythons: list[Interpreter] = []
        self._complaints = ""
        self._uv_path: str | None = None
        self._published = ""

    async def __aenter__(self) -> Self:
        await self._link.call(files.make_private, self._run.layout.environments)
        await self._link.call(files.make_private, self._scratch)
        await self._write("pyproject.toml", settings.for_installing([], {}))
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._link.call(files.remove, self._scratch)
        await self._link.call(store.discard_unless_published, self._folder, self._published)

    async def inspect(self, asked: Requirements) -> None:
        site, environment = self._site, self._environment
        own = (await self._link.connect()).environment if site.host else asked.variables_for_uv()
        self._variables = _UV_DEFAULTS | own | environment.env
        probe = _EVERY_PYTHON if self._may_choose_python else f'{environment.python} -c "$1"'
        output = await self._shell(f"{probe}\n{_MACHINE}", [_PROBE])
        self._pythons = [Interpreter(*each) for each in _FOUND_PYTHON.findall(output.out)]
        self._complaints = output.err.strip()[-500:]
        if not (machine := re.search(r"slurmfun machine (\S+) (?:glibc 2\.(\d+))?", output.out)):
            raise SetupError(f"setup= has failed on {self._place}, with exit code {output.code}. {self._complaints}")
        if site.host:
            glibc = max((each for each in _GLIBC_KNOWN_TO_UV if each <= int(machine[2] or 0)), default=None)
            self.platform = f"{machine[1]}-{f'manylinux_2_{glibc}' if glibc else 'unknown-linux-musl'}"
            uv = re.search(r"slurmfun uv uv (\d+)\.(\d+).* at (/.+)", output.out)
            self._uv_path = uv[3] if uv and (int(uv[1]), int(uv[2])) >= _OLDEST_UV else None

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
            output = await self._uv(driver, ["venv", "--no-project", "--python", THIS_VERSION, "trial"])
            if output.code == 0:
                probe = _PROBE.replace("sys.executable", "sys._base_executable")
                output = await self._shell('"$@"', [f"{self._scratch}/trial/bin/python", "-c", probe])
            if provided := _FOUND_PYTHON.search(output.out):
                return Interpreter(*provided.groups())
            words += f"\nuv could not provide one either:\n{words_of(output)}"
        lack = f"{self._place} has none" if self._may_choose_python else f"{self._environment.python} is not that"
        raise SetupError(
            f"the function is pickled by Python {THIS_VERSION}, so the environment needs that too, and "
            f"{lack}. Name one with python=, load one with setup=, "
            f"or use one of the cluster's versions here. {words}"
        )

    async def build(self, driver: DriverSide, python: Interpreter, packages: list[Package], path: str) -> None:
        """Those of PyPI come first, since others may need them to be built."""
        self._tell(f"installing {plural(len(packages), 'package')}")
        self._check(await self._uv(driver, ["venv", "--no-project", "--python", python.path, self._folder]))
        setups = {each["name"]: digest_of(self._environment.setup) for each in packages if self._environment.setup}
        await self._write("pyproject.toml", settings.for_installing(driver.requirements.uv_tables, setups))
        unreached, complaints = [], []
        for host in sorted(set(map(locks.host_of, packages)), key=lambda host: (host != locks.PUBLIC_HOST, host)):
            group = [package for package in packages if locks.host_of(package) == host]
            output = await self._install_from(driver, host, group) if host or not self._site.host else None
            if output is None or output.code != 0:
                unreached += group
            if output and output.code != 0:
                complaints.append(f"uv on {self._place} says:\n{words_of(output)}")
                logger.info("some packages are fetched by this process, since %s", complaints[-1])
        if unreached:
            try:
                await self._carry(driver, python, unreached)
            except SetupError as error:
                raise SetupError("\n".join([str(error), *complaints[:1]])) from None
        self._published = path
        await self._link.call(store.publish_environment, self._folder, path, len(packages))

    async def _install_from(self, driver: DriverSide, host: str, packages: list[Package]) -> Output:
        """A cluster may have a mirror of PyPI, so it is asked for those packages by name. The hashes make that safe."""
        is_public, asked = host == locks.PUBLIC_HOST, driver.requirements
        name = "pins.txt" if is_public else "pylock.toml"
        await self._write(name, "\n".join(map(locks.pin_of, packages)) if is_public else locks.as_toml(packages))
        # Credentials are variables, and not arguments, since any user of a login node can see those.
        flags, variables = settings.flags(asked.lines, "no-binary", "only-binary"), {}
        own = asked.of_kind("no-index")
        if self._site.host:
            paths = settings.pip_files(self._variables, self._variables.get("VIRTUAL_ENV", ""))
            texts = await self._link.each(files.read_if_allowed, [(path,) for path in paths])
            own = list(settings.pip_lines(texts, self._variables))
            variables = settings.with_options(self._variables, own)
            variables |= {} if is_public else settings.for_another_machine(asked.variables_for_uv())
        return await self._install(driver, ["-r", name, *flags, *settings.flags(own, "no-index")], variables)

    async def _carry(self, driver: DriverSide, python: Interpreter, packages: list[Package]) -> None:
        self._tell("fetching the wheels here, as the cluster cannot")
        folder = await driver.fetch_wheels(packages, python)
        copy = await asyncio.to_thread(lambda: Copy([list_files(str(folder))], remember=False))
        async with uploaded(self._run, [copy], self._tell):
            self._tell(f"installing {plural(len(packages), 'package')}")
            paths = [f"{self._run.layout.copies}/{copy.name}{path}" for path, content in copy.tree.items() if content]
            self._check(await self._install(driver, ["--offline", "--no-config", *paths], {}))

    async def _install(self, driver: DriverSide, arguments: list[str], variables: dict[str, str]) -> Output:
        """uv's cache may have been purged in part too, and uv does not notice that."""
        command = ["pip", "install", "--python", f"{self._folder}/bin/python", "--no-deps", "--compile-bytecode"]
        output = await self._uv(driver, command + arguments, variables)
        if output.code == 0 and not await self._link.call(store.has_listed_files, self._folder):
            return await self._uv(driver, [*command, *arguments, "--no-cache", "--reinstall"], variables)
        return output

    async def _write(self, name: str, text: str) -> None:
        await self._link.call(files.replace, self._scratch, f"{self._scratch}/{name}", text.encode())

    def _check(self, output: Output) -> None:
        if output.code != 0:
            raise SetupError(f"the environment cannot be built on {self._place}. uv says:\n{words_of(output)}")

    async def _uv(self, driver: DriverSide, arguments: list[str], variables: dict[str, str] | None = None) -> Output:
        if self._uv_path is None:
            self._uv_path = path = await driver.uv_for_cluster()
            if self._site.host:
                copy = await asyncio.to_thread(lambda: Copy([list_files(path)], remember=False))
                async with uploaded(self._run, [copy], self._tell):
                    self._uv_path = f"{self._run.layout.copies}/{copy.name}/{os.path.basename(path)}"
        command = [self._uv_path, *arguments, "--color=never"]
        return await self._shell(_IN_SCRATCH, [self._scratch, self._folder, *command], variables)

    async def _shell(self, script: str, arguments: list[str], variables: dict[str, str] | None = None) -> Output:
        """`setup` comes first, since the interpreter that it loads may need its variables."""
        setup = f'slurmfun_arguments=("$@")\nset --\nset -e\n{self._environment.setup}\nset +e'
        command = ["/bin/bash", "-c", f'{setup}\nset -- "${{slurmfun_arguments[@]}}"\n{script}', "slurmfun", *arguments]
        cwd = await self._site.full_path(self._environment.cwd)
        return await self._link.run(command, self._variables | (variables or {}), UV_SECONDS, cwd=cwd)
