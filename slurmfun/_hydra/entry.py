"""What Hydra sees of slurmfun. The build installs a copy of this file as `hydra_plugins/slurmfun_launcher.py`.

Every Hydra program runs that copy as it starts, whichever launcher it uses. So nothing of slurmfun is imported here
until the launcher has been chosen. An editable install has a copy too: after editing this file, install again.
"""

from collections.abc import Sequence
from typing import Any, Self

from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class SlurmfunLauncher(Launcher):
    """Hydra accepts a launcher only if its class is defined inside `hydra_plugins`."""

    def __init__(self, **_fields: object) -> None:
        """The fields are read from the whole config in `setup`, where Hydra does not reword an error."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from slurmfun._hydra.sweep import Sweep

        self._sweep = Sweep(hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._sweep.run_batch(job_overrides, initial_job_idx)


_TARGET = f"{__name__}.{SlurmfunLauncher.__name__}"


class _LazyConfig(ConfigNode):
    """The config `hydra/launcher=slurmfun`. `ConfigStore.store` would want all its fields at once."""

    def __init__(self) -> None:
        self.name = "slurmfun.yaml"
        self.group = "hydra/launcher"
        self.package = None
        self.provider = "slurmfun"

    @property
    def node(self) -> DictConfig:  # type: ignore[override]
        from slurmfun._hydra.fields import default_config

        return default_config(_TARGET)

    def __copy__(self) -> ConfigNode:
        """Hydra makes a shallow copy of a config that has been chosen, and assigns to its `node`."""
        return ConfigNode(self.name, self.node, self.group, self.package, self.provider)

    def __deepcopy__(self, memo: object) -> Self:
        """Other launchers make a deep copy of every config, and that must not import slurmfun."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """They also pickle every config, for a machine that may lack slurmfun. So the pickle has only Hydra's classes.

        Where slurmfun is installed, Hydra runs this file again after loading it, which brings the fields back.
        """
        return ConfigNode, (self.name, DictConfig({"_target_": _TARGET}), self.group, self.package, self.provider)


ConfigStore.instance().repo.setdefault("hydra", {}).setdefault("launcher", {})["slurmfun.yaml"] = _LazyConfig()
