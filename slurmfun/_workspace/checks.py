"""What `slurmfun doctor` checks before its test job. Each finding that is not "ok" says what to do."""

import contextlib
import os
import platform
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Literal

from slurmfun._errors import ConnectError, SetupError, SlurmfunError
from slurmfun._format.settings import Environment
from slurmfun._jobs.scheduler import AccountingOffError, UnavailableError
from slurmfun._jobs.site import Site
from slurmfun._jobs.slurm.scheduler import Slurm
from slurmfun._loop import block
from slurmfun._modules.modules import PickledCode
from slurmfun._options import Layer, rules
from slurmfun._program.other_python import THIS_VERSION
from slurmfun._run.directory import RunDirectory
from slurmfun._run.preparation import upload
from slurmfun._run.preparation.preparer import Preparer
from slurmfun._site import files
from slurmfun._submit import settings
from slurmfun._submit.code import capture_code
from slurmfun._workspace.catalog import Catalog

_OLDEST_SLURM = (20, 11)
_FIND_SLURM = "Put Slurm's commands on PATH (`module load slurm`), or name a login node with --host."


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "warning", "failed"]
    detail: str
    advice: str | None = None


def findings(catalog: Catalog, options: Layer, *, is_local: bool) -> Iterator[Finding]:
    """Each check rests on those before it, so the caller should stop at the first that has failed."""
    yield block(_connection(site := catalog.site))
    if isinstance(site.scheduler, Slurm):
        for check in (_version, _accounting, _limits):
            yield block(check(site.scheduler))
    elif not is_local:
        yield Finding("Slurm", "failed", "there is no sbatch on PATH, so work would run on this machine", _FIND_SLURM)
    yield block(_workdir(catalog))
    if "packages" not in options:
        yield block(_python(site, options))
    yield block(_packages(catalog, options))


async def _connection(site: Site) -> Finding:
    try:
        await site.link.connect()
    except ConnectError as error:
        advice = f'See that `ssh {site.host}` logs in; if only that does, put ssh = "ssh" in the profile.'
        return Finding("connection", "failed", str(error), advice)
    return Finding("connection", "ok", f"logged in to {site.host}" if site.host else "this machine, without SSH")


async def _version(slurm: Slurm) -> Finding:
    try:
        words = await slurm.commands.ask("sbatch", "--version")
    except UnavailableError as error:
        return Finding("Slurm", "failed", str(error), _FIND_SLURM)
    if not (version := re.search(r"(\d+)\.(\d+)\S*", words)):
        return Finding("Slurm", "warning", "sbatch does not tell its version", "See that it is 20.11 or later.")
    if (int(version[1]), int(version[2])) < _OLDEST_SLURM:
        return Finding("Slurm", "failed", f"version {version[0]}", "Ask the administrator for 20.11 or later.")
    try:
        await slurm.queue("")
    except UnavailableError as error:
        advice = "Try again later; if `squeue` keeps failing, tell the administrator."
        return Finding("Slurm", "failed", f"version {version[0]} is not answering: {error}", advice)
    return Finding("Slurm", "ok", f"version {version[0]}")


async def _accounting(slurm: Slurm) -> Finding:
    advice = "Runs work without it, on the workers' own figures. For those of killed jobs, ask the administrator."
    try:
        await slurm.account("", ["1"])
    except AccountingOffError:
        return Finding("accounting", "warning", "this site keeps none", advice)
    except UnavailableError as error:
        return Finding("accounting", "warning", f"sacct is not answering: {error}", advice)
    return Finding("accounting", "ok", "sacct answers")


async def _limits(slurm: Slurm) -> Finding:
    try:
        config = await slurm.config("")
        user = (await slurm.commands.ask("id", "-un")).strip()
        limits = await slurm.commands.attempt("scontrol", "show", "assoc_mgr", f"users={user}", "flags=assoc")
    except UnavailableError as error:
        return Finding("limits", "warning", f"cannot be read: {error}", "Runs find them out as they submit.")
    if not config["ClusterName"]:
        return Finding("limits", "warning", "scontrol does not show them", "Runs find them out as they submit.")
    size = min(map(int, [config["MaxArraySize"], *re.findall(r"max_array_tasks=(\d+)", config["SchedulerParameters"])]))
    facts = [f"{size:,} tasks in an array" if size else "no job arrays"]
    own = "".join(part for part in limits.out.split("ClusterName=") if f" UserName={user}(" in part)
    for key, what in (("MaxSubmitJobs", "queued"), ("MaxJobs", "running")):
        if found := re.findall(rf"\b{key}=(\d+)", own):
            facts.append(f"{min(map(int, found)):,} jobs {what} at once")
    if not size:
        return Finding("limits", "warning", ", ".join(facts), "Each job costs an sbatch; use workers= for many calls.")
    return Finding("limits", "ok", ", ".join(facts))


@contextlib.asynccontextmanager
async def _draft(catalog: Catalog) -> AsyncIterator[RunDirectory]:
    """A folder like that of a new run, which is removed afterwards."""
    link, workdir = catalog.site.link, await catalog.site.full_path(catalog.workdir)
    draft = RunDirectory(link, f"{workdir}/.draft-{os.urandom(8).hex()}")
    try:
        await link.call(files.make_draft, draft.root)
        yield draft
    finally:
        with contextlib.suppress(SlurmfunError, OSError):
            await link.call(files.remove, draft.root)


async def _workdir(catalog: Catalog) -> Finding:
    try:
        async with _draft(catalog):
            return Finding("work directory", "ok", f"{catalog.workdir} can be written to, and can hold links")
    except OSError as error:
        advice = "Give a --workdir that you can write to, on a shared file system that has hard and symbolic links."
        return Finding("work directory", "failed", f"cannot store runs in {catalog.workdir}: {error.strerror}", advice)


def _environment(site: Site, options: Layer) -> Environment:
    """How a job would start Python. A profile's other options need not make sense until a map adds its own."""
    relevant = {name: options[name] for name in rules.stored_in("Environment") if name in options}
    return settings.for_new_run(relevant, None, remote=bool(site.host))[0]


async def _python(site: Site, options: Layer) -> Finding:
    version, environment = THIS_VERSION, _environment(site, options)
    try:
        await upload.check_python(site, environment, version)
    except SetupError as error:
        advice = f"Give --python or --setup to reach a Python {version}, and put what works in the profile."
        return Finding("Python", "failed", str(error).partition("Name another")[0].strip(), advice)
    if site.host:
        return Finding("Python", "ok", f"{environment.python} on {site.host} is {version}, as here")
    return Finding("Python", "ok", f"{platform.python_version()} here; jobs run {environment.python}")


async def _packages(catalog: Catalog, options: Layer) -> Finding:
    """This builds the environment, which the test job then finds. Without `packages`, it builds an empty one."""
    site, is_wanted = catalog.site, "packages" in options
    try:
        environment = _environment(site, options)
        code = capture_code(PickledCode(), {"packages": []} | options, environment, remote=bool(site.host))
        preparer = Preparer(site, lambda _: None, lambda: None, lambda _: None)
        async with _draft(catalog) as draft:
            await preparer.prepare(draft, [code.environment], code.needed)
    except (SlurmfunError, OSError) as error:
        if is_wanted:
            return Finding("packages", "failed", str(error), "Correct --packages, --python or --setup.")
        return Finding("packages", "warning", str(error), "That matters only for packages=. All else works.")
    if is_wanted:
        return Finding("packages", "ok", "the environment is built")
    return Finding("packages", "ok", "an empty environment can be built; to try yours, give --packages")
