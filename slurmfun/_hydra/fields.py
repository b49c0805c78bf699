"""The fields under `hydra.launcher`: where the jobs go, and slurmfun's options."""

import functools

from omegaconf import DictConfig, OmegaConf

from slurmfun._options import Options
from slurmfun._options.keywords import RULES

# These say where the jobs go. `profile` is slurmfun's, and hides the sbatch option of that name.
PLACE = ("profile", "host", "ssh", "local")

# The options that the launcher does not take, each with the reason.
LEFT_OUT = {name: rules.not_for_hydra for name, rules in RULES.items() if rules.not_for_hydra}


@functools.cache
def default_config(target: str) -> DictConfig:
    """Every field is null, which leaves the choice to the profile."""
    names = [*PLACE, *sorted(Options.__annotations__.keys() - LEFT_OUT.keys())]
    config = OmegaConf.create({"_target_": target} | dict.fromkeys(names))
    # Hydra then lets any key through. So `env.NAME=1` needs no plus sign, and slurmfun can say what a slip should be.
    OmegaConf.set_struct(config, False)
    return config
