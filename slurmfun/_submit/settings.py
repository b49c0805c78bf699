"""How options become a run's stored settings, and the checks that depend on their values or on the place."""

import dataclasses
import functools
import json
import math
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from slurmfun._errors import OptionError
from slurmfun._format import slots
from slurmfun._format.dependencies import variables
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Environment, Policy
from slurmfun._options import (
    OWN_OPTIONS,
    Layer,
    Resources,
    amount_of,
    count_gpus,
    format_duration,
    learned_options,
    merge,
    normalize,
    rules,
    several_tasks,
)

T = TypeVar("T", Environment, Policy)

MAX_SLICES = 1_000_000

_SALT = os.urandom(4).hex()


def default_python(*, remote: bool) -> str:
    return "python3" if remote else shlex.quote(sys.executable)


def with_absolute_paths(layer: Layer) -> Layer:
    paths = [os.path.abspath(path) if os.path.exists(path) else path for path in layer.get("ship") or ()]
    return layer | {"ship": paths} if paths else layer


def inherited_states(inherited: Mapping[str, str] | None) -> dict[str, str] | None:
    """By these, another process that submits the run's jobs can tell which of its own variables differ."""
    return None if inherited is None else _states_of(tuple(inherited.items()))


@functools.lru_cache(maxsize=1)  # An executor asks for each group of calls.
def _states_of(items: tuple[tuple[str, str], ...]) -> dict[str, str]:
    values = variables.values_for_job(dict(items), {}, "")
    return {name: variables.state_of(name, values, _SALT) for name in variables.listed(values)}


def for_new_run(options: Layer, inherited: Mapping[str, str] | None, *, remote: bool) -> tuple[Environment, Policy]:
    directory = "~" if remote else os.getcwd()
    environment = Environment(default_python(remote=remote), directory, inherited=inherited_states(inherited))
    return override(environment, Policy(), with_absolute_paths(options), remote=remote)


def override(environment: Environment, policy: Policy, layer: Layer, *, remote: bool) -> tuple[Environment, Policy]:
    """Put these options in place of the stored ones. None gives an option its default."""

    def changed(stored: T, defaults: T) -> T:
        names = layer.keys() & rules.stored_in(type(stored).__name__)
        return dataclasses.replace(stored, **{n: getattr(defaults, n) if layer[n] is None else layer[n] for n in names})

    if layer.get("packages") is not None:  # What is stored for it is known only once the requirements have been read.
        layer = {name: value for name, value in layer.items() if name != "packages"}
    if layer.get("env"):
        layer = layer | {"env": environment.env | layer["env"]}
    if isinstance(layer.get("unattended"), dict):
        layer = layer | {"unattended": _for_follow_up(layer["unattended"])}
    if layer.get("slots", policy.slots) and not layer.get("workers", policy.workers):
        layer = layer | {"workers": 1}
    layer = rules.with_dependents_unset(layer)
    in_force = vars(environment) | vars(policy) | layer
    rules.check_needs(layer, in_force)
    rules.check_exclusions(in_force)
    return changed(environment, Environment(default_python(remote=remote), "")), changed(policy, Policy())


def _for_follow_up(options: Mapping[str, Any]) -> Layer:
    try:
        layer = normalize(options)
    except OptionError as error:
        raise OptionError(f"in unattended=: {error}") from None
    for name in layer.keys() & {*OWN_OPTIONS, "begin", "dependency", "hold", "output", "error", "open_mode"}:
        raise OptionError(f"unattended= takes the follow-up job's partition, time and the like, and not {name}")
    rules.refuse_auto(layer, "the follow-up job")
    return layer


def check(policy: Policy, resources: Resources, calls: int, *, local: bool) -> None:
    """Refuse what cannot work together, so that nothing is silently ignored."""
    for name in {"output", "error", "open_mode"} & resources.keys():
        raise OptionError(f"{name} cannot be given: logs go in the run directory, and call.job.log() reads them")
    rules.check_exclusions(vars(policy) | resources)
    if policy.chunksize and calls > policy.chunksize * MAX_SLICES:
        raise OptionError(
            f"chunksize={policy.chunksize} makes more than {MAX_SLICES:,} chunks; give a larger one, or leave it out"
        )
    wide = several_tasks(resources)
    if wide and not (policy.launch or policy.slots):
        raise OptionError(
            f'{wide[0]}={resources[wide[0]]} gives a job several tasks. Say launch="srun" to run the call on each, '
            'launch="once" to run it once, or slots="auto" to run a call on each CPU; for threads or processes on one '
            "node, use cpus= instead."
        )
    if policy.checkpoint and policy.workers and not policy.slots:
        raise OptionError(
            "checkpoint cannot go with workers=, since it needs a job for each call, or a slot; use max_running= or "
            "slots="
        )
    _check_auto(policy, learned_options(resources))
    if policy.slots:
        slots.count(policy.slots, _capacity(resources), asked_for_gpus=count_gpus(resources) > 0)
    if policy.checkpoint:
        _check_checkpoint(policy.checkpoint, resources)
    if local:
        if policy.launch == "srun":
            raise OptionError('launch="srun" needs Slurm; on this machine, launch="once" runs the call as one rank')
        for name in {"dependency", "begin", "hold", "deadline", "signal"} & resources.keys():
            raise OptionError(f"{name} needs Slurm, and this work would run in local processes")


def _check_auto(policy: Policy, learned: list[str]) -> None:
    if "time" in learned and policy.workers:
        raise OptionError(
            'time="auto" cannot go with workers= or slots=, since a worker takes calls for as long as it may. Give '
            "time= for each job, and time_per_call= for each call."
        )
    if "time" in learned and policy.checkpoint:
        raise OptionError('time="auto" cannot go with checkpoint=, whose jobs are meant to reach their limit.')
    if "mem" in learned and slots.memory_of(policy.slots):
        raise OptionError(
            'mem="auto" cannot go with the "mem" of slots=, since the memory of a job then decides how many slots it '
            "has. Give slots= a count, or give mem= an amount."
        )


def _capacity(resources: Resources) -> slots.Capacity:
    """The most that a job can have on a node. What it does not ask for, a site may give it all the same."""
    is_whole, tasks = bool(resources.get("exclusive")), resources.get("ntasks_per_node", resources.get("ntasks", 1))
    may_have_more = {"mincpus", "cpus_per_gpu", "ntasks_per_socket", "ntasks_per_core", "ntasks_per_gpu"}
    cpus = 0 if is_whole or may_have_more & resources.keys() else int(resources.get("cpus_per_task", 0)) * int(tasks)
    gpus = 0 if is_whole or "gpus_per_socket" in resources else count_gpus(resources)
    return slots.Capacity(*(figure or math.inf for figure in (cpus, gpus, amount_of(resources, "mem"))))


def _check_checkpoint(lead: int, resources: Resources) -> None:
    if 0 < (limit := amount_of(resources, "time")) <= lead:
        raise OptionError(
            f"checkpoint={format_duration(lead)} would warn the call as it starts, since its time limit is "
            f"{format_duration(limit)}. Give a shorter lead, or more time."
        )


class PerCall:
    """Sorts calls into groups with equal resources."""

    def __init__(self, resources: Resources) -> None:
        self._base = resources
        self._groups: dict[str, tuple[Resources, Ranges]] = {}
        self.count = 0

    def add(self, overrides: Mapping[str, Any] | None) -> None:
        index = self.count
        try:
            if not isinstance(overrides, Mapping | None):
                raise OptionError(f"it must give a dict of options, not a {type(overrides).__name__}")
            layer = normalize(overrides or {})
            for name in OWN_OPTIONS & layer.keys():
                raise OptionError(
                    f"{name} is the whole run's option; only Slurm's options, such as mem, can differ between calls"
                )
        except OptionError as error:
            raise OptionError(f"per_call, for call {index}: {error}") from None
        resources = merge(self._base, layer)
        self._groups.setdefault(json.dumps(resources, sort_keys=True), (resources, Ranges()))[1].add(index, index + 1)
        self.count += 1

    def add_each(self, rows: Iterable[tuple[Any, ...]], options_for: Callable[..., Any]) -> Iterator[tuple[Any, ...]]:
        for row in rows:
            self.add(options_for(row))
            yield row

    def batches(self) -> list[tuple[Resources, Ranges]]:
        return list(self._groups.values())
