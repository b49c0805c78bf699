"""Progress and runs as HTML, which every notebook front end shows without an extension."""

import sys
import weakref
from html import escape
from typing import Any

from slurmfun._core.run.summary import Progress
from slurmfun._display import wording
from slurmfun._display.failures import failure_groups
from slurmfun._display.progress import ProgressSource, progress_of
from slurmfun._display.tables import Table, html_block
from slurmfun._display.wording import COLOURS
from slurmfun._log import plural, printable
from slurmfun._workspace.reference import RunRef

_MOST_CAUSES = 10


def _frame(progress: Progress, closing: str | None) -> dict[str, str]:
    bar = "".join(
        f'<span style="flex:{progress.counts.get(state, 0)};background:{colour}"></span>'
        for state, colour in COLOURS.items()
    )
    line = f"{', '.join(words for _, words in wording.counts(progress))} ({wording.elapsed(progress)})"
    lines = [closing or wording.remarks(progress), *wording.report_lines(progress.reports, progress.names)]
    name, below = printable(progress.name), printable("\n".join(filter(None, lines)))
    html = (
        f'<b>{escape(name)}</b> <span style="display:inline-flex;width:14em;height:0.7em">{bar}</span> {escape(line)}'
        f'<div style="opacity:0.7;white-space:pre-line">{escape(below)}</div>'
    )
    return {"text/html": html_block(html), "text/plain": f"{name}: {line}\n{below}".strip()}


class Notebook:
    def __init__(self) -> None:
        self._outputs: weakref.WeakKeyDictionary[ProgressSource, tuple[int, Any]] = weakref.WeakKeyDictionary()
        self._frames: weakref.WeakKeyDictionary[ProgressSource, dict[str, str]] = weakref.WeakKeyDictionary()

    def place(self, source: ProgressSource) -> None:
        """One output for each source and cell, however often the cell waits."""
        ipython = sys.modules["IPython"]
        cell = ipython.get_ipython().execution_count
        if self._outputs.get(source, (None,))[0] != cell:
            self._outputs[source] = (
                cell,
                ipython.display.display(_frame(source.progress(), None), raw=True, display_id=True),
            )

    def draw(self, sources: list[ProgressSource]) -> None:
        for source in sources:
            self.leave(source, None)

    def leave(self, source: ProgressSource, closing: str | None) -> None:
        if (frame := _frame(source.progress(), closing)) != self._frames.get(source):
            self._frames[source] = frame
            self._outputs[source][1].update(frame, raw=True)


canvas = Notebook()


def run_table(ref: RunRef, state: str) -> str:
    """A run's calls by state, and its failures by cause."""
    run, progress = ref.snapshot, progress_of(ref)
    counts = {name: f"{count:,}" for name, count in progress.counts.items() if count and not ref.never_stored}
    row = [run.id, state, f"{run.size:,}", *counts.values(), f"{len(run.jobs):,}"]
    html = Table(["run", "state", "calls", *counts, "jobs"], [row]).html()
    if groups := failure_groups(run):
        rows = [
            [f"{len(group.calls):,}", group.cause, group.named_example(progress.names), group.some_calls()]
            for group in groups
        ]
        html += Table(["count", "cause", "for example", "calls"], rows[:_MOST_CAUSES]).html()
    more = f"and {plural(len(groups) - _MOST_CAUSES, 'more cause')}" if len(groups) > _MOST_CAUSES else ""
    warnings = [f"Warning: {warning}" for warning in run.warnings()]
    reports = wording.report_lines(progress.reports, progress.names)
    notes = filter(None, [more, *warnings, wording.remarks(progress), *reports, str(ref.run.error or "")])
    return html_block(html + "".join(f"<div>{escape(printable(note))}</div>" for note in notes))
