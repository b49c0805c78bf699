"""Checking a resubmission and capturing its code, on the caller's thread."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

from slurmfun._core.run.outcomes import Returned
from slurmfun._core.run.requests import Resubmit
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._core.run.view import RunView
from slurmfun._errors import OptionError
from slurmfun._format import upgrades
from slurmfun._format.events import Requested
from slurmfun._format.layout import RELATIVE, Files
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Program, Settings
from slurmfun._log import logger, plural
from slurmfun._modules import modules
from slurmfun._options import OWN_OPTIONS, Layer, learned_options, merge, rules
from slurmfun._program.sending import Sender
from slurmfun._provision.prerequisites import Prerequisites
from slurmfun._run.open_run import OpenRun
from slurmfun._submit import cache_keys, capture, settings
from slurmfun._submit.code import capture_code
from slurmfun._workspace.stages.links import Links


def prepare(
    run: OpenRun, calls: Ranges | None, fn: Callable[..., Any] | None, code: str | None, layer: Layer, allocation: str
) -> tuple[Resubmit, Sender | None]:
    """Gives the request, and what has pickled `fn`."""
    site, view = run.site, run.view
    snapshot, has_changes = view.snapshot, bool(fn or layer or code)
    if view.is_gone and view.error:
        raise view.error
    rules.check_for_resubmit(layer)
    if allocation and not snapshot.settings[-1].policy.slots:
        layer = {"slots": "auto"} | layer
    if fn is None and {"initializer", "initargs"} & layer.keys():
        raise OptionError("the initializer is stored together with the function, so to change it, give fn= as well")
    resources = {name: value for name, value in layer.items() if name not in OWN_OPTIONS}
    count, batches = _concerned(view, calls, has_changes=has_changes)
    layer = settings.with_absolute_paths(layer)
    function = new_modules = requirements = packages = None
    has_same_key, variables = False, site.capture_environment(allocation)
    inherited = settings.inherited_states(variables)

    def change(latest: Settings) -> Settings:
        """This is tried now, to refuse a mistake at once, and is used when the request's turn comes."""
        environment, policy = settings.override(latest.environment, latest.policy, layer, remote=bool(site.host))
        environment = dataclasses.replace(environment, inherited=inherited)
        capture.check_count(count, packed=bool(policy.workers))
        for batch in batches:
            settings.check(policy, merge(batch.resources, resources), count, local=site.is_local)
        program = Program(function or latest.program.function, new_modules or latest.program.modules)
        if packages:
            environment = dataclasses.replace(environment, packages=packages.packages, asked=packages.asked)
        if packages or environment.python != latest.environment.python:  # Another Python has its own libraries.
            program = program._replace(
                modules=program.modules._replace(path=modules.without_libraries(program.modules.path))
            )
        return cache_keys.after_change(
            latest, Settings(program, environment, policy), resources, has_same_key=has_same_key
        )

    expected = snapshot.settings[-1]
    for request in view.requests:
        expected = request.change(expected) if isinstance(request, Resubmit) else expected
    expected = change(expected)
    files: Files = {}
    sender = (
        None if fn is None else capture.new_sender(fn, {"cache": expected.policy.cache} | layer, remote=bool(site.host))
    )
    links = Links(site)
    folder, stored = capture.new_folder(), expected.program.modules
    in_use = [snapshot.settings[batch.settings] for batch in batches] if snapshot.manifest["executor"] else [expected]
    sources = [each.program.modules.sources for each in in_use if count]
    if sender:
        earlier = [each.program.function for each in (*snapshot.settings, expected)]
        calls_at_once = count if count > 1 else 0  # A call that runs again may draw the same numbers again.
        keeps = "initializer" not in layer
        function, files = capture.pack_function(sender, calls_at_once, folder, earlier, keeps_initializer=keeps)
        function = function._replace(digest=hashlib.sha256(files[RELATIVE.function(folder)]).hexdigest()[:16])
        links.add_function(folder, sender.function_inputs)
        has_same_key = cache_keys.has_same_key(snapshot.manifest, sender, expected)
    wants_current = _wants_current_code(sources, code, corrected=fn is not None or "ship" in layer)
    if code and wants_current and fn is None and sources and not any(map(modules.changed, sources)):
        logger.warning(
            'run %s: none of its modules has changed, so code="current" runs the same code again. A function from a '
            "script or a notebook is stored whole, and is corrected with run.resubmit(fn=...).",
            snapshot.id,
        )
    if wants_current or layer.get("packages") is not None:
        pickled = modules.PickledCode()
        if sender:
            pickled = capture.pickled_code(files, sender.code, sender.imported, sender.searched)
        current = capture_code(pickled, layer, expected.environment, folder, stored, remote=bool(site.host))
        requirements = current.needed.packages
        if requirements and requirements.is_auto and not (sender or run.submitted_here):
            raise OptionError(
                'packages="auto" looks at the program that has the function, and another one started this run. '
                "Name the packages or a file of them, or resubmit with fn=."
            )
        if wants_current:
            new_modules = current.modules
            files |= current.files
        packages = current.environment if requirements else None
        needed = modules.roots(stored.sources).keys()
        found = needed & modules.roots(current.modules.sources).keys()
        if wants_current and fn is None and expected.environment.ship is not False and needed and not found:
            raise OptionError(f'code="current" needs the modules on this machine: {", ".join(sorted(needed))}')
    spans = snapshot.outcomes.among(calls or Ranges())
    if finished := sum(len(span) for span, outcome in spans if isinstance(outcome, Returned)):
        logger.warning(
            "run %s: only calls without a result run again, so resubmit leaves out %s",
            snapshot.id,
            plural(finished, "call"),
        )
    if links or requirements or layer.get("unattended") or layer.get("mirror") is False:
        upgrades.refuse_newer_options(snapshot.manifest)
    if expected.policy.slots or expected.policy.time_per_call:
        upgrades.refuse_slots(snapshot.manifest)
    if learned_options(resources):
        upgrades.refuse_changes(snapshot.manifest)
        if snapshot.manifest["executor"]:
            rules.refuse_auto(resources, "the run of an executor")
    if resources and (waiting := _left_waiting(view, calls, count)):
        words = "run %s: resubmit is for calls that have failed, so it leaves %s in the queue. run.update changes those"
        logger.warning(words, snapshot.id, plural(waiting, "call"))
    links.protect_for(run)
    keeps_old_files = code is not None and not wants_current
    request = Resubmit(
        calls,
        resources,
        has_changes,
        change=change,
        files=files,
        link=links.events_for if links else None,
        variables=variables,
        prerequisites=Prerequisites(requirements, sender.files_to_upload() if sender else {}, keeps_old_files),
    )
    return request, sender


def check_scheduler(snapshot: Snapshot, expected: str | None) -> None:
    """A run stays with the scheduler that it was started on, which must not come as a surprise."""
    if (snapshot.manifest["scheduler"], expected) == ("slurm", "local"):
        raise OptionError(
            f"run {snapshot.id} was started on Slurm, so its calls would go there, and Cluster.local() never submits "
            "to Slurm. Resubmit it through Cluster(), or try a call here with call.run_here()."
        )
    if (snapshot.manifest["scheduler"], expected) == ("local", "slurm"):
        logger.warning("run %s was started in local processes, so its calls run there again", snapshot.id)


def _concerned(view: RunView, calls: Ranges | None, *, has_changes: bool) -> tuple[int, list[Requested]]:
    """How many of `calls` may run again once the queued requests are through, and their batches."""
    snapshot, count = view.snapshot, 0
    batches: set[int] = set()
    ending = view.cancelling | snapshot.resubmitted if has_changes else view.cancelling
    for span, outcome in snapshot.outcomes.among(Ranges([0, snapshot.size]) if calls is None else calls):
        if outcome is None and (its_count := len(ending.within(span.start, span.stop))):
            count += its_count
            batches.update(snapshot.active)
        elif outcome and not isinstance(outcome, Returned):
            count += len(span)
            batches.add(outcome.batch)
    return count, [snapshot.batches[batch] for batch in batches]


def _left_waiting(view: RunView, calls: Ranges | None, concerned: int) -> int:
    """How many waiting calls the user may think that the resubmission changes."""
    snapshot = view.snapshot
    if calls is None and concerned:
        return 0
    waiting = Ranges()
    for batch in snapshot.active.values():
        waiting |= batch.pending if calls is None else batch.pending & calls
    return len(waiting - Ranges.of(sorted(snapshot.running)) - view.cancelling - snapshot.resubmitted)


def _wants_current_code(sources: list[dict[str, list[str]]], code: str | None, *, corrected: bool) -> bool:
    if code is not None:
        if (choice := str(code).strip().lower()) not in ("current", "original"):
            raise OptionError(f'code must be "current" or "original", not {code!r}')
        return choice == "current"
    distinct = {id(each): each for each in sources}.values()
    changed = {} if corrected else {path: each[path] for each in distinct for path in modules.changed(each)}
    if needed := sorted(path for path, entry in changed.items() if not modules.is_optional(entry)):
        raise OptionError(
            f"{', '.join(needed[:5])} changed after this run was submitted. "
            'Say code="current" to run what is there now, or code="original" to run what was submitted.'
        )
    if changed:  # The calls themselves may have written to these files, or may never read them.
        words = '%s changed after this run was submitted, and is sent as it is now; code="original" would keep it'
        logger.warning(words, min(changed))
    return corrected or bool(changed)
