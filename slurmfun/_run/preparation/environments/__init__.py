"""Building the Python environment that `packages=` asks for.

uv resolves the user's requirements on the driver, for the cluster's platform, which gives a *lock*. The cluster
installs each package from where the lock has it. The driver fetches and uploads those that the cluster cannot reach.
An environment is named by its lock and its base interpreter, and is never changed once it is complete.
"""

import asyncio
import functools
import json
import weakref
from collections.abc import Awaitable, Callable

from slurmfun._errors import SetupError
from slurmfun._format.settings import Environment
from slurmfun._jobs.site import Site
from slurmfun._log import plural
from slurmfun._provision.packages.requirements import Requirements
from slurmfun._run.directory import RunDirectory
from slurmfun._run.preparation.environments import records
from slurmfun._run.preparation.environments.cluster_side import ClusterSide
from slurmfun._run.preparation.environments.driver_side import DriverSide
from slurmfun._run.preparation.environments.records import Record
from slurmfun._run.preparation.file_upload import Tell
from slurmfun._site import files
from slurmfun._site.shared.environments import is_whole

_REBUILT_WITHOUT_CREDENTIALS = (
    "The run's environment had lost files, and was to be built again from its stored versions. Credentials and "
    "addresses are not stored with those, so if your requirements have some, give packages= to resubmit."
)

# Runs that start together, as the stages of a pipeline do, take turns. So the first builds, and the others find it.
_turns: weakref.WeakValueDictionary[tuple[Site, str], asyncio.Lock] = weakref.WeakValueDictionary()


async def provide(
    site: Site,
    run: RunDirectory,
    environment: Environment,
    requirements: Requirements | None,
    tell: Tell,
    inform: Callable[[str], None],
) -> None:
    """See to it that the run names a whole environment. Without `requirements`, the run's own lock is used."""
    link, layout = run.link, run.layout
    if requirements and requirements.digest() != environment.packages:
        requirements = None  # Some calls of an executor's run have an earlier environment.
    path = layout.resolution(environment.name()) if requirements else layout.lock(environment.packages)
    async with _turns.setdefault((site, path), asyncio.Lock()):
        record = await _read_record(run, path, requirements)
        is_settled = record and record["name"] == environment.name() and not (requirements and record["is_dynamic"])
        if not (record and is_settled and await _use(run, environment, record["key"])):
            build = functools.partial(_build, site, run, environment, tell, inform, record["lock"] if record else [])
            record = await build(requirements) if requirements else await _build_again(build, record, path)
            await link.call(files.replace, layout.workdir, path, json.dumps(record).encode())
    await link.call(files.replace, run.root, layout.lock(environment.packages), json.dumps(record).encode())


async def _read_record(run: RunDirectory, path: str, requirements: Requirements | None) -> Record | None:
    """None if it is lost, or if the requirements no longer mean what they did."""
    stored = await run.link.call(files.read, path)
    try:
        record: Record = json.loads(stored or "")
    except ValueError:
        return None
    return record if not requirements or await asyncio.to_thread(records.is_current, record, requirements) else None


async def _build_again(build: Callable[[Requirements], Awaitable[Record]], record: Record | None, path: str) -> Record:
    if record is None:
        raise SetupError(f"{path} is missing, which should have the run's packages. Resubmit with packages=.")
    try:
        return await build(await asyncio.to_thread(records.requirements_of, record))
    except SetupError as error:
        raise SetupError(f"{error}\n{_REBUILT_WITHOUT_CREDENTIALS}") from None


async def _use(run: RunDirectory, environment: Environment, key: str) -> bool:
    """Name the environment as the run's, which keeps it from being removed, and then see whether it is whole."""
    await run.note_use(environment.name(), [path := f"{run.layout.environments}/{key}"])
    return await run.link.call(is_whole, path)


async def _build(
    site: Site,
    run: RunDirectory,
    environment: Environment,
    tell: Tell,
    inform: Callable[[str], None],
    earlier: list[str],
    requirements: Requirements,
) -> Record:
    """The versions in the `earlier` pins are kept, as far as the requirements allow."""
    async with ClusterSide(site, run, environment, tell) as cluster:
        tell("looking for Python")
        await cluster.inspect(requirements)
        with DriverSide(requirements, cluster.platform) as driver:
            python = await cluster.base_python(driver)
            tell("resolving")
            before = await asyncio.to_thread(records.states_before, requirements)
            lock = await driver.resolve(python, earlier)
            machine = [python, cluster.platform]
            record = await asyncio.to_thread(records.make, requirements, before, lock, environment, machine)
            if not await _use(run, environment, record["key"]):
                count = plural(len(lock.packages), "package")
                inform(f"an environment with {count} is being built, which later runs will reuse")
                await cluster.build(driver, python, lock.packages, f"{run.layout.environments}/{record['key']}")
    return record
