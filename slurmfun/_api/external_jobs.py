"""What is not a function: batch scripts, jobs known by their ids, and estimates."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from slurmfun._api.job import Job
from slurmfun._api.results import error_for
from slurmfun._errors import ConnectError, OptionError
from slurmfun._jobs import scripts
from slurmfun._jobs.external import ExternalJob
from slurmfun._jobs.groups import FailedJob
from slurmfun._jobs.scheduler import Estimate, JobRequest, UnavailableError, first_cluster
from slurmfun._jobs.site import Site
from slurmfun._log import printable
from slurmfun._loop import soon
from slurmfun._options import Layer, Options, one_node_for_gpus, resources_of, rules, without_auto
from slurmfun._site.retry import retry_on
from slurmfun._workspace.catalog import Catalog

_JOB_ID = re.compile(r"(?:Submitted batch job )?0*([1-9]\d*(?:_\d+)?)(?:(?:;| on cluster )(\S+))?")
_ESTIMATE_SECONDS = 30
_LARGEST_ID = 2**31 - 1


def sbatch(
    catalog: Catalog,
    script: str,
    args: Iterable[object],
    id_file: str | os.PathLike[str] | None,
    options: Layer,
) -> Job:
    site = _slurm(catalog.site, "a batch script")
    words = [os.fspath(arg) if isinstance(arg, os.PathLike) else str(arg) for arg in args]
    if "\n" in script or any("\0" in word for word in (script, *words)):
        raise OptionError("sbatch takes the path of a script, and arguments without NUL characters")
    rules.refuse_auto(options, "a batch script")
    resources = ({"job_name": options["name"]} if "name" in options else {}) | resources_of(options)
    script = os.path.abspath(script) if os.path.exists(script) else script
    request = JobRequest(script, resources, "~" if site.host else os.getcwd(), catalog.variables, words)
    source = ExternalJob(site, "", options.get("poll_interval"))
    id_path = None if id_file is None else Path(id_file).expanduser().absolute()
    work = scripts.submit(source, request, catalog.workdir, options.get("env", {}), id_path)
    soon(site.background_tasks.start, work)
    return Job(source)


def job(site: Site, id: str | int | Path, options: Layer) -> Job:
    _slurm(site, "a job id")
    text = _read_id_file(id) if isinstance(id, os.PathLike) else str(id).strip()
    if not (match := _JOB_ID.fullmatch(text)):
        where = f" (in {id})" if isinstance(id, os.PathLike) else "; for a file that holds one, pass a Path"
        raise OptionError(f"{text[:80]!r} is not a job id such as 123 or 123_4{where}")
    if max(map(int, match[1].split("_"))) > _LARGEST_ID:  # squeue would refuse the whole query, for every job.
        raise OptionError(f"{text!r} is too large for a job id")
    cluster = match[2] or first_cluster(resources_of(options))
    return Job(ExternalJob.with_id(site, cluster, match[1], options.get("poll_interval")))


def _read_id_file(path: Path) -> str:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError) as error:
        raise OptionError(f"cannot read a job id from {path}: {getattr(error, 'strerror', error)}") from None
    if not text:
        raise OptionError(f"the job id file {path} is empty")
    return text


def _slurm(site: Site, what: str) -> Site:
    if site.is_local:
        raise OptionError(f"{what} needs Slurm: put its commands on PATH, or name a login node with Cluster(host)")
    return site


def raise_failure(failed: FailedJob | None) -> None:
    if failed:
        error = error_for(failed.failure, Job(failed.source))
        if failed.quoted_logs:
            error.add_note(printable(failed.quoted_logs))
        raise error


async def earliest(site: Site, alternatives: list[tuple[Options, Layer]]) -> Estimate:
    estimates = [await _estimate(site, options, layer) for options, layer in alternatives]
    starts = [(estimate.start.timestamp(), estimate) for estimate in estimates if estimate.start]
    if not starts:
        return replace(estimates[0], reason="\n".join(dict.fromkeys(str(estimate.reason) for estimate in estimates)))
    # The questions were asked one after another, so "now" differs by a moment. A tie goes to the first.
    soonest = min(start for start, _ in starts)
    return next(estimate for start, estimate in starts if start <= soonest + len(starts))


async def _estimate(site: Site, options: Options, layer: Layer) -> Estimate:
    resources = await site.with_full_paths(one_node_for_gpus(without_auto(resources_of(layer)), layer.get("launch")))
    try:
        return await retry_on(
            lambda: site.scheduler.estimate(resources, options),
            UnavailableError,
            for_seconds=_ESTIMATE_SECONDS,
        )
    except UnavailableError as error:
        raise ConnectError(f"Slurm is not answering: {error}") from None
