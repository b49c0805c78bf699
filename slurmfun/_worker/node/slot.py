"""What the parent knows of one slot, and how it takes in what the slot hands over.

A slot gets a few calls at a time, and may begin them only for a short while. So no result waits long in the shared
memory, and the calls behind a slow one can be taken back without asking the slot.
"""

from __future__ import annotations

import contextlib
import enum
import math
import time
from typing import Any, NamedTuple

from slurmfun._format import journal, logs
from slurmfun._worker.node import channel
from slurmfun._worker.node.channel import Board
from slurmfun._worker.node.processes import Process
from slurmfun._worker.node.shares import Share
from slurmfun._worker.node.shift import Shift, Work
from slurmfun._worker.outlet import BEGAN, CALL, GROWN, SAMPLED_CALL, USED
from slurmfun._worker.recorder import say_bytes

TASK_SECONDS = 0.04
_MARGIN_SECONDS = 0.002  # Far longer than another core takes to see a figure.
_GROWTH = 4
_TAIL_BYTES = 1 << 16
_TAIL_IN_A_NOTE = 8000  # Characters.
_ONCE_MORE = b"slurmfun: the slot is out of memory, some of it held by earlier calls; starting again in a new process\n"


class Phase(enum.Enum):
    STARTING = enum.auto()
    IDLE = enum.auto()
    BUSY = enum.auto()
    LEAVING = enum.auto()  # It has been told to leave.
    LEFT = enum.auto()  # It has said its last word, and its process is ending.
    DEAD = enum.auto()  # Its process has ended, and what that means is not settled yet.
    GONE = enum.auto()


class Stop(NamedTuple):
    """Why the parent is ending a slot's process."""

    call: int
    fields: dict[str, Any]  # For the record.
    is_doubtful: bool = False  # Whether what earlier calls have left behind may be the cause.


class Slot:
    process: Process
    shift: Shift  # That of its latest task.

    def __init__(self, number: int, share: Share) -> None:
        self.number, self.share, self.board = number, share, Board()
        self.phase = Phase.GONE
        self.work: Work | None = None  # Those of its calls that have not ended. It is in the first.
        self.size = 1  # How many calls it gets next.
        self.due = math.inf  # When the parent must next look at it.
        self.stop: Stop | None = None
        self.has_been_ready = False  # Whether its present process has loaded the function.
        self.broken: dict[str, Any] | None = None  # Why it could not.
        self.code = 0  # With which it has left.
        self.usage: dict[str, float | None] = {}
        self.calls_ended = 0
        self.died_after = 0.0  # The seconds that it had been in its call by then.
        self.shown: tuple[int, int] | None = None  # The call that the journal shows it in, and that call's memory.
        self.is_labelled = True  # Whether its output gets the label of its call.
        self._task = range(0)
        self._given_at = 0.0
        self._collected = 0
        self._tail: tuple[int | None, bytes] = None, b""

    def take_process(self, process: Process) -> None:
        """If it has kept a call, that is the first of the new process."""
        self.process, self.phase, self.size, self.usage = process, Phase.BUSY if self.work else Phase.STARTING, 1, {}
        self.due, self.stop, self.has_been_ready = math.inf, None, False

    def begin(self, shift: Shift, work: Work) -> None:
        self.shift, self.work, self.phase = shift, work, Phase.BUSY
        self._task, self._given_at, self._collected = range(work.start, work.stop), time.monotonic(), 0
        figures = self.board.figures
        figures[CALL], figures[BEGAN], figures[USED], figures[SAMPLED_CALL] = work.start, math.inf, 0, -1
        self.shown, self._tail, self.is_labelled = None, (None, b""), True
        if shift.post.assignment["slots"] or not shift.is_at(work):  # Where calls run in order, the rest follows.
            self.show()
        deadline = self._given_at + TASK_SECONDS
        self.due = deadline + _MARGIN_SECONDS if len(self._task) > 1 else math.inf
        self._send(tuple(shift.task_for(work, deadline)))

    def dismiss(self) -> None:
        self.phase = Phase.LEAVING
        self._send(None)

    def seconds_in_call(self) -> float:
        """How long the function has been running. It is zero between two calls."""
        return max(0.0, time.monotonic() - float(self.board.figures[BEGAN]))

    def call(self) -> int | None:
        """The call that it is in."""
        return self.work.start if self.work and self.work.start < self.work.stop else None

    def peak(self) -> int:
        """The most bytes that its call has held, once its process has died."""
        return max(self.process.peak, self.board.sampled(self.work.start) if self.work else 0)

    def show(self, memory: int = 0, **fields: object) -> None:
        """Have the journal say that its call is running."""
        if self.work and self.call() is not None:
            self.shown, fields = (self.work.start, memory), fields | ({"memory": memory} if memory else {})
            self.shift.turn_to(self.work, time=time.time() - self.seconds_in_call(), **fields)

    def take_back(self) -> None:
        """Its time for beginning calls is over, so the calls after its present one are free for others."""
        assert self.work
        self.due, stop = math.inf, int(self.board.figures[CALL]) + 1
        self.shift.put_back(self.work.between(stop, self.work.stop))
        self.work = self.work.between(self.work.start, stop)
        self.collect()
        if self.shift.post.assignment["slots"] and (self.shown or (-1,))[0] != self.call():
            self.show()

    def hear(self) -> None:
        """Take in its output and its messages."""
        pipe = self.process.pipe
        self._relay_output()
        with contextlib.suppress(EOFError):  # Its death is noticed by other means.
            while pipe.has_message():
                self._take_message(*pipe.receive())

    def collect(self) -> None:
        """Move its results from the shared memory to the journal."""
        used = int(self.board.figures[USED])
        if self.work and used > self._collected:
            records = self.board.results[self._collected : used]
            if count := journal.count_intact(records):  # On some processors the figure may be seen before the bytes.
                self._collected = used
                self._add_outcomes(count, records)

    def record_stop(self, **fields: Any) -> None:
        """Its process has died in a call, which so has ended."""
        assert self.work
        seconds = fields.pop("seconds")
        tail = self._last_words()
        note = journal.note(fields | {"log_tail": tail[-_TAIL_IN_A_NOTE:], "time": time.time()})
        mark = journal.peak_mark(self.peak())
        self._add_outcomes(1, journal.frame(journal.STOPPED, self.work.start, seconds, mark, note))

    def keep_call(self) -> None:
        """Its process has been ended for memory that may not be its call's, so a new process is to decide."""
        assert self.work
        call = self.work.between(self.work.start, self.work.start + 1)
        self.shift.put_back(self.work.between(call.stop, self.work.stop))
        self.work, self.board.figures[BEGAN], self.board.figures[GROWN] = call, math.inf, 0
        say_bytes(logs.labelled(call.start, _ONCE_MORE))

    def is_between_calls(self) -> bool:
        """Whether it has handed over one call's outcome, and has not come to the next."""
        return self.call() not in (None, self.board.figures[CALL])

    def end_task(self) -> None:
        if self.work:
            self.shift.put_back(self.work)
        self.work, self.due = None, math.inf

    def output(self) -> str:
        """The end of what its present call has printed."""
        call, tail = self._tail
        return tail.decode(errors="replace") if call == self.call() else ""

    def _last_words(self) -> str:
        text = logs.without_overwritten(self.output())
        lines = [line for line in text.split("\n") if not line.startswith(('  File "slurmfun/', '  File "<string>"'))]
        return "\n".join(lines[-logs.TAIL_LINES - text.endswith("\n") :])

    def _take_message(self, kind: str, *content: Any) -> None:
        self._relay_output()
        self.collect()
        match kind:
            case channel.READY if self.work and not (self.has_been_ready or self.stop):
                self.has_been_ready = True
                self.begin(self.shift, self.work)
            case channel.READY:
                self.usage = content[0] or self.usage
                self._become_idle()
            case channel.RECORD:
                self._take_record(content[0])
            case channel.NOTE if content[0] == journal.BROKEN:
                self.broken = content[1]
            case channel.NOTE:
                self.shift.note(content[0], **content[1])
            case channel.OUTPUT:
                self._send(self._last_words())
            case channel.LEFT:
                self.end_task()
                self.phase, (self.code, self.usage) = Phase.LEFT, content

    def _become_idle(self) -> None:
        if self.work and time.monotonic() > self._given_at + TASK_SECONDS:
            self.size = max(1, self.work.start - self._task.start)
        elif self.work and len(self._task) == self.size:
            self.size *= _GROWTH
        if self.stop is None:  # Otherwise it is about to die.
            self.end_task()
            self.phase, self.has_been_ready = Phase.IDLE, True

    def _take_record(self, size: int) -> None:
        """A record may be larger than the node's free memory, so it goes to the journal piece by piece."""
        assert self.work
        call, pieces = self.work.between(self.work.start, self.work.start + 1), self.process.pipe.pieces(size)
        if size <= channel.RESULT_BYTES:
            record = b"".join(pieces)
        else:
            self.shift.turn_to(call)
            self.shift.write()
            self.shift.recorder.append_from(pieces)
            record = b""
        self._add_outcomes(1, record)
        if record[:1] == bytes([journal.CONTINUE]):
            self.shift.continue_later(call)
        self._collected = self.board.figures[USED] = 0
        self._send(None)

    def _add_outcomes(self, count: int, records: bytes) -> None:
        assert self.work
        work, stop = self.work, self.work.start + count
        self.shift.add_outcomes(work.between(work.start, stop), records)
        self.work = work.between(stop, work.stop)
        self.calls_ended += count

    def _relay_output(self) -> None:
        """A slot begins no call while it has unread output. So that is of the call which it was in before the read."""
        if self.process.pipe.has_output():
            call = int(self.board.figures[CALL]) if self.work else None
            output = self.process.pipe.read_output()
            self._tail = call, ((self._tail[1] if self._tail[0] == call else b"") + output)[-_TAIL_BYTES:]
            if not self.shift.post.is_shared:
                say_bytes(output)
            elif call is None or not self.is_labelled:
                say_bytes(output.removesuffix(b"\n") + b"\n")
            else:
                say_bytes(logs.labelled(call, output))

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # It has just died.
            self.process.pipe.send(message)
