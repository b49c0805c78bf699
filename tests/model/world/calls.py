"""What a test's functions can do inside a job. `time.sleep`, `print`, `os._exit` and `work.die` work there too."""

from collections import Counter

import slurmfun
from world import threads
from world.clock import Killed, Signal

stages = {}  # The state of each stage of the world that is open. It must not travel with a function.
functions = {}  # Those that `call_by_name` calls.


def call_by_name(name, *arguments):
    """Through this, a call reaches a function of the test's that is not pickled, and shares the test's objects."""
    return functions[name](*arguments)


def this_job():
    """Slurm's record of the job that this call is in."""
    return threads.clock.process.job


def end_job(state):
    """Slurm ends this call's job as "OUT_OF_MEMORY", "TIMEOUT", "NODE_FAIL", "PREEMPTED" or "CANCELLED"."""
    job = this_job()
    if job.slots:  # No job ends in the very instant that a call begins, before its parent has had a turn.
        threads.clock.sleep(1)
    job.stop(state, requeue=state in ("NODE_FAIL", "PREEMPTED") and job.array.may_requeue)
    if job.process:
        job.process.kill()
    raise Killed


def hog(megabytes):
    """Need so much memory."""
    job = this_job()
    process = threads.clock.process
    process.megabytes = megabytes
    process.peak, process.call_peak = max(process.peak, megabytes << 20), max(process.call_peak, megabytes << 20)
    in_all = max(megabytes, sum(slot.megabytes for slot in job.slots.values()))
    job.peak = max(job.peak, min(in_all, job.mem))
    return megabytes if in_all <= job.mem else end_job("OUT_OF_MEMORY")


class _State:
    def __init__(self):
        self.runs, self.is_open, self.changes = Counter(), False, Signal(threads.clock)


class Stage:
    """Through this a test watches its calls, and holds them until it lets them go. It is used as `work.Stage` is."""

    def __init__(self, name="stage"):
        self.name = name

    def _state(self):
        return stages.get(self.name) or stages.setdefault(self.name, _State())

    def enter(self, label=None):
        """Note that the current call has begun, and say how often it now has."""
        label = slurmfun.current().index if label is None else label
        self._state().runs[label] += 1
        return self.runs(label)

    def runs(self, label):
        return self._state().runs[label]

    def counts(self, calls):
        return [self.runs(index) for index in range(calls)]

    def count(self, x):
        self.enter()
        return x

    def hold(self, x):
        self.enter()
        return self.wait(x)

    def wait(self, x=None):
        state = self._state()
        state.changes.until(lambda: state.is_open)
        return x

    def open(self):
        self._state().is_open = True
        self._state().changes.announce()
        threads.clock.note_news()
