"""What a node's parent gets in place of the operating system: slots that are processes of the world, and pipes."""

import marshal
import math
import os
import signal
import sys
from collections import deque

from slurmfun._worker.node import processes
from slurmfun._worker.node.memory import Memory
from world.clock import Signal
from world.process import Process


class _Output:
    """A slot's standard output, which is a pipe to its parent."""

    def __init__(self, on_write):
        self.data, self._on_write = b"", on_write

    def write(self, text):
        self.data += text.encode(errors="backslashreplace")
        self._on_write()
        return len(text)

    def flush(self):
        pass

    def isatty(self):
        return False


class _Pipe:
    def __init__(self, clock, output, on_message):
        self.other = None
        self._inbox, self._arrival = deque(), Signal(clock)
        self._output, self._on_message = output, on_message

    def send(self, message, *pieces):
        self.other._inbox.extend([marshal.dumps(message), *([b"".join(pieces)] if pieces else [])])
        self.other._arrival.announce()
        self._on_message()

    def receive(self):
        self._arrival.until(self.has_message)
        return marshal.loads(self._inbox.popleft())

    def pieces(self, size):
        yield self._inbox.popleft()

    def has_message(self):
        return bool(self._inbox)

    def has_output(self):
        return bool(self._output.data)

    def read_output(self):
        data, self._output.data = self._output.data, b""
        return data


class Processes:
    """A job has one node here. Its slots end with it, so there is no sentinel, and no signal is passed on."""

    is_terminated = False

    def __init__(self, world, boards, *, in_step):
        self._world, self._clock, self._parent = world, world.clock, world.clock.process
        self._slots = self._parent.job.slots = {}  # By their pids.
        self._news, self._arrival = set(), Signal(world.clock)
        on_end = self._parent.on_end
        self._parent.on_end = lambda code, signal: (self._kill_all(), on_end(code, signal))

    def start(self, number, run):
        def announce():
            self._news.add(number)
            self._arrival.announce()

        def on_end(code, signal):
            handle.code, handle.peak = -signal if signal else code, slot.megabytes << 20
            if slot.attempt:
                slot.attempt.ended = slot.attempt.ended or self._clock.now
            announce()

        def work():
            sys.stdout = sys.stderr = output
            slot.end(code=run(theirs))

        output = _Output(announce)
        ours, theirs = _Pipe(self._clock, output, lambda: None), _Pipe(self._clock, output, announce)
        ours.other, theirs.other = theirs, ours
        slot = Process(self._world, self._parent.host, dict(os.environ._data), job=self._parent.job)
        slot.on_end, self._slots[slot.pid] = on_end, slot
        handle = processes.Process(number, slot.pid, ours)
        slot.start(work)
        return handle

    def wait(self, seconds):
        self._clock.wait(0)
        # An addition may round a time that is nearly now to now, and then the clock would never get there.
        self._arrival.until(lambda: self._news, None if seconds == math.inf else max(seconds, 1e-6) * (seconds > 0))
        news, self._news = self._news, set()
        return news

    def show_stack(self, process):
        self._slots[process.pid].end(signal=signal.SIGVTALRM)

    def kill(self, process):
        self._slots[process.pid].kill()

    def forget(self, process):
        del self._slots[process.pid]

    def memory(self, some):
        return [Memory(*[self._slots[each.pid].megabytes << 20] * 2) for each in some]

    def left_behind(self, process):
        return 0

    def end_with(self, code):
        if code < 0:
            os.kill(os.getpid(), -code)
        return code

    def _kill_all(self):
        for slot in self._slots.values():
            slot.kill()
