"""Turning the bytes that have been fetched into results and exceptions, on the caller's thread."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from slurmfun import _errors as errors
from slurmfun._api.job import Job
from slurmfun._core.causes import CAUSES
from slurmfun._core.run.diagnosis import job_on
from slurmfun._core.run.outcomes import Raised, Returned
from slurmfun._format import arguments, journal
from slurmfun._format.events import Cause, Failure
from slurmfun._format.settings import Settings
from slurmfun._log import plural, printable, quote_log
from slurmfun._loop import block
from slurmfun._program import inputs, loader, local_files, other_python, rebuilding, values
from slurmfun._program.values import Arguments
from slurmfun._run.results import fetching
from slurmfun._run.results.fetching import Fetched
from slurmfun._submit import capture
from slurmfun._workspace.reference import RunRef, attach_hint, command_hint
from slurmfun._workspace.run_job import RunJob

ErrorOfInput = Callable[[str, int], BaseException | None]  # It is given the name of a run, and a call of it.


@dataclass
class Loaded:
    """Consecutive calls: each one's value or, at the positions in `failures`, its exception."""

    items: list[Any] = field(default_factory=list)
    failures: array[int] = field(default_factory=lambda: array("I"))

    def fail(self, error: BaseException, count: int = 1) -> None:
        self.failures.extend(range(len(self.items), len(self.items) + count))
        self.items += itertools.repeat(error, count)

    def extend(self, following: Loaded) -> None:
        self.failures.extend(len(self.items) + position for position in following.failures)
        self.items += following.items

    def values(self) -> list[Any]:
        """All the values, unless there is a failure to raise."""
        if self.failures:
            raise self.items[self.failures[0]]
        return self.items


def error_for(failure: Failure, job: Job | None) -> errors.SlurmfunError:
    error, message = CAUSES[failure.cause].error, printable(failure.message)
    return error(message, job, failure.log_tail) if issubclass(error, errors.JobError) else error(message)


class Results:
    def __init__(
        self, ref: RunRef, classes: object, input_handle: inputs.Resolver, error_of_input: ErrorOfInput
    ) -> None:
        self._ref = ref
        self._input_handle = input_handle
        self._error_of_input = error_of_input
        self._classes = [classes]
        self._neighbours: Fetched | None = None

    def keep_alive(self, classes: object) -> None:
        """Results name their classes by keys, which hold only for as long as something refers to the classes."""
        self._classes.append(classes)

    def load(self, fetched: list[Fetched]) -> Loaded:
        loaded = Loaded()
        for item in fetched:
            if not isinstance(item.outcome, Returned):
                loaded.fail(self.load_error(item, self._error_of_input), len(item.calls))
            elif item.file and item.location:
                offset, pickled_by = (
                    item.location.start + journal.PAYLOAD_AT,
                    self._ref.snapshot.pickled_by(item.outcome),
                )
                load = functools.partial(other_python.load_at, item.file, offset, pickled_by)
                with self._todays_classes(item):
                    self._load_one(item.calls.start, load, loaded)
            else:
                self._neighbours = item if len(item.covers) > 1 else self._neighbours
                with self._todays_classes(item):
                    self._load_values(item, loaded)
        return loaded

    def load_cached(self, index: int) -> Loaded | None:
        """Neighbours share a read, which makes `call.result()` cheap in a loop over short calls."""
        item = self._neighbours
        if item is None or self._ref.snapshot.outcomes[index] is not item.outcome:
            return None
        if not (payload := item.payloads[index - item.covers.start]):
            return None
        loads = other_python.loads_for(self._ref.snapshot.pickled_by(item.outcome))
        with self._todays_classes(item):
            self._load_one(index, functools.partial(loads, payload), loaded := Loaded())
        return loaded

    def _todays_classes(self, item: Fetched) -> contextlib.AbstractContextManager[None]:
        """A reused result is an instance of this map's class, even if that of the earlier map is still alive."""
        origin = item.outcome.origin if isinstance(item.outcome, Returned) else None
        if not origin or not origin.classes or not isinstance(table := self._classes[0], dict):
            return contextlib.nullcontext()
        return values.preferring(values.namesakes(origin.classes, table))

    def _load_values(self, item: Fetched, loaded: Loaded) -> None:
        payloads: Any = item.own_payloads()
        loads = other_python.loads_for(self._ref.snapshot.pickled_by(item.outcome))
        if len(payloads) > 1:
            with contextlib.suppress(Exception):  # Then they are loaded one at a time, to find out which has failed.
                return loaded.items.extend(list(map(loads, payloads)))
        for index, payload in zip(item.calls, payloads, strict=True):
            self._load_one(index, functools.partial(loads, payload), loaded)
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

    def load_arguments(self, data: bytes | memoryview, calls: range) -> list[Arguments]:
        """Those of these calls, which all have them in this pickle. Another run's result is given as its handle."""
        with inputs.resolved_by(self._input_handle), local_files.as_given():
            rows, columns = self.load_rows(data, calls), self._ref.snapshot.manifest["columns"]
        return (
            [Arguments.of(inputs.fill_columns(row, columns, self._input_handle), {}) for row in rows]
            if columns
            else rows
        )

    def load_rows(self, data: bytes | memoryview, calls: range) -> list[Arguments]:
        snapshot = self._ref.snapshot
        if snapshot.manifest["executor"]:
            data = arguments.split_function(data)[1]
        try:
            loaded = self._unpickle(data, snapshot.settings[0].program.function.python_version)
        except Exception as error:
            message = f"the arguments of call {calls.start} cannot be loaded here: {error}"
            raise errors.SerializationError(message) from error
        sharing = snapshot.manifest["calls_per_pickle"]
        rows = [loaded[index % sharing] for index in calls] if sharing > 1 else [loaded]
        return [row if isinstance(row, Arguments) else Arguments.of(row, {}) for row in rows]

    def load_initializer(self, settings: Settings) -> Any:
        """That of the calls with these settings, or None."""
        history = self._ref.snapshot.settings
        key = capture.initializer_key([each.program.function for each in history[: history.index(settings) + 1]])
        return key and self._with_classes(lambda: values.class_by_key(key, "", ""))

    def _unpickle(self, data: bytes | memoryview, pickled_by: str) -> Any:
        return self._with_classes(lambda: other_python.loads_for(pickled_by)(data))

    def _with_classes(self, load: Callable[[], Any]) -> Any:
        try:
            return load()
        except values.UnknownClassError:
            refusal = self._load_stored_classes()
        try:
            return load()
        except values.UnknownClassError as error:
            raise refusal or error from None

    def _load_stored_classes(self) -> other_python.OtherPythonError | None:
        """Classes of another Python are passed over, since the value may not need them. This gives the reason."""
        refusal = None
        for data, pickled_by in block(fetching.stored_classes(self._ref.run)):
            try:
                self.keep_alive(loader.load_table(data, pickled_by))
            except other_python.OtherPythonError as error:
                refusal = error
        return refusal

    def load_error(self, item: Fetched, error_of_input: ErrorOfInput) -> BaseException:
        index, outcome = item.calls.start, item.outcome
        if isinstance(outcome, Returned):
            raise errors.SlurmfunError(f"call {index} has a result")
        asked = self._ref.snapshot.settings[-1].environment.asked
        if isinstance(outcome, Raised):
            error, details = self._load_exception(outcome, item)
            hint = " ".join(filter(None, [details.get("hint"), _packages_advice(details["traceback"], asked)]))
            note = self._note(item, outcome.job, details["log_tail"], hint, can_be_debugged=True)
            notes = [*vars(error).get("__notes__", ()), note]
            rebuilding.fill(error, {"__notes__": notes})
            return error
        run, failure = self._ref.run, outcome.failure
        if failure.cause is Cause.DEPENDENCY:
            return self._dependency_error(item, failure, error_of_input)
        carriers = run.snapshot.jobs_of(index) if failure.job is None else [run.snapshot.jobs[failure.job]]
        last = carriers[-1] if carriers else None
        if failure.cause is Cause.CANCELLED and last and last.status.nodes:
            failure = failure._replace(message=f"{failure.message} ({job_on(last.id, last.status.nodes)})")
        can_be_debugged = CAUSES[failure.cause].can_be_debugged
        error = error_for(failure, last and Job(RunJob(run, last)))
        hint = _packages_advice(failure.message, asked)
        error.add_note(self._note(item, outcome.job, failure.log_tail, hint, can_be_debugged=can_be_debugged))
        if outcome.raised:
            error.__cause__ = self._load_exception(outcome.raised, item)[0]
        return error

    def _dependency_error(self, item: Fetched, failure: Failure, error_of_input: ErrorOfInput) -> BaseException:
        """The stored message is that of the first of the calls that failed together."""
        need, message, cause = failure.need, failure.message, None
        if need and (index := need.call_for(item.calls.start)) is not None:
            message = message.replace(f"call {need.first} ", f"call {index} ", 1)
            cause = error_of_input(need.run, index)
        first, last = item.calls[0], item.calls[-1]
        which = f"call {first} did not run," if first == last else f"calls {first} to {last} did not run; the first,"
        error = errors.DependencyError(printable(f"{which} as {message}"))
        error.add_note(self._note(item, None, "", can_be_debugged=False))
        error.__cause__ = cause
        return error

    def _load_exception(self, raised: Raised, item: Fetched) -> tuple[BaseException, dict[str, str]]:
        """What the call has raised, and what its job has noted about that."""
        details, pickled = {"text": raised.text, "traceback": "", "log_tail": ""}, b""
        for payload in filter(None, item.payloads):
            _, line, pickled = bytes(payload).split(b"\n", 2)
            details = json.loads(line)
        error: BaseException = errors.RemoteError(raised.type_name, printable(details["text"]), details["traceback"])
        with contextlib.suppress(Exception):
            own = self._unpickle(pickled, self._ref.snapshot.pickled_by(item.outcome))
            # Raised here as itself, a timeout of a wait inside the call would pass for one of our own wait.
            error = error if isinstance(own, errors.WaitTimeoutError) else own
        rebuilding.fill(error, {"__cause__": errors.RemoteTraceback(f"\n{printable(details['traceback']).rstrip()}")})
        return error, details

    def _note(
        self, item: Fetched, job_number: int | None, log_tail: str, hint: str = "", *, can_be_debugged: bool
    ) -> str:
        run, index = self._ref.run, item.calls.start
        job = None if job_number is None else run.snapshot.jobs[job_number]
        place = f", in {job_on(job.id, job.status.nodes)}" if job else ""
        which = f"call {index}" if len(item.calls) == 1 else f"the error of calls {index} to {item.calls[-1]}"
        lines = [f"This is {which} of run {run.snapshot.id}{place}."]
        if item.name:
            lines.append(f"The call is {item.name}.")
        if job:
            lines.append(quote_log(run.view.root + job.log, log_tail))
        if hint:
            lines.append(hint)
        if "slurmfun._worker.spawned" in log_tail:  # A Python that lacks slurmfun cannot run the module that says so.
            lines.append(f"It seems that {errors.RELAUNCH_ADVICE}")
        if pending := run.snapshot.outcomes.pending:
            lines.append(f"Still under way: {plural(pending, 'call')}.")
        attach = attach_hint(run)
        rest = ", and run.cancel() stops the rest" if pending else ""
        lines.append(f"With run = {attach}, run.resubmit() runs the failed calls again{rest}.")
        if can_be_debugged:
            command = command_hint(run, "debug", index)
            lines.append(f"To debug it on this machine, use run.calls[{index}].run_here(), or the command `{command}`.")
        return printable("\n".join(lines))


def _packages_advice(words: str, asked: list[str]) -> str:
    """The `packages=` for a job that has lacked a library of this machine. Many libraries quote its name themselves."""
    messages = re.findall(r"(?:Import|ModuleNotFound)Error: (?!cannot import name)(.*)", words)
    if not (names := [name for message in messages for name in re.findall(r"['`](\w+)['`]", message)]):
        return ""
    try:
        from slurmfun._provision.packages import distributions
    except ImportError:  # This process is a job itself, and has only what its own calls need.
        return ""
    if not (requirement := next(filter(None, map(distributions.requirement_for, names)), None)):
        return ""
    if len(asked) == 1 and asked[0].lower().endswith((".toml", ".lock")):
        return f'This machine has that. Add "{requirement}" to the project, and resubmit with packages="{asked[0]}".'
    if any("/..." in each for each in asked):  # An address has been cut short.
        return f'This machine has that. Add "{requirement}" to the packages= that you gave, and resubmit with those.'
    return f"This machine has that. Resubmit with packages={json.dumps([*(asked or ['auto']), requirement])}."
