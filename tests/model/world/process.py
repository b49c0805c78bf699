"""A process of the world: a script, a service, a worker or a follow-up job."""

import asyncio
import math
import os
import traceback

from slurmfun._site.channel import UnreachableError
from world import internals
from world.clock import Killed, Signal
from world.loop import Loop

FIRST_PID = 10_000_000  # No real process has a number as high as this.
_SHORTEST_PAUSE_IN_A_JOB = 2  # A follow-up job leaves after five quiet seconds, and must have asked Slurm by then.


class Process:
    """Inside `with process:`, the test acts as this process. If that is killed meanwhile, the block ends there."""

    def __init__(self, world, host, environment, *, job=None):
        self.pid, self.host, self.job = FIRST_PID + len(world.processes), host, job
        self.is_alive = True
        self.is_interrupted = False
        self.frozen_until = 0
        self.attempt = None  # The call that it was last in.
        self.megabytes = 0  # What that call holds.
        self.peak = self.call_peak = 0  # In bytes, the most that any call has held, and that this one has.
        self.records = []  # What slurmfun has logged in it.
        self.has_handlers = False  # Whether those records also go to the logger's handlers, such as `caplog`.
        self.connections = []
        self.requests = self.requests_under_way = 0
        self.on_end = lambda code, signal: None
        self._world, self._clock = world, world.clock
        self._strands = {}
        self._cut_until = 0
        self._last_request = math.inf
        self._callers = []
        self.loop = Loop(self, world.clock, min(world.shortest_pause, _SHORTEST_PAUSE_IN_A_JOB if job else math.inf))
        self.globals = internals.Globals(self, environment)
        world.processes.append(self)

    @property
    def said(self):
        """What slurmfun has logged in this process, a line for each message."""
        return "".join(f"{record.getMessage()}\n" for record in self.records)

    def __enter__(self):
        assert self._clock.strand is self._clock.test, "only the test itself can act as another process"
        self._callers.append(self._clock.test.process)
        self._act_as(self)
        return self

    def __exit__(self, kind, *_):
        self._act_as(self._callers.pop())
        return kind is Killed and not self.is_alive

    def _act_as(self, process):
        self._clock.test.process = process
        self._clock.enter(process)

    def start(self, function, *arguments):
        """Call a function on a new thread of this process. An exception that it lets out fails the test."""

        def work():
            try:
                if self.is_alive:
                    function(*arguments)
            except Killed:
                pass
            except Exception as error:
                self.note_accident(error)
            finally:
                del self._strands[strand]

        self._strands[strand := self._clock.start(self, work)] = None

    def run_async(self, coroutine):
        """This stands for `asyncio.run`."""
        task, ended = self.loop.create_task(coroutine), Signal(self._clock)
        task.add_done_callback(lambda _: ended.announce())
        ended.until(task.done)
        return task.result()

    def leave(self, *, interrupted=False):
        """End in good order, as at the end of a script, or after Ctrl-C."""
        self.is_interrupted = interrupted
        with self:
            self.exit()

    def exit(self):
        """The same, for one of its own threads."""
        if self.is_alive:
            internals.run_exit_handlers()
        self.end(code=0)

    def kill(self):
        self.end(signal=9)

    def kill_at_request(self, number):
        """Die in place of sending that request to the helper, where 1 is the next."""
        self._last_request = self.requests + number - 1

    def freeze(self, seconds):
        """Do nothing for so long, as a laptop does whose lid is closed."""
        self.frozen_until = self._clock.now + seconds
        self._clock.note_news(seconds)

    def cut_link(self, seconds=math.inf):
        """Drop the connection to the helper, and refuse a new one for so long. Zero mends it."""
        self._cut_until = self._clock.now + seconds
        self._clock.note_news(seconds if seconds < math.inf else 0)
        self._hang_up()

    def end(self, code=None, signal=None):
        if not self.is_alive:
            return
        self.is_alive, self.frozen_until = False, 0
        self._hang_up()
        self.loop.unwind()
        for strand in [*self._strands, self._clock.test]:
            if strand.process is self:
                self._clock.wake(strand)
        self.on_end(code, signal)

    def _hang_up(self):
        while self.connections:
            self.connections.pop().close()

    def count_request(self):
        self.requests += 1
        if self.requests > self._last_request:
            self.kill()

    def check_link(self):
        if not self.is_alive:
            raise asyncio.CancelledError
        if self._clock.now < self._cut_until:
            raise UnreachableError("the network is unreachable")

    def note_accident(self, error):
        if self.is_alive:
            self._world.note_accident(error)

    def describe_threads(self):
        """A line for each, with the last few functions that it is in."""
        for strand in self._strands if self.is_alive else ():
            frames = traceback.extract_stack(strand.greenlet.gr_frame) if strand.greenlet.gr_frame else []
            names = [f"{each.name}:{each.lineno}" for each in frames if os.path.dirname(__file__) not in each.filename]
            yield f"A thread of {self} is in {' > '.join(names[-5:])}."

    def __repr__(self):
        return f"<process {self.pid - FIRST_PID} on {self.host}>"


def encoded(environment):
    return {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
