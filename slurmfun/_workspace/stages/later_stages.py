"""The runs that need a run. They keep it from being deleted, and their calls are revived when it is resubmitted."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from slurmfun._core.between import needs
from slurmfun._core.run.outcomes import Aborted
from slurmfun._core.run.phases import FINAL, Phase
from slurmfun._core.run.requests import Revive
from slurmfun._errors import ConnectError, SlurmfunError
from slurmfun._format.ranges import Ranges
from slurmfun._site import files

if TYPE_CHECKING:
    from slurmfun._run.supervisor import Supervisor


async def _marked_in(supervisor: Supervisor) -> list[str]:
    """The paths of the runs that have marked this one as needed."""
    link, folder = supervisor.site.link, supervisor.storage.directory.layout.needed_by
    names = await link.call(files.listing, folder) or []
    return [
        os.fsdecode(data) for data in await link.each(files.read, [(f"{folder}/{name}",) for name in names]) if data
    ]


async def _read(supervisor: Supervisor, root: str) -> Supervisor | None:
    try:
        stage = await supervisor.open_run(root)
        async with stage.inspecting() as is_idle:
            if is_idle:
                await stage.replica.read(verify=False)
    except ConnectError:
        raise
    except SlurmfunError:  # It has been deleted, or is too damaged ever to run again.
        return None
    return stage


async def first_unfinished(supervisor: Supervisor) -> str | None:
    """The id of a run that needs this one and has not ended."""
    stages = [stage for stage in list(supervisor.later_stages) if stage.phase is Phase.CREATING or stage.requests]
    for root in await _marked_in(supervisor):
        workdir, id = os.path.split(root)
        if await supervisor.storage.directory.exists(f"{workdir}/.draft-{id}"):
            return id
        stages += filter(None, [await _read(supervisor, root)])
    is_going = (stage for stage in stages if stage.phase is Phase.CREATING or stage.requests or not stage.snapshot.done)
    return next((stage.snapshot.id for stage in is_going), None)


def revive(resubmitted: dict[Supervisor, Ranges], known: list[Supervisor]) -> None:
    """These calls are being resubmitted, so the calls that failed for want of them should wait for them again.

    The `known` runs are asked at once, so that no wait in this process can return with the old failure.
    """
    for stage, calls in _all_dependents(resubmitted, [each for each in known if each.phase not in FINAL]):
        stage.ask(Revive(calls, environment=stage.site.capture_environment()))


async def revive_others(resubmitted: dict[Supervisor, Ranges], known: list[Supervisor]) -> None:
    """The same for the later stages that this process has not had open."""
    stages, seen = list(resubmitted), {each.storage.directory.root for each in resubmitted}
    with contextlib.suppress(OSError):
        for earlier in stages:
            roots = set(await _marked_in(earlier)) - seen
            seen |= roots
            stages += filter(None, [await _read(earlier, root) for root in roots])
    for stage, calls in _all_dependents(resubmitted, stages):
        if stage not in known and calls & stage.snapshot.failed:
            stage.ask(Revive(calls))


def _all_dependents(resubmitted: dict[Supervisor, Ranges], stages: list[Supervisor]) -> list[tuple[Supervisor, Ranges]]:
    """The calls of these stages that depend on those, however indirectly. The earliest stage comes first."""
    found: dict[Supervisor, Ranges] = {}
    waiting = list(resubmitted.items())
    for earlier, calls in waiting:
        for stage in stages:
            if new := _dependents(stage, earlier, calls) - found.get(stage, Ranges()):
                found.setdefault(stage, Ranges()).update(new)
                waiting.append((stage, _with_stopped_calls(stage, new)))
    return sorted(found.items(), key=lambda item: item[0].snapshot.manifest["created"])


def _with_stopped_calls(stage: Supervisor, calls: Ranges) -> Ranges:
    """What `stop_on_error` has cancelled because of these calls is revived with them."""
    calls = Ranges(calls.edges)
    for span, outcome in stage.snapshot.outcomes.failures():
        if isinstance(outcome, Aborted) and outcome.failure.because is not None and outcome.failure.because in calls:
            calls.add(span.start, span.stop)
    return calls


def _dependents(stage: Supervisor, earlier: Supervisor, calls: Ranges) -> Ranges:
    """The calls of the stage that need any of these calls of the earlier one."""
    snapshot, id = stage.snapshot, earlier.snapshot.id
    names = [name for name in snapshot.input_runs if snapshot.id_of_input(name) == id != snapshot.id]
    return needs.dependents(snapshot.needs, names, calls).within(0, snapshot.size)
