"""slurmfun resubmit"""

from typing import Annotated

from typer import Option

from slurmfun._api.inspection import InspectedRun, Inspector
from slurmfun._cli import arguments
from slurmfun._cli.arguments import RunName, given
from slurmfun._cli.output import Exit, say
from slurmfun._cli.wait import wait_for
from slurmfun._log import plural
from slurmfun._options import normalize


def resubmit(
    inspector: Inspector,
    name: RunName,
    mem: arguments.Mem = None,
    time: arguments.Time = None,
    cpus: arguments.Cpus = None,
    gpus: arguments.Gpus = None,
    partition: arguments.Partition = None,
    account: arguments.Account = None,
    qos: arguments.Qos = None,
    sbatch: arguments.Sbatch = None,
    python: arguments.Python = None,
    setup: arguments.Setup = None,
    packages: arguments.Packages = None,
    workers: Annotated[int | None, Option("--workers", metavar="N", help="Share the calls among N jobs.")] = None,
    slots: Annotated[
        str | None, Option("--slots", metavar="N|auto", help="Run so many calls at once on each node.")
    ] = None,
    time_per_call: Annotated[
        str | None, Option("--time-per-call", metavar="TIME", help="Stop a call that runs for longer, such as 10m.")
    ] = None,
    retries: Annotated[int | None, Option("--retries", metavar="N", help="Retry each call up to N times.")] = None,
    code: Annotated[
        str | None, Option("--code", metavar="current|original", help="Which modules to run, if they have changed.")
    ] = None,
    wait: Annotated[bool, Option("--wait", help="Drive the run to its end, and exit as wait does.")] = False,
) -> Exit:
    """Run a run's failed calls again.

    Stored options hold unless overridden. Ctrl-C leaves the jobs running. A function from a script or a notebook is
    stored whole, so correct that in Python, with run.resubmit(fn=...).
    """
    options = given(mem=mem, time=time, cpus=cpus, gpus=gpus, partition=partition, account=account, qos=qos)
    options |= given(sbatch=sbatch, python=python, setup=setup, workers=workers, retries=retries)
    options |= given(slots=slots, time_per_call=time_per_call, packages=arguments.packages_from(packages))
    normalize(options)  # Attaching drives the run, which a mistyped command should not.
    run = inspector.cluster.attach(name)
    if count := len(run.failed):
        run.resubmit(**options, **given(code=code)).detach().submitted()
        say(f"{run.id}: resubmitted {plural(count, 'call')}")
    else:
        say(f"{run.id}: no call has failed, so there is nothing to resubmit")
    # Local jobs would end with this process.
    if wait or (InspectedRun(run).is_local and not run.done()) or (count and run.done()):
        return wait_for(inspector, [run], [])
    return Exit.OK
