"""Turning what stands under `hydra.launcher` into a cluster and its options."""

import dataclasses
from collections.abc import Callable
from typing import Any

from hydra.utils import get_method
from omegaconf import DictConfig, OmegaConf

from slurmfun._api.cluster import Cluster, configured
from slurmfun._errors import OptionError
from slurmfun._hydra.fields import LEFT_OUT, PLACE
from slurmfun._log import logger
from slurmfun._options import OWN_OPTIONS, Layer, merge, normalize, values
from slurmfun._options.profiles import _retry_table, profile_for

Fields = dict[str, Any]

_FUNCTIONS = ("initializer", "per_call")  # A config can only name a function.


def fields_of(config: DictConfig) -> Fields:
    """The fields that have a value, as plain Python objects."""
    fields = OmegaConf.to_container(config.hydra.launcher, resolve=True, throw_on_missing=True)
    assert isinstance(fields, dict)
    return {str(name): value for name, value in fields.items() if value is not None and name != "_target_"}


def cluster_for(fields: Fields) -> Cluster:
    """The cluster that these fields choose, with their options as its defaults."""
    layer = _layer({name: value for name, value in fields.items() if name not in PLACE})
    name = values.line(fields["profile"], "profile") if "profile" in fields else None
    local = values.boolean(fields["local"], "local") if "local" in fields else None
    if local and "host" in fields:
        raise OptionError("local=true and host exclude each other. Keep one.")
    profile = profile_for(name, fields.get("host"), local)
    ssh, options = fields.get("ssh", profile.ssh), merge(profile.options, layer)
    return configured(Cluster(), dataclasses.replace(profile, ssh=ssh, options=options))


def _layer(options: Fields) -> Layer:
    for name in options.keys() & LEFT_OUT.keys():
        raise OptionError(f"{name} cannot be used: {LEFT_OUT[name]}.")
    options = options | {name: _function(options[name], name) for name in _FUNCTIONS if type(options.get(name)) is str}
    if not isinstance(options.get("retries"), dict):
        return normalize(options)
    # YAML reads the bare word `on` as true, even in a key.
    table = {"on" if key is True else key: value for key, value in options.pop("retries").items()}
    return normalize(options) | {"retries": _retry_table(table, "retries")}


def _function(name: str, option: str) -> Callable[..., Any]:
    try:
        return get_method(name)
    except (ImportError, ValueError) as error:
        raise OptionError(f"{option}={name!r} must name a function, as in mymodule.myfunction. {error}") from None


class TaskResources:
    """Finds what a task asks of Slurm beyond what the whole sweep does.

    A task's fields can differ from the sweep's through an interpolation, or through a config group that is swept over.
    """

    def __init__(self, fields: Fields, per_call: Any) -> None:
        self._fields, self._per_call = fields, per_call
        self._warned: set[str] = set()

    def of(self, config: DictConfig, overrides: str) -> Fields:
        own = fields_of(config)
        changed = {name for name in own.keys() | self._fields.keys() if own.get(name) != self._fields.get(name)}
        shared = changed & {*PLACE, *OWN_OPTIONS}
        for name in sorted(shared - self._warned):
            logger.warning(
                "hydra.launcher.%s differs between tasks, but only Slurm's options can. Every task gets %r.",
                name,
                self._fields.get(name),
            )
        self._warned |= shared
        return {name: own.get(name) for name in changed - shared} | self._from_per_call(config.hydra.job.num, overrides)

    def _from_per_call(self, number: int, overrides: str) -> Fields:
        if self._per_call is None:
            return {}
        if callable(self._per_call):
            return dict(self._per_call(overrides) or {})
        if number >= len(self._per_call):
            raise OptionError(f"per_call has no entry for task {number}. Give it one for each task of the sweep.")
        return dict(self._per_call[number])
