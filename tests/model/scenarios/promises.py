"""What must hold in every scenario. It is judged from outside: by the calls that run, the queue and the public API."""

import os
import traceback
from dataclasses import dataclass, field

import slurmfun

_KEPT_WHILE_NEEDED = "no input is deleted under a stage that has not ended"


class Broken(AssertionError):
    def __init__(self, promise, details):
        super().__init__(f"{promise}: {details}")
        self.promise = promise

    def explain(self):
        return "".join(traceback.format_exception(self))


@dataclass(eq=False)
class KnownRun:
    """What the users know of a run."""

    id: str
    values: list
    input: "KnownRun | None"
    is_unattended: bool
    resubmitted_at: list = field(default_factory=list)  # When each resubmission began that may reach this run.
    unstored_resubmissions: int = 0  # Those of them that have not been seen to take effect.
    may_be_cancelled: bool = False  # Then it may have ended while a call is still in its job.
    will_finish_alone: bool = False
    submitter: object = None  # The process that has last started or resubmitted it,
    submitted_at: float = 0  # and when.
    cancelled_calls: set = field(default_factory=set)  # They have no result, and must stay so.
    lost_input: bool = False  # Whether its input has been deleted while it existed, and it was not resubmitted since.

    def earlier(self):
        return [self.input, *self.input.earlier()] if self.input else []


class Promises:
    def __init__(self, world):
        self.runs = {}
        self.broken = []
        self._world = world
        world.on_attempt = self._check_attempt
        world.before_disk.append(self._watch_for_deletion)

    def check(self, holds, promise, details):
        if not holds:
            self._world.note(f"BROKEN: {promise}: {details}")
            self.broken.append(Broken(promise, details))

    def is_stored(self, known):
        return os.path.isdir(f"{self._world.workdir}/{known.id}")

    def _check_attempt(self, attempt):
        call = f"call {attempt.index} of {attempt.run}"
        for other in self._world.attempts:
            if (other.run, other.index) == (attempt.run, attempt.index):
                self.check(other.ended, "no call runs twice at once", f"{call}, in {other.job} and {attempt.job}")
                self.check(
                    not self._counts(other), "no call runs again once it has a result", f"{call}, from {other.job}"
                )
        if known := self.runs.get(attempt.run):
            self.check(attempt.index not in known.cancelled_calls, "a cancelled stage stays so", f"{call} has begun")

    def _counts(self, attempt):
        """A user may cancel a call and ask for it again while its result is still on its way to the disk."""
        known = self.runs.get(attempt.run)
        asked_again = known.resubmitted_at if known and known.may_be_cancelled else []
        return attempt.stored and not any(attempt.ended <= time < attempt.stored for time in asked_again)

    def _watch_for_deletion(self, process, request, arguments):
        """Whatever the request is called, the run is looked for again as soon as it has been carried out."""
        if (known := self.runs.get(os.path.basename(str(arguments[0])))) and self.is_stored(known):
            self._world.clock.after(0, self._check_deletion, process, known)

    def _check_deletion(self, process, deleted):
        if not self.is_stored(deleted):
            self._world.note(f"{process} removes {deleted.id}")
            for known in self.runs.values():
                if known.input is deleted and self.is_stored(known) and not known.unstored_resubmissions:
                    known.lost_input = True
                    running = [each for each in self._world.attempts if each.run == known.id and not each.ended]
                    self.check(known.may_be_cancelled or not running, _KEPT_WHILE_NEEDED, f"{running} needs it")

    def check_outcomes(self, known, outcomes):
        for index, (outcome, value) in enumerate(zip(outcomes, known.values, strict=True)):
            call = f"call {index} of {known.id}"
            if not isinstance(outcome, BaseException):
                self.check(outcome == value, "every value is right", f"{call} gave {outcome}, not {value}")
            elif known.lost_input:
                missed = f"run {known.input.id}, which has been deleted" in str(outcome)
                self.check(not missed, _KEPT_WHILE_NEEDED, f"{call}: {outcome}")
            else:
                is_expected = isinstance(outcome, slurmfun.SlurmfunError | ArithmeticError)
                self.check(is_expected, "every error is the call's or slurmfun's own", f"{call} gave {outcome!r}")

    def check_finished_alone(self, cluster):
        """No process has been driving. Listing the runs does not drive them."""
        awaited = {known.id for known in self.runs.values() if known.will_finish_alone and self._found_room(known)}
        for run in cluster.runs() if awaited else ():
            self.check(run.id not in awaited or run.done(), "unattended runs finish with no driver", repr(run))

    def _found_room(self, known):
        """In a full queue a run may be without a follow-up job for a while, and its process may not outlive that."""
        made_way = any("makes way" in each.getMessage() for each in known.submitter.records)
        refused = any(0 <= time - known.submitted_at < 1 for time in self._world.slurm.follow_ups_without_room)
        return not (made_way or refused)

    def check_cluster(self):
        slurm = self._world.slurm
        self.check(not slurm.trespasses, "no foreign job is cancelled or changed", slurm.trespasses)
        left = [job for job in slurm.live() if not job.array.is_foreign]
        self.check(not left, "nothing is left in the queue", left)
