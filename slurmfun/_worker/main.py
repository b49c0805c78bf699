"""The worker: claim a slice, run its calls, record each one before the next starts, repeat."""

from __future__ import annotations

import faulthandler
import functools
import gc
import io
import json
import os
import pickle
import sys
import threading
import time
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from slurmfun._errors import SerializationError, SlurmfunError, TimeLimitError
from slurmfun._format import archive, arguments, claims, journal, logs
from slurmfun._format.layout import EXIT_BROKEN, EXIT_INTERRUPTED, EXIT_RAISED, RAISED_LINE, Assignment, Layout
from slurmfun._program import values
from slurmfun._program.inputs import values_for
from slurmfun._program.script_loader import SAME_NUMBERS
from slurmfun._worker import context, frozen, process, spawned, usage
from slurmfun._worker.context import Context, Continue, StopSignals
from slurmfun._worker.input_reader import InputReader
from slurmfun._worker.interruptions import Interruptions
from slurmfun._worker.program import StoredProgram
from slurmfun._worker.recorder import Recorder, give_up, say
from slurmfun._worker.reporter import Reporter
from slurmfun._worker.slices import CHECK_SKIPS_EVERY, Claimer, Slice

if TYPE_CHECKING:
    import asyncio

    from slurmfun._program.pickling.packing import Packer
    from slurmfun._worker.dependencies.recording import Recording
    from slurmfun._worker.giving_back import SliceTimer

_LINES_SEARCHED = 500  # For Slurm's notice, which the tracebacks of child processes may follow.
_SIGNAL_SPREADS_SECONDS = 0.5
_LINGER_SECONDS = 120
_LINGER_WHILE_A_VERDICT_WAITS = 5


def main() -> None:
    gc.freeze()  # The worker's own modules last to the end, so no collection needs to go through them.
    root, submission, job, restart = sys.argv[1:]
    del sys.argv[1:]  # These are not for a call that parses the command line.
    layout = Layout(root)
    array = job.partition("_")[0]
    try:
        # A submission has one array. Another can exist only if sbatch's reply was lost.
        name = f"{array};{os.environ.get('SLURM_CLUSTER_NAME', '')}"
        if claims.claim(layout.submission_claim(int(submission)), name).partition(";")[0] != array:
            return say("slurmfun: this job's work went to another job\n")
        worker = Worker(layout, int(submission), job, int(restart))
    except OSError as error:
        return give_up(error)
    code = worker.run()
    # Python would wait for ever for a thread or process that a call has left running, and hold the job's place.
    timer = threading.Timer(worker.linger_seconds(), _exit_anyway, [code])
    timer.daemon = True
    timer.start()
    sys.exit(code)


def _exit_anyway(code: int) -> None:
    say("slurmfun: the results are stored; not waiting any longer for what a call has left running\n")
    os._exit(code)


class Worker:
    def __init__(self, layout: Layout, submission: int, job: str, restart: int) -> None:
        self._meter = usage.Meter()
        self._job, self._restart, self._script = job, restart, layout.script(submission)
        assignment = _read_assignment(layout, submission)
        self._rank, self._size = _join_ranks() if assignment["ranked"] else (0, 1)
        self._signals = None
        if assignment["max_continues"] is not None:
            self._signals = _listen(layout.signals(claims.start_name(job, restart)))
        self._program = StoredProgram(layout, assignment["function"], spawned.Spec())
        self._enter_run(layout, submission, assignment)
        self._interruptions = Interruptions(job, ranks=self._size, may_guess=assignment["guesses_from_text"])
        self._event_loop: asyncio.Runner | None = None
        self._timer: SliceTimer | None = None
        self._recording: Recording | None = None
        self._exit_code = 0

    def _enter_run(self, layout: Layout, submission: int, assignment: Assignment) -> None:
        """Set up all that belongs to one run. Only an executor's worker does this more than once."""
        job, restart, log = self._job, self._restart, layout.log(submission, self._job)
        path = layout.journal(submission, job, restart, self._rank)
        self._recorder = recorder = Recorder(path, assignment["fs_timeout"], logs.size(log) if restart else 0)
        self._layout, self._assignment, self._log = layout, assignment, log
        self._reporter = Reporter(
            layout.reports(claims.start_name(job, restart)), lambda: recorder.note_during_call(journal.REPORTING)
        )
        reporter = self._reporter if self._rank == 0 and assignment["takes_reports"] else None
        self._reported: dict[str, Any] = {}
        self._context = Context(layout, job, self._rank, self._size, self._signals, reporter, self._reported)
        context.active = self._context
        self._claimer = Claimer(layout, submission, assignment, job, restart)
        lacks: dict[str, Any] = (
            {"lacks_sbatch": True} if assignment["needs_sbatch"] and not process.has_sbatch() else {}
        )
        recorder.note(journal.START, size=self._size, time=time.time(), node=_node(), **lacks)
        if assignment["batch"] is None:
            recorder.sync_every_second()
        self._inputs = InputReader(layout, self._program, assignment["fs_timeout"])
        self._inputs.use(assignment["inputs"])

    def run(self) -> int:
        # From Python 3.14 on, a dump of the C stack would push the call's last words out of the log's tail.
        faulthandler.enable(**{"c_stack": False} if sys.version_info >= (3, 14) else {})
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # A crash must not take the output with it.
        ranks_here = process.ranks_on_this_node() if self._assignment["ranked"] else 1
        process.limit_threads(self._assignment["cpus"], is_local=self._assignment["is_local"], ranks_here=ranks_here)
        process.refuse_breakpoints()
        if self._set_up():
            self._run_slices()
            while self._claimer.has_ended and self._exit_code != EXIT_INTERRUPTED and self._move_on():
                self._run_slices()
        if self._event_loop:
            self._event_loop.close()
        if self._recording:
            self._recording.close()
        self._leave_run(self._recorder, self._reporter)
        if self._exit_code in (EXIT_RAISED, EXIT_INTERRUPTED) and self._assignment["ranked"]:
            say(f"{RAISED_LINE}\n")
        if self._exit_code == EXIT_INTERRUPTED:
            self._interruptions.leave_evidence(self._context.rank)
        return self._exit_code

    def _leave_run(self, recorder: Recorder, reporter: Reporter) -> None:
        reporter.close()
        recorder.note(journal.EXIT, usage=self._meter.read())
        recorder.close()

    def _move_on(self) -> bool:
        """Move to the executor's next run, if that has adopted this job. The old one is deleted once it is left."""
        from slurmfun._worker import moving

        if not (found := moving.destination(self._script, self._layout, self._job)):
            return False
        (layout, submission), earlier = found, (self._recorder, self._reporter)
        try:
            self._recorder.flush_log()
            self._program.move_to(layout)
            moving.move_log(self._log, layout.log(submission, self._job))
            self._enter_run(layout, submission, _read_assignment(layout, submission))
        except OSError as error:
            say(f"slurmfun: this worker leaves, since it cannot move to the executor's next run: {error}\n")
            return False
        self._leave_run(*earlier)
        return True

    def linger_seconds(self) -> float:
        """An interrupted call ends only with its job, which must not dawdle if Slurm is not ending it."""
        is_awaited = self._exit_code == EXIT_INTERRUPTED and not self._interruptions.was_told_to_stop
        return _LINGER_WHILE_A_VERDICT_WAITS if is_awaited else _LINGER_SECONDS

    @functools.cached_property
    def _packer(self) -> Packer:
        from slurmfun._program.pickling.packing import Packer

        return Packer(self._program.keys)

    def _set_up(self) -> bool:
        doing = "could not load the function"
        try:
            frozen.set_up_imports(self._layout, self._assignment)
            sys.modules["__main__"] = self._program.loader.module
            self._watch_dependencies()
            initializer = self._program.start()
            spawned.offer(self._layout.root, self._assignment["function"])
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
            from slurmfun._worker import failures

            if self._recorder.in_forked_child:
                raise
            words = failures.why_not_started(
                error.as_error() if isinstance(error, process.Refusal) else error, doing, self._program.loader
            )
            self._recorder.note(journal.BROKEN, text=words, words=words)
            self._exit_code = EXIT_BROKEN
        return not self._exit_code

    def _watch_dependencies(self) -> None:
        if plan := self._assignment.get("recording"):
            from slurmfun._worker.dependencies.recording import Recording

            def warn(words: str) -> None:
                self._recorder.note_during_call(journal.WARNING, words=words)

            self._recording = Recording(self._layout, self._assignment, plan, self._context, self._inputs.runs, warn)
            self._recording.start()
        if foreign := self._assignment.get("foreign_variables"):
            from slurmfun._worker.dependencies import foreign_variables

            foreign_variables.refuse(foreign)

    def _run_slices(self) -> None:
        if self._assignment["gives_back"] and self._assignment["has_inbox"] and not self._timer:
            from slurmfun._worker.giving_back import SliceTimer

            self._timer = SliceTimer(
                lambda first, stop: self._recorder.note_during_call(journal.GIVEN_BACK, first, stop=stop)
            )
        for work in self._claimer:
            self._run_slice(work)
            if self._timer:
                self._timer.end()
            if self._assignment["has_inbox"]:
                self._recorder.sync_soon()
            if self._must_leave():
                break

    def _must_leave(self) -> bool:
        """Slurm gives its verdict on an interrupted call only when the job has ended."""
        has_stopped = self._exit_code == EXIT_RAISED and self._assignment.get("stops_on_error")
        return self._exit_code == EXIT_INTERRUPTED or bool(has_stopped)

    def _run_slice(self, work: Slice) -> None:
        if self._assignment["executor"]:
            arguments.refresh(self._layout)
        self._context.attempt = work.attempt
        self._inputs.use(work.inputs)
        columns = self._assignment["columns"]
        # This loop runs a million times a job, so what it needs is looked up once.
        running, clock, record = self._context, time.monotonic, self._recorder.value
        program, loader, dumps, numbers = self._program, self._program.loader, pickle.dumps, values.NUMBERS
        self._start = process.StartingPoint()
        self._interruptions.forget_oom_kills()
        skips, now, timer, recording = work.skips or None, clock(), self._timer, self._recording
        check_skips_at = now + CHECK_SKIPS_EVERY
        for span in work.calls.spans():
            self._recorder.note(journal.BEGIN, work.first, batch=work.batch, next=span.start)
            if timer and span.start == work.calls.edges[0]:
                timer.begin(span.start, work.calls.edges[-1])
            rows = arguments.read(self._layout, span, self._assignment["calls_per_pickle"])
            for index, data in zip(span, rows, strict=True):
                if timer and not timer.may_start(index):
                    return
                if now >= check_skips_at:
                    skips, check_skips_at = self._claimer.skips(work.batch) or None, now + CHECK_SKIPS_EVERY
                    self._interruptions.forget_oom_kills()
                if skips is not None and index in skips:
                    self._recorder.note(journal.SKIPPED, index)
                    continue
                running.position, began = index, now
                try:
                    args: Any = self._load_arguments(data) if isinstance(data, bytes) else data
                    args = values_for(args, columns) if columns else args
                    if program.folders:
                        program.check_folders()
                    if recording:
                        recording.begin(args)
                    began = clock()
                    value = program.function(*args) if type(args) is tuple else program.function(*args, **args.kwargs)
                    if type(value) is CoroutineType:
                        value = self._run_coroutine(value)
                    now = clock()
                    if recording and program.folders:
                        recording.require(program.check_folders)
                    if loader.watched and (drawn := loader.generators_drawn_from()):
                        raise SerializationError(SAME_NUMBERS.format(drawn[0]))
                    try:
                        parts = (dumps(value),) if type(value) in numbers else self._packer.pack(value)
                    except Exception as error:
                        raise _cannot_pickle(value, error) from error
                except BaseException as error:
                    now = clock()
                    loader.generators_drawn_from()  # The next call is not to blame for what this one has drawn.
                    if recording:
                        recording.abandon()
                    self._record_exception(error, work, now - began)
                    if self._must_leave():
                        return
                else:
                    if self._reported:
                        self._end_reports()
                    record(index, now - began, recording.finish(value, parts) if recording else parts)
                    del parts
                self._start.restore()
                args = value = None  # Two large results should not be in memory at once.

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
            spawned.offer(self._layout.root, None, program.offsets)
            self._start = process.StartingPoint()
        return args

    def _end_reports(self) -> None:
        self._reporter.end()
        self._reported.clear()
        if self._assignment["batch"] is not None:  # A shared worker leaves this to a thread, as with its journal.
            self._reporter.sync()

    def _run_coroutine(self, coroutine: CoroutineType[Any, Any, Any]) -> Any:
        import asyncio

        self._event_loop = self._event_loop or asyncio.Runner()
        return self._event_loop.run(coroutine)

    def _record_exception(self, error: BaseException, work: Slice, seconds: float) -> None:
        from slurmfun._worker import failures

        if self._recorder.in_forked_child:
            raise error  # In a child that the call has forked, whose exit code its parent may be waiting for.
        if self._reported:
            self._end_reports()
        own_output = self._recorder.log_offset
        if isinstance(error, Continue):
            refusal = self._continue(work, seconds)
            if refusal is None:
                return
            error = refusal.with_traceback(error.__traceback__)
        if isinstance(error, process.Refusal):
            error = error.as_error()
        sign = self._sign_of_interruption(error, own_output)
        self._recorder.flush_log()
        rest = failures.details(error, self._packer, self._program.loader, self._log, own_output)
        if sign:
            say(f"slurmfun: the exception above may be due to the end of the job, as {sign}\n")
        note = failures.describe(error) | ({"interrupted": True} if sign else {})
        self._recorder.note(journal.RAISED, self._context.position, seconds, rest, **note)
        self._exit_code = EXIT_INTERRUPTED if sign else EXIT_RAISED
        if not sign and self._assignment.get("stops_on_error") and self._assignment["batch"] is not None:
            self._claimer.skip_all(work.batch)

    def _sign_of_interruption(self, error: BaseException, own_output: int) -> str | None:
        if not self._assignment["detects_interruptions"]:
            return None
        sign = self._interruptions.sign(error, logs.tail(self._log, _LINES_SEARCHED, own_output) or "")
        is_terminated = self._signals and context.TERMINATED in self._signals.seen(fresh=True)
        return sign or ("the job has been told to stop" if is_terminated else None)

    def _continue(self, work: Slice, seconds: float) -> SlurmfunError | None:
        """Ask for the call to be run again, or give the reason why it may not be."""
        limit = self._assignment["max_continues"]
        if self._signals is None or limit is None:
            return SlurmfunError("the call raised slurmfun.Continue, which needs the checkpoint= option")
        counted = context.TERMINATED not in self._signals.seen(fresh=True)
        if counted and work.continues >= limit:
            return TimeLimitError(f"the call on {_node()} asked to continue more than max_continues={limit} times")
        self._recorder.note(journal.CONTINUE, self._context.position, seconds, counted=counted)
        self._signals.send(context.CONTINUING)
        return None


def _read_assignment(layout: Layout, submission: int) -> Assignment:
    with archive.open_file(layout.assignment(submission)) as file:
        assignment: Assignment = json.load(file)
    return assignment


def _cannot_pickle(value: object, error: Exception) -> SerializationError:
    result = f"the result, a {type(value).__name__},"
    if isinstance(error, MemoryError):
        return SerializationError(f"the job ran out of memory while it pickled {result[:-1]}. Give it more with mem=.")
    return SerializationError(f"{result} cannot be pickled: {error}")


def _node() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def _join_ranks() -> tuple[int, int]:
    """Set what torch.distributed expects. The batch script has set MASTER_ADDR and MASTER_PORT."""
    os.environ.update(
        RANK=os.environ["SLURM_PROCID"],
        LOCAL_RANK=os.environ["SLURM_LOCALID"],
        WORLD_SIZE=os.environ["SLURM_STEP_NUM_TASKS"],
    )
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _listen(directory: str) -> StopSignals:
    """Survive SIGTERM, so that the call has KillWait to save in. Its own handler, set later, wins."""
    import signal

    signals, worker = StopSignals(directory), os.getpid()

    def on_sigterm(*_: object) -> None:
        if os.getpid() == worker:
            return signals.send(context.TERMINATED)
        # A forked child inherits this handler. It survives Slurm's signal too, but not one that is for it alone.
        time.sleep(_SIGNAL_SPREADS_SECONDS)
        if context.TERMINATED not in signals.seen(fresh=True):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        return None

    signal.signal(signal.SIGTERM, on_sigterm)
    return signals
