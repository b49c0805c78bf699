"""Putting a run's files on the cluster, with the package and the Python that its jobs need."""

import asyncio
import re
from collections.abc import Awaitable
from shlex import quote

from slurmfun._errors import SetupError, SubmitError
from slurmfun._format.layout import Files
from slurmfun._format.settings import Environment, Settings
from slurmfun._jobs.site import Site
from slurmfun._options import with_env
from slurmfun._provision import bundle
from slurmfun._run.directory import RunDirectory
from slurmfun._site import files
from slurmfun._site.link import Link, despite_outages

_SETUP_SECONDS = 300


async def add_files(
    site: Site, directory: RunDirectory, settings: Settings, contents: Files, offsets: dict[str, int] | None = None
) -> None:
    function = settings.program.function

    async def upload() -> None:
        has_package, _ = await _together(
            directory.link.call(files.prepare, directory.root, directory.layout.packages, function.package),
            check_python(site, settings.environment, function.python_version),
        )
        if not has_package and function.package != bundle.name():
            raise SubmitError(
                f"{directory.layout.packages}/{function.package}, which this run's jobs import, is gone; "
                "resubmit with fn= to store the function again"
            )
        writes = [] if has_package else [add_bundle(directory.link, directory.layout.packages)]
        await _together(directory.write(contents, offsets), *writes)

    await despite_outages(upload)


async def add_bundle(link: Link, folder: str) -> None:
    data = await asyncio.to_thread(bundle.build)
    await link.call(files.replace, folder, f"{folder}/{bundle.name()}", data)


async def _together(*steps: Awaitable[object]) -> list[object]:
    """Unlike a plain gather, this leaves nothing still writing while a failure is cleaned up after."""
    results = await asyncio.gather(*steps, return_exceptions=True)
    for error in (result for result in results if isinstance(result, BaseException)):
        raise error
    return results


async def check_python(site: Site, environment: Environment, version: str) -> None:
    """From a laptop, a wrong interpreter is the likeliest mistake, and should not cost a wait in the queue."""
    python, key = environment.python, (environment.python, environment.setup, version)
    if not site.host or environment.packages or key in site.checked_pythons:
        return
    variables = (await site.link.connect()).environment | environment.env
    probe = quote('import sys; print("slurmfun found Python %d.%d" % sys.version_info[:2])')
    script, cwd = f"{environment.setup}\nexec {with_env(python)} -S -c {probe}", await site.full_path(environment.cwd)
    output = await site.link.run(["/bin/bash", "-c", script], variables, _SETUP_SECONDS, cwd=cwd)
    advice = "Name another interpreter with python=..., or load one with setup=..."
    if not (found := re.search(r"slurmfun found Python (\S+)", output.out)):
        raise SetupError(f"cannot run {python} on {site.host}: {output.err.strip()[-500:]}\n{advice}")
    if found[1] != version:
        raise SetupError(
            f"{python} on {site.host} is Python {found[1]}, but the function is pickled by Python {version}, "
            f"and the two must match. {advice}"
        )
    site.checked_pythons.add(key)
