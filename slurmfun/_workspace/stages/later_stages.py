"""The runs that need a run. They keep it from being deleted, and their calls are revived when it is resubmitted.

Each leaves a *mark* in the run: a file that is named after its id, and that holds its path.
"""

import contextlib
import os
from collections.abc import Iterable

from slurmfun._core.between import deletion, revival
from slurmfun._core.between.deletion import Stage
from slurmfun._core.run.requests import Revive
from slurmfun._core.run.view import Variables
from slurmfun._errors import ConnectError, SlurmfunError
from slurmfun._format.layout import Layout
from slurmfun._format.ranges import Ranges
from slurmfun._run.directory import DamagedRunError
from slurmfun._run.open_run import OpenRun
from slurmfun._site import files
from slurmfun._workspace.finder import Finder


async def marks_in(run: OpenRun) -> dict[str, str]:
    """The path of each run that has marked this one as needed, by its id."""
    link, layout = run.site.link, run.storage.directory.layout
    ids = await link.call(files.listing, layout.needed_by) or []
    stored = await link.each(files.read, [(f"{layout.needed_by}/{id}",) for id in ids])
    # The work directory may have been moved since, with both runs in it.
    beside = await link.each(files.exists, [(layout.of_run(id),) for id in ids])
    return {
        id: layout.of_run(id) if is_beside or not path else os.fsdecode(path)
        for id, path, is_beside in zip(ids, stored, beside, strict=True)
    }


async def _read(finder: Finder, root: str, beside: OpenRun) -> OpenRun | SlurmfunError:
    try:
        stage = await finder.open_at(root, beside)
        await stage.inspect()
    except ConnectError:
        raise
    except SlurmfunError as error:  # It has been deleted, or is damaged.
        return error
    return stage


async def unfinished(finder: Finder, run: OpenRun, marks: dict[str, str]) -> list[Stage]:
    """The runs that need this one and are not known to have ended."""
    stages, unread = [], []
    for id, root in marks.items():
        if await run.storage.directory.exists(Layout(root).draft):
            unread.append(Stage(id))
        elif isinstance(stage := await _read(finder, root, run), OpenRun):
            stages.append(stage)
        elif isinstance(stage, DamagedRunError):
            unread.append(Stage(id, is_damaged=True))
    # A stage of this process may have yet to leave its mark. Otherwise the mark has led to what is known of it.
    stages += [stage for stage in list(run.later_stages) if not stage.view.settled]
    return [*unread, *(Stage(stage.view.id) for stage in stages if deletion.is_unfinished(stage.view))]


def revive(resubmitted: dict[OpenRun, Ranges], known: Iterable[OpenRun], allocation: str) -> None:
    """These calls are being resubmitted, so the calls that failed for want of them should wait for them again.

    The `known` runs are asked at once, so that no wait in this process can return with the old failure.
    """
    for stage, calls in _to_revive(resubmitted, known):
        stage.ask(Revive(calls, stage.site.capture_environment(allocation)))


async def revive_others(
    finder: Finder, resubmitted: dict[OpenRun, Ranges], known: list[OpenRun], variables: Variables
) -> None:
    """The same for the later stages that this process has not had open."""
    stages, seen = list(resubmitted), {each.view.root for each in resubmitted}
    with contextlib.suppress(OSError):
        for earlier in stages:
            roots = set((await marks_in(earlier)).values()) - seen
            seen |= roots
            found = [await _read(finder, root, earlier) for root in sorted(roots)]
            stages += [each for each in found if isinstance(each, OpenRun)]
    for stage, calls in _to_revive(resubmitted, stages):
        if stage not in known and calls & stage.snapshot.failed:
            stage.ask(Revive(calls, variables))


def _to_revive(resubmitted: dict[OpenRun, Ranges], stages: Iterable[OpenRun]) -> list[tuple[OpenRun, Ranges]]:
    runs = {stage.view: stage for stage in stages}
    found = revival.calls_to_revive({run.view.id: calls for run, calls in resubmitted.items()}, runs)
    return [(runs[view], calls) for view, calls in found]
