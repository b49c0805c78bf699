"""Virtual time, and the one queue of steps that all the processes of the world share.

Everything runs on the test's own thread. What would be a thread is a greenlet, here called a strand, which runs until
it waits. The test itself is a strand too, and while it waits it carries out the steps of all the others. When there
is no step left for the present, the clock jumps to the next one.
"""

import heapq
import itertools
import math
from collections import deque

import greenlet

EPOCH = 2_000_000_000  # What `time.time` gives when `time.monotonic` gives zero.


class Killed(BaseException):
    """This unwinds a strand whose process has ended."""


class NeverEnds(BaseException):
    """The test waits for something that will not happen. This is no Exception, so that slurmfun cannot catch it."""


class Step:
    """Something to do, in a process or in none. It also serves asyncio as the handle of a callback."""

    __slots__ = ("arguments", "context", "function", "process")

    def __init__(self, function, arguments=(), process=None, context=None):
        self.function, self.arguments, self.process, self.context = function, arguments, process, context

    def cancel(self):
        self.function = self.arguments = self.context = None


class Strand:
    def __init__(self, process):
        self.process = process
        self.greenlet = greenlet.getcurrent()
        self.is_waiting = False
        self.name = "MainThread"
        self.thread = None  # The `Thread` that it runs, if there is one.


class Clock:
    def __init__(self, describe):
        """`describe` gives the state of the world, for the message of a wait that never ends."""
        self.now = 1000.0
        self.patience = 1200  # For how many seconds nothing may happen before a wait is taken to be endless.
        self.steps, self.most_steps = 0, 1_000_000
        self.process = None  # The one whose globals are in place.
        self.strand = self.test = Strand(None)  # This is None during a step that belongs to no strand.
        self._describe = describe
        self._ready = deque()
        self._later = []
        self._order = itertools.count()
        self._news_at = self.now

    def time(self):
        return EPOCH + self.now

    def soon(self, step):
        self._ready.append(step)
        return step

    def at(self, when, step):
        if when < math.inf:
            heapq.heappush(self._later, (when, next(self._order), step))
        return step

    def after(self, seconds, function, *arguments):
        return self.at(self.now + seconds, Step(function, arguments))

    def note_news(self, seconds_ahead=0):
        """Something happens, now or later, that may end a wait."""
        self._news_at = max(self._news_at, self.now + seconds_ahead)

    def start(self, process, function):
        """Start a strand, and give it."""
        strand = Strand(process)
        strand.greenlet = greenlet.greenlet(function, self.test.greenlet)
        self.soon(Step(self._resume, (strand,), process))
        return strand

    def wait(self, seconds=None):
        """Suspend the current strand until it is woken, or until the time is up."""
        strand = self.strand
        assert strand, "a callback of an event loop has blocked, which would stop the whole loop"
        _check_alive(strand)
        timer = None if seconds is None else self.after(max(0, seconds), self.wake, strand)
        strand.is_waiting = True
        try:
            if strand is self.test:
                self._run_until(lambda: not strand.is_waiting)
            else:
                self.test.greenlet.switch()
        finally:
            if timer:
                timer.cancel()
        _check_alive(strand)

    def sleep(self, seconds):
        if self.strand:  # The helper's functions take no time.
            self.note_news(seconds if seconds > 5 else -math.inf)  # A shorter sleep is that of a loop that polls.
            deadline = self.now + seconds
            self.wait(seconds)
            while self.now < deadline:
                self.wait(deadline - self.now)

    def wake(self, strand):
        if strand.is_waiting:
            strand.is_waiting = False
            if strand is not self.test:
                self.soon(Step(self._resume, (strand,), strand.process))

    def finish_the_present(self):
        self._run_until(lambda: not self._ready)

    def enter(self, process):
        if process is not self.process:
            process.globals.take_place_of(self.process.globals)
            self.process = process

    def _resume(self, strand):
        self.strand = strand
        try:
            strand.greenlet.switch()
        finally:
            self.strand = None

    def _run_until(self, is_over):
        ready, later, self.strand = self._ready, self._later, None
        try:
            while not is_over():
                if ready:
                    step = ready.popleft()
                elif later and later[0][0] <= self._news_at + self.patience:
                    when, _, step = heapq.heappop(later)
                    if step.function and when > self.now:
                        self.now = when
                else:
                    self._give_up(f"nothing happens on the cluster in {self.patience} virtual seconds")
                if step.function:
                    self._take(step)
        finally:
            self.strand = self.test
            self.enter(self.test.process)

    def _take(self, step):
        self.steps += 1
        if self.steps % self.most_steps == 0:
            self._give_up(f"the world is still busy after {self.steps:,} steps")
        if (process := step.process) is None:
            step.function(*step.arguments)
        elif process.frozen_until > self.now:
            self.at(process.frozen_until, step)
        else:
            self.enter(process)
            if step.context is None:
                step.function(*step.arguments)
            else:
                process.loop.run_step(step)

    def _give_up(self, reason):
        self.note_news()
        raise NeverEnds(f"this wait never ends: {reason}.\n{self._describe()}")


def _check_alive(strand):
    if strand.process and not strand.process.is_alive:
        raise Killed


class Signal:
    """Lets strands wait until a condition holds. Whoever may have made it true calls `announce`."""

    def __init__(self, clock):
        self._clock, self._waiting = clock, []

    def announce(self):
        for strand in self._waiting:
            self._clock.wake(strand)

    def until(self, condition, seconds=None):
        """Gives the condition's value, which is false if the time is up."""
        clock = self._clock
        deadline = math.inf if seconds is None else clock.now + seconds
        while not (value := condition()) and clock.now < deadline:
            self._waiting.append(strand := clock.strand)
            try:
                clock.wait(deadline - clock.now)
            finally:
                self._waiting.remove(strand)
        return value
