"""Carrying to a job what the script has registered with Hydra and OmegaConf, such as configs and resolvers."""

from collections.abc import Callable
from typing import Any

from hydra.core.singleton import Singleton
from omegaconf import OmegaConf

_RESOLVERS = "omegaconf_resolvers"
_REGISTERING_METHODS = ("register_new_resolver", "register_resolver")


class HydraState:
    def __init__(self) -> None:
        self._state: dict[str, Any] | None = Singleton.get_state()

    def restore(self) -> None:
        """This acts only once in a job, so that what one task registers is still there for the next."""
        if self._state is None:
            return
        state, self._state = self._state, None
        present = Singleton.get_state()[_RESOLVERS]  # A module or the initializer has registered these in the job.
        Singleton.set_state(state | {_RESOLVERS: present | state[_RESOLVERS]})
        carried = state[_RESOLVERS].keys() - present.keys()
        for method in _REGISTERING_METHODS:
            setattr(OmegaConf, method, staticmethod(_passing_over(carried, getattr(OmegaConf, method))))


def _passing_over(carried: set[str], register: Callable[..., None]) -> Callable[..., None]:
    """A module that has registered a resolver at home does so again if a task imports it. OmegaConf would refuse."""

    def register_unless_carried(name: str, *args: Any, **kwargs: Any) -> None:
        is_repeated = name in carried and OmegaConf.has_resolver(name) and not kwargs.get("replace")
        carried.discard(name)
        if not is_repeated:
            register(name, *args, **kwargs)

    return register_unless_carried
