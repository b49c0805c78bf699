"""Running Slurm's commands with a deadline, in an environment that cannot change their meaning."""

import os
from collections.abc import Mapping

from slurmfun._errors import ConnectError
from slurmfun._format.layout import ALLOCATION_VARIABLE, AUTO_SLOTS_VARIABLE
from slurmfun._jobs.scheduler import UnavailableError
from slurmfun._site.link import Link, Output

# These add filters, prompts or other formats, or make sbatch block.
_DISRUPTIVE = (
    *("SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_", "SCONTROL_", "SLURM_EXIT_ERROR", "SLURM_RESTART_COUNT"),
    *("SLURM_ARRAY_", "SBATCH_WAIT", "SBATCH_ARRAY_INX", ALLOCATION_VARIABLE, AUTO_SLOTS_VARIABLE),
)
_ALWAYS_KEPT = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SBATCH_WAIT_ALL_NODES"}
_PLAIN_OUTPUT = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}

_DEADLINE_VARIABLE = "SLURMFUN_COMMAND_TIMEOUT"
_DEADLINE = 60.0


def clean_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Inside a job, its own SLURM_ variables would be read as options by the new job's srun."""
    dropped = (*_DISRUPTIVE, "SLURM_", "SRUN_") if "SLURM_JOB_ID" in environment else _DISRUPTIVE
    return {name: value for name, value in environment.items() if name in _ALWAYS_KEPT or not name.startswith(dropped)}


class Commands:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.environment: Mapping[str, str] | None = None  # None means the variables of a login on the cluster.

    async def sbatch(self, argv: list[str], environment: Mapping[str, str] | None, cwd: str, stop_at: str) -> Output:
        """The job inherits the environment, so nothing of ours is added to it."""
        host = await self._link.connect()
        variables = clean_environment(host.environment if environment is None else environment)
        try:
            return await self._link.run(["sbatch", *argv], variables, _deadline(), cwd=cwd, stop_at=stop_at)
        except ConnectError:
            return Output(None, "", "")

    async def attempt(self, *argv: str) -> Output:
        """Run a command whose failure may be an answer."""
        host = await self._link.connect()
        variables = clean_environment(self.environment or host.environment) | _PLAIN_OUTPUT
        output = await self._link.run(list(argv), variables, _deadline())
        if output.code is None:
            raise UnavailableError(f"{argv[0]} did not answer in {_deadline():g} s")
        if "Unable to contact" in output.err or "Socket timed out" in output.err:
            raise UnavailableError(error_line(output))
        return output

    async def ask(self, *argv: str) -> str:
        output = await self.attempt(*argv)
        if output.code:
            raise UnavailableError(error_line(output))
        return output.out


def error_line(output: Output) -> str:
    return output.err.strip().rpartition("\n")[2] or f"exit code {output.code}"


def _deadline() -> float:
    return float(os.environ.get(_DEADLINE_VARIABLE, _DEADLINE))
