"""Running one of Hydra's tasks in a job."""

import copy
import os

from hydra.core.utils import JobReturn, configure_log, run_job
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from slurmfun._hydra.state import HydraState


class TaskRunner:
    """The function of a sweep's run. It holds what all tasks share, and so that is stored only once."""

    def __init__(self, context: HydraContext, function: TaskFunction, name: str, *, is_remote: bool) -> None:
        self.__name__ = name  # The run is named after this. Unlike with `name=`, two sweeps may then run at once.
        self._context, self._function, self._is_remote = context, function, is_remote
        self._state = HydraState()

    def __call__(self, overrides: str, config: DictConfig) -> JobReturn:
        """The config has the overrides already. They are an argument so that people can tell the calls apart."""
        self._state.restore()
        config = copy.deepcopy(config)  # Hydra changes it, and makes part of it read-only.
        if self._is_remote:  # The directory that the script was started in is on another machine.
            config.hydra.runtime.cwd = os.getcwd()
        try:
            ended = run_job(
                task_function=self._function,
                config=config,
                job_dir_key="hydra.sweep.dir",
                job_subdir_key="hydra.sweep.subdir",
                hydra_context=self._context,
            )
        finally:
            use_hydras_logging(self._context, config)  # This closes the task's log file.
        # Hydra has caught any exception. Reading the value raises it again, so that slurmfun can report it and retry.
        _ = ended.return_value
        return ended


def use_hydras_logging(context: HydraContext, config: DictConfig) -> None:
    """Log as Hydra does outside a task. From Hydra 1.4 on, the context says which handlers a config may name."""
    allowed = {name: getattr(context, name) for name in ["execution_whitelist"] if hasattr(context, name)}
    configure_log(config.hydra.hydra_logging, config.hydra.verbose, **allowed)
