"""Building the Python environment that `packages=` asks for.

uv resolves the user's requirements on the driver, for the cluster's platform, which gives a *lock*. The cluster
installs each package from where the lock has it. The driver fetches and uploads those that the cluster cannot reach.
An environment is named by its lock and its base interpreter, and is never changed once it is complete.
"""

from __future__ import annotations

import asyncio
import json
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from slurmfun._errors import SetupError
from slurmfun._format.settings import Environment
from slurmfun._jobs.site import Site
from slurmfun._log import plural
from slurmfun._run.directory import RunDirectory
from slurmfun._run.preparation.file_upload import Tell
from slurmfun._site import files
from slurmfun._site.shared.environments import is_whole

if TYPE_CHECKING:  # A follow-up job has neither uv nor what these import, and must still find a whole environment.
    from slurmfun._provision.packages.requirements import Requirements
    from slurmfun._run.preparation.environments.records import Record

_NOT_BUILT_AGAIN = (
    "The run's environment had lost files, and was to be built again from its stored versions. Credentials and "
    "addresses are not stored with those, so if your requirements have some, give packages= to resubmit."
)

# Runs that start together, as the stages of a pipeline do, take turns. So the first builds, and the others find it.
_turns: weakref.WeakValueDictionary[tuple[Site, str], asyncio.Lock] = weakref.WeakValueDictionary()


class Provider:
    """Sees to it that one run names a whole environment for these settings."""

    def __init__(
        self, site: Site, run: RunDirectory, environment: Environment, tell: Tell, inform: Callable[[str], None]
    ) -> None:
        self._site, self._run, self._environment = site, run, environment
        self._tell, self._inform = tell, inform

    async def provide(self, requirements: Requirements | None) -> None:
        """Without `requirements`, the run's own lock is used."""
        run, environment = self._run, self._environment
        own = run.layout.lock(environment.packages)
        if requirements and requirements.digest() == environment.packages:
            record = await self._for_requirements(requirements)
        else:  # Some calls of an executor's run have an earlier environment.
            record = await self._for_lock(own)
        await run.link.call(files.replace, run.root, own, json.dumps(record).encode())

    async def _for_requirements(self, requirements: Requirements) -> Record:
        from slurmfun._run.preparation.environments import records

        layout = self._run.layout
        path = layout.resolution(self._environment.name())
        async with _turns.setdefault((self._site, path), asyncio.Lock()):
            record = await self._read(path)
            if record and not await asyncio.to_thread(records.is_current, record, requirements):
                record = None
            if record and not record["is_dynamic"] and await self._use(record):
                return record
            record = await self._build(requirements, record["lock"] if record else [])
            await self._run.link.call(files.replace, layout.workdir, path, json.dumps(record).encode())
        return record

    async def _for_lock(self, path: str) -> Record:
        if (record := await self._read(path)) is None:
            raise SetupError(f"{path} is missing, which should have the run's packages. Resubmit with packages=.")
        if record["name"] == self._environment.name() and await self._use(record):
            return record
        try:
            from slurmfun._run.preparation.environments import records

            return await self._build(await asyncio.to_thread(records.requirements_of, record), record["lock"])
        except (SetupError, ImportError) as error:
            raise SetupError(f"{error}\n{_NOT_BUILT_AGAIN}") from None

    async def _read(self, path: str) -> Record | None:
        stored = await self._run.link.call(files.read, path)
        try:
            record: Record = json.loads(stored or "")
        except ValueError:
            return None
        return record

    async def _use(self, record: Record) -> bool:
        """Name the environment as the run's, which keeps it from being removed, and then see whether it is whole."""
        await self._run.note_use(self._environment.name(), [self._path_of(record)])
        return await self._run.link.call(is_whole, self._path_of(record))

    def _path_of(self, record: Record) -> str:
        return f"{self._run.layout.environments}/{record['key']}"

    async def _build(self, requirements: Requirements, earlier: list[str]) -> Record:
        """The versions in the `earlier` pins are kept, as far as the requirements allow."""
        from slurmfun._run.preparation.environments import records
        from slurmfun._run.preparation.environments.cluster_side import ClusterSide
        from slurmfun._run.preparation.environments.driver_side import DriverSide

        async with ClusterSide(self._site, self._run, self._environment, self._tell) as cluster:
            self._tell("looking for Python")
            await cluster.inspect(requirements)
            with DriverSide(requirements, cluster.platform) as driver:
                python = await cluster.base_python(driver)
                self._tell("resolving")
                before = await asyncio.to_thread(records.states_before, requirements)
                lock, machine = await driver.resolve(python, earlier), [python, cluster.platform]
                record = await asyncio.to_thread(records.make, requirements, before, lock, self._environment, machine)
                if not await self._use(record):
                    count = plural(len(lock.packages), "package")
                    self._inform(f"an environment with {count} is being built, which later runs will reuse")
                    await cluster.build(driver, python, lock.packages, self._path_of(record))
        return record
