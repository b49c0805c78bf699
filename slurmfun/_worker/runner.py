"""The process that runs the user's code: it loads the function, and then runs the calls of one task after another."""

from __future__ import annotations

import faulthandler
import functools
import io
import math
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterable
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from slurmfun._errors import SerializationError
from slurmfun._format import arguments, journal
from slurmfun._format.layout import EXIT_BROKEN, EXIT_INTERRUPTED, EXIT_RAISED, RAISED_LINE
from slurmfun._program import values
from slurmfun._program.inputs import values_for
from slurmfun._program.script_loader import SAME_NUMBERS
from slurmfun._worker import context, frozen, process, spawned
from slurmfun._worker.context import Context
from slurmfun._worker.exceptions import Exceptions
from slurmfun._worker.input_reader import InputReader
from slurmfun._worker.outlet import BEGAN, CALL, TOO_SHORT_FOR_EFFECTS, Outlet
from slurmfun._worker.post import Post, Task
from slurmfun._worker.program import StoredProgram
from slurmfun._worker.recorder import say
from slurmfun._worker.reporter import Reporter

if TYPE_CHECKING:
    import asyncio

    from slurmfun._program.pickling.packing import Packer
    from slurmfun._worker.dependencies.recording import Recording

_LINGER_SECONDS = 120
_LINGER_WHILE_A_VERDICT_WAITS = 5


class Runner:
    def __init__(self, post: Post, outlet: Outlet, cpus: int | None) -> None:
        self._outlet, self._cpus = outlet, cpus
        self._signals = None
        if post.assignment["max_continues"] is not None:
            self._signals = context.listen(post.layout.signals(post.start))
        self._program = StoredProgram(post.layout, post.assignment["function"], spawned.Spec())
        self._exceptions = Exceptions(post, outlet, self._program, self._signals)
        self._enter_run(post)
        self._event_loop: asyncio.Runner | None = None
        self._recording: Recording | None = None
        self._exit_code = 0

    def _enter_run(self, post: Post) -> None:
        """Set up all that belongs to one run. Only an executor's worker does this more than once."""
        self._post, self._assignment, layout = post, post.assignment, post.layout
        rank, size = (0, 1) if post.is_shared else (post.rank, post.size)
        name = self._outlet.name
        announce = functools.partial(self._outlet.note_during_call, journal.REPORTING, **{"name": name} if name else {})
        self._reporter = Reporter(layout.reports(post.start + name), announce)
        self._reported: dict[str, Any] = {}
        reporter = self._reporter if rank == 0 else None
        context.active = self._context = Context(layout, post.job, rank, size, self._signals, reporter, self._reported)
        self._arguments = arguments.Reader(layout, post.assignment["calls_per_pickle"])
        self._inputs = InputReader(layout, self._program, post.assignment["fs_timeout"])
        self._inputs.use(post.assignment["inputs"])

    def run(self, tasks: Iterable[Task]) -> int:
        """Run these tasks, and give the exit code. The first is asked for only once the function has been loaded."""
        # From Python 3.14 on, a dump of the C stack would push the call's last words out of the log's tail.
        faulthandler.enable(**{"c_stack": False} if sys.version_info >= (3, 14) else {})
        # Python was started unbuffered, for the sake of compiled code. Its own lines should stay whole.
        for stream in (stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, io.TextIOWrapper)):
            stream.reconfigure(line_buffering=True, write_through=False)
        ranks_here = process.ranks_on_this_node() if self._assignment["ranked"] else 1
        process.limit_threads(self._cpus, is_local=self._assignment["is_local"], ranks_here=ranks_here)
        process.refuse_breakpoints()
        for task in tasks if self._set_up() else ():
            self._run_task(task)
            if self._must_leave():
                break
        if self._event_loop:
            self._event_loop.close()
        if self._recording:
            self._recording.close()
        self._reporter.close()
        self._arguments.close()
        return self._exit_code

    def leave(self, code: int) -> int:
        """Prepare the end of the process, once its last record is stored."""
        if code in (EXIT_RAISED, EXIT_INTERRUPTED) and self._assignment["ranked"]:
            say(f"{RAISED_LINE}\n")
        interruptions, linger = self._exceptions.interruptions, _LINGER_SECONDS
        if code == EXIT_INTERRUPTED:
            interruptions.leave_evidence(self._context.rank)
            # An interrupted call ends only with its job, which must not dawdle if Slurm is not ending it.
            linger = linger if interruptions.was_told_to_stop else _LINGER_WHILE_A_VERDICT_WAITS
        # Python would wait for ever for a thread or process that a call has left running, and hold the job's place.
        timer = threading.Timer(linger, _exit_anyway, [code])
        timer.daemon = True
        timer.start()
        return code

    @functools.cached_property
    def _packer(self) -> Packer:
        from slurmfun._program.pickling.packing import Packer

        return Packer(self._program.keys)

    def _set_up(self) -> bool:
        doing, layout = "could not load the function", self._post.layout
        try:
            frozen.set_up_imports(layout, self._assignment)
            sys.modules["__main__"] = self._program.loader.module
            self._watch_dependencies()
            initializer = self._program.start()
            spawned.offer(layout.root, self._assignment["function"])
            if initializer:
                doing = "failed in the initializer"
                if self._recording:
                    self._recording.before_initializer(initializer)
                if type(started := initializer()) is CoroutineType:
                    self._run_coroutine(started)
            self._program.started()
            if self._recording:
                self._recording.started(self._program.function)
        except BaseException as error:
            self._exceptions.record_failed_start(error, doing)
            self._exit_code = EXIT_BROKEN
        return not self._exit_code

    def _watch_dependencies(self) -> None:
        if plan := self._assignment["recording"]:
            from slurmfun._worker.dependencies.recording import Recording

            def warn(words: str) -> None:
                self._outlet.note_during_call(journal.WARNING, words=words)

            layout = self._post.layout
            self._recording = Recording(layout, self._assignment, plan, self._context, self._inputs.runs, warn)
            self._recording.start()
        if foreign := self._assignment["foreign_variables"]:
            from slurmfun._worker.dependencies import foreign_variables

            foreign_variables.refuse(foreign)

    def _must_leave(self) -> bool:
        """Slurm gives its verdict on an interrupted call only when the job has ended."""
        has_stopped = self._exit_code == EXIT_RAISED and self._assignment["stops_on_error"]
        return self._exit_code == EXIT_INTERRUPTED or has_stopped

    def _move_on(self, task: Task) -> None:
        """Follow the parent to the executor's next run."""
        self._reporter.close()
        self._arguments.close()
        post = self._post.moved_to(task.root, task.submission)
        self._program.move_to(post.layout)
        self._enter_run(post)

    def _run_task(self, task: Task) -> None:
        if task.root != self._post.layout.root:
            self._move_on(task)
        self._context.attempt = task.attempt
        self._inputs.use(task.inputs)
        self._start = process.StartingPoint()
        self._exceptions.interruptions.forget_oom_kills()
        # This loop runs a million times a job, so what it needs is looked up once.
        outlet, running, reported, recording = self._outlet, self._context, self._reported, self._recording
        figures, record, clock = outlet.figures, outlet.value, time.monotonic
        flush = (sys.__stdout__ or sys.stdout).flush
        program, loader, dumps, numbers = self._program, self._program.loader, pickle.dumps, values.NUMBERS
        first, deadline, too_short = task.start, task.deadline, TOO_SHORT_FOR_EFFECTS
        is_plain = self._assignment["calls_per_pickle"] > 1
        is_plain &= not (self._assignment["columns"] or program.folders or recording)
        args: Any
        self._stop_clock()
        for index, args in enumerate(self._arguments.read(range(first, task.stop)), first):
            # In this order, a parent that reads the figure after the deadline knows that no later call will begin.
            figures[CALL] = running.position = index
            if (began := clock()) > deadline and index > first:
                return
            try:
                if not is_plain:
                    args = self._prepare(args)
                    began = clock()
                figures[BEGAN] = began
                value = program.function(*args) if type(args) is tuple else program.function(*args, **args.kwargs)
                if type(value) is CoroutineType:
                    value = self._run_coroutine(value)
                try:  # noqa: SIM105 - `suppress` would double the cost of a short call.
                    flush()
                except (OSError, ValueError):
                    pass  # A full disk or a closed stream must not cost the result.
                if (seconds := clock() - began) > too_short or not is_plain:
                    self._stop_clock()
                if recording and program.folders:
                    recording.require(program.check_folders)
                if loader.watched and (drawn := loader.generators_drawn_from()):
                    raise SerializationError(SAME_NUMBERS.format(drawn[0]))
                parts = (dumps(value),) if type(value) in numbers else self._pack(value)
            except BaseException as error:
                seconds = clock() - began
                self._record_exception(error, task, seconds)
                deadline = -math.inf if self._must_leave() else deadline
            else:
                if reported:
                    self._end_reports()
                record(index, seconds, recording.finish(value, parts) if recording else parts)
            if seconds > too_short or not is_plain:
                args = value = parts = None
                self._start.restore()
                outlet.between_calls(seconds)

    def _stop_clock(self) -> None:
        """Loading a call and storing its outcome may take `fs_timeout` before that counts against `time_per_call`."""
        if self._outlet.in_forked_child:
            os._exit(0)
        self._outlet.figures[BEGAN] = time.monotonic() + self._assignment["fs_timeout"]

    def _prepare(self, args: Any) -> Any:
        """Make a call's arguments from what is stored, and see that all is in place for it."""
        args = self._load_arguments(args) if isinstance(args, bytes) else args
        if columns := self._assignment["columns"]:
            args = values_for(args, columns)
        if self._program.folders:
            self._program.check_folders()
        if self._recording:
            self._recording.begin(args)
        return args

    def _load_arguments(self, data: bytes) -> Any:
        program, earlier = self._program, self._program.offsets
        try:
            args = program.load_arguments(data, is_executor=self._assignment["executor"])
        except Exception as error:
            from slurmfun._worker import failures

            if words := failures.why_not_loaded(error, program.loader):
                raise SerializationError(f"the call cannot be loaded in the job, because {words}") from error
            raise
        if program.offsets != earlier:
            spawned.offer(self._post.layout.root, None, program.offsets)
            self._start = process.StartingPoint()
        return args

    def _pack(self, value: object) -> Any:
        result = f"the result, a {type(value).__name__}"
        try:
            return self._packer.pack(value)
        except MemoryError as error:
            words = f"the job ran out of memory while it pickled {result}. Give it more with mem=."
            raise SerializationError(words) from error
        except Exception as error:
            raise SerializationError(f"{result}, cannot be pickled: {error}") from error

    def _end_reports(self) -> None:
        self._reporter.end()
        self._reported.clear()
        if not self._post.is_shared:  # A shared worker leaves this to a thread, as with its journal.
            self._reporter.sync()

    def _run_coroutine(self, coroutine: CoroutineType[Any, Any, Any]) -> Any:
        import asyncio

        self._event_loop = self._event_loop or asyncio.Runner()
        return self._event_loop.run(coroutine)

    def _record_exception(self, error: BaseException, task: Task, seconds: float) -> None:
        self._program.loader.generators_drawn_from()  # The next call is not to blame for what this one has drawn.
        if self._recording:
            self._recording.abandon()
        if self._outlet.in_forked_child:
            raise error  # The call that has forked this child may be waiting for its exit code.
        self._stop_clock()
        if self._reported:
            self._end_reports()
        code = self._exceptions.record(error, task, self._context.position, seconds, self._packer)
        self._exit_code = code or self._exit_code


def _exit_anyway(code: int) -> None:
    say("slurmfun: the results are stored; not waiting any longer for what a call has left running\n")
    os._exit(code)
