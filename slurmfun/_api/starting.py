"""From a function, its input and its options to a tracked run; and the same for a resubmission."""

from __future__ import annotations

import functools
import inspect
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from slurmfun._api import capture, settings
from slurmfun._core import decide
from slurmfun._core.model import Lane
from slurmfun._core.state import FINISHED, RunState
from slurmfun._errors import OptionError
from slurmfun._format.events import Edition, Event, Requested
from slurmfun._format.layout import FORMAT, Manifest
from slurmfun._format.ranges import Ranges
from slurmfun._log import logger, plural
from slurmfun._loop import soon
from slurmfun._options import OWN_OPTIONS, Layer, Options, merge, resources_of
from slurmfun._program import modules
from slurmfun._program.packing import Sender
from slurmfun._runs import creation, requests
from slurmfun._runs.catalog import Catalog, new_id
from slurmfun._runs.tracker import Request, Tracker

_FIXED_AT_MAP = {"name", "workdir", "keep", "if_exists", "per_call"}


def start(
    catalog: Catalog, fn: Callable[..., Any], rows: capture.Rows, options: Layer, calls_per_pickle: int
) -> tuple[Tracker, object]:
    """Also gives what must stay alive for results to find their classes."""
    site, remote = catalog.site, bool(catalog.site.host)
    cwd = "~" if remote else os.getcwd()
    edition = Edition("", "", settings.default_python(remote=remote), cwd, shared_disk=not remote)
    edition = settings.apply(edition, options, remote=remote)
    resources, per_call = resources_of(options), options.get("per_call")
    if per_call is not None and edition.workers:
        raise OptionError("per_call needs a job for each call, so it cannot go with workers=; map each kind apart")
    if per_call is None:
        settings.check(edition, resources, 0, local=site.is_local)
    if options.get("if_exists", "new") != "new" and "name" not in options:
        raise OptionError("if_exists has no meaning without name=")

    if not remote:
        soon(site.warm_up)
    sender, sorter = Sender(), settings.PerCall(resources)
    if callable(per_call):
        rows = _noting(rows, lambda row: sorter.add(per_call(*row, **getattr(row, "kwargs", {}))))
    if calls_per_pickle > 1:
        files, count = capture.pack_numbers(rows, calls_per_pickle)
    else:
        files, count = capture.pack_arguments(rows, sender, packed=bool(edition.workers))
    for overrides in per_call if isinstance(per_call, list) else ():
        sorter.add(overrides)
    if per_call is not None and sorter.count != count:
        raise OptionError(f"per_call has {sorter.count} entries for {count} calls")
    groups = sorter.groups() if per_call is not None else [(resources, Ranges([0, count]))] if count else []
    for its_resources, _ in groups:
        settings.check(edition, its_resources, count, local=site.is_local)
    edition = capture.with_function(edition, fn, sender, files, 0)
    edition = capture.with_code(edition, sender.code, files, 0, own_python="python" not in options)

    name = options.get("name", name_of(fn)).strip()
    manifest = Manifest(
        format=FORMAT,
        id=new_id(name),
        name=name,
        created=time.time(),
        calls=count,
        calls_per_pickle=calls_per_pickle,
        scheduler=site.scheduler.name,
    )
    tracker = Tracker(
        catalog.view(f"{os.path.expanduser(catalog.workdir)}/{manifest['id']}", manifest), catalog.environment
    )
    entry: list[Event] = [edition, *(Requested(calls, 0, its_resources) for its_resources, calls in groups)]
    tracker.state.apply(entry)
    openings = [decide.opening(batch) for batch in tracker.state.batches]
    tracker.state.apply(openings)
    tracker.state.entries, tracker.view.diverged, tracker.stored, tracker.own = 1, False, False, True
    draft = creation.Draft(
        files, [*entry, *openings], options.get("if_exists", "error") if "name" in options else "new"
    )
    soon(tracker.start, lambda: creation.create(tracker, catalog, draft))
    return tracker, sender.classes


def resubmit(
    tracker: Tracker, calls: Ranges | None, fn: Callable[..., Any] | None, code: str | None, overrides: Layer
) -> object:
    queued = list(tracker.requests)  # Before the state, so that one which is served meanwhile is in either.
    state, remote = tracker.state, bool(tracker.site.host)
    if not tracker.stored and tracker.error:
        raise tracker.error
    for name in _FIXED_AT_MAP & overrides.keys():
        advice = "resubmit each kind of call with its own options" if name == "per_call" else "it is fixed by map"
        raise OptionError(f"resubmit cannot change {name}; {advice}")
    latest = next((request.edition for request in reversed(queued) if request.edition), state.edition)
    edition = settings.apply(latest, overrides, remote=remote)
    resources = {name: value for name, value in overrides.items() if name not in OWN_OPTIONS}
    count, lanes = _concerned(state, calls, [request for request in queued if not request.edition])
    capture.check_count(count, packed=bool(edition.workers))
    for lane in lanes:
        settings.check(edition, merge(lane.resources, resources), count, local=tracker.site.is_local)

    files: creation.Files = {}
    sender, id = Sender(), capture.new_files_id()
    if fn is not None:
        edition = capture.with_function(edition, fn, sender, files, id)
    if _wants_todays_code(edition, code, corrected=fn is not None or "ship" in overrides, needed=count > 0):
        stored, own_python = edition.sources, edition.python == settings.default_python(remote=remote)
        edition = replace(edition, shared_disk=not remote)
        edition = capture.with_code(edition, sender.code, files, id, own_python=own_python)
        missing = modules.roots(stored).keys() - modules.roots(edition.sources).keys()
        if fn is None and edition.ship is not False and len(missing) == len(modules.roots(stored)) > 0:
            raise OptionError(f'code="current" needs the modules on this machine: {", ".join(sorted(missing))}')
    if calls and (finished := sum(state.status.count(FINISHED, span.start, span.stop) for span in calls.spans())):
        logger.warning(
            "run %s: a stored result stays, so resubmit leaves out %s", state.manifest["id"], plural(finished, "call")
        )
    tracker.driver.environment = tracker.site.capture_environment()
    tracker.own = True
    tracker.ask(requests.resubmit(state, calls, edition, files, resources))
    return sender.classes


def _concerned(state: RunState, calls: Ranges | None, cancellations: list[Request]) -> tuple[int, set[Lane]]:
    """How many of `calls` will have failed once the cancellations are through, and the lanes that they are in."""
    everything, doomed = Ranges([0, len(state.status)]), Ranges()
    for request in cancellations:
        doomed |= everything if request.calls is None else request.calls
    doomed &= everything if calls is None else calls
    ending = [(batch, batch.outstanding & doomed) for batch in list(state.active.values())]
    concerned, lanes = Ranges(), set()
    for batch, its_calls in ending + requests.failed_by_batch(state, calls):
        concerned |= its_calls
        lanes |= {batch.lane} if its_calls else set()
    return len(concerned), lanes


def _wants_todays_code(edition: Edition, code: str | None, *, corrected: bool, needed: bool) -> bool:
    if code is not None:
        if (choice := str(code).strip().lower()) not in ("current", "original"):
            raise OptionError(f'code must be "current" or "original", not {code!r}')
        return choice == "current"
    if not corrected and needed and (changed := modules.changed(edition.sources)):
        raise OptionError(
            f"{', '.join(changed[:5])} changed after this run was submitted. "
            'Say code="current" to run what is there now, or code="original" to run what was submitted.'
        )
    return corrected


def check_keywords(fn: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    """`submit(f, mem="4G")` looks like a request for memory, but every keyword is the function's."""
    for name in kwargs.keys() & Options.__annotations__.keys():
        try:
            signature = inspect.signature(fn)
        except (TypeError, ValueError):
            return
        try:
            signature.bind_partial(**{name: None})
        except TypeError:
            raise OptionError(
                f"submit passes every keyword to the function, which takes no {name!r}. "
                f"For the option, write options({name}=...).submit(...)."
            ) from None


def _noting(rows: Iterable[tuple[Any, ...]], note: Callable[[tuple[Any, ...]], None]) -> capture.Rows:
    for row in rows:
        note(row)
        yield row


def name_of(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return " ".join(str(getattr(fn, "__name__", type(fn).__name__)).strip("<>").split()) or "run"
