"""Resubmitting a stage of a pipeline together with the inputs that it lacks, and reviving what depends on them."""

from collections.abc import Callable
from typing import Any

from slurmfun._core import needs
from slurmfun._core.outcomes import Returned
from slurmfun._core.snapshot import Snapshot
from slurmfun._format.ranges import Ranges
from slurmfun._loop import block, soon
from slurmfun._options import Layer
from slurmfun._runs import inspection, later_stages, resubmission
from slurmfun._runs.phases import FINAL, Phase
from slurmfun._runs.reference import RunRef
from slurmfun._runs.supervisor import Supervisor, supervisors
from slurmfun._site.link import despite_outages


async def open_inputs(supervisor: Supervisor) -> dict[str, Supervisor]:
    """The runs that this one needs and that still exist, by the names that its calls use."""
    await supervisor.changes.until(lambda: supervisor.phase is not Phase.CREATING)
    runs = {name: run for name, run in (await supervisor.inputs.open()).items() if run and run.phase not in FINAL}
    unread = [run for run in runs.values() if not run.snapshot.final]
    readable = await inspection.inspect(unread, skip_damaged=True)
    return {name: run for name, run in runs.items() if run not in unread or run in readable}


def resubmit(
    ref: RunRef, calls: Ranges | None, fn: Callable[..., Any] | None, code: str | None, layer: Layer
) -> object:
    """Nothing is asked for until all of it has been checked. Gives what must stay alive for results to load."""
    request, classes = resubmission.prepare(ref, calls, fn, code, layer)
    own = _without_result(ref.snapshot, calls)
    lacking = block(_lacking_inputs(ref.supervisor, own)) if own and ref.snapshot.needs else {}
    earlier = sorted(lacking.items(), key=lambda item: item[0].snapshot.manifest["created"])
    requests = [(run, resubmission.prepare(RunRef(run), its_calls, None, code, {})[0]) for run, its_calls in earlier]
    for run, its_request in requests:
        run.ask(its_request)
    ref.ask(request)
    known = [each for each in supervisors() if each.snapshot.needs]
    for run, its_calls in (*earlier, (ref.supervisor, own)):
        later_stages.revive(run, its_calls, known)
        if its_calls and run.snapshot.manifest["format"] > 1:
            soon(_revive_others, run, its_calls, known)
    return classes


def _revive_others(run: Supervisor, calls: Ranges, known: list[Supervisor]) -> None:
    run.site.background_tasks.start(despite_outages(lambda: later_stages.revive_others(run, calls, known)))


def _without_result(snapshot: Snapshot, calls: Ranges | None) -> Ranges:
    found = Ranges()
    for span, outcome in snapshot.outcomes.among(Ranges([0, snapshot.size]) if calls is None else calls):
        if not isinstance(outcome, Returned):
            found.add(span.start, span.stop)
    return found


async def _lacking_inputs(stage: Supervisor, calls: Ranges) -> dict[Supervisor, Ranges]:
    """The calls of all earlier stages that these calls depend on, and that have failed or are being cancelled."""
    lacking: dict[Supervisor, Ranges] = {}
    waiting = [(stage, calls)]
    for later, its_calls in waiting:
        runs = await open_inputs(later)
        sizes = {name: run.snapshot.size for name, run in runs.items()}
        for name, needed in needs.needed(later.snapshot.needs, its_calls, sizes).items():
            run = runs[name]
            missing = _without_result(run.snapshot, needed) if run.requests else needed & run.snapshot.failed
            if run is not stage and (new := missing - lacking.get(run, Ranges())):
                lacking.setdefault(run, Ranges()).update(new)
                waiting.append((run, new))
    return lacking
