"""What an exception in a worker comes to: the call's own error, a wish to continue, or a sign of the job's end."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from slurmfun._errors import SlurmfunError, TimeLimitError
from slurmfun._format import journal, logs
from slurmfun._format.layout import EXIT_INTERRUPTED, EXIT_RAISED, OOM_KILL_LINE, Layout
from slurmfun._worker import context, process
from slurmfun._worker.context import SIGNAL_SPREADS_SECONDS, Continue, StopSignals
from slurmfun._worker.interruptions import Interruptions, speaks_of_a_kill
from slurmfun._worker.outlet import Outlet
from slurmfun._worker.post import Post, Task, node_name
from slurmfun._worker.program import StoredProgram
from slurmfun._worker.recorder import say

if TYPE_CHECKING:
    from slurmfun._program.pickling.packing import Packer

_LINES_SEARCHED = 500  # For Slurm's notice, which the tracebacks of child processes may follow.


class Exceptions:
    def __init__(self, post: Post, outlet: Outlet, program: StoredProgram, signals: StopSignals | None) -> None:
        self._post, self._outlet, self._program, self._signals = post, outlet, program, signals
        self._searched = post.log, logs.size(post.log) if post.restart else 0  # How far the log has no notice.
        ranks = 1 if post.is_shared else post.size
        self.interruptions = Interruptions(post.job, ranks=ranks, may_guess=post.assignment["guesses_from_text"])

    def record_failed_start(self, error: BaseException, doing: str) -> None:
        from slurmfun._worker import failures

        if self._outlet.in_forked_child:
            raise error
        error = error.as_error() if isinstance(error, process.Refusal) else error
        words = failures.why_not_started(error, doing, self._program.loader)
        self._outlet.note(journal.BROKEN, text=words, words=words)

    def record(self, error: BaseException, task: Task, index: int, seconds: float, packer: Packer) -> int:
        """Hand over what a call has raised, and give the exit code that this calls for."""
        from slurmfun._worker import failures

        if isinstance(error, Continue):
            if (refusal := self._continue(task, index, seconds)) is None:
                return 0
            error = refusal.with_traceback(error.__traceback__)
        if isinstance(error, process.Refusal):
            error = error.as_error()
        output = self._outlet.own_output()
        sign = self._sign_of_interruption(error, task, index)
        if sign and self._post.assignment["slots"]:
            self._leave_if_interrupted(error, task, index, sign)
            sign = None
        rest = failures.details(error, packer, self._program.loader, output)
        if sign:
            say(f"slurmfun: the exception above may be due to the end of the job, as {sign}\n")
        note = failures.describe(error) | ({"interrupted": True} if sign else {})
        self._outlet.note(journal.RAISED, index, seconds, rest, **note)
        return EXIT_INTERRUPTED if sign else EXIT_RAISED

    def _sign_of_interruption(self, error: BaseException, task: Task, index: int) -> str | None:
        log = Layout(task.root).log(task.submission, self._post.job)
        start = self._searched[1] if self._searched[0] == log else 0
        self._searched = log, logs.size(log)
        sign = self.interruptions.sign(
            error, logs.without_other_calls(logs.tail(log, _LINES_SEARCHED, start) or "", index)
        )
        return sign or ("the job has been told to stop" if self._is_terminated() else None)

    def _leave_if_interrupted(self, error: BaseException, task: Task, index: int, sign: str) -> None:
        """The job must not end just to hear Slurm's verdict, since it has other calls.

        If the sign holds up, only this process ends, and the parent finds the cause as for any other death of a slot.
        """
        from slurmfun._worker import failures

        if sign == OOM_KILL_LINE and not speaks_of_a_kill(error):
            return  # The kernel's count is the whole job's, so that kill may have been in any slot.
        if sign != OOM_KILL_LINE and not self.interruptions.was_told_to_stop:
            time.sleep(SIGNAL_SPREADS_SECONDS)
            self._sign_of_interruption(error, task, index)
        if sign == OOM_KILL_LINE or self.interruptions.was_told_to_stop or self._is_terminated():
            failures.report(error)
            os._exit(EXIT_INTERRUPTED)

    def _is_terminated(self) -> bool:
        return self._signals is not None and context.TERMINATED in self._signals.seen(fresh=True)

    def _continue(self, task: Task, index: int, seconds: float) -> SlurmfunError | None:
        """Ask for the call to be run again, or give the reason why it may not be."""
        limit = self._post.assignment["max_continues"]
        if self._signals is None or limit is None:
            return SlurmfunError("the call raised slurmfun.Continue, which needs the checkpoint= option")
        counted = not self._is_terminated()
        if counted and task.continues >= limit:
            return TimeLimitError(f"the call on {node_name()} asked to continue more than max_continues={limit} times")
        self._outlet.note(journal.CONTINUE, index, seconds, counted=counted)
        if not self._post.is_shared:  # Otherwise the parent decides whether the job must start again for it.
            self._signals.send(context.CONTINUING)
        return None
