"""The parent on a node: it claims calls, gives them to its slots, and replaces a slot whose process has died.

Without `slots=` there is one slot, and the job ends when that crashes, as it would if it had no parent.
"""

from __future__ import annotations

import itertools
import math
import signal
import time

from slurmfun._errors import OptionError
from slurmfun._format import journal
from slurmfun._format.layout import EXIT_BROKEN, EXIT_INTERRUPTED, EXIT_RAISED
from slurmfun._worker import context, usage
from slurmfun._worker.context import SIGNAL_SPREADS_SECONDS, StopSignals
from slurmfun._worker.node import shares
from slurmfun._worker.node.child import Child
from slurmfun._worker.node.processes import Processes
from slurmfun._worker.node.seats import Seats
from slurmfun._worker.node.shift import Shift, Work
from slurmfun._worker.node.slot import Phase, Slot
from slurmfun._worker.node.watch import Watch
from slurmfun._worker.oom_kills import OomKills
from slurmfun._worker.post import Post, node_name
from slurmfun._worker.recorder import say

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.65  # A look takes three system calls, so there are under five a second.
_SEAT_PAUSE = 0.02
_MOST_CRASHES_IN_A_ROW = 100
_IN_SERVICE = (Phase.STARTING, Phase.IDLE, Phase.BUSY, Phase.DEAD)
_MAY_BE_THE_JOBS_END = (-signal.SIGTERM, -signal.SIGKILL, EXIT_INTERRUPTED)


class Parent:
    def __init__(self, post: Post) -> None:
        self._has_slots, self._script = bool(post.assignment["slots"]), post.layout.script(post.submission)
        self._meter, self._oom_kills = usage.NodeMeter(), OomKills()
        self._refusal = ""
        try:
            divided, memory = shares.divide(post.assignment)
        except OptionError as error:
            divided, memory, self._refusal = [], 0, f"has no room for its slots: {error}"
        self._slots = [Slot(*each) for each in enumerate(divided[: post.assignment["most_calls"]])]
        in_step = post.assignment["ranked"] or post.assignment["shares_nodes"] or post.size > 1
        self._processes = Processes([slot.board for slot in self._slots], in_step=in_step)
        self._watch = Watch(self._processes, has_slots=self._has_slots, memory=memory)
        self._seats = Seats(len(divided)) if post.assignment["shares_nodes"] else None
        self._signals = None
        if post.assignment["max_continues"] is not None and post.is_shared:
            self._signals = StopSignals(post.layout.signals(post.start))
        self._count, self._memory = len(divided), memory
        self._shifts = [Shift(post, self._count)]  # Only the last gets new calls.
        self._serial = itertools.count()
        self._look_at = self._active_at = time.monotonic()  # When to look for calls, and when there last were some.
        self._is_out_of_work = self._has_begun = self._has_stopped_a_call = self._has_warned = False
        self._crashes_in_a_row = 0
        self._death: int | None = None  # The end of a slot, which the job is to share.

    def run(self) -> int:
        if self._refusal:
            say(f"slurmfun: this job {self._refusal}\n")
            self._shifts[0].note(journal.BROKEN, text=self._refusal, words=self._refusal)
        for slot in self._slots:
            self._start(slot)
        while self._goes_on():
            self._wait(min(self._look_at, self._give_back_at()) if self._takes_calls() else math.inf)
            self._hand_out()
        if self._processes.is_terminated and not self._is_stopping() and not any(slot.code for slot in self._slots):
            self._death = -signal.SIGTERM
        if self._death is None:
            return self._processes.end_with(self._leave())
        for shift in self._shifts:
            shift.write()
            shift.recorder.sync()
        return self._processes.end_with(self._death)

    def _in(self, *phases: Phase) -> list[Slot]:
        return [slot for slot in self._slots if slot.phase in phases]

    def _goes_on(self) -> bool:
        return bool(self._in(Phase.BUSY, Phase.DEAD) or (self._takes_calls() and not self._is_out_of_work))

    def _takes_calls(self) -> bool:
        """A slot leaves by itself after an exception that must end the job."""
        is_ending = self._death is not None or self._processes.is_terminated or self._is_stopping()
        has_left = any(slot.code and not slot.broken for slot in self._slots)
        return not (is_ending or has_left) and bool(self._in(*_IN_SERVICE))

    def _is_stopping(self) -> bool:
        """With `checkpoint=`. Each start begins some call, or it could be requeued for ever without doing anything."""
        return self._signals is not None and self._has_begun and bool(self._signals.seen())

    def _start(self, slot: Slot) -> None:
        slot.shift = slot.shift if slot.work else self._shifts[-1]
        post = slot.shift.post
        name = f".{post.rank}-{next(self._serial)}" if post.is_shared else ""
        self._meter.add(slot.number, slot.usage)
        slot.take_process(
            self._processes.start(slot.number, lambda pipe: Child(post, slot.share, slot.board, pipe, name).run())
        )

    # Giving out calls

    def _hand_out(self) -> None:
        if self._seats:
            self._seats.keep_only({slot.number for slot in self._in(Phase.BUSY)})
        idle, now = self._in(Phase.IDLE), time.monotonic()
        is_waiting = False
        if not (idle and self._takes_calls()):
            self._look_at = math.inf
            if now >= self._give_back_at():
                self._shifts[-1].give_back_all()
        elif now >= self._look_at:
            is_waiting = self._fill(idle)
            pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, (now - self._active_at) / 5))
            self._look_at = now + (_SEAT_PAUSE if is_waiting and self._seats else pause)
        else:
            return
        if self._seats and not is_waiting:
            self._seats.stop_waiting()

    def _fill(self, idle: list[Slot]) -> bool:
        """Give calls to these slots. True if some calls have to wait for memory or for a seat."""
        self._is_out_of_work = False
        for slot in idle:
            if not (work := self._next_work()):
                return False
            self._active_at = time.monotonic()
            if not self._has_memory_for(work):
                return True
            if not self._seats or self._seats.take(slot.number):
                self._has_begun = True
                slot.begin(self._shifts[-1], self._shifts[-1].take(slot.size))
        return bool(self._in(Phase.IDLE))

    def _next_work(self) -> Work | None:
        shift = self._shifts[-1]
        if work := shift.next_work():
            return work
        if shift.claimer.has_ended and self._move_on():
            return self._next_work()
        if self._in(Phase.BUSY, Phase.DEAD):
            return None
        if not shift.claimer.expects_more:
            self._is_out_of_work = True
        elif time.monotonic() >= self._active_at + shift.post.assignment["idle"]:
            work = shift.next_work(afresh=True)
            self._is_out_of_work = work is None
        return work

    def _has_memory_for(self, work: Work) -> bool:
        """A retry may have a higher limit than the slots were counted for, and then fewer calls run beside it."""
        if not self._memory:
            return True
        works = [work, *filter(None, (slot.work for slot in self._slots))]
        return sum(self._watch.limit_of(each.slice.plan["mem_per_call"]) for each in works) <= self._memory

    def _give_back_at(self) -> float:
        return math.inf if self._in(Phase.IDLE) else self._shifts[-1].give_back_at()

    def _move_on(self) -> bool:
        """Move to the executor's next run, if that has adopted this job. The old one is deleted once it is left."""
        from slurmfun._worker import moving

        old = self._shifts[-1].post
        if not (found := moving.destination(self._script, old.layout, old.job)):
            return False
        try:
            new = old.moved_to(found[0].root, found[1])
            if old.rank == 0:
                moving.move_log(old.log, new.log)
            self._shifts.append(Shift(new, self._count))
        except OSError as error:
            say(f"slurmfun: this worker leaves, since it cannot move to the executor's next run: {error}\n")
            return False
        for slot in self._slots:  # The log has moved, and in the new run their numbers mean other calls.
            slot.is_labelled = False
            slot.shift = slot.shift if slot.work else self._shifts[-1]
        return True

    # Hearing from the slots

    def _wait(self, until: float) -> None:
        """Write what there is, wait for news until then at the latest, and take that in."""
        for shift in self._shifts:
            shift.write()
        for shift in self._shifts[:-1]:
            if not any(slot.work and slot.shift is shift for slot in self._slots):
                self._close(shift)
        is_busy = bool(self._in(Phase.BUSY))
        until = min(until, self._watch.due if is_busy else math.inf, *(slot.due for slot in self._slots))
        for number in sorted(self._processes.wait(until - time.monotonic())):
            self._hear(self._slots[number])
        now = time.monotonic()
        for slot in (slot for slot in self._slots if now >= slot.due):
            if slot.phase is Phase.DEAD:
                self._settle_death(slot)
            elif slot.stop:
                slot.due = math.inf
                self._processes.kill(slot.process)
            else:
                slot.take_back()
        if is_busy and now >= self._watch.due:
            self._watch.look(self._slots)
        if is_busy and not self._has_warned:
            self._warn_of_broken_slot()

    def _warn_of_broken_slot(self) -> None:
        """The other slots go on, but the user should know that the node is not full."""
        if broken := next(filter(None, (slot.broken for slot in self._slots)), None):
            self._has_warned = True
            words = f"a slot of job {self._shifts[-1].post.job} on {node_name()} stays empty, as it {broken['words']}"
            self._shifts[-1].note(journal.WARNING, words=words)

    def _hear(self, slot: Slot) -> None:
        earlier, calls_ended = slot.phase, slot.calls_ended
        slot.hear()
        if slot.phase is Phase.IDLE and earlier is not Phase.IDLE:
            self._look_at = self._active_at = time.monotonic()
            slot.shift = self._shifts[-1]
        if slot.process.code is not None:
            self._processes.kill(slot.process)
            slot.hear()
            slot.collect()
            self._processes.forget(slot.process)
            self._take_death(slot)
        if slot.calls_ended > calls_ended:
            self._crashes_in_a_row = 0

    def _take_death(self, slot: Slot) -> None:
        if slot.phase in (Phase.LEAVING, Phase.LEFT):
            slot.phase = Phase.GONE
            return
        slot.died_after = slot.seconds_in_call()
        slot.phase, slot.due = Phase.DEAD, time.monotonic()
        if self._has_slots and not slot.stop and slot.process.code in _MAY_BE_THE_JOBS_END:
            slot.due += SIGNAL_SPREADS_SECONDS  # If Slurm is ending the job, this process hears of it by then.

    def _settle_death(self, slot: Slot) -> None:
        code, call = slot.process.code or 0, slot.call()
        slot.phase, slot.due = Phase.GONE, math.inf
        slot.usage = slot.usage | {"cpu_time": slot.process.cpu_time, "max_rss": slot.process.peak}
        keeps_call = False
        if slot.stop:
            is_in_call = slot.stop.call == call  # Otherwise that has ended just in time.
            keeps_call = is_in_call and slot.stop.is_doubtful
            if is_in_call and not keeps_call:
                self._has_stopped_a_call = True
                slot.record_stop(**slot.stop.fields)
        elif slot.is_between_calls():
            say(f"slurmfun: a process has died between two calls, with code {code}\n")
        elif not self._has_slots:
            slot.show(slot.peak(), is_fatal=True)
            self._death = code
            return
        elif self._processes.is_terminated:
            return
        elif not slot.has_been_ready:
            self._death = self._death if self._in(*_IN_SERVICE) else code
            slot.broken = {"words": f"died with code {code} before its first call"}
            slot.end_task()
            return
        else:
            is_oom = code in _MAY_BE_THE_JOBS_END and self._oom_kills.take_one()
            if call is not None:
                slot.record_stop(cause="out of memory" if is_oom else "crash", code=code, seconds=slot.died_after)
            self._crashes_in_a_row += 1
            if self._crashes_in_a_row >= _MOST_CRASHES_IN_A_ROW + len(self._slots):
                say(f"slurmfun: this job ends, since {self._crashes_in_a_row} calls in a row have crashed\n")
                self._death = code or 1
        if keeps_call:
            slot.keep_call()
        else:
            slot.end_task()
        if self._death is None and not self._processes.is_terminated and slot.shift.post.is_shared:
            self._start(slot)

    # Leaving

    def _leave(self) -> int:
        """End in good order, and give the exit code."""
        shift = self._shifts[-1]
        if self._signals and self._is_stopping() and shift.next_work():
            self._signals.send(context.CONTINUING)
        for slot in self._in(Phase.STARTING):
            slot.phase = Phase.LEAVING
            self._processes.kill(slot.process)
        for slot in self._in(Phase.IDLE):
            slot.dismiss()
        while self._in(Phase.LEAVING):
            self._wait(math.inf)
        is_broken = all(slot.broken for slot in self._slots)
        if is_broken and self._slots:
            shift.note(journal.BROKEN, **self._slots[0].broken or {})
        self._close(shift)
        while self._in(Phase.LEFT):
            self._wait(math.inf)
        if is_broken:
            return EXIT_BROKEN
        # Under srun, any other code than 0 would end the job's other nodes too.
        return 0 if self._has_slots else self._slots[0].code or EXIT_RAISED * self._has_stopped_a_call

    def _close(self, shift: Shift) -> None:
        self._shifts.remove(shift)
        shift.close(self._meter.read({slot.number: slot.usage for slot in self._slots}))
