"""slurmfun download"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from slurmfun._api.inspection import Inspector
from slurmfun._cli.arguments import RunName, check_call
from slurmfun._cli.output import Exit, say


def download(
    inspector: Inspector,
    name: RunName,
    index: Annotated[int | None, Argument(metavar="[INDEX]", help="One call. The default is all of them.")] = None,
    to: Annotated[
        Path | None, Option("--to", metavar="DIR", help="Where to put them. The default is the run's id.")
    ] = None,
) -> Exit:
    """Copy the files that calls have written in their own directories, each call's to DIR/INDEX."""
    inspected = inspector.open(name)
    run = inspected.run
    if index is not None:
        check_call(run, index)
    indices = [each for each in inspected.calls_with_files() if index in (None, each)]
    for each in indices:
        say(str(inspected.download(each, (to or Path(run.id)).expanduser() / str(each))))
    if not indices:
        say(f"{run.id}: {'no call has' if index is None else f'call {index} has not'} used its own directory")
    return Exit.OK
