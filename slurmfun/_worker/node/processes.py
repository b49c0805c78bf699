"""The parent's dealings with the operating system: starting slots, hearing from them, and leaving none behind."""

from __future__ import annotations

import _socket
import contextlib
import faulthandler
import gc
import math
import os
import resource
import select
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from slurmfun._worker.node import families
from slurmfun._worker.node.channel import Board, Pipe
from slurmfun._worker.node.memory import Memory, memory_of
from slurmfun._worker.outlet import PID

_SHOW_STACK = signal.SIGVTALRM  # Hardly any program uses this one, and it ends a process without a core file.
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SAME_OCCASION_SECONDS = 1.0
_SPARE_DESCRIPTORS = 100


@dataclass
class Process:
    number: int  # That of its slot.
    pid: int
    pipe: Pipe
    code: int | None = None  # Once it has ended. A signal is negative.
    cpu_time: float = 0
    peak: int = 0


class Processes:
    def __init__(self, boards: list[Board], *, in_step: bool) -> None:
        self.is_terminated = False
        self._boards, self._in_step = boards, in_step
        self._marks = families.new_marks(len(boards))
        self._known_marks: dict[int, int] = {}
        self._live: dict[int, Process] = {}  # By their pids.
        self._by_descriptor: dict[int, Process] = {}
        self._poll = select.poll()
        self._continued_at = -math.inf
        self._signals, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)
        self._poll.register(self._signals, select.POLLIN)
        heard = (*_PASSED_ON, signal.SIGCONT, signal.SIGCHLD)
        self._handlers = {number: signal.signal(number, lambda *_: None) for number in heard}
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < allowed < (needed := 2 * len(boards) + _SPARE_DESCRIPTORS):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, most), most))
        gc.freeze()  # A collection in a slot would copy each page that it shares with this process.
        self._start_sentinel()

    def start(self, number: int, run: Callable[[Pipe], int]) -> Process:
        """In the new process this does not return, but leaves as any Python program does."""
        ours, theirs = (end.detach() for end in _socket.socketpair())
        output, printed = os.pipe()
        if not (pid := os.fork()):
            families.found(self._marks[number])
            for descriptor in (1, 2):
                os.dup2(printed, descriptor)
            for descriptor in (ours, printed, self._lifeline):
                os.close(descriptor)
            self._leave_to_parent()
            faulthandler.register(_SHOW_STACK, 2, all_threads=False, chain=True)
            sys.exit(run(Pipe(theirs, output)))
        os.close(theirs)
        os.close(printed)
        self._boards[number].figures[PID] = pid
        self._live[pid] = process = Process(number, pid, Pipe(ours, output))
        for descriptor in (ours, output):
            self._poll.register(descriptor, select.POLLIN)
            self._by_descriptor[descriptor] = process
        return process

    def wait(self, seconds: float) -> set[int]:
        """The numbers of the slots that have news, once any has or the time is up."""
        numbers = set()
        for descriptor, events in self._poll.poll(None if seconds == math.inf else max(0, seconds) * 1000):
            if descriptor == self._signals:
                numbers |= self._take_signals()
            else:
                numbers.add(self._by_descriptor[descriptor].number)
                if events & ~select.POLLIN:  # Its other end is closed. What is left is read when the process has ended.
                    self._poll.unregister(descriptor)
        return numbers

    def show_stack(self, process: Process) -> None:
        """Have it print where it is, and die."""
        families.send(process.pid, _SHOW_STACK)

    def kill(self, process: Process) -> None:
        """End it, and all that it has started."""
        if process.code is None:
            families.send(process.pid, signal.SIGKILL)
        families.kill([process.pid], [self._marks[process.number]])

    def forget(self, process: Process) -> None:
        """All has been read of a process that has ended."""
        self._boards[process.number].figures[PID] = 0
        for descriptor in (process.pipe.descriptor, process.pipe.output):
            del self._by_descriptor[descriptor]
            with contextlib.suppress(KeyError):
                self._poll.unregister(descriptor)
        process.pipe.close()

    def memory(self, processes: list[Process]) -> list[Memory]:
        """What each of these holds, with all that it has started."""
        self._known_marks = families.marks_of_all(self._known_marks)
        return list(map(memory_of, self._families(processes)))

    def left_behind(self, process: Process) -> int:
        """The bytes in the processes that its earlier calls have started."""
        return memory_of(families.of_earlier_calls(process.pid, *self._families([process]))).own

    def _families(self, processes: list[Process]) -> list[list[int]]:
        members = {self._marks[each.number]: {each.pid} for each in processes}
        for pid, mark in self._known_marks.items():
            if mark in members:
                members[mark].add(pid)
        return list(map(list, members.values()))

    def end_with(self, code: int) -> int:
        """Leave no process behind. If the code stands for a signal, die of that, so that Slurm shows it."""
        self._kill_all()
        if code < 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if code != -signal.SIGKILL:
                signal.signal(-code, signal.SIG_DFL)
            signal.raise_signal(-code)
        return code

    def _take_signals(self) -> set[int]:
        numbers = os.read(self._signals, 1 << 12)
        if signal.SIGCONT in numbers:
            self._continued_at = time.monotonic()
        self.is_terminated |= signal.SIGTERM in numbers
        # When Slurm signals a step, or ends a job, the slots get the signal themselves. An end begins with SIGCONT.
        if not self._in_step and time.monotonic() > self._continued_at + _SAME_OCCASION_SECONDS:
            for number in filter(_PASSED_ON.__contains__, numbers):
                for pid in self._live:
                    families.send(-pid if number == signal.SIGTERM else pid, number)
        return self._reap() if signal.SIGCHLD in numbers else set()

    def _reap(self) -> set[int]:
        ended = set()
        with contextlib.suppress(ChildProcessError):
            while (waited := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, used = waited
                if process := self._live.pop(pid, None):
                    process.code, process.cpu_time = os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime
                    process.peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
                    ended.add(process.number)
                elif pid == self._sentinel:
                    os.close(self._lifeline)
                    self._start_sentinel()
        return ended

    def _kill_all(self) -> None:
        families.kill([int(board.figures[PID]) for board in self._boards if board.figures[PID]], self._marks)

    def _leave_to_parent(self) -> None:
        """In a forked process, let go of what is the parent's."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        for descriptor in (self._signals, self._wakeup, *self._by_descriptor):
            os.close(descriptor)

    def _start_sentinel(self) -> None:
        """A parent that is killed cannot end its slots, so another process waits for that."""
        theirs, self._lifeline = os.pipe()
        self._sentinel = os.fork()
        if not self._sentinel:
            self._stand_guard(theirs)
        os.close(theirs)

    def _stand_guard(self, lifeline: int) -> NoReturn:
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            for descriptor in (self._lifeline, *self._by_descriptor):
                os.close(descriptor)
            os.read(lifeline, 1)
            self._kill_all()
        finally:
            os._exit(0)
