"""Reading and writing the history of a run's function. A run never fails for want of it."""

import contextlib

from slurmfun._core.run.figures import History
from slurmfun._core.run.state import RunState
from slurmfun._core.sizing import Figure
from slurmfun._format import history
from slurmfun._format.ranges import Ranges
from slurmfun._run.directory import RunDirectory
from slurmfun._site import files


async def read(directory: RunDirectory, state: RunState) -> History:
    rows = history.figures_in(await _contents(directory, state), except_of=state.manifest["id"])
    return {option: list(map(Figure._make, its)) for option, its in rows.items()}


async def write(directory: RunDirectory, state: RunState) -> None:
    without_result = Ranges()
    for span in state.calls.without_result(Ranges([0, state.calls.outcomes.size])):
        without_result.add(span.start, span.stop)
    figures: history.Rows = {option: list(its) for option, its in state.figures.to_remember(without_result).items()}
    data = history.with_run(await _contents(directory, state), state.manifest["id"], state.figures.code, figures)
    layout = directory.layout
    with contextlib.suppress(OSError):
        await directory.link.call(files.replace, layout.workdir, layout.history(state.figures.function), data)


async def _contents(directory: RunDirectory, state: RunState) -> bytes | None:
    with contextlib.suppress(OSError):
        return await directory.link.call(files.read, directory.layout.history(state.figures.function))
    return None
