"""Where the parts of a supervisor post its view, and from where those who wait are woken."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from slurmfun._core.run.phases import TRANSITIONS, Phase
from slurmfun._core.run.requests import Request
from slurmfun._core.run.view import RunView
from slurmfun._jobs.site import Site
from slurmfun._loop import Changes, soon


class Board:
    def __init__(self, view: RunView, site: Site, on_news: Callable[[], None]) -> None:
        self.view = view
        self.changes = Changes()
        self._site = site
        self._on_news = on_news
        self._lock = threading.Lock()  # Other threads add requests.

    def post(self, **changes: Any) -> None:
        """Other threads see this at once. Those who wait see it at the next `announce`."""
        with self._lock:
            self.view = dataclasses.replace(self.view, **changes)

    def add_request(self, request: Request) -> None:
        with self._lock:
            self.view = dataclasses.replace(self.view, requests=(*self.view.requests, request))

    def remove_requests(self, count: int) -> None:
        with self._lock:
            self.view = dataclasses.replace(self.view, requests=self.view.requests[count:])

    def enter(self, phase: Phase, **changes: Any) -> None:
        if phase is not self.view.phase:
            assert phase in TRANSITIONS[self.view.phase], f"a supervisor cannot go from {self.view.phase} to {phase}"
            self.post(phase=phase, **changes)
            soon(self.announce)

    def announce(self) -> None:
        self.changes.announce()
        self._site.changes.announce()
        self._on_news()
