"""A run whose every step is taken by hand: the real decisions, drivers, ledger, claims and journals, with no clock.

Only the scheduler and the order of things are made up: when jobs start, advance, die or are requeued, when a driver
hears of it, what becomes of each sbatch, and how much of each journal the drivers can see.
"""

import json
import os
from collections import Counter
from dataclasses import dataclass, field, replace
from unittest.mock import patch

from slurmfun._core.run import decide
from slurmfun._core.run.dispatch import Circumstances
from slurmfun._core.run.limits import Limits
from slurmfun._core.run.observations import JobSeen, LimitsRead, SbatchReplied
from slurmfun._core.run.outcomes import Returned
from slurmfun._core.run.requests import ReportLost, RunRequest
from slurmfun._format import archive, claims, events, journal, nfs
from slurmfun._format.layout import EXIT_INTERRUPTED, EXIT_RAISED
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Environment, Function, Modules, Program, Settings
from slurmfun._format.status import JobStatus, Refusal, SbatchReply
from slurmfun._run.directory import RunDirectory
from slurmfun._run.driver import Driver
from slurmfun._run.folding import Folding
from slurmfun._run.replica import Replica
from slurmfun._site import files, transfer
from slurmfun._worker.post import Post
from slurmfun._worker.slices import Claimer

RESOURCES = {"mem": 100, "time": 60}
LATE_SECONDS = 100  # This is within the default `fs_timeout`.


async def move_in_turn(spans, request, on_done=None):
    """`transfer.move` has several requests under way at once, which takes an event loop."""
    for pieces in transfer._in_requests(spans):
        answer = await request(pieces)
        if on_done:
            await on_done(pieces, answer)


def now(coroutine):
    """Nothing here ever waits, so a coroutine ends at its first step."""
    move, transfer.move = transfer.move, move_in_turn
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    finally:
        transfer.move = move
    raise AssertionError("it waited")


def settings_with(policy):
    return Settings(Program(Function(0, {}, "", ""), Modules(None, {}, [], True)), Environment("python", "/"), policy)


class Disk:
    """The drivers' view of the run directory, which jobs write to directly. It stands in for the link."""

    def __init__(self, world):
        self.world = world
        self.late = {}  # For each journal that cannot be seen at all, until when.
        self.cached = {}  # For each journal whose size is cached, that size and until when.
        self.read_only = False
        self.journals_read = 0

    async def call(self, function, *args):
        return self.run(function, *args)

    async def each(self, function, calls):
        return [self.run(function, *args) for args in calls]

    def run(self, function, path, *args):
        if self.read_only and function in (files.create, files.write, files.replace, claims.fence):
            raise OSError(30, "Read-only file system")
        if function is files.listing:
            names = [name for name in function(path) or () if not self.is_late(f"{path}/{name}")]
            return [] if len(names) == args[0] else names
        if self.is_late(path):
            return None
        if function is nfs.refresh:
            self.cached.pop(path, None)
        self.journals_read += function is journal.scan
        size, until = self.cached.get(path, (0, -1))
        if function is journal.scan and self.world.clock < until:
            with open(copy := f"{self.world.root}/partial", "wb") as file:
                file.write((files.read(path) or b"")[:size])
            path = copy
        return function(path, *args)

    def is_late(self, path):
        return self.world.clock < self.late.get(path, -1)


def in_format_1(data):
    """An entry as the first release would have stored it. It keeps what it says about a newer driver's jobs."""
    stored = [event for event in json.loads(data)["events"] if event["event"] not in ("Added", "Closed")]
    for event in stored:
        if event["event"] == "Submitted":
            event["tasks"] = event["tasks"][1]
    return json.dumps({"driver": json.loads(data)["driver"], "events": stored}).encode()


class OldReplica(Replica):
    """That of a driver which writes format 1."""

    def __init__(self, world):
        super().__init__(RunDirectory(self, world.root), world.manifest, lambda: world.clock)
        self.each, self.disk = world.disk.each, world.disk

    async def call(self, function, *args):
        return self.disk.run(function, *args[:-1], in_format_1(args[-1]) if function is files.create else args[-1])

    async def append(self, entry):
        old = [replace(each, is_recorded=False) if isinstance(each, events.Submitted) else each for each in entry]
        return await super().append(old)


@dataclass(eq=False)
class Job:
    id: str
    submission: int
    status: JobStatus = field(default_factory=JobStatus)
    worker: object = None
    call: int | None = None


class Process:
    """A process that follows the run. It stands in for its own `Arrays`, and always believes that it has the lease."""

    def __init__(self, world, is_old=False):
        self.world = world
        self.replica = OldReplica(world) if is_old else Replica(world.directory, world.manifest, lambda: world.clock)
        self.driver = Driver(self.replica, self, lambda events: None)
        self.sbatch, self.scancel, self.is_dead = "accepted", True, False
        self.waiting = set()  # The submissions whose sbatch has not answered.

    @property
    def state(self):
        return self.replica.state

    def hear_from_slurm(self):
        for job in self.state.jobs.values():
            if (status := self.world.jobs[job.id].status) != job.status:
                self.replica.observe(JobSeen(job, status))

    def inspect(self):
        """As `runs()` does it, which leaves verdicts that are in no ledger."""
        now(self.replica.read())
        now(self.replica.find_arrays())
        self.hear_from_slurm()
        now(self.replica.judge())

    def serve(self, request):
        now(self.replica.read())
        store = self.replica.append if isinstance(request, RunRequest) else self.driver.commit
        while (entry := request.events(self.state)) and not now(store(entry)):
            pass

    def tick(self, sbatch="accepted", scancel=True, before_acting=lambda: None):
        self.sbatch, self.scancel, self.decisions = sbatch, scancel, 0
        now(self.replica.read())
        before_acting()
        while not now(self.driver.act(self.decide)) and any(each.reply for each in self.state.unconfirmed.values()):
            pass
        now(self.driver.record_results())

    def unreadable_results(self):
        unreadable = []
        for index in range(self.state.calls.outcomes.size):
            if isinstance(outcome := self.state.calls.outcomes[index], Returned):
                path, start, stop = outcome.locations[0]
                payloads = journal.payloads(files.read(self.world.root + path, start, stop) or b"", outcome.calls)
                if payloads[index - outcome.calls.start] is None:
                    unreadable.append((index, outcome))
        return unreadable

    def fetch_results(self):
        for index, outcome in self.unreadable_results():
            self.serve(ReportLost(Ranges.of([index]), outcome, "lost"))

    def fold(self):
        """However few files the run has."""
        with patch("slurmfun._run.folding._FEWEST_FILES", 0), patch("slurmfun._site.folding._FEWEST_MEMBERS", 1):
            if (folding := Folding(self.replica)).is_due():
                now(folding.fold())

    def decide(self, state, context):
        self.decisions += 1
        assert self.decisions < 1000, "the decisions go round in circles"
        return [] if self.is_dead else decide.decide(state, context)

    async def context(self):
        return Circumstances(self.world.clock, self.world.cluster_time, self.world.array_limit)

    async def submit(self, submission, bad_nodes):
        world, outcome = self.world, self.sbatch
        await world.directory.write_submission(world.manifest, submission, "/")
        self.sbatch = "full" if outcome == "full" else "accepted"
        outcome = world.verdict_on(submission) or outcome
        if outcome in ("accepted", "reply lost", "driver dies"):
            world.arrays += 1
            for task in submission.request.tasks:
                world.jobs[f"{world.arrays}_{task}"] = Job(f"{world.arrays}_{task}", submission.id)
        self.is_dead = outcome == "driver dies"
        refusal = {"full": Refusal.FULL, "closed": Refusal.CLOSED, "refused": Refusal.FINAL}.get(outcome, Refusal.LOST)
        if outcome == "waits":
            self.waiting.add(submission.id)
        elif not self.is_dead:
            self.settle(submission, f"{world.arrays};" if outcome == "accepted" else claims.DRIVER, refusal)

    def recover(self, submission):
        if submission.id not in self.waiting:
            self.settle(submission, claims.DRIVER, None)

    def settle(self, submission, name, refusal):
        os.makedirs(f"{self.world.root}/submissions", exist_ok=True)
        holder = claims.claim(self.world.layout.submission_claim(submission.id), name)
        reply = SbatchReply(refusal=refusal, words="no") if holder == claims.DRIVER else SbatchReply(holder[:-1])
        self.replica.observe(SbatchReplied(submission.id, reply))

    def cancel(self, jobs):
        for job in (self.world.jobs[job.id] for job in jobs):
            if self.scancel and not job.status.over:
                self.world.end(job, "CANCELLED")

    @property
    def changes(self):
        return self

    def read_limits(self, question):
        self.replica.observe(LimitsRead(question, Limits()))

    def exclude(self, submission, bad_nodes):
        assert bad_nodes != submission.excluded

    def throttle(self, submission):
        assert submission.throttle > submission.throttle_sent


class World:
    def __init__(self, root, calls, policy, array_limit=None, *, format=2, grows=False, needs=(), per_call=None):
        self.root, self.array_limit, self.disk = root, array_limit, Disk(self)
        self.directory = RunDirectory(self.disk, root)
        self.layout = self.directory.layout
        self.manifest = {
            "format": format,
            "id": "x",
            "name": "x",
            "created": 0,
            "calls": calls,
            "calls_per_pickle": 1,
            "cache": None,
            "columns": {},
        }
        self.manifest |= {"scheduler": "slurm", "executor": grows}
        self.jobs, self.executions, self.clock, self.arrays = {}, Counter(), 0, 0
        self.stored = {}  # For each call whose value is on the disk, its journal.
        self.ever_stored = set()
        self.cluster_time = 0
        self.next_journal_is_late = False
        self.verdict_on = lambda submission: None  # What sbatch says, if that depends on what it is asked for.
        entry = [events.Configured(settings_with(policy)), events.Added(calls)]
        entry += [events.Needs(needs)] if needs else []
        held = events.Held.INPUTS if needs else None
        for its_calls, resources in (per_call or {range(calls): {}}).items():
            entry.append(events.Requested(Ranges.of(its_calls), 0, RESOURCES | resources, held=held))
        entry += [] if grows else [events.Closed()]
        [(path, data)] = Process(self).replica.start_new_run(entry).items()
        files.create(root, root + path, data if format > 1 else in_format_1(data))
        if format > 1:
            os.mkdir(self.layout.archives)

    def new_process(self, is_old=False):
        now((process := Process(self, is_old)).replica.read())
        return process

    def advance(self, job, raises=False):
        """Start a pending job, or end the call that a running one is in and begin its next.

        `raises` may also be "interrupted". The job then leaves at its next step. With "gives back" it stays in its
        call, and gives back the rest of its slice.
        """
        try:
            if job.worker is None:
                job.status, job.worker = replace(job.status, state="RUNNING", started=1, nodes="n1"), self._work(job)
                job.call = next(job.worker)
            else:
                job.call = job.worker.send(raises)
        except StopIteration as stopped:
            self.end(job, "FAILED" if stopped.value else "COMPLETED", exit_code=stopped.value)

    def end(self, job, state, **more):
        status = job.status
        job.status = JobStatus(
            state,
            restarts=status.restarts,
            started=status.started,
            nodes=status.nodes,
            time_limit=60,
            accounted=True,
            **more,
        )
        job.worker = job.call = None

    def requeue(self, job):
        job.status, job.worker, job.call = JobStatus(restarts=job.status.restarts + 1), None, None

    def journal_of(self, job):
        return self.layout.journal(job.submission, job.id, job.status.restarts, 0)

    def cache_size(self, job):
        if os.path.exists(path := self.journal_of(job)):
            self.disk.cached[path] = os.path.getsize(path), self.clock + LATE_SECONDS

    def lose_journal(self, job):
        if os.path.exists(path := self.journal_of(job)):
            os.unlink(path)
            self.stored = {index: holder for index, holder in self.stored.items() if holder != path}

    def damage_last_value(self, job):
        """True if the job's latest journal has a value, and has not been folded."""
        records, _ = journal.scan(path, 0) if os.path.exists(path := self.journal_of(job)) else ([], False)
        values = [record for record in map(events.Record._make, records) if record.kind == journal.VALUE]
        if values:
            with open(path, "r+b") as file:
                file.seek(values[-1].stop - 4)
                file.write(b"harm")
            self.stored.pop(values[-1].first + len(values[-1].seconds) // 4 - 1, None)
        return bool(values)

    def _work(self, job):
        array, restart, code, path = job.id.partition("_")[0], job.status.restarts, 0, self.journal_of(job)
        open(self.layout.log(job.submission, job.id), "a").close()
        if claims.claim(self.layout.submission_claim(job.submission), f"{array};") != f"{array};":
            return 0
        with archive.open_file(self.layout.assignment(job.submission)) as file:
            claimer = Claimer(post := Post(self.layout, job.submission, assignment := json.load(file), job.id, restart))
        if self.next_journal_is_late:
            self.disk.late[path], self.next_journal_is_late = self.clock + LATE_SECONDS, False

        def write(kind, index=0, **note):
            with open(path, "ab") as file:
                file.write(journal.frame(kind, index, 0, 0, json.dumps(note).encode()))

        def slices():
            """A warm worker stays for a step, and so may get calls that are added meanwhile."""
            yield from iter(claimer.next_slice, None) if post.is_shared else filter(None, [claimer.own_call()])
            if self.manifest["executor"] and assignment["has_inbox"] and not (restart or claimer.has_ended):
                yield None
                yield from iter(claimer.next_slice, None)

        os.makedirs(os.path.dirname(path), exist_ok=True)
        write(journal.START, size=1)
        for work in slices():
            if work is None:
                yield None
                continue
            for index in work.calls:
                if index - 1 not in work.calls:
                    write(journal.BEGIN, work.first, batch=work.batch, next=index)
                if index in claimer._read_skips(work.batch):
                    write(journal.SKIPPED, index)
                    continue
                assert index not in self.stored, f"call {index} was computed again"
                assert all(other.call != index for other in self.jobs.values() if other is not job), (
                    "it ran twice at once"
                )
                self.executions[index] += 1
                error = {"types": ["builtins.KeyError"], "text": "", "where": "", "time": self.clock}
                if gives_back := (raises := (yield index)) == "gives back":
                    write(journal.GIVEN_BACK, index + 1, stop=work.calls.edges[-1])
                    raises = yield index
                    raises = raises != "gives back" and raises
                if raises == "interrupted":
                    write(journal.RAISED, index, **error, interrupted=True)
                    write(journal.EXIT, usage={})
                    yield None
                    return EXIT_INTERRUPTED
                elif raises:
                    code = EXIT_RAISED
                    write(journal.RAISED, index, **error)
                else:
                    self.stored[index] = path
                    self.ever_stored.add(index)
                    write(journal.VALUE, index)
                if gives_back:
                    break
        write(journal.EXIT, usage={})
        return code
