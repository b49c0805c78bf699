"""Where the jobs of some calls start, and with which variables. The cache compares those between runs."""

import hashlib
import posixpath
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from slurmfun._core.run.view import Variables
from slurmfun._format.dependencies import variables as variable_states
from slurmfun._format.layout import RecordingPlan
from slurmfun._format.settings import Settings
from slurmfun._jobs.site import Site
from slurmfun._options import Resources


class JobConditions(NamedTuple):
    directory: str
    values: dict[str, str]  # Of the variables.
    foreign: list[str]  # The variables that this process would give otherwise than the one that asked for the calls.


async def of(site: Site, settings: Settings, resources: Resources, inherited: Variables) -> JobConditions:
    environment = settings.environment
    chdir = (await site.with_full_paths(resources)).get("chdir", ".")
    directory = posixpath.normpath(posixpath.join(await site.full_path(environment.cwd), str(chdir)))
    if inherited is None:
        inherited = (await site.link.connect()).environment
    texts = f"{environment.setup}\n{resources.get('export', '')}"
    values = variable_states.values_for_job(inherited, environment.env, texts)
    return JobConditions(directory, values, _foreign(environment.inherited, inherited, values))


def _foreign(states: dict[str, str] | None, inherited: Mapping[str, str], values: dict[str, str]) -> list[str]:
    """One that `env=` or `setup=` gives its value is the same whoever submits the job."""
    names = [] if states is None else variable_states.listed({*states, *values})
    return [
        name
        for name in names
        if values.get(name) == inherited.get(name)
        and not variable_states.has_state(name, (states or {}).get(name, variable_states.UNSET), values)
    ]


def recording_plan(
    site: Site, id: str, settings: Settings, resources: Resources, conditions: JobConditions
) -> RecordingPlan | None:
    if not settings.policy.cache:
        return None
    environment, modules, counts_code = settings.environment, settings.program.modules, settings.policy.cache is True
    starters = [str(resources["container"])] if "container" in resources else []
    starters += [environment.python] if len(shlex.split(environment.python)) > 1 else []
    # Without a shared disk, nothing else shows that the jobs would now find other libraries first.
    code = [*starters, "" if modules.shared_disk else "$PYTHONPATH"] if counts_code else []
    salt = hashlib.sha256(id.encode()).hexdigest()[:8]
    return RecordingPlan(
        counts_code=counts_code,
        directory=conditions.directory,
        variables={name: variable_states.state_of(name, conditions.values, salt) for name in conditions.values},
        commands=[environment.setup, "$TZ", *code],  # The C library reads that one for Python.
        path=modules.path,
        packages=bool(environment.packages),
        container=bool(starters),
        is_local=site.is_local,
    )
