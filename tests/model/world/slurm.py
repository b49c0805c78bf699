"""The cluster: its queue, its limits, which job starts when, and what a test can do to it."""

import copy
import math
import re
from collections import Counter

from slurmfun._options import parse_slurm_time
from world import commands
from world.jobs import Array, Job

_USUAL_PARTITION = {"MaxTime": "2-00:00:00", "DefaultTime": "01:00:00"}
_FIRST_ID = 100
_UNREACHABLE = "Unable to contact slurm controller (connect failure)"


class Slurm:
    def __init__(self, world):
        self.world, self.clock = world, world.clock
        # A test may change these settings at any time.
        self.nodes = {"n1": 8, "n2": 8}  # How many jobs each runs at once.
        self.node_megabytes = 8000
        # The fields that scontrol shows of each partition, where they are not the usual ones.
        self.partitions = {"main": {"Default": "YES"}, "short": {"MaxTime": "5", "DefaultTime": "5"}}
        self.full_partitions = set()  # Their jobs wait.
        self.lets_time_be_raised = False  # Of a job that waits. A site may let only administrators do that.
        self.submit_limits = {"tight": 5, "closed": 0}  # By the name of a QOS or a partition, or "" for all jobs.
        self.max_array_size = 1001
        self.max_array_tasks = None
        self.features = {"fast": {"n1"}}  # The nodes that have each.
        self.drained_nodes = set()
        self.pending_reasons = {}  # For a QOS, the reason for which its jobs never start.
        self.min_job_age = 300
        self.has_accounting = True
        self.nodes_have_sbatch = True
        self.drained_partitions = set()
        self.broken_nodes = {}  # For a node, a function that each job there calls first, such as `work.die`.
        self.programs = {}  # For the name of a script that is given to `Cluster.sbatch`, a function of its arguments.
        self.start_seconds = 1  # How long the scheduler takes to notice that a job can start.
        self.boot_seconds = 0.1
        self.linger_seconds = 0  # How long a job stays after its work, as it does if a call leaves a thread running.
        self.requeue_seconds = 10
        self.kill_wait = 5
        self.jobs_ignore_sigterm = False
        self.journal_delay = 0  # Each new job takes this as its own `journal_delay`.

        self.arrays = {}  # Those that the controller knows, by their ids.
        self.accounts = []  # A copy of each job at the end of each of its starts.
        self.follow_ups_without_room = []  # When each was refused.
        self.trespasses = []  # The commands by which slurmfun has cancelled or changed a foreign job.
        self._commands = []
        self._wrappers = {}
        self._down_nodes = set()
        self._down_until = 0
        self._next_id = _FIRST_ID
        self._pass = None
        self._pass_at = math.inf

    # Looking at it

    def __call__(self, *argv):
        """Run a command as the user would in a shell: it is not counted, and passes any wrapper."""
        code, out, err = commands.run(self, list(map(str, argv)), {}, str(self.world.folder), is_foreign=True)
        assert code == 0, err
        return out.strip()

    def calls(self, command):
        """The arguments, as one text, of each time that slurmfun has run this command."""
        return [" ".join(argv[1:]) for argv in self._commands if argv[0] == command]

    def jobs(self):
        """All that squeue would list. A job that has ended is forgotten after `min_job_age`."""
        oldest = self.clock.time() - self.min_job_age
        for array in list(self.arrays.values()):
            array.jobs = [job for job in array.jobs if not job.is_over or job.ended >= oldest]
            if not array.jobs:
                del self.arrays[array.id]
        return [job for array in self.arrays.values() for job in array.jobs]

    def job(self, job):
        """Slurm's record of a job, from its id or its handle."""
        [found] = [each for each in self.jobs() if each.id == getattr(job, "id", job)]
        return found

    def live(self):
        return [job for array in self.arrays.values() for job in array.jobs if not job.is_over]

    def queued(self, run):
        """The ids of a run's jobs that are pending or running, whether or not slurmfun knows of them."""
        return [job.id for job in self.live() if f"/{getattr(run, 'id', run)}/" in job.array.script]

    def follow_ups(self):
        return [job for job in self.live() if "/.follow-ups/" in job.array.script]

    # Making things happen

    def add_foreign_jobs(self, count=1, *, seconds=None, **flags):
        """Submit an array that slurmfun has nothing to do with, and give its id. Without `seconds` it is held."""
        flags |= {"output": "/dev/null"} | ({"hold": ""} if seconds is None else {})
        array = Array("", flags, "/home/me/other.sh", "", {}, "/", lambda: self.clock.sleep(seconds), is_foreign=True)
        return self.add(array, range(count) if count > 1 else [None])

    def end(self, job, state):
        """End a job as "OUT_OF_MEMORY", "TIMEOUT", "NODE_FAIL" or "PREEMPTED". The last two requeue it if they may."""
        job = self.job(job)
        job.stop(state, requeue=state in ("NODE_FAIL", "PREEMPTED") and job.array.may_requeue)

    def crash(self, job, signal=9):
        self.job(job).process.end(signal=signal)

    def preempt(self, job):
        self.end(job, "PREEMPTED")

    def fail_node(self, node):
        self._down_nodes.add(node)
        for job in self.live():
            if job.node == node:
                self.end(job, "NODE_FAIL")

    def restore_node(self, node):
        self._down_nodes.discard(node)
        self.note_change(f"node {node} is back")

    def go_down(self, seconds=math.inf):
        """The controller answers nobody and starts nothing for so long. Zero brings it back."""
        self._down_until = self.clock.now + seconds
        self.note_change(f"the controller is down for {seconds} s")
        self.clock.note_news(seconds if seconds < math.inf else 0)

    def lose_state(self):
        """The controller starts afresh: its jobs are killed without a trace, and their ids are given out again."""
        accounts, jobs = self.accounts.copy(), self.live()
        self.arrays, self._next_id = {}, _FIRST_ID
        for job in jobs:
            job.stop("NODE_FAIL")
            if job.process:
                job.process.kill()
        self.accounts = accounts
        self.note_change("the controller has lost its state")

    def wrap(self, command, wrapper):
        """Call `wrapper(argv, real)` for slurmfun's uses of a command, or with None stop doing so.

        It gives the exit code, the output and the errors, as `real()` does. It may wait, for a stage or a while.
        """
        self._wrappers[command] = wrapper

    def fail(self, command, words, times=math.inf, *, after_running=False):
        """Let a command say these words and exit with 1, the next so many times."""
        left = [times]

        def wrapper(argv, real):
            left[0] -= 1
            if left[0] < 0:
                return real()
            if after_running:
                real()
            return 1, "", words

        self.wrap(command, wrapper)

    def reword(self, command, pattern, replacement):
        """Replace a regular expression in a command's output."""

        def wrapper(argv, real):
            code, out, err = real()
            return code, re.sub(pattern, replacement, out), err

        self.wrap(command, wrapper)

    def lose_sbatch_replies(self, times=1):
        words = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
        self.fail("sbatch", words, times, after_running=True)

    # For the other parts of the model

    def start_strand(self, function):
        self.world.login_node.start(function)

    def answer(self, argv, environment, cwd):
        def real():
            if self.clock.now < self._down_until and argv[0] != "sacct":
                return 1, "", f"{argv[0]}: error: {_UNREACHABLE}"
            return commands.run(self, argv, environment, cwd, is_foreign=False)

        self._commands.append(argv)
        wrapper = self._wrappers.get(argv[0])
        return wrapper(argv, real) if wrapper else real()

    def has_room_for(self, flags, count):
        for name in ("", flags.get("qos", "normal"), flags.get("partition", "main")):
            if name in self.submit_limits:
                others = [job.flags for job in self.live()]
                used = sum(name in ("", each.get("qos", "normal"), each.get("partition", "main")) for each in others)
                if used + count > self.submit_limits[name]:
                    return False
        return True

    def partitions_of(self, flags):
        return [_USUAL_PARTITION | self.partitions.get(name, {}) for name in flags.get("partition", "main").split(",")]

    def default_time(self, flags):
        return parse_slurm_time(self.partitions_of(flags)[0]["DefaultTime"])

    def nodes_for(self, array):
        allowed = set(array.nodes("nodelist") or self.nodes)
        allowed &= self.features.get(array.flags.get("constraint"), allowed)
        return allowed - {*array.nodes("exclude"), *self._down_nodes, *self.drained_nodes}

    def add(self, array, indices):
        array.id = self._new_id()
        eligible = self.time_of(array.flags.get("begin", "now"))
        array.jobs = [Job(self, array, index, eligible) for index in indices]
        self.arrays[array.id] = array
        self.clock.note_news(eligible - self.clock.time())
        self.note_change(f"{array.name} is submitted as {array.id}, with {len(array.jobs)} jobs")
        return array.id

    def time_of(self, text):
        number, unit = re.fullmatch(r"now\+?(\d*)(\w*)", text).groups()
        return self.clock.time() + int(number or 0) * {"m": 60, "h": 3600, "d": 86400}.get(unit[:1], 1)

    def note_end(self, job):
        self.accounts.append(copy.copy(job))
        self.note_change(f"job {job.id} ends as {job.state}")

    def note_change(self, words):
        self.world.note(words)
        self.clock.note_news()
        self.schedule_soon()

    def schedule_soon(self):
        self._schedule_at(self.clock.now + self.start_seconds)

    def _new_id(self):
        self._next_id += 1
        return str(self._next_id)

    def _schedule_at(self, when):
        if when < self._pass_at:
            if self._pass:
                self._pass.cancel()
            self._pass_at, self._pass = when, self.clock.after(when - self.clock.now, self._schedule)

    def _schedule(self):
        self._pass_at = math.inf
        if self.clock.now < self._down_until:
            self._schedule_at(self._down_until + self.start_seconds)
            return
        live = self.live()
        on_node = Counter(job.node for job in live if job.process)
        of_array = Counter(job.array for job in live if job.process)
        for job in (job for job in live if job.state == "PENDING"):
            job.reason = self._obstacle(job, of_array[job.array])
            if job.reason == "BeginTime":
                self._schedule_at(self.clock.now + job.eligible - self.clock.time() + self.start_seconds)
            if job.reason:
                continue
            allowed = self.nodes_for(job.array)
            node = next((name for name, slots in self.nodes.items() if name in allowed and on_node[name] < slots), None)
            if node is None:
                job.reason = "Resources"
                continue
            on_node[node] += 1
            of_array[job.array] += 1
            self.world.note(f"job {job.id} starts on {node}")
            self.clock.note_news()
            keeps_id = job.restarts or job is job.array.jobs[-1]
            job.start(node, job.raw_id if keeps_id else self._new_id())

    def _obstacle(self, job, running):
        if job.is_held:
            return "JobHeldUser"
        if reason := self.pending_reasons.get(job.flags.get("qos")):
            return reason
        if job.flags.get("partition") in self.full_partitions or job.mem > self.node_megabytes:
            return "Resources"
        if reason := self._unmet_dependency(job.array.flags.get("dependency", "")):
            return reason
        if job.eligible > self.clock.time():
            return "BeginTime"
        return "JobArrayTaskLimit" if 0 < job.array.throttle <= running else ""

    def _unmet_dependency(self, text):
        """A job that the controller does not know counts as one that has ended well."""
        reasons = []
        for kind, *ids in (part.split(":") for part in re.split("[,?]", text) if part):
            jobs = [job for job in self.jobs() if job.id in ids or job.array.id in ids]
            if not all(job.is_over for job in jobs):
                reasons.append("Dependency")
            elif kind == "afterok" and any(job.state != "COMPLETED" for job in jobs):
                reasons.append("DependencyNeverSatisfied")
            else:
                reasons.append("")
        return (min if "?" in text else max)(reasons, default="")
