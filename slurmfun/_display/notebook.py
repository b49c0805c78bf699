"""Progress and runs as HTML, which every notebook front end shows without an extension."""

from __future__ import annotations

import sys
import weakref
from html import escape
from typing import Any

from slurmfun._display import wording
from slurmfun._display.progress import RunProgress, Subject
from slurmfun._engine.summary import Progress, State
from slurmfun._engine.tracker import Tracker
from slurmfun._log import printable

COLOURS = {
    State.finished: "#2e9e5b",
    State.failed: "#d64545",
    State.cancelled: "#e0a030",
    State.unknown: "#9b6bc4",
    State.running: "#3b8bd6",
    State.queued: "#9aa0a6",
}


def _frame(progress: Progress, closing: str | None) -> dict[str, str]:
    bar = "".join(
        f'<span style="flex:{progress.counts.get(state, 0)};background:{colour}"></span>'
        for state, colour in COLOURS.items()
    )
    line = f"{', '.join(words for _, words in wording.counts(progress))} ({wording.elapsed(progress)})"
    name, below = printable(progress.name), printable(closing or wording.remarks(progress))
    html = (
        f'<b>{escape(name)}</b> <span style="display:inline-flex;width:14em;height:0.7em">{bar}</span> {escape(line)}'
        f'<div style="opacity:0.7;white-space:pre-line">{escape(below)}</div>'
    )
    return {"text/html": html, "text/plain": f"{name}: {line}\n{below}".strip()}


class Notebook:
    def __init__(self) -> None:
        self._outputs: weakref.WeakKeyDictionary[Subject, tuple[int, Any]] = weakref.WeakKeyDictionary()
        self._frames: weakref.WeakKeyDictionary[Subject, dict[str, str]] = weakref.WeakKeyDictionary()

    def place(self, subject: Subject) -> None:
        """One output for each subject and cell, however often the cell waits."""
        ipython = sys.modules["IPython"]
        cell = ipython.get_ipython().execution_count
        if self._outputs.get(subject, (None,))[0] != cell:
            self._outputs[subject] = (
                cell,
                ipython.display.display(_frame(subject.progress(), None), raw=True, display_id=True),
            )

    def draw(self, subjects: list[Subject]) -> None:
        for subject in subjects:
            self.leave(subject, None)

    def leave(self, subject: Subject, closing: str | None) -> None:
        if (frame := _frame(subject.progress(), closing)) != self._frames.get(subject):
            self._frames[subject] = frame
            self._outputs[subject][1].update(frame, raw=True)


canvas = Notebook()


def run_table(tracker: Tracker) -> str:
    return _frame(RunProgress(tracker, None).progress(), None)["text/html"]
