"""What goes wrong in a scenario, until `stop` is called."""

import os

from world import end_job, this_job


class Faults:
    def __init__(self, world, chance, features, promises):
        self._world, self._chance, self._features, self._promises = world, chance, features, promises
        self._rate_in_calls = chance.choice([0, 0.2, 0.5])
        self._troubles, self._troubled_until = 0, 0
        self._doomed = []

    def troubles(self):
        """How often Slurm or a link has failed, or None if one does now."""
        return None if self._world.now < self._troubled_until else self._troubles

    def _note_trouble(self, seconds):
        """It takes slurmfun a while to try again."""
        self._troubles += 1
        self._troubled_until = max(self._troubled_until, self._world.now + seconds + 30)
        return seconds

    def in_call(self):
        if self._chance.random() < self._rate_in_calls:
            fault = self._chance.choice(["raise", "raise", "crash", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "late"])
            self._world.note(f"* the call in job {this_job().id} meets a fault: {fault}")
            if fault == "raise":
                raise ArithmeticError
            if fault == "crash":
                os._exit(1)
            elif fault == "late":
                this_job().journal_delay = 20
            else:
                end_job(fault)

    def happen(self, users):
        chance, slurm = self._chance, self._world.slurm
        kinds = ["Slurm is down", "sbatch's reply is lost"] + ["ids repeat"] * 6 * ("repeated ids" in self._features)
        process = chance.choice([each for each in users.processes if each.is_alive] or [None])
        if process:
            kinds += ["kill", "kill soon", "kill soon", "leave", "leave", "freeze", "cut the link"]
        self._world.note(f"* {(kind := chance.choice(kinds))} ({process})")
        if kind == "Slurm is down":
            slurm.go_down(self._note_trouble(chance.choice([5, 40])))
        elif kind == "sbatch's reply is lost":
            slurm.lose_sbatch_replies()
        elif kind == "ids repeat":
            self._repeat_ids()
        elif kind == "kill":
            process.kill()
        elif kind == "kill soon":
            process.kill_at_request(chance.randint(1, 60))
            self._doomed.append(process)
        elif kind == "leave":
            users.leave(process)
        elif kind == "freeze":  # The longer time lets a follow-up job start while the driver still lives.
            process.freeze(self._note_trouble(chance.choice([20, 200])))
        else:
            process.cut_link(self._note_trouble(chance.choice([5, 70])))

    def _repeat_ids(self):
        slurm = self._world.slurm
        slurm.lose_state()
        slurm.go_down(self._note_trouble(5))
        for _ in range(self._chance.randint(0, 4)):
            slurm.add_foreign_jobs(self._chance.choice([1, 2]), partition="other")
        for known in self._promises.runs.values():
            known.will_finish_alone = False  # Its follow-up job has been lost with the rest.

    def stop(self):
        self._rate_in_calls = 0
        self._world.slurm.wrap("sbatch", None)
        for process in self._doomed:
            process.kill_at_request(float("inf"))
