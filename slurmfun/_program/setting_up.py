"""What the actions of `library_setup.py` do in a job. So these names are part of the format."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from slurmfun._errors import SerializationError


def attempt(action: Callable[[], object]) -> object:
    """Repeat a statement from one of a notebook's earlier cells, where it may have failed as well."""
    try:
        return action()
    except Exception as error:
        print(f"slurmfun: a registration of the notebook has raised {error!r}", file=sys.stderr)
        return None


def take_back(registered: Any) -> None:
    """Remove a hook of PyTorch, given what its registration has returned. Unlike other registrations, hooks add up."""
    if type(registered).__name__ == "RemovableHandle":
        registered.remove()


def assign(path: tuple[str, ...], value: object) -> None:
    owner: Any = importlib.import_module(path[0])
    for count, name in enumerate(path[1:-1], 2):
        owner = getattr(owner, name) if hasattr(owner, name) else importlib.import_module(".".join(path[:count]))
    setattr(owner, path[-1], value)


def assign_variable(path: tuple[str, ...], variable: str) -> None:
    if variable not in os.environ:
        raise SerializationError(
            f"the script has set {'.'.join(path)} to the variable {variable}, which the job does not have. Give it "
            "with env=, or export it in setup=."
        )
    assign(path, os.environ[variable])


def register_tree(cls: type, how: str, *arguments: object) -> None:
    trees = importlib.import_module("jax._src.tree_util")
    if cls not in trees._registry:  # noqa: SLF001
        getattr(trees, how)(cls, *arguments)


def register_resolver(name: str, wrapper: object, module: object) -> None:
    """`module` is there only to be imported first."""
    importlib.import_module("omegaconf.basecontainer").BaseContainer._resolvers[name] = wrapper


def set_flags(values: dict[str, tuple[object, int]], is_parsed: bool) -> None:
    """A flag that the job does not know yet keeps this value when a module defines it later."""
    flags = importlib.import_module("absl.flags")
    for name, (value, present) in values.items():
        if name not in flags.FLAGS:
            flags.DEFINE_flag(flags.Flag(flags.ArgumentParser(), None, name, None, "", allow_override=True))
        flags.FLAGS[name].value, flags.FLAGS[name].present = value, present
        flags.FLAGS[name].using_default_value = False
    if is_parsed:
        flags.FLAGS.mark_as_parsed()
