"""The login node's part in a build: finding the base interpreter and uv there, and installing a lock."""

import asyncio
import os
import re
from collections.abc import Mapping
from typing import Self

from slurmfun._errors import SetupError
from slurmfun._format.layout import COPY_FILES
from slurmfun._format.settings import Environment
from slurmfun._jobs.site import Site
from slurmfun._log import logger, plural
from slurmfun._program.local_files import digest_of, list_files
from slurmfun._program.other_python import THIS_VERSION
from slurmfun._provision.packages import locks, settings
from slurmfun._provision.packages.locks import Package
from slurmfun._provision.packages.requirements import Requirements
from slurmfun._run.directory import RunDirectory
from slurmfun._run.preparation.environments.driver_side import UV_SECONDS, DriverSide, Interpreter, words_of
from slurmfun._run.preparation.file_upload import Copy, Tell, uploaded
from slurmfun._site import files
from slurmfun._site.link import Output
from slurmfun._site.shared.environments import has_listed_files, publish
from slurmfun._submit.settings import default_python

Texts = Mapping[str, str]

_NONE: Texts = {}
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
# This is given the scratch folder, the environment's folder, and the command. It outlives a driver that dies or gives
# the build up, so it tidies up itself: the files in the scratch folder may hold credentials. In a project's space,
# files that are linked from uv's cache would keep the user's own group.
_IN_SCRATCH = f"""\
cd "$1" || exit
trap 'rm -f "$1"/*.*; {{ [[ -d $1 ]] && kill -0 $PPID; }} || rm -rf "$1" "$2"' EXIT
unset {" ".join(settings.NOT_FOR_INSTALLING)}
[[ -g . ]] && export UV_LINK_MODE=${{UV_LINK_MODE:-copy}}
UV_NO_WRAP=1 "${{@:3}}\""""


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
        self._is_published = False

    async def __aenter__(self) -> Self:
        await self._link.call(files.make_private, self._run.layout.environments)
        await self._link.call(files.make_private, self._scratch)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._link.call(files.remove, self._scratch)
        if not self._is_published:
            await self._link.call(files.remove, self._folder)

    async def inspect(self, asked: Requirements) -> None:
        site, environment = self._site, self._environment
        own = (await self._link.connect()).environment if site.host else asked.variables_for_installing()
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
        self._is_published = True
        await self._link.call(publish, self._folder, path, len(packages))

    async def _install_from(self, driver: DriverSide, host: str, packages: list[Package]) -> Output:
        """A cluster may have a mirror of PyPI, so it is asked for those packages by name. The hashes make that safe."""
        is_public, asked, setup = host == locks.PUBLIC_HOST, driver.requirements, self._environment.setup
        name = "pins.txt" if is_public else "pylock.toml"
        setups = {package["name"]: digest_of(setup) for package in packages if setup}
        texts = {
            name: "\n".join(map(locks.pin_of, packages)) if is_public else locks.as_toml(packages),
            "pyproject.toml": settings.for_installing(asked.uv_tables, setups),
        }
        own, variables = asked.of_kind("no-index"), {}
        if self._site.host:  # Credentials are not arguments, since any user of a login node can see those.
            paths = settings.pip_files(self._variables, self._variables.get("VIRTUAL_ENV", ""))
            found = await self._link.each(files.read_if_allowed, [(path,) for path in paths])
            own = list(settings.pip_lines(found, self._variables))
            variables = settings.with_options(self._variables, own)
            variables |= {} if is_public else settings.for_another_machine(asked.variables_for_installing())
        flags = [*settings.flags(asked.lines, "no-binary", "only-binary"), *settings.flags(own, "no-index")]
        return await self._install(driver, ["-r", name, *flags], variables, texts)

    async def _carry(self, driver: DriverSide, python: Interpreter, packages: list[Package]) -> None:
        self._tell("fetching the wheels here, as the cluster cannot")
        folder = await driver.fetch_wheels(packages, python)
        copy = await asyncio.to_thread(lambda: Copy([list_files(str(folder))], remember=False))
        async with uploaded(self._run, [copy], self._tell):
            self._tell(f"installing {plural(len(packages), 'package')}")
            paths = [f"{self._run.layout.copies}/{copy.name}{path}" for path, content in copy.tree.items() if content]
            self._check(await self._install(driver, ["--offline", "--no-config", *paths], {}, {}))

    async def _install(self, driver: DriverSide, what: list[str], variables: Texts, texts: Texts) -> Output:
        """uv's cache may have been purged in part too, and uv does not notice that."""
        command = ["pip", "install", "--python", f"{self._folder}/bin/python", "--no-deps", "--compile-bytecode", *what]
        output = await self._uv(driver, command, variables, texts)
        if output.code == 0 and not await self._link.call(has_listed_files, self._folder):
            return await self._uv(driver, [*command, "--no-cache", "--reinstall"], variables, texts)
        return output

    def _check(self, output: Output) -> None:
        if output.code != 0:
            raise SetupError(f"the environment cannot be built on {self._place}. uv says:\n{words_of(output)}")

    async def _uv(
        self, driver: DriverSide, arguments: list[str], variables: Texts = _NONE, texts: Texts = _NONE
    ) -> Output:
        """`texts` are the files that the scratch folder is to have, by their names."""
        if self._uv_path is None:
            self._uv_path = path = await driver.uv_for_cluster()
            if self._site.host:
                copy = await asyncio.to_thread(lambda: Copy([list_files(path)], remember=False))
                async with uploaded(self._run, [copy], self._tell):
                    self._uv_path = f"{self._run.layout.copies}/{copy.name}{COPY_FILES}/{os.path.basename(path)}"
        texts = {"pyproject.toml": "[tool.uv]", **texts}  # With that, uv looks for no settings in the folders above.
        writes = [(self._scratch, f"{self._scratch}/{name}", text.encode()) for name, text in texts.items()]
        await self._link.each(files.replace, writes)
        command = [self._uv_path, *arguments, "--color=never"]
        return await self._shell(_IN_SCRATCH, [self._scratch, self._folder, *command], variables)

    async def _shell(self, script: str, arguments: list[str], variables: Texts = _NONE) -> Output:
        """`setup` comes first, since the interpreter that it loads may need its variables."""
        setup = f'slurmfun_arguments=("$@")\nset --\nset -e\n{self._environment.setup}\nset +e'
        command = ["/bin/bash", "-c", f'{setup}\nset -- "${{slurmfun_arguments[@]}}"\n{script}', "slurmfun", *arguments]
        cwd = await self._site.full_path(self._environment.cwd)
        return await self._link.run(command, {**self._variables, **variables}, UV_SECONDS, cwd=cwd)
