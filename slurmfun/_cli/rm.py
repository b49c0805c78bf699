"""slurmfun rm"""

from typing import Annotated

from typer import Argument

from slurmfun._api.inspection import InspectedRun, Inspector
from slurmfun._cli.output import Exit, say
from slurmfun._errors import OptionError


def rm(
    inspector: Inspector,
    names: Annotated[list[str], Argument(metavar="RUN", help="A run's id, or a name that only one run has.")],
) -> Exit:
    """Delete runs that have ended, with their results and logs.

    If one of them cannot be deleted, none is.
    """
    runs = {each.run.id: each for each in (_deletable(inspector, name) for name in names)}
    for id, each in runs.items():
        each.run.delete()
        say(f"{id}: deleted")
    return Exit.OK


def _deletable(inspector: Inspector, name: str) -> InspectedRun:
    inspected = inspector.open(name)
    id = inspected.run.id
    if id not in name and len(ids := inspector.ids_named(name)) > 1:
        listed = ", ".join(ids[:5]) + ", ..." * (len(ids) > 5)
        raise OptionError(f"{len(ids):,} runs are named {name!r}, so nothing was deleted. Give the ids: {listed}")
    inspected.check_deletable()
    return inspected
