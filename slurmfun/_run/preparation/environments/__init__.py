"""Building the Python environment that `packages=` asks for.

The driver resolves the requirements for the cluster's platform, which gives a *lock*: each package with its version
and its hashes. The cluster installs that from an index. If it cannot, the driver fetches the wheels and uploads them.
An environment is named by its lock and its base interpreter, and is never changed once it is complete.
"""

import asyncio
import json
import os
import weakref
from collections.abc import Callable
from typing import Any

from slurmfun._errors import SetupError
from slurmfun._format.settings import Environment
from slurmfun._jobs.site import Site
from slurmfun._log import plural
from slurmfun._provision.requirements import Requirements, digest_of, packages_in, without_credentials
from slurmfun._run.directory import RunDirectory
from slurmfun._run.preparation.environments import indexes
from slurmfun._run.preparation.environments.cluster_side import ClusterSide
from slurmfun._run.preparation.environments.driver_side import DriverSide
from slurmfun._run.preparation.file_upload import Tell
from slurmfun._site import files, store

_REBUILT_WITHOUT_CREDENTIALS = (
    "The run's environment was gone, and was to be built again from its stored versions. Credentials are not stored "
    "with those, so if your requirements have some, give packages= to resubmit."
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
    """See to it that the run names a complete environment. Without `requirements`, the run's own lock is used."""
    link, layout = run.link, run.layout
    if requirements and requirements.digest() != environment.packages:
        requirements = None  # Some calls of an executor's run have an earlier environment.
    if requirements:
        settings = await asyncio.to_thread(indexes.describe, requirements)
        record = layout.resolution(digest_of([environment.name(), settings]))
    else:
        record = layout.lock(environment.packages)
    async with _turns.setdefault((site, record), asyncio.Lock()):
        stored = await link.call(files.read, record)
        known = json.loads(stored or "{}")
        if known.get("name") != environment.name() or not await _use(run, environment, known):
            if not requirements and "lock" not in known:
                raise SetupError(f"{record} is missing, which should have the run's packages. Resubmit with packages=.")
            try:
                wanted = requirements or Requirements(known["lock"], is_locked=True)
                known = await _build(site, run, environment, wanted, tell, inform)
            except SetupError as error:
                raise error if requirements else SetupError(f"{error}\n{_REBUILT_WITHOUT_CREDENTIALS}") from None
            await link.call(files.replace, layout.workdir, record, json.dumps(known).encode())
    await link.call(files.replace, run.root, layout.lock(environment.packages), json.dumps(known).encode())


async def _use(run: RunDirectory, environment: Environment, record: dict[str, Any]) -> bool:
    """Name the environment as the run's, which keeps it from being removed, and then see whether it is there."""
    await run.note_use(environment.name(), [path := f"{run.layout.environments}/{record['key']}"])
    return await run.link.call(store.is_environment, path)


async def _build(
    site: Site,
    run: RunDirectory,
    environment: Environment,
    requirements: Requirements,
    tell: Tell,
    inform: Callable[[str], None],
) -> dict[str, Any]:
    tell("looking for Python")
    cluster = await ClusterSide.inspect(site, run, environment, requirements, tell)
    with DriverSide(requirements, cluster.platform) as driver:
        python = await cluster.base_python(driver)
        tell("resolving")
        lock = await driver.resolve(python.version)
        packages = packages_in(lock)
        key = digest_of([packages, python, cluster.platform])
        record = {"name": environment.name(), "key": key, "lock": list(map(without_credentials, lock))}
        if await _use(run, environment, record):
            return record
        inform(f"an environment with {plural(len(packages), 'package')} is being built, which later runs will reuse")
        path = f"{run.layout.environments}/{key}"
        folder = f"{path}-{os.urandom(4).hex()}"
        try:
            await cluster.install(driver, python, lock, folder)
        except SetupError:
            await run.link.call(files.remove, folder)
            raise
    await run.link.call(store.publish_environment, folder, path)
    await _use(run, environment, record)
    return record
