"""What Hydra sees of slurmfun. The build installs a copy of this file as `hydra_plugins/slurmfun_launcher.py`.

Every Hydra program runs that copy as it starts, whichever launcher it uses. So nothing of slurmfun is imported here
until the launcher has been chosen. An editable install has a copy too: after editing this file, install again.
"""

from collections.abc import Sequence
from typing import Any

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


class _LazyConfig(ConfigNode):
    """The config `hydra/launcher=slurmfun`. `ConfigStore.store` would want all its fields at once."""

    def __init__(self) -> None:
        self.name, self.group, self.package, self.provider = "slurmfun.yaml", "hydra/launcher", None, "slurmfun"

    @property
    def node(self) -> DictConfig:  # type: ignore[override]
        from slurmfun._hydra.fields import default_config

        return default_config(f"{__name__}.{SlurmfunLauncher.__name__}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is an ordinary config, so another launcher can send Hydra's state to a machine without slurmfun."""
        return ConfigNode, (self.name, self.node, self.group, self.package, self.provider)


ConfigStore.instance().repo.setdefault("hydra", {}).setdefault("launcher", {})["slurmfun.yaml"] = _LazyConfig()
