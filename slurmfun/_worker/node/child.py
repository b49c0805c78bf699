"""A slot's own process: it takes tasks from its parent, and hands over what becomes of their calls."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from slurmfun._format import journal
from slurmfun._worker import usage
from slurmfun._worker.node import channel, families
from slurmfun._worker.node.channel import Board, Pipe
from slurmfun._worker.node.shares import Share
from slurmfun._worker.node.streams import Streams
from slurmfun._worker.outlet import GROWN, TOO_SHORT_FOR_EFFECTS, USED, Outlet
from slurmfun._worker.post import Post, Task
from slurmfun._worker.recorder import flush_streams
from slurmfun._worker.runner import Runner

_TOO_SHORT_TO_GROW = 1e-3  # Measuring a shorter call would slow it down, and it can have filled only a megabyte or so.
_TOO_SHORT_TO_FORK = 5e-5
_GROWTH_BEFORE_COLLECTING = 1.25
_LARGEST_SHARED = channel.RESULT_BYTES // 8
_USAGE_EVERY = 1.0


class Child(Outlet):
    def __init__(self, post: Post, share: Share, board: Board, pipe: Pipe, name: str) -> None:
        self._board, self.figures, self.name = board, board.figures, name
        self._post, self._share, self._pipe, self._results = post, share, pipe, board.results
        self._meter, self._peaks = usage.Meter(), usage.CallPeaks()
        self._peak = self._mark = 0  # The highest of any call, and the mark for a call that is not measured.
        self._is_forked = False
        self._first_held = self._collected_at = 0  # The bytes that it held then.

    def run(self) -> int:
        os.register_at_fork(after_in_child=self._become_forked)
        self._share.enter()
        runner = Runner(self._post, self, self._share.threads)
        code = runner.run(self._tasks())
        flush_streams()
        self._send((channel.LEFT, code, self._usage()))
        return runner.leave(code)

    def _tasks(self) -> Iterator[Task]:
        flush_streams()
        self._streams = Streams()
        self._measure(-1)
        self._first_held = self._collected_at = self._held()
        self.between_calls(math.inf)
        usage_due = 0.0
        while True:
            if is_due := time.monotonic() >= usage_due:
                usage_due = time.monotonic() + _USAGE_EVERY
            if (task := self._ask((channel.READY, self._usage() if is_due else None))) is None:
                return
            self._results.seek(0)
            yield Task._make(task)

    @property
    def in_forked_child(self) -> bool:
        return self._is_forked

    def value(self, index: int, seconds: float, parts: Sequence[bytes]) -> None:
        mark = self._mark if seconds <= TOO_SHORT_FOR_EFFECTS else self._look_back(index, seconds)
        if len(parts) == 1 and len(parts[0]) <= _LARGEST_SHARED:
            record = journal.frame(journal.VALUE, index, seconds, mark, parts[0])
        elif sum(map(len, parts)) <= _LARGEST_SHARED:
            record = b"".join(journal.frame_parts(journal.VALUE, index, seconds, mark, parts))
        else:
            return self._send_record(journal.frame_parts(journal.VALUE, index, seconds, mark, parts))
        try:
            self._results.write(record)
        except ValueError:  # The shared memory is full.
            return self._send_record([record])
        self.figures[USED] = self._results.tell()
        return None

    def note(self, kind: int, index: int = 0, seconds: float = 0, rest: bytes = b"", **fields: object) -> None:
        if kind == journal.BROKEN:
            return self.note_during_call(kind, **fields)
        mark = self._look_back(index, math.inf)
        return self._send_record([journal.frame(kind, index, seconds, mark, journal.note(fields) + rest)])

    def note_during_call(self, kind: int, **fields: object) -> None:
        self._send((channel.NOTE, kind, fields))

    def own_output(self) -> str:
        flush_streams()
        return str(self._ask((channel.OUTPUT,)))

    def between_calls(self, seconds: float) -> None:
        self._streams.restore()
        if seconds > _TOO_SHORT_TO_FORK:
            families.turn_to_next_call()
        if seconds > _TOO_SHORT_TO_GROW:
            if (held := self._held()) > self._collected_at * _GROWTH_BEFORE_COLLECTING:
                gc.collect()  # A call's garbage must not count as the next call's memory.
                held = self._collected_at = self._held()
            self._mark, self.figures[GROWN] = journal.peak_mark(held), held - self._first_held

    def _held(self) -> int:
        self._peaks.reset()
        return self._peaks.read()

    def _look_back(self, index: int, seconds: float) -> int:
        """See to it that a call's output is in the log under its own label, and give the mark for its record."""
        flush_streams()
        if self._pipe.has_output():
            self._ask((channel.OUTPUT,))
        return journal.peak_mark(self._measure(index)) if seconds > _TOO_SHORT_TO_GROW else self._mark

    def _measure(self, index: int) -> int:
        peak = max(self._peaks.read(), self._board.sampled(index))
        self._peak = max(self._peak, peak)
        return peak

    def _usage(self) -> dict[str, float | None]:
        figures = self._meter.read()
        peak = max(figures.get("max_rss") or 0, self._peak)
        return figures | {"max_rss": peak, "needed_rss": figures.get("needed_rss") and peak}

    def _send_record(self, pieces: list[bytes]) -> None:
        """The parent first stores what is in the shared memory. Its answer says that there is room there again."""
        self._ask((channel.RECORD, sum(map(len, pieces))), *pieces)
        self._results.seek(0)

    def _send(self, message: object, *pieces: bytes) -> None:
        if self._is_forked:
            os._exit(0)
        try:
            self._pipe.send(message, *pieces)
        except ConnectionError:  # The parent has died.
            os._exit(1)

    def _ask(self, message: object, *pieces: bytes) -> Any:
        self._send(message, *pieces)
        try:
            return self._pipe.receive()
        except EOFError:
            os._exit(1)

    def _become_forked(self) -> None:
        """This runs in a child that a call has forked, which must not speak for the slot."""
        if not self._is_forked:
            self._is_forked = True
            with contextlib.suppress(OSError):
                self._pipe.close()
