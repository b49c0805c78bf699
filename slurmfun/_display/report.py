"""What a run's jobs asked for and used."""

from __future__ import annotations

from slurmfun._engine.state import RunState


class Report:
    __module__ = "slurmfun"

    def __init__(self, state: RunState) -> None:
        self._state = state
