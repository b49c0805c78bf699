"""Showing progress while somebody waits, and can see it.

The display has a thread of its own, so that drawing, and importing rich, never hold up an event loop.
"""

import asyncio
import os
import sys
import threading
from collections import Counter
from concurrent.futures import Future
from typing import Protocol

from slurmfun._display.progress import ProgressSource
from slurmfun._log import logger

_FRAME_SECONDS = 0.25


class Canvas(Protocol):
    def draw(self, sources: list[ProgressSource]) -> None:
        """Show these and no others. With none, leave the screen to the user."""

    def leave(self, source: ProgressSource, closing: str | None) -> None:
        """Draw a source's last frame; `closing` is None if it goes on."""


class _Screen:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.waiters: Counter[ProgressSource] = Counter()
        self.leaving: list[tuple[ProgressSource, Future[None]]] = []
        self.thread: threading.Thread | None = None

    def run(self, canvas: Canvas | None) -> None:
        from slurmfun._display import wording  # Only a program that shows progress pays for importing it.

        while True:
            with self.changed:
                sources, leaving, self.leaving = list(self.waiters), self.leaving, []
            try:
                canvas = canvas or _terminal()
                canvas.draw(sources)
                for source in {source for source, _ in leaving}.difference(sources):
                    ending = source.ending()
                    canvas.leave(source, ending and wording.closing(source.progress(), *ending))
            except Exception:  # A closed terminal must not cost anybody a result.
                logger.debug("cannot draw the progress display", exc_info=True)
            for _, drawn in leaving:
                drawn.set_result(None)
            with self.changed:
                if not sources and not self.waiters and not self.leaving:
                    self.thread = None
                    return
                self.changed.wait_for(lambda: self.leaving, _FRAME_SECONDS)


_screen = _Screen()
os.register_at_fork(after_in_child=_screen.__init__)  # type: ignore[misc]


def _terminal() -> Canvas:
    from slurmfun._display.terminal import Terminal

    return Terminal()


def _show(source: ProgressSource) -> None:
    canvas = None
    if _in_notebook():
        from slurmfun._display import notebook

        canvas = notebook.canvas
        canvas.place(source)  # From the cell's own thread, so that it lands in that cell.
    with _screen.changed:
        _screen.waiters[source] += 1
        if _screen.thread is None:
            _screen.thread = threading.Thread(target=_screen.run, args=[canvas], name="slurmfun-display", daemon=True)
            _screen.thread.start()


def _hide(source: ProgressSource | None) -> Future[None]:
    """The future is done once the last frame is drawn, so that it cannot land among what the caller prints next."""
    drawn: Future[None] = Future()
    if source is None or sys.is_finalizing():
        drawn.set_result(None)
        return drawn
    with _screen.changed:
        _screen.waiters -= Counter([source])
        # A collected generator may close on any thread, and the display's own cannot wait for itself.
        if _screen.thread in (None, threading.current_thread()):
            drawn.set_result(None)
        else:
            _screen.leaving.append((source, drawn))
            _screen.changed.notify()
    return drawn


def _in_notebook() -> bool:
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class ShowProgress:
    """Shows a source's progress for the length of a `with` or `async with` block."""

    def __init__(self, source: ProgressSource | None) -> None:
        visible = _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
        self._source = source if source and (visible if source.mode is None else source.mode) else None

    def __enter__(self) -> None:
        if self._source:
            _show(self._source)

    def __exit__(self, *exception: object) -> None:
        _hide(self._source).result()

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        if self._source:
            await asyncio.shield(asyncio.wrap_future(_hide(self._source)))
