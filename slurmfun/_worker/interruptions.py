"""Telling whether a call's exception may have been caused by the end of its job.

Training libraries turn SIGTERM into an exception, and a call also raises when one of its child processes or another of
its ranks is killed. Only Slurm knows whether that was a preemption, the time limit or a lack of memory. So at any sign
of this the worker stores the exception as *interrupted* and leaves, and the driver waits for Slurm's verdict on the
job. If that turns out to be an ordinary failure, the exception is the call's own after all, and has only come later.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # Importing `signal` would slow the start of every job.
import contextlib
import os
import time
import warnings

from slurmfun._format.layout import OOM_KILL_LINE, PREEMPTED_LINE
from slurmfun._worker.oom_kills import OomKills
from slurmfun._worker.recorder import say

_ANSWER_SECONDS = 10
_RANKS_STAY_SECONDS = 2

# For example: "died with <Signals.SIGKILL: 9>", "is killed by signal: Killed" and "returned non-zero exit status 137".
_KILLED = (
    r"SIG(KILL|TERM)|[Ss]ignal:? \(?(9|15|Killed|Terminated)\b|BrokenProcessPool|(was|been|got) killed"
    r"|(?i:\bexit(ed with)?[ _]?(code|status)?|\breturn[ _]?code)( of| was)?[ :=(]+(-9|-15|137|143)\b"
)
_LOST_RANK = r"ConnectionError|EOFError|Dist\w+Error|NCCL|[Gg]loo|MPI_|by peer|[Cc]onnection (closed|reset|refused)"


class Interruptions:
    def __init__(self, job: str, *, ranks: int, may_guess: bool) -> None:
        self._job, self._ranks, self._may_guess = job, ranks, may_guess
        self.was_told_to_stop = False
        self._oom_kills = OomKills()
        # Python writes each signal's number to this pipe, whichever handler the call has set for it.
        self._signals, self._wakeup = os.pipe()
        os.set_blocking(self._signals, False)
        os.set_blocking(self._wakeup, False)
        _signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        # Trio takes the pipe's place while it runs. That does no harm, but it would warn the user.
        warnings.filterwarnings("ignore", "It looks like Trio's signal handling code might have collided")
        os.register_at_fork(after_in_child=self._stop_in_child)

    def forget_oom_kills(self) -> None:
        """A kill that one call has survived says nothing about the exceptions of later calls."""
        self._oom_kills.forget()

    def sign(self, error: BaseException, output: str) -> str | None:
        """A reason to think that this exception is not the call's own. `output` is the end of the call's log."""
        import re

        # This is logged just before any signal is sent, so it is there even if a child process was reached first.
        ids = f"{self._job}|{os.environ.get('SLURM_JOB_ID')}"
        notice = re.search(rf"\*\*\* (JOB|STEP) ({ids})\b.* CANCELLED AT .*", output)
        self.was_told_to_stop = bool(notice) or self._was_terminated()
        if self.was_told_to_stop:
            return f"the log says {notice[0]}" if notice else "the job has been sent SIGTERM"
        if self._oom_kills.has_new():
            return OOM_KILL_LINE
        if self._may_guess and not self._oom_kills.are_counted and speaks_of_a_kill(error):
            return "it speaks of a process that was killed"
        if self._ranks > 1 and re.search(f"{_LOST_RANK}|{_KILLED}", _describe(error)):
            return "it speaks of a lost connection or process, which may be another rank"
        return None

    def leave_evidence(self, rank: int) -> None:
        """Before an interrupted worker leaves, get into the log what a driver could not find out later."""
        stay_until = time.monotonic() + _RANKS_STAY_SECONDS
        if rank == 0 and "SLURM_JOB_ID" in os.environ and _is_preempted(self._job):
            say(f"{PREEMPTED_LINE}\n")
        if self._ranks > 1:  # If another rank has died, srun should name that one as the first to end.
            time.sleep(max(0, stay_until - time.monotonic()))

    def _was_terminated(self) -> bool:
        with contextlib.suppress(OSError):  # The pipe is empty.
            return _signal.SIGTERM in os.read(self._signals, 1 << 16)
        return False

    def _stop_in_child(self) -> None:
        """A call may end its own child with SIGTERM, and that says nothing about the job."""
        if (earlier := _signal.set_wakeup_fd(-1)) != self._wakeup:
            _signal.set_wakeup_fd(earlier)


def speaks_of_a_kill(error: BaseException) -> bool:
    import re

    return bool(re.search(_KILLED, _describe(error)))


def _is_preempted(job: str) -> bool:
    """A job that ends in its grace time is simply FAILED. Only the queue knows better, and it forgets in minutes."""
    import subprocess

    command = ["squeue", "--noheader", f"--jobs={job}", "--Format=PreemptTime,StartTime"]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        environment = os.environ | {"SLURM_TIME_FORMAT": "%s"}
        answer = subprocess.run(command, env=environment, capture_output=True, timeout=_ANSWER_SECONDS).stdout
        preempted, started = map(int, answer.split())
        return preempted >= started
    return False


def _describe(error: BaseException) -> str:
    """The classes and texts of an exception, and of those that led to it."""
    import traceback

    words: dict[int, str] = {}
    waiting: list[BaseException | None] = [error]
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in words:
            names = " ".join(cls.__name__ for cls in type(each).__mro__)
            words[id(each)] = f"{names}\n{''.join(traceback.format_exception_only(each))[:2000]}"
            waiting += [each.__cause__, each.__context__]
            waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return "\n".join(words.values())
