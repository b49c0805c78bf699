"""How often a supervisor reads its run: often just after something has happened, and then less and less."""

import time

from slurmfun._jobs.monitor import FASTEST, SLOWEST

LONGEST_PAUSE = 5.0
_SHORTEST_PAUSE = 0.02
_SHORTEST_WHILE_WARM, _LONGEST_WHILE_WARM = 0.001, 0.5
_READ_ALL_EVERY = 0.2
_CHECK_WORKERS_WITHIN = 5


class Pacing:
    def __init__(self) -> None:
        self._began = self._last_news = self._read_all_at = 0.0

    def note_new_work(self) -> None:
        self._began = self._last_news = time.monotonic()

    def note_news(self) -> None:
        self._last_news = time.monotonic()

    def should_read_all(self) -> bool:
        """Warm workers' journals are read every few milliseconds, which is too often for the rest of the run."""
        if is_due := time.monotonic() > self._read_all_at + _READ_ALL_EVERY:
            self._read_all_at = time.monotonic()
        return is_due

    def pause(self, tick_seconds: float, *, longest: float, has_later_stage: bool, runs: int) -> float:
        """Ticks never take most of the time, even if the process follows many `runs`."""
        now = time.monotonic()
        if has_later_stage:  # It should hear of a result within a second, at least at first.
            longest = min(longest, max(0.5, (now - self._last_news) / 120))
        quiet = max((now - self._last_news) / 20, (now - self._began) / 200)
        return max(min(longest, max(_SHORTEST_PAUSE, quiet, 2 * tick_seconds)), min(SLOWEST, (runs - 1) / 50))

    def pause_while_warm(self, tick_seconds: float) -> float:
        """This is for when an executor's workers have calls."""
        quiet = (time.monotonic() - self._last_news) / 8
        return min(_LONGEST_WHILE_WARM, max(_SHORTEST_WHILE_WARM, quiet, tick_seconds))

    def scheduler_interval(self) -> float:
        """How soon to ask the scheduler when its answer is awaited. The older the run is, the less that matters."""
        return min(10, FASTEST + (time.monotonic() - self._began) / 60)

    def interval_while_warm(self) -> float:
        """Only the scheduler can tell that a worker has crashed."""
        return max(_CHECK_WORKERS_WITHIN, (time.monotonic() - self._began) / 10)
