"""Reading and writing the history of a run's function. A run never fails for want of it."""

import contextlib

from slurmfun._core.run.figures import History
from slurmfun._core.run.state import RunState
from slurmfun._core.sizing import Figure
from slurmfun._format import history
from slurmfun._run.directory import RunDirectory
from slurmfun._site import files


async def read(directory: RunDirectory, state: RunState) -> History:
    rows = history.figures_in(await _contents(directory, state), except_of=state.manifest["id"])
    return {option: list(map(Figure._make, its)) for option, its in rows.items()}


async def write(directory: RunDirectory, state: RunState) -> None:
    figures: history.Rows = {option: list(its) for option, its in state.figures.to_remember().items()}
    run = history.Run(state.manifest["created"], state.figures.code, figures)
    data, layout = await _contents(directory, state), directory.layout
    if (new := history.with_run(data, state.manifest["id"], run)) != data:
        with contextlib.suppress(OSError):
            await directory.link.call(files.replace, layout.workdir, layout.history(state.figures.function), new)


async def _contents(directory: RunDirectory, state: RunState) -> bytes | None:
    with contextlib.suppress(OSError):
        return await directory.link.call(files.read, directory.layout.history(state.figures.function))
    return None
