"""The parent's watch on the calls that are running: their time, their memory, and whether they are still wanted."""

from __future__ import annotations

import time

from slurmfun._worker.node.memory import Memory
from slurmfun._worker.node.processes import Processes
from slurmfun._worker.node.slot import Phase, Slot, Stop
from slurmfun._worker.outlet import CALL, GROWN, SAMPLED, SAMPLED_CALL

_EVERY_WITH_SLOTS, _EVERY = 0.025, 0.25
_PAUSE_PER_SECOND_OF_WORK = 20  # So the watch takes at most a twentieth of a core.
_SECONDS_TO_SHOW_STACK = 1.0
_SHOWN_AFTER = 1.0  # A shorter call is not worth a record of its own, where the journal tells which call is next.
_NOTABLE_GROWTH = 1.2
_NOTABLE_LEFTOVER = 0.1  # As a share of a call's limit.


class Watch:
    def __init__(self, processes: Processes, *, has_slots: bool, memory: float) -> None:
        """`memory` is what the job has on this node in MiB, if calls have a limit."""
        self.due = 0.0
        self._processes, self._has_slots, self._memory = processes, has_slots, memory

    def limit_of(self, wanted: int | None) -> float:
        """How many MiB a call gets that is to have so many."""
        return min(wanted or 0, self._memory)

    def look(self, slots: list[Slot]) -> None:
        began = time.monotonic()
        busy = [slot for slot in slots if slot.phase is Phase.BUSY and not slot.stop]
        calls = [int(slot.board.figures[CALL]) for slot in busy]
        held: dict[Slot, int] = {}
        for slot, call, memory in zip(busy, calls, self._processes.memory([s.process for s in busy]), strict=True):
            seconds = slot.seconds_in_call()
            slot.collect()
            if slot.work and (limit := slot.work.slice.plan["time_per_call"]) and seconds > limit:
                slot.stop = Stop(call, {"cause": "time limit", "limit": limit, "seconds": seconds})
                slot.due = time.monotonic() + _SECONDS_TO_SHOW_STACK
                self._processes.show_stack(slot.process)
            elif slot.call() == call:  # Otherwise it has gone on meanwhile, and the figures may be of another call.
                self._judge(slot, call, seconds, memory)
                held[slot] = memory.resident
        if self._has_slots and held:
            _show_heaviest(held)
        took = time.monotonic() - began
        self.due = began + max(_EVERY_WITH_SLOTS if self._has_slots else _EVERY, _PAUSE_PER_SECOND_OF_WORK * took)

    def _judge(self, slot: Slot, call: int, seconds: float, memory: Memory) -> None:
        assert slot.work
        plan, figures = slot.work.slice.plan, slot.board.figures
        figures[SAMPLED] = max(memory.resident, slot.board.sampled(call))
        figures[SAMPLED_CALL] = call
        if (limit := self.limit_of(plan["mem_per_call"])) and memory.own > limit * 2**20:
            left_behind = figures[GROWN] + self._processes.left_behind(slot.process)
            fields = {"cause": "out of memory", "limit": limit, "seconds": seconds}
            self._kill(slot, Stop(call, fields, is_doubtful=left_behind > _NOTABLE_LEFTOVER * limit * 2**20))
        elif self._has_slots and call in slot.shift.claimer.skips(slot.work.batch):
            self._kill(slot, Stop(call, {"cause": "cancelled", "seconds": seconds}))
        elif seconds > _SHOWN_AFTER and not _is_shown(slot):
            slot.show()

    def _kill(self, slot: Slot, stop: Stop) -> None:
        slot.stop = stop
        self._processes.kill(slot.process)


def _is_shown(slot: Slot) -> bool:
    return slot.shown is not None and slot.shown[0] == slot.call()


def _show_heaviest(held: dict[Slot, int]) -> None:
    """If the job is killed for memory, the driver blames the call that the journal shows to hold the most."""

    def shown(slot: Slot) -> int:
        return slot.shown[1] if slot.shown and _is_shown(slot) else 0

    heaviest = max(held, key=held.__getitem__)
    while shown(first := max(held, key=shown)) > held[first] * _NOTABLE_GROWTH:  # It has let go of memory.
        first.show(held[first])
    if held[heaviest] > shown(first) * _NOTABLE_GROWTH:
        heaviest.show(held[heaviest])
