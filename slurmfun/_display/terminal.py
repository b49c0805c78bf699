"""Progress on a terminal's standard error. All text goes in as `Text`, never as markup."""

from __future__ import annotations

import sys

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from slurmfun._display import wording
from slurmfun._display.progress import Subject
from slurmfun._engine.summary import Progress, State
from slurmfun._log import printable

STYLES = {
    State.queued: "dim",
    State.running: "cyan",
    State.finished: "green",
    State.failed: "red",
    State.cancelled: "yellow",
    State.unknown: "magenta",
}
_MOST_ROWS = 8


def render(progress: Progress) -> RenderableType:
    total, ended = (
        sum(progress.counts.values()),
        sum(progress.counts.get(state, 0) for state in wording.ENDED),
    )
    colour = "red" if progress.counts.get(State.failed) else "green"
    line = Table.grid(padding=(0, 1))
    line.add_row(
        Text(printable(progress.name)[:30], style="bold", no_wrap=True),
        ProgressBar(total or 1, ended, width=20, complete_style=colour, finished_style=colour),
        Text(", ").join(Text(words, style=STYLES[state]) for state, words in wording.counts(progress)),
        Text(wording.elapsed(progress), style="dim", no_wrap=True),
    )
    remarks = printable(wording.remarks(progress))
    return Group(line, Text(f"  {remarks}", style="dim")) if remarks else line


class Terminal:
    def __init__(self) -> None:
        self._console = Console(file=sys.stderr, force_terminal=sys.stderr.isatty(), force_jupyter=False)
        self._live: Live | None = None

    def draw(self, subjects: list[Subject]) -> None:
        if not subjects or not self._console.is_terminal:
            if self._live:
                self._live.stop()
                self._live = None
            return
        if self._live is None:
            # Prints go above the display, unless they are bound for a pipe or a file.
            self._live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()
            )
            self._live.start()
        rows = [render(subject.progress()) for subject in subjects[:_MOST_ROWS]]
        if len(subjects) > _MOST_ROWS:
            rows.append(Text(f"and {len(subjects) - _MOST_ROWS} more", style="dim"))
        self._live.update(Group(*rows), refresh=True)

    def leave(self, subject: Subject, closing: str | None) -> None:
        if closing is not None:
            self._console.print(render(subject.progress()), Text(closing, style="dim"))
