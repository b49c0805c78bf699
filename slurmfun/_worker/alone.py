"""A job that has one call and no limit to enforce. It needs no parent, so signals and srun reach the call directly."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence

from slurmfun._format import journal, logs
from slurmfun._worker import usage
from slurmfun._worker.outlet import FIGURES, Outlet
from slurmfun._worker.post import Post, Task
from slurmfun._worker.recorder import Recorder, flush_streams
from slurmfun._worker.runner import Runner
from slurmfun._worker.slices import Claimer


class Alone(Outlet):
    def __init__(self, post: Post) -> None:
        self.figures = [0.0] * FIGURES
        self._post, self._meter = post, usage.Meter()
        self._recorder, self._claimer = Recorder(post), Claimer(post)
        self._recorder.note_start()

    def run(self) -> int:
        runner = Runner(self._post, self, self._post.assignment["cpus"])
        code = runner.run(self._tasks())
        flush_streams()
        self._recorder.note(journal.EXIT, usage=self._meter.read())
        self._recorder.close()
        return runner.leave(code)

    def _tasks(self) -> Iterator[Task]:
        if work := self._claimer.own_call():
            post, index = self._post, work.first
            flush_streams()
            self._recorder.note(journal.BEGIN, index, batch=work.batch, next=index, time=time.time())
            continues = work.plan["continues"] + self._claimer.earlier.continues[work.batch, index]
            place = post.layout.root, post.submission, work.batch
            yield Task(*place, index, index + 1, work.attempt, continues, work.plan["inputs"], math.inf)

    @property
    def in_forked_child(self) -> bool:
        return self._recorder.in_forked_child

    def value(self, index: int, seconds: float, parts: Sequence[bytes]) -> None:
        flush_streams()
        self._recorder.value(index, seconds, parts)

    def note(self, kind: int, index: int = 0, seconds: float = 0, rest: bytes = b"", **fields: object) -> None:
        flush_streams()
        self._recorder.note(kind, index, seconds, rest, **fields)
        batch = self._post.assignment["batch"]
        is_final = kind == journal.RAISED and "interrupted" not in fields
        if is_final and batch is not None and self._post.assignment["stops_on_error"]:
            self._claimer.skip_all(batch)

    def note_during_call(self, kind: int, **fields: object) -> None:
        self._recorder.note_during_call(kind, **fields)

    def own_output(self) -> str:
        flush_streams()
        return logs.last_words(self._post.log, self._recorder.log_offset) or ""
