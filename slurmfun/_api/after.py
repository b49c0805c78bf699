"""What the option `after=` names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slurmfun._api import external_jobs
from slurmfun._api.job import Job, source_of
from slurmfun._errors import OptionError
from slurmfun._jobs.external import JobSource
from slurmfun._jobs.site import Site
from slurmfun._options import Layer
from slurmfun._program.inputs import Handle
from slurmfun._workspace.run_job import RunJob


def named_by_after(site: Site, options: Layer) -> list[Handle | JobSource]:
    earlier: list[Handle | JobSource] = []
    for each in _flattened(options.get("after", ())):
        if isinstance(each, str | int | Path) and not isinstance(each, bool):
            each = external_jobs.job(site, each, options)
        if not isinstance(each, Handle | Job):
            raise OptionError(f"after takes runs, calls, jobs and job ids, and not a {type(each).__name__}")
        if isinstance(each, Job) and isinstance(source_of(each), RunJob) and site.is_local:
            raise OptionError("after cannot wait for a local job. Give it the call, or the run.")
        earlier.append(source_of(each) if isinstance(each, Job) else each)
    return earlier


def _flattened(item: Any) -> list[Any]:
    is_many = isinstance(item, Sequence) and not isinstance(item, str | bytes)
    return [each for inner in item for each in _flattened(inner)] if is_many else [item]
