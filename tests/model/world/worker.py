"""What runs in a job: slurmfun's real worker or follow-up job, less the parts that would change the real process.

The batch script is read and never run. So `setup=`, `python=`, `packages=` and srun have no effect.
"""

import functools
import importlib
import math
import os
import re
import shlex
import sys
from dataclasses import dataclass
from types import SimpleNamespace

from slurmfun._format import arguments, claims, journal
from slurmfun._format.layout import Layout
from slurmfun._program import process_settings
from slurmfun._program.script_loader import ScriptLoader
from slurmfun._worker import alone, context, exceptions, frozen, main, recorder, runner, usage
from slurmfun._worker.dependencies import callers, memory, names, variable_hook
from slurmfun._worker.dependencies.recording import Recording
from slurmfun._worker.interruptions import Interruptions
from slurmfun._worker.node import child, parent, shares, shift, slot, watch
from slurmfun._worker.oom_kills import OomKills
from world import internals, threads
from world.clock import Killed
from world.slots import Processes

_COMMAND = re.compile(r"^from (slurmfun\S+) import main\nmain\(\)' (.*)", re.MULTILINE)
_EXPORT = re.compile(r"^export (\w+=(?:'[^']*'|\"[^\"]*\"|[^\s'\"$])*)$", re.MULTILINE)


@dataclass
class Attempt:
    """One time that a call has been in a worker."""

    run: str
    index: int
    job: str
    began: float
    ended: float | None = None
    stored: float | None = None  # When its result appeared on the disk, if it has returned one.


class Log:
    """A job's standard output."""

    def __init__(self, path):
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, text):
        if self._file is not None:
            os.write(self._file, text.encode(errors="backslashreplace"))
        return len(text)

    def offset(self):
        return 0 if self._file is None else os.fstat(self._file).st_size

    def flush(self):
        pass

    def isatty(self):
        return False

    def close(self):
        if self._file is not None:
            os.close(self._file)
        self._file = None


def runs_slurmfun(script):
    return bool(_COMMAND.search(script))


def run_script(job):
    """Do what the batch script would, in the job's process, and give the exit code."""
    module, words = _COMMAND.search(job.array.text).groups()
    sys.argv = ["-c", *shlex.split(words.removesuffix(" &"))[1:]]
    if module != main.__name__:
        importlib.import_module(module).main()
        internals.run_exit_handlers()
        return 0
    os.environ.update(shlex.split(line)[0].split("=", 1) for line in _EXPORT.findall(job.array.text))
    sys.argv[-2:] = job.id, str(job.restarts)
    if job.array.warns_before:
        job.signals = Layout(sys.argv[1]).signals(claims.start_name(job.id, job.restarts))
        os.makedirs(job.signals, exist_ok=True)
    try:
        main.main()
    except SystemExit as exit:
        return exit.code
    return 0


def warn(job):
    os.makedirs(f"{job.signals}/{context.WARNED}", exist_ok=True)


def tell_to_stop(job):
    os.makedirs(f"{job.signals}/{context.TERMINATED}", exist_ok=True)


def asks_for_requeue(job):
    return bool(job.signals) and os.path.exists(f"{job.signals}/{context.CONTINUING}")


class _Recorder(recorder.Recorder):
    """Its records are the real ones. They reach the disk at once or, if the job's journal is late, after a while."""

    def __init__(self, world, post):
        super().__init__(post)
        super().close()
        self._is_closed = False
        self._world, self._clock, self._process = world, world.clock, world.clock.process
        self._path = post.journal(post.restart, post.rank)

    def look_at_log(self):
        self.log_offset = self._process.job.log.offset()

    def append(self, *pieces):
        if not self._process.is_alive:
            raise Killed
        data, job = b"".join(pieces), self._process.job
        values = [range(r[1], r[1] + len(r[5]) // 4) for r in journal._summarise(data, 0) if r[0] == journal.VALUE]
        run = os.path.basename(self._post.layout.root)
        attempts = [job.attempts[run, index] for calls in values for index in calls]
        job.write_late(functools.partial(self._append, data, attempts))

    def append_from(self, pieces):
        self.append(*pieces)

    def _append(self, data, attempts):
        if os.path.exists(self._path):
            with open(self._path, "ab") as file:
                file.write(data)
            os.utime(self._path, (self._clock.time(), self._clock.time()))
            self._clock.note_news()
        for attempt in attempts:
            attempt.stored = self._clock.now

    def sync(self, *, write_again=False):
        pass

    def keep_syncing(self):
        pass

    def close(self):
        self._is_closed = True


class _Arguments(arguments.Reader):
    """A process that is killed here closes no files, so none stays open."""

    def read(self, calls):
        try:
            return iter(list(super().read(calls)))
        finally:
            self.close()


class _Interruptions(Interruptions):
    """It goes by the log and the text of the exception, since there are no signals and no cgroups."""

    def __init__(self, job, *, ranks, may_guess):
        self._job, self._ranks, self._may_guess = job, ranks, may_guess
        self.was_told_to_stop, self._oom_kills = False, OomKills()

    def _was_terminated(self):
        return False

    def leave_evidence(self, rank):
        pass


class _Program(runner.StoredProgram):
    """It notes each call in `world.attempts`."""

    def __init__(self, world, *arguments):
        self._world = world
        super().__init__(*arguments)

    @property
    def function(self):
        return self._call

    @function.setter
    def function(self, function):
        self._function = function

    def _call(self, /, *args, **kwargs):
        clock, running = self._world.clock, context.active
        job = clock.process.job
        attempt = Attempt(os.path.basename(running._layout.root), running.position, job.id, clock.now)
        job.attempt = job.attempts[attempt.run, attempt.index] = clock.process.attempt = attempt
        self._world.note_attempt(attempt)
        try:
            return self._function(*args, **kwargs)
        finally:
            attempt.ended = attempt.ended or clock.now
            clock.process.megabytes *= not clock.process.is_alive


class _Meter:
    def read(self):
        return {"max_rss": peak} if (peak := threads.clock.process.peak) else {}


class _CallPeaks:
    def read(self):
        return threads.clock.process.call_peak

    def reset(self):
        threads.clock.process.call_peak = 0


class _Runner(runner.Runner):
    def _run_coroutine(self, coroutine):
        return threads.clock.process.run_async(coroutine)

    def _record_exception(self, error, task, seconds):
        if isinstance(error, Killed):
            raise error
        super()._record_exception(error, task, seconds)


@functools.cache
def _constant_replacements():
    def nothing(*_, **__):
        return []

    return [
        *((module, name, lambda text: sys.stderr.write(text) and None) for module, name in _places_of_say),
        (slot, "say_bytes", lambda data: sys.stderr.write(data.decode(errors="replace"))),
        *((module, "Runner", _Runner) for module in (alone, child)),
        (exceptions, "Interruptions", _Interruptions),
        (context, "listen", context.StopSignals),
        (arguments, "Reader", _Arguments),
        (os, "register_at_fork", nothing),
        (shares, "_usable_cpus", nothing),
        (usage, "CallPeaks", _CallPeaks),
        (usage, "_numbers", lambda path: {}),
        # The virtual clock stands still in a call that does not sleep, whatever that call does.
        *((module, "TOO_SHORT_FOR_EFFECTS", -1) for module in (runner, child)),
        (child, "_TOO_SHORT_TO_GROW", -1),
        (child, "_TOO_SHORT_TO_FORK", math.inf),
        (child, "Streams", lambda: SimpleNamespace(restore=nothing)),
        (watch, "_EVERY", 5),
        (watch, "_EVERY_WITH_SLOTS", 0.5),
        (main, "gc", SimpleNamespace(freeze=nothing)),
        (runner, "faulthandler", SimpleNamespace(enable=nothing)),
        (usage, "Meter", _Meter),
        # Hooks would stay in the real process. So a call's record has only what its values name, and its own folder.
        (Recording, "_watch_process", nothing),
        (variable_hook, "install", lambda on_read, _: setattr(threads.clock.process, "on_variable", on_read)),
        (callers, "_PLUMBING", callers._PLUMBING | {"world"}),
        (names, "reached_by", lambda function: names.Found([], [], [])),
        (memory, "of_user", lambda function: memory.Marks([], [])),
        # All processes share their modules, and their settings for warnings and logging.
        (frozen, "set_up_imports", nothing),
        (ScriptLoader, "change", nothing),
        (process_settings, "apply_filters", nothing),
        (process_settings, "apply_logging", nothing),
    ]


_real_read = type(os.environ).__getitem__
_places_of_say = internals.places_of(recorder.say)


def replacements(world):
    def read_variable(variables, name):
        """Each process has a hook of its own."""
        if on_read := getattr(world.clock.process, "on_variable", None):
            value = variables._data.get(os.fsencode(name))
            on_read(os.fsdecode(name), value and os.fsdecode(value))
        return _real_read(variables, name)

    return [
        (type(os.environ), "__getitem__", read_variable),
        *_constant_replacements(),
        *((module, "Recorder", functools.partial(_Recorder, world)) for module in (alone, shift)),
        (runner, "StoredProgram", functools.partial(_Program, world)),
        (parent, "Processes", functools.partial(Processes, world)),
        (parent, "_SHORTEST_PAUSE", max(parent._SHORTEST_PAUSE, world.shortest_pause)),
        (parent, "_LONGEST_PAUSE", max(parent._LONGEST_PAUSE, world.shortest_pause)),
    ]
