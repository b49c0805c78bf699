"""From a function, its input and its options to a run that is being stored.

`start_map` works on the caller's thread, since pickling runs the user's code. The storing happens in the background.
"""

import asyncio
import functools
import json
import os
import time
import zlib
from collections.abc import Awaitable, Sequence
from typing import NamedTuple

from slurmfun._core import sizing
from slurmfun._errors import JobCancelledError, OptionError, RunExistsError, SubmitError
from slurmfun._fingerprints import Fingerprinter
from slurmfun._format import events
from slurmfun._format.layout import FORMAT, RELATIVE, CacheKey, Files, Manifest
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Program, Settings
from slurmfun._log import logger
from slurmfun._loop import soon
from slurmfun._options import Layer, Resources, learned_options, resources_of
from slurmfun._program.pickling.definitions import short_name
from slurmfun._program.sending import Sender
from slurmfun._provision.prerequisites import NOTHING, Prerequisites
from slurmfun._run.draft import Draft
from slurmfun._run.open_run import OpenRun, inspect
from slurmfun._run.orders import Create
from slurmfun._site.cache import index
from slurmfun._site.link import despite_outages
from slurmfun._submit import cache_keys, capture, describing, settings
from slurmfun._submit.code import capture_code
from slurmfun._submit.sizes import CallSizes
from slurmfun._workspace import same_map
from slurmfun._workspace.cache import large_files
from slurmfun._workspace.catalog import Catalog, new_id, prefix_for
from slurmfun._workspace.reference import RunRef, attach_hint
from slurmfun._workspace.stages.links import Links

_SAME_NAME_CHECKED = 10
_CHECK_CANCELLED_EVERY = 0.2


class NewRun(NamedTuple):
    """All that has been captured of a run, on the caller's thread."""

    manifest: Manifest
    settings: Settings
    batches: list[tuple[Resources, Ranges, float]]  # The calls of each, and the largest of their sizes.
    files: Files
    links: Links
    if_exists: str = "new"
    needed: Prerequisites = NOTHING
    measured: events.Measured | None = None


def start_map(
    catalog: Catalog, sender: Sender, rows: capture.Rows, options: Layer, calls_per_pickle: int, links: Links
) -> tuple[RunRef, object]:
    """Also gives what must stay alive for results to find their classes."""
    site = catalog.site
    environment, policy = settings.for_new_run(options, catalog.variables, remote=bool(site.host))
    resources, per_call = resources_of(options), options.get("per_call")
    if per_call is None:
        settings.check(policy, resources, 0, local=site.is_local)
    if_exists = options.get("if_exists", "error") if "name" in options else "new"

    if not site.host:
        soon(site.warm_up)
    groups = settings.PerCall(resources)
    if callable(per_call):
        rows = groups.add_each(rows, lambda row: per_call(*links.with_handles(row), **getattr(row, "kwargs", {})))
    sizes = CallSizes(options.get("size"))
    if "size" in options:
        rows = sizes.add_each(rows, links.with_handles)
    may_change = sender.copies_globals or callable(per_call) or "size" in options
    fingerprinter = Fingerprinter(counts_code=policy.cache is True, inputs_may_change=may_change)
    if policy.cache:
        rows = cache_keys.add_each(fingerprinter, rows, links.for_fingerprint)
    digests = same_map.MapDigests(inputs_may_change=may_change) if "name" in options else None
    if calls_per_pickle > 1:
        files, count = capture.pack_numbers(rows)
        if digests:
            digests.add_numbers(files[RELATIVE.arguments], links)
    else:
        rows = digests.add_each(rows, links) if digests else rows
        files, count = capture.pack_arguments(links.add_each(rows, sender), sender, packed=bool(policy.workers))
    for overrides in () if per_call is None or callable(per_call) else per_call:
        groups.add(overrides)
    if per_call is not None and groups.count != count:
        raise OptionError(f"per_call has {groups.count} entries for {count} calls")
    batches = groups.batches() if per_call is not None else [(resources, Ranges([0, count]))] if count else []
    for its_resources, _ in batches:
        settings.check(policy, its_resources, count, local=site.is_local)
    if "size" in options and batches and not any(learned_options(each) for each, _ in batches):
        raise OptionError('size has no meaning without mem="auto" or time="auto"')
    sender.mentions.add([files[RELATIVE.arguments]])
    function, function_files = capture.pack_function(sender, count, in_parts=bool(policy.cache))
    links.add_function(0, sender.function_inputs)
    files |= function_files
    pickled = capture.pickled_code(files, sender.code, sender.imported, sender.searched)
    code = capture_code(pickled, options, environment, remote=bool(site.host))
    files |= code.files
    needed = code.needed._replace(files=sender.files_to_upload())
    first = Settings(Program(function, code.modules), code.environment, policy)
    manifest = new_manifest(catalog, options.get("name", short_name(sender.function)))
    manifest.update({"calls": count, "calls_per_pickle": calls_per_pickle, "columns": links.columns})
    manifest.update({"function": short_name(sender.function), "parameters": describing.parameters_of(sender.function)})
    manifest["inputs"] = [f"{zlib.crc32(files[RELATIVE.descriptions]):08x}"]
    if policy.cache:
        manifest["cache"] = cache_keys.store(fingerprinter, sender, first, [each for each, _ in batches], files)
    if digests:
        manifest["digests"] = digests.digests(sender)
    measured = None if site.is_local else sizes.event(sender.function, policy)
    classes = [(each, *its) for each, calls in batches for its in _classes_of(calls, sizes.sizes)]
    ref = start_run(catalog, NewRun(manifest, first, classes, files, links, if_exists, needed, measured))
    if policy.cache and if_exists != "attach":  # Otherwise its calls may turn out to be those of another run.
        ref.fingerprints = bytes(fingerprinter.calls)
    return ref, sender.table


def _classes_of(calls: Ranges, sizes: Sequence[float]) -> list[tuple[Ranges, float]]:
    """These calls in classes of similar size, each with the largest size in it."""
    if not sizes:
        return [(calls, 0)]
    return [(Ranges.of(each), max(sizes[index] for index in each)) for each in sizing.classes(calls, sizes)]


def new_manifest(catalog: Catalog, name: str) -> Manifest:
    """That of a run without calls, for the caller to fill in."""
    return Manifest(
        format=FORMAT,
        id=new_id(name.strip()),
        name=name.strip(),
        created=time.time(),
        calls=0,
        calls_per_pickle=1,
        scheduler=catalog.site.scheduler.name,
        executor=False,
        function="",
        parameters=[],
        inputs=[],
        digests={},
        cache=None,
        columns={},
    )


def start_run(catalog: Catalog, new: NewRun) -> RunRef:
    """A map's run is closed at once. An executor's stays open for more calls."""
    manifest, first, batches, files, links = new[:5]
    if first.policy.unattended and catalog.site.is_local:
        words = (
            "run %s: unattended= has no effect on local jobs. They end with this process, and attach runs what is left."
        )
        logger.warning(words, manifest["id"])
    entry = [events.Configured(first), events.Added(manifest["calls"]), *links.needs()]
    held = events.Held.INPUTS if links else events.Held.CACHE if manifest["cache"] else None
    entry += [events.Requested(calls, 0, resources, held=held, size=size) for resources, calls, size in batches]
    entry += [new.measured] if new.measured else []
    entry += [] if manifest["executor"] else [events.Closed()]
    root = f"{catalog.site.known_path(catalog.workdir)}/{manifest['id']}"
    files[RELATIVE.manifest] = json.dumps(manifest).encode()
    files[f"{RELATIVE.archives}/"] = b""
    ref = RunRef(catalog.workspace, run := catalog.new_run(root, manifest), catalog.allocation)
    other = _unfinished_here(catalog, manifest["name"]) if new.if_exists == "error" else None
    run.submitted_here = True
    run.ask(
        Create(entry, files, functools.partial(_store, ref, catalog, new), _name_is_taken(other) if other else None)
    )
    links.protect_for(run)
    return ref


def _unfinished_here(catalog: Catalog, name: str) -> OpenRun | None:
    """A run of that name which this process follows. It takes no I/O, so a cell that is run again is told at once."""
    prefix = f"{catalog.site.known_path(catalog.workdir)}/{prefix_for(name)}"
    for other in catalog.workspace.runs():
        view = other.view
        is_here = other.site is catalog.site and view.root.startswith(prefix)
        is_going = view.following and not view.cancelling and not view.snapshot.done
        if is_here and is_going and view.snapshot.manifest["name"] == name:
            return other
    return None


def _name_is_taken(other: OpenRun) -> RunExistsError:
    return RunExistsError(
        f"the run {other.view.id}, also named {other.snapshot.manifest['name']!r}, has not finished. Get it with "
        f'{attach_hint(other)}, or give if_exists="attach" to do so here. To start another, give if_exists="new".'
    )


async def _store(ref: RunRef, catalog: Catalog, new: NewRun, draft: Draft) -> bool:
    """False if the handles now point to an earlier run of the same name."""
    run, is_stored = catalog.workspace.register(ref.run), False
    try:
        await catalog.site.link.connect()
        is_stored = await despite_outages(lambda: _publish(ref, catalog, new, draft))
    except OSError as error:
        raise SubmitError(f"cannot store the run in {os.path.dirname(run.view.root)}: {error}") from None
    finally:
        if not is_stored:
            await draft.discard()
    return is_stored


async def _publish(ref: RunRef, catalog: Catalog, new: NewRun, draft: Draft) -> bool:
    run, manifest = ref.run, ref.snapshot.manifest
    prefix = None if new.if_exists == "new" else prefix_for(manifest["name"])
    while True:
        ids = await catalog.ids_like(manifest["name"]) if prefix else []
        if manifest["id"] not in ids and await _gives_way(ref, catalog, ids, attach=new.if_exists == "attach"):
            return False
        if not draft.is_uploaded:
            await _upload(run, new, draft)
        if manifest["cache"]:
            await _offer_results(manifest["id"], manifest["cache"], draft)
        # This fails if a run of the name has appeared meanwhile, as when a service's processes all start at once.
        if await draft.publish(prefix, len(ids)):
            return True
        await asyncio.sleep(0.05)


async def _upload(run: OpenRun, new: NewRun, draft: Draft) -> None:
    if new.needed.packages or new.needed.files:
        await _unless_cancelled(run, draft.prepare(new.needed), "its environment or its files were being prepared")
    if new.links and not draft.is_linked:
        await _unless_cancelled(run, new.links.until_stored(), "the stages before it were being stored")
        await draft.make_folder()  # By this, a mark shows that its stage is on the way.
        draft.link(await new.links.link_to(run.view.root))
    if key := new.manifest["cache"]:
        await draft.make_folder()
        await large_files.link_from_earlier_runs(draft.directory, key, new.files)
    await draft.upload()


async def _unless_cancelled(run: OpenRun, step: Awaitable[None], doing: str) -> None:
    """The step may take an hour, so cancelling the run stops it. A quick one is let through, and the run is stored."""
    work = asyncio.ensure_future(step)
    try:
        while not (await asyncio.wait([work], timeout=_CHECK_CANCELLED_EVERY))[0]:
            if run.view.is_being_cancelled:
                raise JobCancelledError(f"the run was cancelled while {doing}")
        work.result()
    finally:
        work.cancel()


async def _offer_results(id: str, key: CacheKey, draft: Draft) -> None:
    """From the moment that the run appears, another can find it."""
    await draft.take_lease()
    link, layout = draft.directory.link, draft.directory.layout
    try:
        await link.call(index.add_to_index, layout.cache_index(key["family"]), key["key"], id)
    except OSError as error:
        logger.warning("later runs will not find the results of run %s, as the cache's index is damaged: %s", id, error)


async def _gives_way(ref: RunRef, catalog: Catalog, ids: list[str], *, attach: bool) -> bool:
    """Whether the handles now point to an earlier run of the same name. Raises if one is in the way."""
    others = []
    async for other in catalog.named(ref.snapshot.manifest["name"], ids, strict=attach):
        others.append(other)
        if attach or len(others) == _SAME_NAME_CHECKED:
            break
    if others and attach:
        if difference := same_map.difference(others[0].snapshot.manifest, ref.snapshot.manifest):
            raise RunExistsError(
                f'if_exists="attach" has found the run {others[0].view.id}, which has {difference}. To get it all '
                f"the same, call {attach_hint(others[0])}. To run what is new and reuse the rest, give "
                'cache=True and if_exists="new".'
            )
        await catalog.attach(others[0])
        ref.point_to(others[0])
        return True
    for other in await inspect(others, skip_damaged=True):  # A damaged one can never go on, and so is not in the way.
        await other.settle()  # It may have been cancelled a moment ago.
        if not other.snapshot.done:
            raise _name_is_taken(other)
    return False
