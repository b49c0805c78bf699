"""A trace of real tasks, replayed through the rule behind mem="auto".

The trace is a CSV file with the columns workflow, task_type, peak_mem_mib, runtime_s and, if it has them, input_bytes.
Each kind of task is one map. A task that is given too little is killed only at its very end, which is the worst case.
"""

import csv
import heapq
import itertools
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from slurmfun._core import sizing
from slurmfun._core.sizing import Figure, Needs

AT_ONCE = 100
DEFAULT_MIB = 4096


class Task(NamedTuple):
    peak: float
    seconds: float
    size: float


@dataclass
class Tally:
    used: float = 0
    reserved: float = 0
    calls: int = 0
    again: int = 0
    most_changes: int = 0  # Of the waiting jobs of one map.

    def add(self, task: Task, given: float, *, is_first: bool) -> None:
        self.reserved += given * task.seconds
        self.used += task.peak * task.seconds if task.peak <= given else 0
        self.calls += is_first
        self.again += is_first and task.peak > given


@dataclass
class _Array:
    calls: deque[int]
    size: float
    exceeded: int = 0
    request: int = DEFAULT_MIB
    figures_then: int = 0


@dataclass
class _Map:
    tasks: list[Task]
    earlier: list[Figure]
    tally: Tally
    figures: dict[int, Figure] = field(default_factory=dict)
    waiting: deque[_Array] = field(default_factory=deque)
    running: list[tuple[float, int, int, _Array]] = field(default_factory=list)
    changes: int = 0

    def run(self) -> list[Figure]:
        for calls in sizing.classes(range(len(self.tasks)), [task.size for task in self.tasks]):
            self._submit(_Array(deque(calls), max(self.tasks[index].size for index in calls)))
        now = 0.0
        while self.waiting or self.running:
            while self.waiting and len(self.running) < AT_ONCE:
                self._start(self.waiting[0], now)
            now, index, given, array = heapq.heappop(self.running)
            self._end(index, given, array)
        self.tally.most_changes = max(self.tally.most_changes, self.changes)
        return sizing.to_remember(list(self.figures.values()))

    def _needs(self) -> Needs:
        return Needs("mem", list(self.figures.values()), self.earlier)

    def _submit(self, array: _Array) -> None:
        need = self._needs().of(array.size, len(self.running))
        array.request = max(sizing.first_request(need, DEFAULT_MIB) or DEFAULT_MIB, _least(array))
        array.figures_then = need.own
        self.waiting.append(array)

    def _start(self, array: _Array, now: float) -> None:
        index = array.calls.popleft()
        heapq.heappush(self.running, (now + self.tasks[index].seconds, index, array.request, array))
        if not array.calls:
            self.waiting.popleft()

    def _end(self, index: int, given: int, array: _Array) -> None:
        task = self.tasks[index]
        self.tally.add(task, given, is_first=not array.exceeded)
        was_killed = task.peak > given
        self.figures.pop(index, None)
        self.figures[index] = Figure(task.size, sizing.GROWTH * given if was_killed else task.peak, was_killed)
        needs, before = self._needs(), [each.request for each in self.waiting]
        for each in self.waiting:
            need = needs.of(each.size, len(self.running))
            if sizing.is_worth_changing(need, each.request, each.figures_then):
                each.request, each.figures_then = max(need.request, _least(each)), need.own
        self.changes += before != [each.request for each in self.waiting]
        if was_killed:
            self._submit(_Array(deque([index]), array.size, given))


def _least(array: _Array) -> int:
    return sizing.after_kill("mem", array.exceeded, DEFAULT_MIB) if array.exceeded else 0


def _with_fixed_request(tasks: list[Task], request: float, tally: Tally) -> None:
    """A task that is killed is retried with twice as much."""
    for task in tasks:
        for doublings in itertools.count():
            tally.add(task, given := request * 2**doublings, is_first=not doublings)
            if task.peak <= given:
                break


def read(path: Path) -> list[list[Task]]:
    maps: dict[tuple[str, str], list[Task]] = {}
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in (row for row in csv.DictReader(file) if row["peak_mem_mib"] and row["runtime_s"]):
            task = Task(float(row["peak_mem_mib"]), float(row["runtime_s"]), float(row.get("input_bytes") or 0))
            maps.setdefault((row["workflow"], row["task_type"]), []).append(task)
    return list(maps.values())


def replay(maps: list[list[Task]]) -> dict[str, Tally]:
    first, second, default, hindsight = Tally(), Tally(), Tally(), Tally()
    for tasks in maps:
        _Map(tasks, _Map(tasks, [], first).run(), second).run()
        _with_fixed_request(tasks, DEFAULT_MIB, default)
        _with_fixed_request(tasks, max(1, *(task.peak for task in tasks)), hindsight)
    return {
        '`mem="auto"`, first run': first,
        '`mem="auto"`, second run': second,
        "The default of 4G": default,
        "Each map's highest peak, known beforehand": hindsight,
    }


def report(path: Path) -> str:
    lines = [f"| {path.name} | Share used | Calls that ran again | Most changes in a map |", "|---|---|---|---|"]
    for name, tally in replay(read(path)).items():
        used, again = tally.used / tally.reserved, tally.again / tally.calls
        lines.append(f"| {name} | {used:.1%} | {again:.2%} | {tally.most_changes} |")
    return "\n".join(lines)
