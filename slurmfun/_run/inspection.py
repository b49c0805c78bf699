"""Learning how runs stand without driving them. Nothing is written, submitted or cancelled."""

import asyncio

from slurmfun._core.run.observations import Reopened
from slurmfun._errors import RunNotFoundError, SlurmfunError
from slurmfun._log import logger
from slurmfun._run.supervisor import Supervisor

_AT_ONCE = 50  # Each request costs the helper a thread.


async def inspect(supervisors: list[Supervisor], *, skip_damaged: bool = False) -> list[Supervisor]:
    """All are read first, so that one query of the scheduler then serves them all. Gives those that could be read."""
    readable = []
    for start in range(0, len(supervisors), _AT_ONCE):
        group = supervisors[start : start + _AT_ONCE]
        for supervisor, error in zip(
            group, await asyncio.gather(*map(_read, group), return_exceptions=True), strict=True
        ):
            if error is None:
                readable.append(supervisor)
            elif skip_damaged and isinstance(error, RunNotFoundError):
                continue  # It has been deleted since the listing.
            elif skip_damaged and isinstance(error, SlurmfunError | OSError):
                logger.warning("%s", error)
            else:
                raise error
    # What an earlier inspection has found may no longer hold, as Slurm can requeue a job that has ended.
    uncertain = [each for each in readable if not each.snapshot.done or each.replica.is_ahead]
    await asyncio.gather(*map(ask_scheduler, uncertain))
    return readable


async def _read(supervisor: Supervisor) -> None:
    async with supervisor.inspecting() as is_idle:
        if is_idle:
            supervisor.replica.observe(Reopened())
            await supervisor.replica.read(verify=False)
            supervisor.storage.go_online()
            if supervisor.replica.state.unconfirmed:
                await supervisor.replica.find_arrays()
                await supervisor.replica.read(verify=False)
            await supervisor.read_reports()
            await supervisor.learn_names(supervisor.replica.snapshot())


async def ask_scheduler(supervisor: Supervisor) -> None:
    """Ask once, and judge the jobs that have ended while nobody drove the run."""
    async with supervisor.inspecting() as is_idle:
        # Local jobs are known only to the process that started them.
        is_local = supervisor.snapshot.manifest["scheduler"] == "local"
        if is_idle and not (is_local and (supervisor.site.host or await supervisor.lease.is_taken_by_another())):
            supervisor.arrays.watch(lambda: None, within=0.05)
            supervisor.arrays.hurry_accounting()
            await supervisor.arrays.hear_from_scheduler()
            supervisor.arrays.take_statuses()
            await supervisor.replica.judge()
