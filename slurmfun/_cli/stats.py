"""slurmfun stats"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from slurmfun._cli.arguments import Host, Json, ProfileName, RunName, Workdir, cluster_for
from slurmfun._cli.looking import ask_about_jobs, look
from slurmfun._cli.output import Exit, say, say_json, write
from slurmfun._display.report import Report
from slurmfun._errors import OptionError


def stats(
    name: RunName,
    csv: Annotated[bool, Option("--csv", help="Print a row for each job, as CSV.")] = False,
    plot: Annotated[Path | None, Option("--plot", metavar="FILE", help="Draw the jobs to a PNG, PDF or SVG.")] = None,
    json: Json = False,
    host: Host = None,
    profile: ProfileName = None,
    workdir: Workdir = None,
) -> Exit:
    """Compare what a run asked for with what it used."""
    if csv and json:
        raise OptionError("--csv and --json exclude each other. Keep one.")
    run = look(cluster_for(host, profile, workdir), name).run
    ask_about_jobs(run)  # `run.stats()` would drive the run to wait for accounting.
    report = Report(run._tracker.state)
    if plot:
        report.plot(plot)
    if json:
        say_json(report.rows())
    elif csv:
        write(report.csv())
    else:
        say(str(report))
    return Exit.OK
