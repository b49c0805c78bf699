"""What users do. Each action runs on a thread of one of their processes, so it overlaps with those that follow."""

import concurrent.futures
import contextlib
import functools
import time

from world import calls

import slurmfun
from scenarios.promises import KnownRun

_MOST_PROCESSES = 2


class Users:
    def __init__(self, world, chance, features, promises, faults):
        self.processes = []
        self.under_way = {}  # For each action that has not ended, its process.
        self._world, self._chance, self._features, self._promises = world, chance, features, promises
        self._faults = faults
        self._handles = {}
        self._service = None
        self._executors = {}
        calls.functions.update({name: functools.partial(self._compute, name) for name in "fg"})

    def _compute(self, name, x):
        time.sleep(self._chance.choice([0, 0, 4, 15]))
        if "sizes" in self._features:
            calls.hog([100, 400, 900][x % 3] if isinstance(x, int) else 100)
        self._faults.in_call()
        return name, x

    def actions(self):
        """Each comes as often as it is listed."""
        actions = [self.map] * (1 + 2 * ("cache" in self._features))
        if self._promises.runs:
            actions += [self.wait, self.cancel, self.resubmit, self.resubmit]
            actions += [self.add_stage] * (3 if self._stages() else 10) * ("pipelines" in self._features)
            actions += [self.update] * 6 * ("sizes" in self._features)
            actions += [self.delete] * (6 if self._stages() else 1) * ("deletion" in self._features)
        return actions + [self.serve] * 12 * ("services" in self._features)

    def start(self, action):
        self.processes = [process for process in self.processes if process.is_alive]
        if action == self.serve and self._service in self.processes:
            process = self._service
        elif not self.processes or (len(self.processes) < _MOST_PROCESSES and self._chance.random() < 0.3):
            self.processes.append(process := self._world.new_process(self._chance.choice(["login", "other"])))
        else:
            process = self._chance.choice(self.processes)
        if action == self.serve:
            self._service = process
        self._start_in(process, action)

    def _start_in(self, process, action):
        def act():
            try:
                with contextlib.suppress(slurmfun.SlurmfunError):  # It may be refused, or find its run deleted.
                    action()
            finally:
                del self.under_way[act]

        act.__qualname__ = action.__name__
        self.under_way[act] = process
        process.start(act)

    def unfinished(self):
        return [(process, act.__qualname__) for act, process in self.under_way.items() if process.is_alive]

    def leave(self, process):
        """Its other threads are daemons."""
        self.processes.remove(process)
        self._say(f"{process} leaves")
        self._start_in(process, process.exit)

    def _say(self, words):
        self._world.note(f"* {words}")

    def _pick(self, verb, likely=()):
        runs = list(self._promises.runs.values())
        known = self._chance.choice(runs + 3 * [each for each in runs if each in likely])
        self._say(f"{self._world.clock.process} {verb} {known.id}")
        return known

    def _stages(self):
        return [known for known in self._promises.runs.values() if known.input]

    def _open(self, known):
        key = self._world.clock.process, known
        if key not in self._handles:
            self._handles[key] = self._world.cluster.attach(known.id)
        return self._handles[key]

    def _options(self):
        chance, features = self._chance, self._features
        options = {"retries": chance.choice([0, 1]), "workers": chance.choice([None, None, 1, 2])}
        if "slots" in features and options["workers"]:
            options |= {"slots": 2, "cpus": 2}
        options["cache"] = "cache" in features and chance.random() < 0.8 and "v1"
        options["unattended"] = "unattended" in features and chance.random() < 0.8
        options["stop_on_error"] = chance.random() < 0.1
        if "sizes" in features:
            options |= {"mem": "auto", "time": None if options["workers"] else "auto"}
        return {name: value for name, value in options.items() if value}

    def _map(self, items, inputs, earlier=None):
        name, options = self._chance.choice("ffg"), self._options()
        run = self._world.cluster.map(functools.partial(calls.call_by_name, name), items, **options)
        known = KnownRun(run.id, [(name, x) for x in inputs], earlier, "unattended" in options)
        known.may_be_cancelled = "stop_on_error" in options
        self._promises.runs[run.id], self._handles[self._world.clock.process, known] = known, run
        self._say(f"{self._world.clock.process} starts {run.id}: {name} of {inputs}, with {options}")
        self._until_submitted(known, run)

    def _until_submitted(self, known, run):
        """An unattended run is safe from here on, unless Slurm or the link was failing as it began."""
        troubles = self._faults.troubles()
        known.submitter, known.submitted_at = self._world.clock.process, self._world.now
        run.submitted()
        known.will_finish_alone = known.is_unattended and troubles is not None and troubles == self._faults.troubles()

    def map(self):
        items = self._chance.sample(range(3), self._chance.choice([1, 2, 2]))
        self._map(items, items)

    def add_stage(self):
        earlier = self._pick("adds a stage to")
        if self._chance.random() < 0.25:
            self._map([self._open(earlier)], [earlier.values], earlier)
        else:
            self._map(self._open(earlier), earlier.values, earlier)

    def wait(self):
        known = self._pick("waits for")
        self._promises.check_outcomes(known, self._open(known).result(return_exceptions=True))

    def cancel(self):
        known = self._pick("cancels", self._stages())
        resubmissions, is_undisputed = len(known.resubmitted_at), not known.unstored_resubmissions
        known.may_be_cancelled = True
        (run := self._open(known)).cancel()
        failed = {call.index for call in run.wait().failed}
        if self._world.slurm.queued(known.id):
            time.sleep(10)  # A job may begin its call just before scancel reaches it.
        if is_undisputed and len(known.resubmitted_at) == resubmissions and self._faults.troubles() is not None:
            self._say(f"calls {failed} of {known.id} are known to be cancelled")
            known.cancelled_calls = failed

    def resubmit(self):
        known = self._pick("resubmits", [each.input for each in self._stages()])
        run, reached = self._open(known), [known, *known.earlier()]
        later = [each for each in self._promises.runs.values() if set(each.earlier()) & set(reached)]
        for each in reached:
            each.resubmitted_at.append(self._world.now)
            each.unstored_resubmissions += 1
            each.cancelled_calls = set()
        for each in reached + later:  # They may be under way again, and the process may die before they are safe.
            each.will_finish_alone = each.lost_input = False
        self._until_submitted(known, run.resubmit())
        for each in reached:
            each.unstored_resubmissions -= 1

    def update(self):
        """Slurm makes the first two changes in place, and the others take new jobs."""
        known = self._pick("updates")
        changes = [{"mem": "2G"}, {"partition": "short"}, {"cpus": 3}, {"nice": 5}]
        self._open(known).update(**self._chance.choice(changes))

    def delete(self):
        run = self._open(self._pick("deletes", [each.input for each in self._stages()]))
        (run.wait() if self._chance.random() < 0.7 else run).delete()

    def serve(self):
        """A named service answers some requests. If its process has ended, this starts it again."""
        process = self._world.clock.process
        self._say(f"{process} serves")
        if process not in self._executors:
            options = {"workers": self._chance.choice([1, 2]), "idle": "40s", "name": "service", "if_exists": "attach"}
            options |= {"slots": 2, "cpus": 2} if "slots" in self._features else {}
            self._executors[process] = self._world.cluster.executor(**options)
        for _ in range(self._chance.choice([1, 2, 3])):
            x = self._chance.randrange(1000)
            future = self._executors[process].submit(calls.call_by_name, "f", x)
            with contextlib.suppress(concurrent.futures.CancelledError):
                outcome = future.exception() or future.result()
                self._promises.check_outcomes(KnownRun("the service", [("f", x)], None, False), [outcome])
