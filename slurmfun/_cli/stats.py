"""slurmfun stats"""

from pathlib import Path
from typing import Annotated

from typer import Option

from slurmfun._api.inspection import Inspector
from slurmfun._cli.arguments import Json, RunName
from slurmfun._cli.output import Exit, say, say_json, write
from slurmfun._display.report import Report
from slurmfun._errors import OptionError


def stats(
    inspector: Inspector,
    name: RunName,
    csv: Annotated[bool, Option("--csv", help="Print a row for each job, as CSV.")] = False,
    plot: Annotated[Path | None, Option("--plot", metavar="FILE", help="Draw the jobs to a PNG, PDF or SVG.")] = None,
    json: Json = False,
) -> Exit:
    """Compare what a run asked for with what it used."""
    if csv and json:
        raise OptionError("--csv and --json exclude each other. Keep one.")
    inspected = inspector.open(name)
    inspected.ask_about_jobs()  # `run.stats()` would drive the run to wait for accounting.
    report = Report(inspected.snapshot, inspected.now())
    if plot:
        report.plot(plot)
    if json:
        say_json(report.rows())
    elif csv:
        write(report.csv())
    else:
        say(str(report))
    return Exit.OK
