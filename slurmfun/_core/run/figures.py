"""What a run's calls have needed of memory and time, as far as its journals and its ledger show.

Only a call that has returned in a job of this run gives a figure. One that was killed gives a guess, until it ends.
A worker gives one figure for all of its calls.
"""

from collections import Counter

from slurmfun._core import sizing
from slurmfun._core.run.diagnosis import ran_out_of_memory
from slurmfun._core.run.model import Journal, TrackedJob
from slurmfun._core.run.outcomes import Outcomes, Returned
from slurmfun._core.sizing import Figure, Needs
from slurmfun._format.ranges import Ranges

OPTIONS = ("mem", "time")

History = dict[str, list[Figure]]  # By option.

_PARENT_BYTES = 40 << 20  # About what a node's parent and its sentinel hold.
_NOTABLE_CACHE = 0.5  # The share of Slurm's peak that a job must have read or written for that to be doubted.


class Figures:
    def __init__(self) -> None:
        self.function = self.code = ""  # The name of the function's history, and a digest of its code.
        self.changes = 0
        self.saved = 0  # How many changes there had been when this process last added the figures to the history.
        self.earlier: History | None = None  # It is None until this process has read the history.
        self._sizes = memoryview(b"").cast("d")
        self._own: dict[str, dict[int, Figure]] = {option: {} for option in OPTIONS}  # By call, or below 0 by worker.
        self._killed: set[int] = set()
        self._needs: dict[str, Needs] = {}

    def describe(self, function: str, code: str, sizes: bytes) -> None:
        self.function, self.code, self._sizes = function, code, memoryview(sizes).cast("d")

    def take_history(self, history: History) -> None:
        self.earlier = history
        self._needs.clear()

    def needs(self, option: str) -> Needs:
        if option not in self._needs:
            earlier = (self.earlier or {}).get(option, [])
            self._needs[option] = Needs(option, list(self._own[option].values()), earlier)
        return self._needs[option]

    def counts(self) -> dict[str, int]:
        return {option: len(own) for option, own in self._own.items()}

    def size_of(self, call: int) -> float:
        return self._sizes[call] if self._sizes and call >= 0 else 0.0

    def note_job(self, job: TrackedJob, outcomes: Outcomes) -> None:
        """There is news of this job."""
        if job.call is None:
            key, has_result = -1 - job.number, any(journal.value for journal in job.journals)
        else:
            key, outcome = job.call, outcomes[job.call]
            has_result = isinstance(outcome, Returned) and outcome.job == job.number
        if not has_result:
            return
        if (peak := _peak(job)) and not (ran_out_of_memory(job.status) or job.cause):
            self._put("mem", key, peak / 2**20)
        if job.call is not None and not job.submission.pool.policy.checkpoint:
            self._put("time", key, _seconds(job))

    def note_kills(self, calls: Ranges, option: str, had: int) -> None:
        self._killed.update(calls)
        for call in calls:
            self._put(option, call, sizing.GROWTH * had, is_guess=True)

    def forget_guesses(self, calls: range | Ranges) -> None:
        """These calls have ended."""
        is_few = len(calls) < len(self._killed)
        for call in self._killed.intersection(calls) if is_few else [each for each in self._killed if each in calls]:
            self._killed.discard(call)
            for option, own in self._own.items():
                if call in own and own[call].is_guess:
                    del own[call]
                    self._note_change(option)

    def most_that_was_too_little(self, option: str) -> float:
        return max((each.amount / sizing.GROWTH for each in self._own[option].values() if each.is_guess), default=0)

    def to_remember(self) -> History:
        return {option: sizing.to_remember(list(own.values())) for option, own in self._own.items()}

    def _put(self, option: str, key: int, amount: float, *, is_guess: bool = False) -> None:
        if self._own[option].get(key) != (figure := Figure(self.size_of(key), round(float(amount), 1), is_guess)):
            self._own[option].pop(key, None)
            self._own[option][key] = figure
            self._note_change(option)

    def _note_change(self, option: str) -> None:
        self._needs.pop(option, None)
        self.changes += 1


def _peak(job: TrackedJob) -> float:
    """The bytes on its fullest node.

    Slurm's samples miss a short peak. They may also count cached files, which fill whatever a job is given, so they
    are left out if the job has a figure of its own and has read or written much.
    """
    on_nodes = Counter[tuple[int, str]]()
    for journal in job.journals:
        on_nodes[journal.restart, journal.node] += _own_peak(journal)
    own, sampled = max(on_nodes.values(), default=0), job.status.usage.get("max_rss") or 0
    usages = [journal.usage for journal in job.journals]
    traffic = sum(usage.get(name) or 0 for usage in usages for name in ("disk_read", "disk_write"))
    return own if own and traffic > sampled * _NOTABLE_CACHE else max(own, sampled)


def _own_peak(journal: Journal) -> int:
    """Until a parent has left, there are only the peaks of its calls."""
    so_far = journal.peak and journal.peak * journal.slots + _PARENT_BYTES
    return int(journal.usage.get("max_rss") or so_far)


def _seconds(job: TrackedJob) -> float:
    """Slurm's time includes `setup=` and the start of Python, but is known last."""
    status = job.status
    lasted = status.ended - status.started if status.ended and status.started else 0
    return max([lasted, *(each.usage.get("elapsed") or each.seconds for each in job.last_start())])
