"""Resubmitting a stage of a pipeline together with the inputs that it lacks, and reviving what depends on them."""

import contextlib
from collections.abc import Callable
from typing import Any

from slurmfun._core.between import needs
from slurmfun._core.run.outcomes import Raised, Returned
from slurmfun._core.run.phases import Phase
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._errors import OptionError, RunNotFoundError
from slurmfun._format.ranges import Ranges
from slurmfun._loop import block, soon
from slurmfun._options import Layer
from slurmfun._program.inputs import Input
from slurmfun._run.open_run import OpenRun, inspect
from slurmfun._run.results import fetching
from slurmfun._site.link import despite_outages
from slurmfun._workspace import resubmission
from slurmfun._workspace.finder import Finder
from slurmfun._workspace.reference import RunRef
from slurmfun._workspace.stages import later_stages
from slurmfun._workspace.stages.links import ref_of


async def open_inputs(finder: Finder, stage: OpenRun) -> dict[str, OpenRun]:
    """The runs that this one needs and that still exist, by the names that its calls use."""
    await stage.until(lambda view: view.phase is not Phase.CREATING)
    runs = {}
    for name, root in stage.view.input_roots.items():
        with contextlib.suppress(RunNotFoundError):
            runs[name] = await finder.open_at(root, stage)
    unread = [run for run in runs.values() if not run.snapshot.final]
    damaged = set(unread) - set(await inspect(unread, skip_damaged=True))
    return {name: run for name, run in runs.items() if run not in damaged}


def resubmit(
    ref: RunRef, calls: Ranges | None, fn: Callable[..., Any] | None, code: str | None, layer: Layer
) -> object:
    """Nothing is asked for until all of it has been checked. Gives what must stay alive for results to load."""
    stage, workspace = ref.run, ref.workspace
    request, sender = resubmission.prepare(stage, calls, fn, code, layer, ref.allocation)
    own = _without_result(stage.snapshot, calls)
    held = {input: ref_of(handle).run for input, handle in sender.function_inputs.items()} if sender else None
    has_inputs = own and (stage.snapshot.needs or held)
    lacking = block(_lacking_inputs(workspace, stage, own, held, code)) if has_inputs else {}
    earlier = sorted(lacking, key=lambda run: run.snapshot.manifest["created"])
    requests = [resubmission.prepare(run, lacking[run], None, code, {}, ref.allocation)[0] for run in earlier]
    for run, its_request in zip(earlier, requests, strict=True):
        run.ask(its_request)
    ref.ask(request)
    if own:
        resubmitted, known = lacking | {stage: own}, [each for each in workspace.runs() if each.snapshot.needs]
        later_stages.revive(resubmitted, known, ref.allocation)
        others = despite_outages(lambda: later_stages.revive_others(workspace, resubmitted, known, request.variables))
        soon(stage.site.background_tasks.start, others)
    return sender and sender.table


def _without_result(snapshot: Snapshot, calls: Ranges | None) -> Ranges:
    found = Ranges()
    for span, outcome in snapshot.outcomes.among(Ranges([0, snapshot.size]) if calls is None else calls):
        if not isinstance(outcome, Returned):
            found.add(span.start, span.stop)
    return found


async def _lacking_inputs(
    finder: Finder, stage: OpenRun, calls: Ranges, held: dict[Input, OpenRun] | None, code: str | None
) -> dict[OpenRun, Ranges]:
    """The calls of all earlier stages that these calls depend on, and that have failed or are being cancelled.

    If the calls get a new function, `held` are the inputs that it holds, and their runs. A choice of `code` also
    concerns the calls that an earlier resubmission has under way.
    """
    lacking: dict[OpenRun, Ranges] = {}
    unmet: dict[OpenRun, Ranges] = {}  # All that they depend on and that has no result.
    waiting = await _inputs_of(finder, stage, calls, has_new_function=held is not None)
    for input, run in (held or {}).items():
        waiting.append((run, Ranges([0, run.snapshot.size]) if input.call is None else Ranges.of([input.call])))
    for run, needed in waiting:
        if not (new := _without_result(run.snapshot, needed) - unmet.setdefault(run, Ranges())):
            continue
        if run.snapshot.id == stage.snapshot.id and (cycle := new & calls):
            raise OptionError(
                f"with this function, call {cycle.edges[0]} of run {run.snapshot.id} would wait for its own result. "
                "Give the function only calls that do not depend on those which you resubmit."
            )
        unmet[run] |= new
        concerned = run.snapshot.failed | run.snapshot.resubmitted if code else run.snapshot.failed
        if run is not stage and (missing := new if run.view.requests else new & concerned):
            lacking.setdefault(run, Ranges()).update(missing)
        waiting += await _inputs_of(finder, run, new)
    return lacking


async def _inputs_of(
    finder: Finder, stage: OpenRun, calls: Ranges, *, has_new_function: bool = False
) -> list[tuple[OpenRun, Ranges]]:
    """The calls that these calls need. If a job could not read one of those, the lost ones are failed first."""
    runs, snapshot = await open_inputs(finder, stage), stage.snapshot
    folders = (None,) if has_new_function else (None, snapshot.settings[-1].program.function.folder)
    current = [need for need in snapshot.needs if need.function in folders]
    sizes = {name: run.snapshot.size for name, run in runs.items()}
    passing = (need for need in current if not need.orders_only)
    for name, needed in needs.needed(passing, _with_unreadable_input(snapshot, calls), sizes).items():
        await fetching.report_those_lost(runs[name], needed)
    return [(runs[name], needed) for name, needed in needs.needed(current, calls, sizes).items()]


def _with_unreadable_input(snapshot: Snapshot, calls: Ranges) -> Ranges:
    found = Ranges()
    for span, outcome in snapshot.outcomes.among(calls):
        if isinstance(outcome, Raised) and outcome.lacked_input:
            found.add(span.start, span.stop)
    return found
