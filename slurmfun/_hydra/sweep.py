"""Sending a sweep's tasks to slurmfun, and giving their outcomes back to Hydra."""

import contextlib
import copy
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any, cast

from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from slurmfun._api.access import access_of
from slurmfun._api.cluster import parts_of
from slurmfun._api.run import Run
from slurmfun._errors import RunExistsError, RunNotFoundError, SerializationError, SlurmfunError, SubmitError
from slurmfun._fingerprints import Fingerprinter
from slurmfun._hydra.options import TaskResources, cluster_for, fields_of
from slurmfun._hydra.task import TaskRunner, use_hydras_logging
from slurmfun._log import logger, plural
from slurmfun._options import Options


class Sweep:
    """Each batch that the sweeper hands over becomes one run, with a call for each task."""

    def __init__(self, context: HydraContext, function: TaskFunction, config: DictConfig) -> None:
        self._context, self._function, self._config = context, function, config
        with _reported_briefly():
            fields = fields_of(config)
            self._cluster = cluster_for(fields)
        self._destination, self._options = parts_of(self._cluster)
        self._resources = TaskResources(fields, self._options.get("per_call"))

    def run_batch(self, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        use_hydras_logging(self._context, self._config)
        _quieten_asyncssh()
        # This also settles the time in the directory's name, before the tasks' configs are made from this one.
        os.makedirs(str(self._config.hydra.sweep.dir), exist_ok=True)
        if not batch:
            return []
        logger.info("Sending %s to slurmfun", plural(len(batch), "task"))
        labels, configs = [], []
        for number, overrides in enumerate(batch, first_number):
            labels.append(" ".join(filter_overrides(overrides)))
            configs.append(self._compose(overrides, number))
            logger.info("\t#%d : %s", number, labels[-1])
        with _reported_briefly():
            run = self._start(labels, configs, first_number)
        outcomes = zip(run.result(return_exceptions=True), configs, strict=True)
        ended = [_failure(each, config) if isinstance(each, BaseException) else each for each, config in outcomes]
        if self._options.get("stop_on_error") and (cause := access_of(run).first_failure()) is not None:
            # Reading the value raises the error. The sweeper would raise the first in order, often a cancellation.
            _ = ended[cause].return_value
        return ended

    def _compose(self, overrides: Sequence[str], number: int) -> DictConfig:
        """Doing this here means that a job needs no config files, and that editing them changes no waiting task."""
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        config.hydra.job.num = number
        config.hydra.job.id = str(number)  # Slurm's id would not do, since the tasks of one worker would share it.
        return config

    def _start(self, labels: list[str], configs: list[DictConfig], first_number: int) -> Run[JobReturn]:
        resources = list(map(self._resources.of, configs, labels))
        # A task's config has the sweep's directory in it, so no two sweeps have the same calls.
        options: Options = {"per_call": resources if any(resources) else None, "cache": False}
        if first_number and "name" in self._options:  # Or `if_exists` would take an earlier batch for this one.
            options["name"] = f"{self._options['name']}-{first_number}"
        if "name" in self._options:
            self._note_function(configs)
        if self._options.get("if_exists") == "attach":
            if found := self._attach(options.get("name") or self._options["name"], labels, configs):
                return found
            options["if_exists"] = "error"
        is_remote = bool(self._destination.host)
        runner = TaskRunner(self._context, self._function, self._config.hydra.job.name, is_remote=is_remote)
        run = self._cluster.map(runner, labels, configs, **options)
        try:
            run.submitted()
        except SubmitError:
            run.cancel()  # Slurm may have accepted the tasks that ask for other resources.
            raise
        return run

    def _note_function(self, configs: list[DictConfig]) -> None:
        """Put a digest of the task function in the configs, for a later sweep of the same name to compare."""
        with contextlib.suppress(SerializationError):
            digest = Fingerprinter(counts_code=True).digest_of_function(self._function, None)
            for config in configs:
                with open_dict(config.hydra.runtime):
                    config.hydra.runtime.slurmfun_function = digest

    def _attach(self, name: str, labels: list[str], configs: list[DictConfig]) -> Run[JobReturn] | None:
        """`map` cannot tell whether it is the same sweep, since Hydra's own part of each config has the time in it."""
        try:
            run: Run[JobReturn] = self._cluster.attach(name)
        except RunNotFoundError:
            return None
        stored = [call.arguments() for call in run.calls]
        if [each[0] for each in stored] != labels or not all(map(_is_same_task, (each[1] for each in stored), configs)):
            raise RunExistsError(
                f"if_exists=attach has found run {run.id}, which has other tasks or another function. "
                "Give another name."
            )
        return run


def _is_same_task(stored: DictConfig, wanted: DictConfig) -> bool:
    old, new = (cast(dict[str, Any], OmegaConf.to_container(each)) for each in (stored, wanted))
    functions = {each.pop("hydra")["runtime"].get("slurmfun_function") for each in (old, new)}
    return old == new and len(functions - {None}) <= 1


def _quieten_asyncssh() -> None:
    """Hydra shows every library's INFO lines, and asyncssh has one for each step of a login."""
    if (ssh_logger := logging.getLogger("asyncssh")).level == logging.NOTSET:
        ssh_logger.setLevel(logging.WARNING)


def _failure(error: BaseException, config: DictConfig) -> JobReturn:
    """What Hydra would have made of a task that raised this error."""
    own_config = copy.deepcopy(config)
    with read_write(own_config), open_dict(own_config):
        del own_config["hydra"]
    hydra_config = OmegaConf.masked_copy(config, "hydra")
    hydra_config.hydra._set_parent(config)  # Its interpolations may lead into the task's own config.
    failure = JobReturn(
        overrides=list(config.hydra.overrides.task),
        cfg=own_config,
        hydra_cfg=hydra_config,
        task_name=config.hydra.job.name,
        status=JobStatus.FAILED,
    )
    failure.return_value = error
    return failure


@contextlib.contextmanager
def _reported_briefly() -> Iterator[None]:
    """Hydra prints an exception of this class without a traceback, which would only hide the message."""
    try:
        yield
    except SlurmfunError as error:
        raise CompactHydraException(f"hydra.launcher (slurmfun): {error}") from error
