"""What `slurmfun doctor` checks. Each finding that is not "ok" says what to do."""

from __future__ import annotations

import platform
import re
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from slurmfun._api import settings
from slurmfun._api.cluster import Cluster
from slurmfun._errors import ConnectError, SetupError, SlurmfunError, SubmitError, WaitTimeoutError
from slurmfun._format.events import Edition
from slurmfun._jobs.scheduler import AccountingOffError, UnavailableError
from slurmfun._jobs.slurm.scheduler import Slurm
from slurmfun._loop import block
from slurmfun._options import Layer
from slurmfun._runs import creation
from slurmfun._runs.site import Site

_OLDEST_SLURM = (20, 11)
_FIND_SLURM = "Put Slurm's commands on PATH (`module load slurm`), or name a login node with --host."


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "warning", "failed"]
    detail: str
    advice: str | None = None


def examine(cluster: Cluster, patience: float) -> Iterator[Finding]:
    """Stops at the first failure, since each check rests on those before it."""
    for finding in _findings(cluster, patience):
        yield finding
        if finding.result == "failed":
            return


def _findings(cluster: Cluster, patience: float) -> Iterator[Finding]:
    site = cluster._place.site(cluster._defaults)
    yield block(_connection(site))
    if isinstance(site.scheduler, Slurm):
        site.capture_environment()
        for check in (_version, _accounting, _limits):
            yield block(check(site.scheduler))
    elif not cluster._place.local:
        yield Finding("Slurm", "failed", "there is no sbatch on PATH, so work would run on this machine", _FIND_SLURM)
    yield block(_python(site, cluster._defaults))
    yield _test_job(cluster, patience)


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


async def _python(site: Site, options: Layer) -> Finding:
    version, remote = f"{sys.version_info.major}.{sys.version_info.minor}", bool(site.host)
    edition = Edition("", version, settings.default_python(remote=remote), "~", shared_disk=not remote)
    edition = settings.apply(edition, options, remote=remote)
    try:
        await creation.check_python(site, edition)
    except SetupError as error:
        advice = f"Give --python or --setup to reach a Python {version}, and put what works in the profile."
        return Finding("Python", "failed", str(error).partition("Name another")[0].strip(), advice)
    if remote:
        return Finding("Python", "ok", f"{edition.python} on {site.host} is {version}, as here")
    return Finding("Python", "ok", f"{platform.python_version()} here; jobs run {edition.python}")


def _test_job(cluster: Cluster, patience: float) -> Finding:
    workdir = cluster._place.catalog(cluster._defaults).workdir
    tiny = cluster.options(name="slurmfun-doctor", if_exists="new", time="2m", keep=True, progress=False)
    call = tiny.options(retries=None, checkpoint=None, max_continues=None).submit(socket.gethostname)
    try:
        with call.run:
            return Finding("test job", "ok", f"ran on {call.result(patience)}, which reads and writes {workdir}")
    except WaitTimeoutError:
        advice = "Give a longer --timeout, or a less busy --partition."
        return Finding("test job", "failed", f"it had not ended after {patience:g} s, and was cancelled", advice)
    except SubmitError as error:
        advice = "Give a --workdir that you can write to, and the --partition, --account or --qos that the site needs."
        return Finding("test job", "failed", str(error), advice)
    except SlurmfunError as error:
        advice = "Give a --workdir on a file system that the nodes share, and a --python or --setup that works there."
        return Finding("test job", "failed", str(error), advice)
    finally:
        if call.run._tracker.stored and call.run.done():
            call.run.delete()
