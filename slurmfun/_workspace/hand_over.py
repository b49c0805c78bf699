"""Handing an executor's warm workers over from one run to the next, also across a restart of its process.

Workers are the only thing that is handed over. If any step fails, they leave, and the new run submits its own.
"""

import asyncio
import contextlib
import json
import posixpath
from collections.abc import Awaitable

from slurmfun._core.run import warm_workers
from slurmfun._core.run.model import Job, Submission
from slurmfun._core.run.requests import Adopt, Close, PassOn, Request
from slurmfun._errors import SlurmfunError
from slurmfun._format.layout import forwarding_beside
from slurmfun._log import logger
from slurmfun._run import inspection
from slurmfun._run.supervisor import Supervisor
from slurmfun._site import files
from slurmfun._workspace.catalog import Catalog
from slurmfun._workspace.reference import RunRef

_RUNS_SEARCHED = 10
_LEASE_WAITS, _LEASE_PAUSE = 6, 0.5
_FORWARDING_BYTES = 128


async def take_over(catalog: Catalog, name: str) -> RunRef | None:
    """Drive the runs that an executor of this name has left unfinished. Gives the one that may have warm workers."""
    found: list[Supervisor] = []
    async for each in catalog.named(name, await catalog.ids_like(name)):
        found += [each] if each.snapshot.manifest["executor"] else []
        if len(found) == _RUNS_SEARCHED:
            break
    latest = None
    for each in await inspection.inspect(found, skip_damaged=True):
        if each.snapshot.closed and each.snapshot.done:
            continue
        if await _is_in_use(each):
            logger.warning(
                "run %s is still driven by another executor or process, so it is left to that", each.snapshot.id
            )
            continue
        await catalog.attach(each)
        if latest is None and not each.snapshot.closed:
            latest, each.expects_calls = RunRef(each), True
            each.follow()
        else:
            each.ask(Close())
    return latest


async def _is_in_use(supervisor: Supervisor) -> bool:
    """The helper of a process that was killed takes a moment to notice."""
    for _ in range(0 if supervisor.expects_calls else _LEASE_WAITS):
        if not await supervisor.lease.is_taken_by_another():
            return False
        await asyncio.sleep(_LEASE_PAUSE)
    return True


async def hand_over(earlier: Awaitable[RunRef | None], new: RunRef) -> None:
    """Close the earlier run once its calls have all begun. Until then the new one submits no workers."""
    old = None
    try:
        if (old := await earlier) and old.supervisor.replica.state.open_pools:
            supervisor = old.supervisor
            await old.until(lambda _: not warm_workers.needs_its_workers(supervisor.replica.state))
            await new.until(lambda snapshot: snapshot.size or snapshot.closed)
            await _move_workers(old, new)
    except (SlurmfunError, OSError) as error:
        logger.debug("run %s has not got the workers of the run before it: %s", new.snapshot.id, error)
    finally:
        new.supervisor.awaits_workers = False
        if new.supervisor.following:
            new.supervisor.follow()
        if old and not old.is_gone:
            old.ask(Close())


async def _move_workers(old: RunRef, new: RunRef) -> None:
    giver, taker = old.supervisor, new.supervisor
    has_same_variables = giver.arrays.latest_environment == taker.arrays.latest_environment
    if not (has_same_variables and warm_workers.can_adopt(taker.replica.state, giver.replica.state)):
        return
    await _have_served(old, passing := PassOn())
    arrays: dict[Submission, list[Job]] = {}
    for job in passing.jobs:
        arrays.setdefault(job.submission, []).append(job)
    workers = [
        warm_workers.Workers(
            each.array,
            each.cluster,
            giver.arrays.script_of(each),
            each.request,
            [job.id for job in jobs],
            [job.id for job in jobs if job.is_busy()],
        )
        for each, jobs in arrays.items()
    ]
    await _have_served(new, Adopt(workers))
    directory, state = taker.storage.directory, taker.replica.state
    for submission in [each for each in state.submissions if each.adopted_script]:
        await directory.write_submission(state.manifest, submission, "")
        # It is written in place, since a node may have cached the file that a rename would replace.
        address = json.dumps([state.manifest["id"], submission.id]).encode().ljust(_FORWARDING_BYTES)
        with contextlib.suppress(FileNotFoundError):
            path = forwarding_beside(submission.adopted_script)
            await directory.link.call(files.write, posixpath.dirname(path), path, address)


async def _have_served(ref: RunRef, request: Request) -> None:
    ref.ask(request)
    await ref.until(lambda _: True)
