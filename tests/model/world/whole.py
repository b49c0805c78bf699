"""The world as a whole: it puts the stand-ins in place, and takes them away again."""

import contextlib
import gc
import logging
import os
import random
import shutil
import tempfile
from pathlib import Path

import slurmfun
from world import calls, internals, system, threads, worker
from world.clock import Clock
from world.process import Process, encoded
from world.slurm import Slurm

_ABSENT = object()
_LINES_SHOWN = 25
_logger = logging.getLogger("slurmfun")


class World:
    def __init__(self, seed=0, *, shortest_pause=0.25, environment=None):
        """A process's timers take at least `shortest_pause`, since each of a supervisor's ticks costs real time.

        Without an `environment`, the test's own process has the real variables.
        """
        self.seed, self.shortest_pause = seed, shortest_pause
        self.clock = Clock(self.describe)
        self.slurm = Slurm(self)
        self.processes = []
        self.attempts = []  # Each time that a call has been in a worker.
        self.history = []  # What has happened on the cluster, in words.
        self.accidents = []  # The exceptions that have ended a thread, a task or a callback. They fail the test.
        self.before_disk = []  # Functions of a process, a request's name and its arguments. They may raise OSError.
        self.delay_request = lambda name, calls: 0  # It gives the seconds for which a request to the helper hangs.
        self.on_attempt = lambda attempt: None
        self._chance = random.Random(f"latency {seed}")
        self._environment = environment and encoded(environment)
        self._replaced = []
        self._undo = contextlib.ExitStack()

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="slurmfun-", dir="/dev/shm" if os.path.isdir("/dev/shm") else None))
        self.workdir = self.folder / "runs"
        self._undo.callback(shutil.rmtree, self.folder)
        if gc.isenabled():  # When the collector runs is not the same from one run of a seed to the next.
            gc.disable()
            self._undo.callback(gc.enable)
        self._undo.callback(_restore, self._replaced)
        real = internals.Globals(None, None)
        for part in (system, internals, worker):
            for owner, name, value in part.replacements(self):
                self._replace(owner, name, value)
        calls.stages.clear()
        calls.functions.clear()
        _logger.addFilter(self._sort_record)
        self._undo.callback(_logger.removeFilter, self._sort_record)
        self.process = self.clock.process = self.clock.test.process = Process(self, "login", self._environment)
        self.process.has_handlers = True
        self.process.globals.take_place_of(real)
        self._undo.callback(real.take_place_of, self.process.globals)
        self.login_node = self.new_process()  # Slurm's commands run in this.
        self.cluster = self.new_cluster()
        return self

    def __exit__(self, kind, *_):
        with self._undo:
            for process in self.processes:
                process.on_end = lambda code, signal: None
                process.kill()
            self.clock.finish_the_present()
            for process in self.processes:
                if process.job and process.job.log:
                    process.job.log.close()
        if self.accidents and kind is None:
            raise AssertionError("an exception has ended a thread, a task or a callback") from self.accidents[0]

    def _replace(self, owner, name, value):
        self._replaced.append((owner, name, getattr(owner, name, _ABSENT)))
        setattr(owner, name, value)

    def fill_executors_runs_after(self, groups):
        """An executor moves on to a new run, and hands its workers over, after so many groups of calls."""
        self._replace(*internals.GROUPS_IN_A_RUN, groups)

    def new_cluster(self, host=None, **options):
        """Any process can use it. With a `host`, it acts as over SSH, and has its mirror in the home directory."""
        return slurmfun.Cluster(host, **{"workdir": self.workdir, "ship": False, "progress": False} | options)

    def new_process(self, host="login", **variables):
        """It has the variables of the current process, and these."""
        return Process(self, host, os.environ._data | encoded(variables))

    @contextlib.contextmanager
    def script(self, host="login", **variables):
        """The block runs in a new process, which then leaves in good order. KeyboardInterrupt stands for Ctrl-C."""
        process = self.new_process(host, **variables)
        try:
            with process:
                yield process
        except KeyboardInterrupt:
            process.leave(interrupted=True)
        else:
            process.leave()

    @property
    def now(self):
        return self.clock.now

    def sleep(self, seconds):
        self.clock.note_news(seconds)
        self.clock.sleep(seconds)

    def after(self, seconds, function, *arguments):
        """Call a function later, while the test waits for something else."""
        self.clock.note_news(seconds)
        self.clock.after(seconds, self.login_node.start, function, *arguments)

    def run_async(self, coroutine):
        return self.clock.process.run_async(coroutine)

    def until_queue_is_empty(self):
        """Foreign jobs do not count."""
        eventually(lambda: all(job.array.is_foreign for job in self.slurm.live()))

    def latency(self):
        return 0.001 + 0.002 * self._chance.random()

    def note(self, words):
        self.history.append(f"{self.clock.now:9.2f} {words}")

    def note_attempt(self, attempt):
        self.note(f"call {attempt.index} of {attempt.run} begins in job {attempt.job}")
        self.clock.note_news()
        self.on_attempt(attempt)
        self.attempts.append(attempt)

    def note_accident(self, error):
        """The first one ends the test's wait, since what follows from it would only hide it."""
        if not self.accidents:
            self.clock.after(0, _raise, error)
        self.accidents.append(error)

    def describe(self):
        lines = [line for process in self.processes for line in process.describe_threads()]
        lines += [f"The queue has {self.slurm.live()}.", "This happened last:", *self.history[-_LINES_SHOWN:]]
        return "\n".join(lines)

    def _sort_record(self, record):
        process = self.clock.process
        if process.is_alive:
            process.records.append(record)
            self.note(f"{process} says: {record.getMessage()}")
            if process.job and process.job.log:
                process.job.log.write(f"{record.getMessage()}\n")
        return process.is_alive and process.has_handlers


def _raise(error):
    raise error


def _restore(replaced):
    for owner, name, value in reversed(replaced):
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)


def eventually(condition):
    """Let time pass until a condition holds, and give its value."""
    clock = threads.clock
    began = clock.now
    while not (value := condition()):
        clock.sleep(min(5, 0.05 + (clock.now - began) / 10))
    return value
