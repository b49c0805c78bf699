"""The arguments that several commands share, and the cluster that they name."""

from typing import Annotated, Any

from typer import Argument, Option

from slurmfun._api.inspection import Inspector
from slurmfun._api.run import Run
from slurmfun._errors import OptionError
from slurmfun._log import plural
from slurmfun._options import parse_duration
from slurmfun._options.profiles import profile_for

RunName = Annotated[str, Argument(metavar="RUN", help="A run's id, or a name for the newest run of that name.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

Host = Annotated[str | None, Option("--host", metavar="HOST", help="A login node to reach over SSH.")]
ProfileName = Annotated[str | None, Option("--profile", metavar="NAME", help="A profile from the config file.")]
Workdir = Annotated[str | None, Option("--workdir", metavar="DIR", help="Where the runs are kept.")]

Mem = Annotated[str | None, Option("--mem", metavar="SIZE", help="Memory for each job, such as 8G, or auto.")]
Time = Annotated[str | None, Option("--time", metavar="DURATION", help="Each job's time limit, such as 2h, or auto.")]
Cpus = Annotated[int | None, Option("--cpus", metavar="N", help="CPUs for each task.")]
Gpus = Annotated[str | None, Option("--gpus", metavar="[TYPE:]N", help="GPUs for each job.")]
Partition = Annotated[str | None, Option("--partition", metavar="NAME", help="The partition to run in.")]
Account = Annotated[str | None, Option("--account", metavar="NAME", help="The account to charge.")]
Qos = Annotated[str | None, Option("--qos", metavar="NAME", help="The quality of service.")]
Sbatch = Annotated[str | None, Option("--sbatch", metavar="FLAGS", help="More flags, in sbatch's own syntax.")]
Python = Annotated[str | None, Option("--python", metavar="COMMAND", help="The interpreter for the jobs.")]
Packages = Annotated[
    list[str] | None, Option("--packages", metavar="FILE|REQUIREMENT", help="What the jobs' environment is to have.")
]
Setup = Annotated[str | None, Option("--setup", metavar="LINES", help="Shell lines to run before the interpreter.")]


def given(**options: object) -> dict[str, Any]:
    """To the library, None would unset an option that the command line has merely left out."""
    return {name: value for name, value in options.items() if value is not None}


def check_call(run: Run[Any], index: int) -> None:
    if not 0 <= index < len(run):
        raise OptionError(f"run {run.id} has no call {index}: it has {plural(len(run), 'call')}, from 0")


def age_from(text: str, flag: str) -> float:
    """For Slurm a bare number is minutes, but for the age of a run people mean days."""
    if text.strip().isdecimal() and int(text):
        raise OptionError(f"{flag} {text} has no unit: write {text.strip()}d for days")
    return parse_duration(text, flag)


def packages_from(words: list[str] | None) -> str | list[str] | None:
    """The flag can be repeated, for several requirements."""
    names_a_file = (
        words
        and len(words) == 1
        and words[0].strip().lower().endswith((".txt", ".in", ".toml", ".lock", ".yml", ".yaml"))
    )
    return words[0] if words and names_a_file else words or None


def inspector_for(host: Host = None, profile: ProfileName = None, workdir: Workdir = None) -> Inspector:
    """Every command has these three flags."""
    return Inspector.of(profile_for(profile, host), **given(workdir=workdir))
