"""Slurm's record of an array and of each of its jobs, and the life of a job from its start to its end."""

import os
import re
import sys
from collections import deque
from dataclasses import dataclass, field, replace

from slurmfun._options import parse_slurm_time
from world import worker
from world.process import Process, encoded

_NOTICES = {
    "CANCELLED": "",
    "TIMEOUT": " DUE TO TIME LIMIT",
    "PREEMPTED": " DUE TO PREEMPTION",
    "REQUEUED": " DUE TO JOB REQUEUE",
}
_MEGABYTES_PER_CPU = 500


def megabytes(text):
    return int(text) if text.isdigit() else int(text[:-1]) * 1024 ** "KMGT".index(text[-1]) // 1024


@dataclass(eq=False)
class Array:
    """What one sbatch has made. A plain job is an array with one job, which has no index."""

    id: str
    flags: dict  # By their long names, without the dashes in front.
    script: str
    text: str
    environment: dict
    cwd: str
    program: object = None  # A function that stands for a script which is not slurmfun's, and gives the exit code.
    is_foreign: bool = False  # Whether the test has submitted it, and not slurmfun.
    throttle: int = 0
    jobs: list = field(default_factory=list)

    @property
    def name(self):
        return self.flags.get("job-name") or os.path.basename(self.script)

    @property
    def cpus(self):
        return int(self.flags.get("cpus-per-task", 1))

    @property
    def mem(self):
        if "mem" in self.flags:
            return megabytes(self.flags["mem"])
        return self.cpus * megabytes(self.flags.get("mem-per-cpu", str(_MEGABYTES_PER_CPU)))

    @property
    def warns_before(self):
        return int(self.flags.get("signal", "@0").partition("@")[2])

    @property
    def may_requeue(self):
        return "no-requeue" not in self.flags

    def nodes(self, flag):
        """The names in a flag such as `--exclude=n[1-2],n4`."""
        names = []
        for stem, spans in re.findall(r"([^,\[]+)(?:\[(.*?)\])?", self.flags.get(flag, "")):
            for first, last in re.findall(r"(\d+)-?(\d*)", spans):
                names += [f"{stem}{number}" for number in range(int(first), int(last or first) + 1)]
            names += [] if spans else [stem]
        return names


class Job:
    def __init__(self, slurm, array, index, eligible):
        self.array, self.index = array, index
        self.id = array.id if index is None else f"{array.id}_{index}"
        self.raw_id = array.id
        self.restarts = 0
        self.changed = {}  # The flags that scontrol has given this job alone.
        self.time_limit = parse_slurm_time(array.flags.get("time", "")) or slurm.default_time(array.flags)
        self.is_held = "hold" in array.flags
        self.journal_delay = slurm.journal_delay  # For how many seconds what it writes cannot be seen.
        self.attempt = None  # The call that it was last in.
        self.attempts = {}  # The latest at each call, by its run and its index.
        self.slots = {}  # The processes that its parent has, by their pids.
        self._slurm, self._clock = slurm, slurm.clock
        self._unwritten = deque()
        self._timers = []
        self._is_requeued = False
        self._wait_in_queue(eligible)

    def _wait_in_queue(self, eligible):
        self.state, self.reason, self.eligible = "PENDING", "None", eligible
        self.submitted, self.started, self.ended = self._clock.time(), None, None
        self.node, self.process, self.log, self.signals = "", None, None, ""
        self.code = self.signal = self.peak = 0

    @property
    def flags(self):
        return self.array.flags | self.changed

    @property
    def mem(self):
        return replace(self.array, flags=self.flags).mem if self.changed else self.array.mem

    @property
    def is_over(self):
        return self.state not in ("PENDING", "RUNNING") and not self.process

    @property
    def shown_state(self):
        return "COMPLETING" if self.process and self.state != "RUNNING" else self.state

    def log_path(self):
        words = {"A": self.array.id, "a": self.index, "j": self.raw_id, "x": self.array.name, "%": "%"}
        pattern = self.array.flags.get("output", "slurm-%j.out" if self.index is None else "slurm-%A_%a.out")
        return os.path.join(self.array.cwd, re.sub("%(.)", lambda match: str(words.get(match[1], match[0])), pattern))

    def start(self, node, raw_id):
        self.state, self.reason, self.node, self.raw_id = "RUNNING", "None", node, raw_id
        self.started = self._clock.time()
        self._write_all()
        variables = {"SLURM_JOB_ID": raw_id, "SLURMD_NODENAME": node, "SLURM_CPUS_ON_NODE": str(self.array.cpus)}
        variables |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "1"}
        variables |= {"SLURM_MEM_PER_NODE": str(self.mem)}
        self.process = Process(self._slurm.world, node, encoded(self.array.environment | variables), job=self)
        self.process.on_end = self._process_ended
        self.set_time_limit(self.time_limit, is_awaited="time" in self.array.flags)
        try:
            self.log = worker.Log(self.log_path())
        except OSError:
            self.process.end(signal=53)  # This is how Slurm shows that it cannot open the log.
        else:
            self.process.start(self._run, self.process)

    def _run(self, process):
        sys.stdout = sys.stderr = self.log
        self._clock.sleep(self._slurm.boot_seconds)
        if fault := self._slurm.broken_nodes.get(self.node):
            fault()
        code = self.array.program() if self.array.program else worker.run_script(self)
        if self._slurm.linger_seconds:
            self._clock.sleep(self._slurm.linger_seconds)
        if not code and self.state == "RUNNING" and worker.asks_for_requeue(self):
            self._slurm.answer(["scontrol", "requeue", self.id], {}, "/")
        process.end(code=code or 0)

    def set_time_limit(self, seconds, *, is_awaited=True):
        self.time_limit = seconds
        if self.state == "RUNNING":
            self._cancel_timers()
            left = self.started + seconds - self._clock.time()
            self._timers.append(self._clock.after(left, self.stop, "TIMEOUT"))
            if self.array.warns_before:
                self._timers.append(self._clock.after(max(1, left - self.array.warns_before), self._warn))
            self._clock.note_news(left if is_awaited else 0)

    def _warn(self):
        if self.signals:
            worker.warn(self)

    def _cancel_timers(self):
        while self._timers:
            self._timers.pop().cancel()

    def stop(self, state, *, requeue=False):
        """End it as Slurm does. A job that listens for SIGTERM has `kill_wait` seconds to end by itself."""
        if self.state == "PENDING":
            self.state, self.ended = state, self._clock.time()
            self._slurm.note_end(self)
        elif self.state == "RUNNING":
            self.state, self._is_requeued = state, requeue
            if self.log and state in _NOTICES:
                notice = f"*** JOB {self.raw_id} ON {self.node} CANCELLED AT 2033-05-18T03:33:20{_NOTICES[state]} ***"
                self.log.write(f"slurmstepd: error: {notice}\n")
            if self.signals and state in _NOTICES:
                worker.tell_to_stop(self)
            if state in _NOTICES and (self.signals or self._slurm.jobs_ignore_sigterm):
                self._timers.append(self._clock.after(self._slurm.kill_wait, self.process.kill))
            else:
                self.process.end(signal=15 if state in _NOTICES else 9)

    def cancel(self):
        if self.process and self._is_requeued and self.state != "RUNNING":  # It is on its way back to the queue.
            self.state, self._is_requeued = "CANCELLED", False
        self.stop("CANCELLED")

    def _process_ended(self, code, signal):
        requeue = self.state != "RUNNING" and self._is_requeued
        if self.state == "RUNNING":
            self.state = "FAILED" if code or signal else "COMPLETED"
            self.reason = "NonZeroExitCode" if code else "None"
        self.code, self.signal, self.ended, self.process = code or 0, signal or 0, self._clock.time(), None
        if self.attempt:
            self.attempt.ended = self.attempt.ended or self._clock.now
        if signal:  # What a job that is killed has written is either there by now, or lost for good.
            self._write_all()
        if self.log:
            self.log.close()
        self._cancel_timers()
        self._slurm.note_end(self)
        if requeue:
            self.requeue()

    def requeue(self):
        if self.state == "RUNNING":
            self.stop("REQUEUED", requeue=True)
        elif self.is_over:
            self.restarts += 1
            self._wait_in_queue(self._clock.time() + self._slurm.requeue_seconds)
            self._slurm.note_change(f"job {self.id} is requeued")

    def write_late(self, write):
        if self.journal_delay or self._unwritten:
            self._unwritten.append((self._clock.now + self.journal_delay, write))
            self._clock.after(self.journal_delay, self._write_due)
            self._clock.note_news(self.journal_delay)
        else:
            write()

    def _write_due(self):
        while self._unwritten and self._unwritten[0][0] <= self._clock.now:
            self._unwritten.popleft()[1]()

    def _write_all(self):
        while self._unwritten:
            self._unwritten.popleft()[1]()

    def __repr__(self):
        return f"<job {self.id} ({self.array.name}) {self.shown_state} {self.reason}>"
