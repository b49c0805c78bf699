"""slurmfun update"""

from slurmfun._api.inspection import InspectedRun, Inspector
from slurmfun._cli import arguments
from slurmfun._cli.arguments import RunName, given
from slurmfun._cli.output import Exit, say
from slurmfun._cli.wait import wait_for
from slurmfun._errors import OptionError
from slurmfun._log import plural
from slurmfun._options import normalize


def update(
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
) -> Exit:
    """Change what a run's waiting jobs, and its later ones, ask for.

    Jobs keep their place in the queue where Slurm allows that. Those that are running are left alone.
    """
    options = given(mem=mem, time=time, cpus=cpus, gpus=gpus, partition=partition, account=account, qos=qos)
    options |= given(sbatch=sbatch)
    if not normalize(options):  # Attaching drives the run, which a mistyped command should not.
        raise OptionError("say what to change, as in --mem 8G or --partition short")
    run = inspector.cluster.attach(name).detach().update(**options)
    if run.done():
        say(f"{run.id}: every call has ended, so the change is for those that are resubmitted")
        return Exit.OK
    say(f"{run.id}: updated")
    if (unsent := InspectedRun(run).count_unsent()) and not InspectedRun(run).is_local:
        say(f"The queue has no room yet for {plural(unsent, 'call')}. `slurmfun wait {run.id}` sends them.")
    # Local jobs would end with this process.
    return wait_for(inspector, [run], []) if InspectedRun(run).is_local else Exit.OK
