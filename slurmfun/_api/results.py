"""Turning the bytes that the engine has fetched into results and exceptions, on the caller's side."""

from __future__ import annotations

import functools
import itertools
import json
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from slurmfun import _errors as errors
from slurmfun._api.job import Job
from slurmfun._core.model import JobState, Raised, Stored, Verdict
from slurmfun._core.state import PENDING
from slurmfun._format import journal
from slurmfun._format.events import Cause, Fault
from slurmfun._log import plural, printable
from slurmfun._loop import block
from slurmfun._program import rebuilding, values
from slurmfun._runs import waits
from slurmfun._runs.fetching import Fetched
from slurmfun._runs.jobs import RunJob
from slurmfun._runs.notices import quote_log
from slurmfun._runs.tracker import Tracker

_CACHE_BYTES = 1 << 18

_ERRORS: dict[Cause, type[errors.JobError]] = {
    Cause.OUT_OF_MEMORY: errors.OutOfMemoryError,
    Cause.TIME_LIMIT: errors.TimeLimitError,
    Cause.NODE_FAILURE: errors.NodeFailureError,
    Cause.PREEMPTED: errors.PreemptedError,
    Cause.CRASH: errors.CrashError,
    Cause.SETUP: errors.SetupError,
    Cause.CANCELLED_OUTSIDE: errors.JobCancelledError,
    Cause.CANCELLED: errors.JobCancelledError,
}


class RemoteTraceback(Exception):
    """The cause of a call's exception: where it was raised, in the job."""

    __module__ = "slurmfun"


@dataclass
class Loaded:
    """Consecutive calls: each one's value or, at the positions in `failures`, its exception."""

    items: list[Any] = field(default_factory=list)
    failures: list[int] = field(default_factory=list)

    def fail(self, error: BaseException) -> None:
        self.failures.append(len(self.items))
        self.items.append(error)

    def extend(self, following: Loaded) -> None:
        self.failures += [len(self.items) + position for position in following.failures]
        self.items += following.items

    def values(self) -> list[Any]:
        """All the values, unless there is a failure to raise."""
        if self.failures:
            raise self.items[self.failures[0]]
        return self.items


def error_for(fault: Fault, job: Job | None) -> errors.SlurmfunError:
    if fault.cause is Cause.REFUSED:
        return errors.SubmitError(printable(fault.message))
    return _ERRORS[fault.cause](printable(fault.message), job, fault.log_tail)


def _load_small(payload: bytes | memoryview | None) -> Any:
    if payload is None:
        raise pickle.UnpicklingError("its record is damaged")
    return pickle.loads(payload)


def _load_large(path: str, stored: Stored) -> Any:
    """Straight from the file, so that the value is in memory once and not twice."""
    with open(path, "rb") as file:
        return pickle.load(file) if journal.seek_payload(file, stored.start, stored.stop) else _load_small(None)


class Results:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self.classes: list[object] = []  # Kept alive for as long as results may name them.
        self._cached: tuple[Stored, Sequence[bytes | memoryview]] | None = None

    @property
    def tracker(self) -> Tracker:
        return waits.latest(self._tracker)

    def load(self, fetched: list[Fetched]) -> Loaded:
        loaded = Loaded()
        for item in fetched:
            if isinstance(item.outcome, Stored) and item.path:
                self._load_one(item.calls.start, functools.partial(_load_large, item.path, item.outcome), loaded)
            elif isinstance(item.outcome, Stored):
                self._load_values(item.outcome, item.calls, self._payloads(item.outcome, item.data), loaded)
            else:
                loaded.fail(self._load_error(item.calls.start, item.outcome, item.data))
        return loaded

    def load_cached(self, index: int) -> Loaded | None:
        """Neighbours share a read, which makes `call.result()` in a loop over short calls cheap."""
        if (cached := self._cached) is None or self.tracker.state.outcome(index) is not cached[0]:
            return None
        self._load_values(cached[0], range(index, index + 1), cached[1], loaded := Loaded())
        return loaded

    def _payloads(self, stored: Stored, data: bytes) -> Sequence[bytes | memoryview]:
        payloads = journal.payloads(data)
        if len(data) <= _CACHE_BYTES and len(payloads) > 1:
            self._cached = stored, payloads
        return payloads

    def _load_values(
        self, stored: Stored, calls: range, payloads: Sequence[bytes | memoryview], loaded: Loaded
    ) -> None:
        wanted = payloads[calls.start - stored.calls.start : calls.stop - stored.calls.start]
        if len(wanted) == len(calls) > 1:
            try:
                return loaded.items.extend(list(map(pickle.loads, wanted)))
            except Exception:
                pass  # Find out which, one at a time.
        for index, payload in itertools.zip_longest(calls, wanted):
            self._load_one(index, functools.partial(_load_small, payload), loaded)
        return None

    def _load_one(self, index: int, load: Callable[[], Any], loaded: Loaded) -> None:
        try:
            loaded.items.append(self._with_classes(load))
        except Exception as cause:
            problem = f"{type(cause).__name__}: {cause}"
            error = errors.SerializationError(
                f"the result of call {index} is stored, but cannot be loaded here: {problem}"
            )
            error.__cause__ = cause
            loaded.fail(error)

    def unpickle(self, data: bytes) -> Any:
        return self._with_classes(lambda: pickle.loads(data))

    def _with_classes(self, load: Callable[[], Any]) -> Any:
        try:
            return load()
        except values.UnknownClassError:
            state, view = self.tracker.state, self.tracker.view
            ids = {edition.function: None for edition in state.editions if edition.classes}
            stored = block(view.read([(view.directory.layout.classes(id), 0, None) for id in ids]))
            self.classes += map(values.load_classes, stored)
        return load()

    def _load_error(self, index: int, outcome: Raised | Verdict, data: bytes) -> BaseException:
        if isinstance(outcome, Verdict):
            fault, state = outcome.fault, self.tracker.state
            job = (
                state.jobs[fault.job] if fault.job is not None else next(reversed(state.attempts.get(index, ())), None)
            )
            error: BaseException = error_for(fault, Job(RunJob(self.tracker, job.number)) if job else None)
            error.add_note(self._note(index, job if fault.job is not None else None, fault.log_tail))
            return error
        details, pickled = {"text": outcome.text, "traceback": "", "log_tail": ""}, b""
        for payload in journal.payloads(data):
            _, line, pickled = bytes(payload).split(b"\n", 2)
            details = json.loads(line)
        note = self._note(index, outcome.worker.job, details["log_tail"])
        cause = RemoteTraceback(f"\n{printable(details['traceback']).rstrip()}")
        try:
            error = self.unpickle(pickled)
        except Exception:
            error = errors.RemoteError(outcome.type_name, printable(details["text"]), details["traceback"])
        rebuilding.fill(error, {"__notes__": [*vars(error).get("__notes__", ()), note], "__cause__": cause})
        return error

    def _note(self, index: int, job: JobState | None, log_tail: str) -> str:
        tracker = self.tracker
        lines = [
            f"This is call {index} of run {tracker.state.manifest['id']}" + (f", in job {job.id}." if job else ".")
        ]
        if job:
            lines.append(quote_log(tracker.view.directory.log(job), log_tail))
        if going := tracker.state.counts[PENDING]:
            lines.append(f"Still under way: {plural(going, 'call')}.")
        lines.append(
            f"With run = {tracker.attach_hint}, run.resubmit() runs what failed again, and run.cancel() stops the rest."
        )
        return printable("\n".join(lines))
