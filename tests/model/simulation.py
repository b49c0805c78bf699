"""A run whose every step is taken by hand: the real decisions, ledger, claims and journals, with no clock.

Only the order of things is made up: when jobs start, advance, die or are requeued, when the driver
hears of it, and what becomes of each sbatch.
"""

import json
import os
from collections import Counter
from dataclasses import dataclass, field, replace

from slurmfun._core import decide, verdicts
from slurmfun._core.model import Answer
from slurmfun._core.plan import Circumstances
from slurmfun._core.state import RunState
from slurmfun._format import claims, journal
from slurmfun._format.events import Requested
from slurmfun._format.layout import EXIT_RAISED
from slurmfun._format.ranges import Ranges
from slurmfun._format.status import JobStatus
from slurmfun._jobs.scheduler import Refusal, RefusedError
from slurmfun._runs import looking, sending
from slurmfun._runs.directory import RunDirectory
from slurmfun._runs.view import View
from slurmfun._worker.slices import Claimer


class DirectLink:
    async def call(self, function, *args):
        return function(*args)

    async def each(self, function, calls):
        return [function(*args) for args in calls]


def now(coroutine):
    """Nothing here ever waits, so a coroutine ends at its first step."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("it waited")


@dataclass(eq=False)
class Job:
    id: str
    submission: int
    status: JobStatus = field(default_factory=JobStatus)
    worker: object = None
    call: int | None = None


class World:
    def __init__(self, root, calls, edition, array_limit):
        self.directory, self.array_limit = RunDirectory(DirectLink(), root), array_limit
        self.layout = self.directory.layout
        self.manifest = {"id": "x", "name": "x", "calls": calls, "calls_per_pickle": 1, "scheduler": "slurm"}
        self.jobs, self.stored, self.executions = {}, set(), Counter()
        self.clock = self.drivers = self.arrays = 0
        now(self.directory.append(0, [edition, Requested(Ranges([0, calls]), 0, {"mem": 100, "time": 60})], ""))
        self.restart_driver()

    def read_afresh(self):
        view = View(None, self.directory, RunState(self.manifest), None)
        now(view.refresh())
        return view

    def restart_driver(self):
        self.view, self.drivers = self.read_afresh(), self.drivers + 1
        self.state = self.view.state
        self.state.to_reread.update(self.state.submissions)
        self.first_own = len(self.state.submissions)

    def commit(self, events):
        if events:
            assert now(self.directory.append(self.state.entries, events, str(self.drivers)))
            self.state.apply(events)
            self.state.entries += 1

    def serve(self, request):
        self.commit(request.events(self.state, request.calls))

    def observe(self, state=None):
        state = state or self.state
        for job in state.jobs.values():
            if (status := self.jobs[job.id].status) != job.status:
                state.observe(job, status, self.clock)

    def look(self):
        """The run as `runs()` shows it, with verdicts that are in no ledger."""
        self.observe((view := self.read_afresh()).state)
        now(looking.judge(view))
        return view.state

    def tick(self, sbatch="accepted", scancel=True):
        now(self.view.refresh())
        for _ in range(1000):
            plan = decide.decide(self.state, Circumstances(self.clock, 0, self.array_limit))
            if plan.events:
                self.commit(plan.events)
            elif not self._act(plan, sbatch, scancel):
                return
            elif plan.send:
                sbatch = "accepted" if sbatch != "full" else sbatch
        raise AssertionError("the decisions go round in circles")

    def _act(self, plan, sbatch, scancel):
        state = self.state
        state.changed = {job for job in state.changed if not verdicts.is_settled(job)}
        for job in plan.kill:
            job.killed_at = self.clock
            if scancel and not self.jobs[job.id].status.over:
                self.end(self.jobs[job.id], "CANCELLED")
        for submission in plan.throttle:
            submission.throttle_sent = submission.throttle
        again = now(self.view.examine(plan))
        now(self.directory.publish(plan.publish))
        state.unpublished.clear()
        for submission in plan.send:
            submission.asking = True
            if answer := self._send(submission, sbatch):
                state.answer(submission, answer, self.clock)
        return again or plan.send

    def _send(self, submission, outcome):
        array, refusal = "", None
        if submission.id >= self.first_own:
            now(self.directory.prepare(self.manifest, submission, "/"))
            if outcome in ("accepted", "reply lost", "driver dies"):
                self.arrays += 1
                for task in range(submission.request.tasks):
                    self.jobs[f"{self.arrays}_{task}"] = Job(f"{self.arrays}_{task}", submission.id)
            if outcome == "driver dies":
                return self.restart_driver()
            if outcome == "accepted":
                array = str(self.arrays)
            else:
                refusal = RefusedError(
                    {"full": Refusal.FULL, "refused": Refusal.FINAL}.get(outcome, Refusal.LOST), "no"
                )
        receipt = claims.claim(self.layout.receipt(submission.id), f"{array};" if array else claims.DRIVER)
        return sending.from_receipt(receipt, refusal) if receipt != f"{array};" else Answer(array)

    def advance(self, job, raises=False):
        """Start a pending job, or end the call that a running one is in and begin its next."""
        try:
            if job.worker is None:
                job.status, job.worker = replace(job.status, state="RUNNING"), self._work(job)
                job.call = next(job.worker)
            else:
                job.call = job.worker.send(raises)
        except StopIteration as stopped:
            self.end(job, "FAILED" if stopped.value else "COMPLETED", exit_code=EXIT_RAISED * bool(stopped.value))

    def end(self, job, state, **more):
        job.status = JobStatus(state, restarts=job.status.restarts, time_limit=60, accounted=True, **more)
        job.worker = job.call = None

    def requeue(self, job):
        job.status, job.worker, job.call = JobStatus(restarts=job.status.restarts + 1), None, None

    def _work(self, job):
        array, restart, failed = job.id.partition("_")[0], job.status.restarts, False
        open(self.layout.log(job.submission, job.id), "a").close()
        if claims.claim(self.layout.receipt(job.submission), f"{array};") != f"{array};":
            return False
        with open(self.layout.assignment(job.submission)) as file:
            claimer = Claimer(self.layout, job.submission, json.load(file), job.id, restart)

        def write(kind, index=0, **note):
            with open(self.layout.journal(job.submission, job.id, restart, 0), "ab") as file:
                file.write(journal.frame(kind, index, 0, 0, json.dumps(note).encode()))

        write(journal.START, size=1)
        for work in claimer:
            for index in work.calls:
                if index - 1 not in work.calls:
                    write(journal.BEGIN, work.first, batch=work.batch, next=index)
                if index in claimer.skips(work.batch):
                    write(journal.SKIPPED, index)
                    continue
                assert index not in self.stored, f"call {index} was computed again"
                assert index not in [other.call for other in self.jobs.values() if other is not job], (
                    "it ran twice at once"
                )
                self.executions[index] += 1
                if (yield index):
                    failed = True
                    write(
                        journal.RAISED, index, types=["builtins.KeyError"], text="", where="", time=os.times().elapsed
                    )
                else:
                    self.stored.add(index)
                    write(journal.VALUE, index)
        write(journal.EXIT, usage={})
        return failed
