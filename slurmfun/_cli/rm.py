"""slurmfun rm"""

from collections.abc import Callable
from typing import Annotated

from typer import Argument

from slurmfun._api.inspection import Inspector
from slurmfun._cli.output import Exit, say
from slurmfun._errors import OptionError


def rm(
    inspector: Inspector,
    names: Annotated[list[str], Argument(metavar="RUN", help="A run's id, or a name that only one run has.")],
) -> Exit:
    """Delete runs that have ended, with their results and logs, or that are damaged.

    If one of them cannot be deleted, none is.
    """
    for id, delete in dict(_deletion(inspector, name) for name in names).items():
        delete()
        say(f"{id}: deleted")
    return Exit.OK


def _deletion(inspector: Inspector, name: str) -> tuple[str, Callable[[], None]]:
    if len(ids := inspector.ids_named(name)) > 1:
        listed = ", ".join(ids[:5]) + ", ..." * (len(ids) > 5)
        raise OptionError(f"{len(ids):,} runs are named {name!r}, so nothing was deleted. Give the ids: {listed}")
    return inspector.deletion(name)
