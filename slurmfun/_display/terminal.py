"""Progress on a terminal's standard error. All text goes in as `Text`, never as markup."""

import sys
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from slurmfun._core.run.outcomes import State
from slurmfun._core.run.summary import Progress
from slurmfun._display import wording
from slurmfun._display.footer import Footer
from slurmfun._display.progress import ProgressSource
from slurmfun._display.tables import one_line

STYLES = {
    State.queued: "dim",
    State.running: "cyan",
    State.finished: "green",
    State.failed: "red",
    State.cancelled: "yellow",
    State.unknown: "magenta",
}
_MOST_ROWS = 8


def console_on(stream: TextIO) -> Console:
    """Whether there are escape codes depends on the stream alone, whatever FORCE_COLOR says."""
    return Console(file=stream, force_terminal=stream.isatty(), force_jupyter=False, markup=False, highlight=False)


def counts(progress: Progress) -> Text:
    return Text(", ").join(Text(words, style=STYLES[state]) for state, words in wording.counts(progress))


def lines_of(console: Console, content: RenderableType) -> list[str]:
    """As many of its lines as fit below the cursor."""
    with console.capture() as capture:
        console.print(content)
    return capture.get().splitlines()[: max(1, console.height - 1)]


def _render(progress: Progress, width: int) -> RenderableType:
    total, ended = sum(progress.counts.values()), sum(progress.counts.get(state, 0) for state in wording.ENDED)
    colour = "red" if progress.counts.get(State.failed) else "green"
    name = Text(one_line(progress.name), style="bold", no_wrap=True)
    name.truncate(min(30, width // 4), overflow="ellipsis")
    line = Table.grid(padding=(0, 1))
    for wraps in (False, False, True, False):
        line.add_column(no_wrap=not wraps)
    line.add_row(
        name,
        ProgressBar(total or 1, ended, width=min(20, width // 5), complete_style=colour, finished_style=colour),
        counts(progress),
        Text(wording.elapsed(progress), style="dim"),
    )
    remarks = one_line(wording.remarks(progress))
    reports = (
        Text(f"  {words}", no_wrap=True, overflow="ellipsis")
        for words in wording.report_lines(progress.reports, progress.names)
    )
    return Group(line, *([Text(f"  {remarks}", style="dim")] if remarks else []), *reports)


class Terminal:
    def __init__(self) -> None:
        self._stream = sys.stderr
        self._console = console_on(self._stream)
        self._footer: Footer | None = None

    def draw(self, sources: list[ProgressSource]) -> None:
        console = self._console
        if not sources or not console.is_terminal or console.is_dumb_terminal:
            if self._footer:
                self._footer.close()
                self._footer = None
            return
        rows = [_render(source.progress(), console.width) for source in sources[:_MOST_ROWS]]
        if len(sources) > _MOST_ROWS:
            rows.append(Text(f"and {len(sources) - _MOST_ROWS} more", style="dim"))
        self._footer = self._footer or Footer(self._stream)
        self._footer.show(lines_of(console, Group(*rows)))

    def leave(self, source: ProgressSource, closing: str | None) -> None:
        if closing is not None:
            below = [Text(f"  {line}", style="dim") for line in closing.splitlines()]
            self._console.print(Group(_render(source.progress(), self._console.width), *below))
