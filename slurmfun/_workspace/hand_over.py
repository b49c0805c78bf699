"""Handing an executor's warm workers over from one run to the next, also across a restart of its process.

Workers are the only thing that is handed over. If any step fails, they leave, and the new run submits its own.
"""

import asyncio
from collections.abc import Awaitable

from slurmfun._core.between import hand_over as decisions
from slurmfun._core.run.requests import Close, PassOn
from slurmfun._errors import SlurmfunError
from slurmfun._log import logger
from slurmfun._run.open_run import OpenRun, inspect
from slurmfun._run.orders import Follow
from slurmfun._workspace.catalog import Catalog
from slurmfun._workspace.reference import RunRef

_RUNS_SEARCHED = 10
_LEASE_WAITS, _LEASE_PAUSE = 6, 0.5


async def take_over(catalog: Catalog, name: str) -> RunRef | None:
    """Drive the runs that an executor of this name has left unfinished. Gives the one that may have warm workers."""
    found: list[OpenRun] = []
    async for run in catalog.named(name, await catalog.ids_like(name), strict=False):
        found += [run] if run.snapshot.manifest["executor"] else []
        if len(found) == _RUNS_SEARCHED:
            break
    latest = None
    for run in await inspect(found, skip_damaged=True):
        if not decisions.is_left_unfinished(run.view):
            continue
        if await _is_in_use(run):
            if not (run.snapshot.closed and run.snapshot.done):
                logger.warning(
                    "run %s is still driven by another executor or process, so it is left to that", run.view.id
                )
            continue
        await catalog.attach(run)
        if latest is None and not run.snapshot.closed:
            latest = RunRef(catalog.workspace, run)
            run.ask(Follow(expects_calls=True))
        else:
            run.ask(Close())
    return latest


async def _is_in_use(run: OpenRun) -> bool:
    """The helper of a process that was killed takes a moment to notice."""
    for _ in range(_LEASE_WAITS):
        if not run.view.is_driven_elsewhere:
            break
        await asyncio.sleep(_LEASE_PAUSE)
        await run.inspect()
    return run.view.expects_calls or run.view.is_driven_elsewhere


async def hand_over(earlier: Awaitable[RunRef | None], new: RunRef) -> None:
    """Close the earlier run once its calls have all begun. Until then the new one submits no workers."""
    old = None
    try:
        if (old := await earlier) and old.snapshot.open_pool:
            await old.until(lambda _: not decisions.needs_its_workers(old.view))
            await new.until(lambda snapshot: snapshot.size or snapshot.closed)
            if decisions.can_adopt(new.view, old.view):
                await old.run.serve(PassOn())
                await new.run.serve(decisions.adoption(old.view))
    except (SlurmfunError, OSError) as error:
        logger.debug("run %s has not got the workers of the run before it: %s", new.id, error)
    except Exception:  # Nobody waits for this, so it would go unseen.
        logger.exception("run %s has not got the workers of the run before it", new.id)
    finally:
        new.workspace.coordinator(new.run.site).awaiting_workers.discard(new.run)
        if new.view.following:
            new.run.follow()
        if old and not old.view.is_gone:
            old.ask(Close())
