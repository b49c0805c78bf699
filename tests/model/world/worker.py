"""What runs in a job: slurmfun's real worker or follow-up job, less the parts that would change the real process.

The batch script is read and never run. So `setup=`, `python=`, `packages=` and srun have no effect.
"""

import functools
import importlib
import os
import re
import shlex
import sys
from dataclasses import dataclass
from types import SimpleNamespace

from slurmfun._format import claims
from slurmfun._format.layout import Layout
from slurmfun._program import process_settings
from slurmfun._program.script_loader import ScriptLoader
from slurmfun._worker import context, frozen, main, recorder, slices, usage
from slurmfun._worker.dependencies import callers, memory, names, variable_hook
from slurmfun._worker.dependencies.recording import Recording
from slurmfun._worker.interruptions import Interruptions
from world import internals, threads
from world.clock import Killed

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

    def __init__(self, world, path, timeout, earlier_output):
        super().__init__(path, timeout, earlier_output)
        super().close()
        self._is_closed = False
        self._clock, self._process, self._path = world.clock, world.clock.process, path
        self.flush_log()

    def flush_log(self):
        self.log_offset = self._process.job.log.offset()

    def value(self, index, seconds, parts):
        attempt = self._process.job.attempt
        super().value(index, seconds, parts)
        self._process.job.write_late(lambda: setattr(attempt, "stored", self._clock.now))

    def _write(self, data):
        if not self._process.is_alive:
            raise Killed
        self._process.job.write_late(functools.partial(self._append, data))

    def _append(self, data):
        if os.path.exists(self._path):
            with open(self._path, "ab") as file:
                file.write(data)
            os.utime(self._path, (self._clock.time(), self._clock.time()))
            self._clock.note_news()

    def sync(self, *, write_again=False):
        pass

    def sync_every_second(self):
        pass

    def close(self):
        self._is_closed = True


class _Interruptions(Interruptions):
    """It goes by the log and the text of the exception, since there are no signals and no cgroups."""

    def __init__(self, job, *, ranks, may_guess):
        self._job, self._ranks, self._may_guess = job, ranks, may_guess
        self.was_told_to_stop, self._counter, self._oom_kills = False, None, 0

    def _was_terminated(self):
        return False

    def leave_evidence(self, rank):
        pass


class _Program(main.StoredProgram):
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
        job.attempt = attempt = Attempt(os.path.basename(running._layout.root), running.position, job.id, clock.now)
        self._world.note_attempt(attempt)
        try:
            return self._function(*args, **kwargs)
        finally:
            attempt.ended = attempt.ended or clock.now


class _Worker(main.Worker):
    def _run_coroutine(self, coroutine):
        return threads.clock.process.run_async(coroutine)

    def _record_exception(self, error, work, seconds):
        if isinstance(error, Killed):
            raise error
        super()._record_exception(error, work, seconds)


@functools.cache
def _constant_replacements():
    def nothing(*_, **__):
        return []

    return [
        *((module, name, lambda text: sys.stderr.write(text) and None) for module, name in _places_of_say),
        (main, "Worker", _Worker),
        (main, "Interruptions", _Interruptions),
        (main, "_listen", context.StopSignals),
        (main, "gc", SimpleNamespace(freeze=nothing)),
        (main, "faulthandler", SimpleNamespace(enable=nothing)),
        (usage, "Meter", lambda: SimpleNamespace(read=dict)),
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
        (main, "Recorder", functools.partial(_Recorder, world)),
        (main, "StoredProgram", functools.partial(_Program, world)),
        (slices, "_SHORTEST_PAUSE", max(slices._SHORTEST_PAUSE, world.shortest_pause)),
        (slices, "_LONGEST_PAUSE", max(slices._LONGEST_PAUSE, world.shortest_pause)),
    ]
