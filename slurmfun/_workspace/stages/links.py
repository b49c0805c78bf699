"""Noting what the calls of a new stage need, and linking the stage to those runs once they are stored."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from slurmfun._core.run.phases import Phase
from slurmfun._errors import OptionError, RunNotFoundError, SubmitError
from slurmfun._format import events
from slurmfun._format.layout import RELATIVE
from slurmfun._format.stage_inputs import Need
from slurmfun._jobs.external import ExternalJob, JobSource
from slurmfun._jobs.site import Site
from slurmfun._program.inputs import STAR, Handle, Input, fill_columns, target_of
from slurmfun._program.sending import Sender
from slurmfun._program.values import Arguments
from slurmfun._run.open_run import OpenRun
from slurmfun._site import files
from slurmfun._site.link import despite_outages
from slurmfun._workspace.reference import RunRef

_ALL_CALLS = range(1 << 32)


class Links:
    """Calls that need neighbouring results, or the same one, share a `Need`."""

    def __init__(self, site: Site) -> None:
        self.handles: dict[str, Handle] = {}  # For each run's name, a handle of it or of one of its calls.
        self.columns: dict[str, str] = {}  # For each position at which `map` was given a run, that run's name.
        self._site = site
        self._needs: list[Need] = []
        self._latest: dict[tuple[str, int], int] = {}  # For each run and position in a call, the need that may grow.
        self._jobs: list[JobSource] = []

    def __bool__(self) -> bool:
        return bool(self._needs or self._jobs)

    def add_column(self, position: str, run: Handle, calls: int) -> None:
        self.columns[position] = name = self._add(target_of(run).input, run)
        self._needs.append(Need(0, calls, name, 0, 1))

    def with_handles(self, row: tuple[Any, ...]) -> tuple[Any, ...]:
        """The row with a Call in place of each number that stands for one."""
        if not self.columns:
            return row
        return fill_columns(row, self.columns, lambda name, call: cast(Any, self.handles[name]).calls[call])

    def for_fingerprint(self, row: tuple[Any, ...]) -> tuple[Any, ...]:
        """A result that `starmap` spreads over the arguments does not make the same call as one that `map` passes."""
        return Arguments.of((), {STAR: self.with_handles(row)}) if STAR in self.columns else self.with_handles(row)

    def add_call(self, index: int, inputs: Mapping[Input, Handle]) -> None:
        for position, (input, handle) in enumerate(inputs.items()):
            key = self._add(input, handle), position
            if key in self._latest and (grown := _grown(self._needs[self._latest[key]], index, input.call)):
                self._needs[self._latest[key]] = grown
            else:
                self._latest[key] = len(self._needs)
                self._needs.append(Need(index, index + 1, input.run, input.call))

    def add_each(self, rows: Iterable[tuple[Any, ...]], sender: Sender) -> Iterator[tuple[Any, ...]]:
        """The sender finds a call's handles as it pickles the call."""
        for index, row in enumerate(rows):
            yield row
            if sender.call_inputs:
                self.add_call(index, sender.call_inputs)

    def add_function(self, folder: int, inputs: Mapping[Input, Handle]) -> None:
        for input, handle in inputs.items():
            self._needs.append(Need(0, _ALL_CALLS.stop, self._add(input, handle), input.call, function=folder))

    def add_after(self, earlier: Iterable[Handle | JobSource], calls: range = _ALL_CALLS) -> None:
        for each in earlier:
            if isinstance(each, JobSource):
                self._check_site(each.site, "a job in after=")
                self._jobs.append(each)
            else:
                input = target_of(each).input
                self._needs.append(Need(calls.start, calls.stop, self._add(input, each), input.call, orders_only=True))

    def _add(self, input: Input, handle: Handle) -> str:
        if input.run not in self.handles:
            ref = ref_of(handle)
            ref.run.check_process()
            self._check_site(ref.run.site, f"run {input.run}")
            _check_exists(ref)
            self.handles[input.run] = handle
        return input.run

    def _check_site(self, other: Site, what: str) -> None:
        if (other.host, other.is_local) != (self._site.host, self._site.is_local):
            raise OptionError(
                f"{what} is {_place(other)}, and this stage would be {_place(self._site)}. The stages of a pipeline "
                "must be on one cluster. To go from one to another, wait for the result() and pass that."
            )

    def needs(self) -> list[events.Event]:
        return [events.Needs(self._needs)] if self else []

    def protect_for(self, stage: OpenRun) -> None:
        """This keeps the runs from being deleted by this process until the stage has left its marks in them."""
        for handle in self.handles.values():
            ref_of(handle).run.later_stages.add(stage)

    async def until_stored(self) -> None:
        """Wait until the runs are stored and Slurm has been asked about the jobs."""
        for handle in self.handles.values():
            await ref_of(handle).run.until(lambda view: view.phase is not Phase.CREATING)
        for job in self._jobs:
            if isinstance(job, ExternalJob):
                await job.until_looked_up()

    async def link_to(self, root: str) -> events.Linked:
        """Mark the runs, which are stored, as needed by that at `root`."""
        places = {}
        for name, handle in self.handles.items():
            _check_exists(ref := ref_of(handle))
            other = ref.view.root
            places[name] = os.path.basename(other) if os.path.dirname(other) == os.path.dirname(root) else other
            await self._mark(other, root)
        owners = {job.id: job.owner for job in self._jobs}
        return events.Linked(places, [(job.id, job.cluster) for job in self._jobs], owners)

    async def events_for(self, root: str) -> list[events.Event]:
        """For calls that are added to the run at `root`, or resubmitted."""
        await self.until_stored()
        return [*self.needs(), await self.link_to(root)]

    async def _mark(self, other: str, root: str) -> None:
        mark = f"{other}{RELATIVE.needed_by}/{os.path.basename(root)}"
        try:
            await despite_outages(lambda: self._site.link.call(files.replace, other, mark, os.fsencode(root)))
        except FileNotFoundError:
            raise _deleted(os.path.basename(other)) from None


def ref_of(handle: Handle) -> RunRef:
    return cast(RunRef, target_of(handle).run)


def _grown(need: Need, index: int, call: int | None) -> Need | None:
    """The need with one more call in it, if that fits its pattern."""
    if need.stop == index and need.start == index - 1 and need.first is not None and call == need.first + 1:
        need = need._replace(step=1)
    return need._replace(stop=index + 1) if need.stop == index and need.call_for(index) == call else None


def _check_exists(ref: RunRef) -> None:
    if ref.never_stored:
        raise SubmitError(f"run {ref.snapshot.id}, which this stage needs, was not started: {ref.view.error}")
    if ref.view.phase in (Phase.DELETING, Phase.DELETED):
        raise _deleted(ref.snapshot.id)


def _deleted(id: str) -> RunNotFoundError:
    return RunNotFoundError(f"run {id}, which this stage needs, has been deleted, by hand or by keep=False")


def _place(site: Site) -> str:
    return f"on {site.host}" if site.host else "in local processes" if site.is_local else "on this machine's Slurm"
