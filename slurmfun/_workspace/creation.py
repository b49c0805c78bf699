"""From a function, its input and its options to a run that is being stored.

`start_map` works on the caller's thread, since pickling runs the user's code. The storing happens in the background.
"""

import asyncio
import contextlib
import contextvars
import functools
import json
import time
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from slurmfun._core.run.phases import Phase
from slurmfun._core.run.requests import Cancel
from slurmfun._errors import JobCancelledError, OptionError, RunExistsError, SlurmfunError, SubmitError
from slurmfun._fingerprints import Fingerprinter
from slurmfun._format import events
from slurmfun._format.layout import FORMAT, RELATIVE, CacheKey, Files, Manifest
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Program, Settings
from slurmfun._log import logger
from slurmfun._loop import soon
from slurmfun._options import Layer, Resources, resources_of
from slurmfun._program.pickling.definitions import short_name
from slurmfun._program.sending import Sender
from slurmfun._provision.prerequisites import NOTHING, Prerequisites
from slurmfun._run import inspection
from slurmfun._run.directory import RunDirectory
from slurmfun._run.preparation import upload
from slurmfun._run.supervisor import Supervisor, busy
from slurmfun._site import cache
from slurmfun._site import files as file_operations
from slurmfun._site.link import despite_outages
from slurmfun._submit import cache_keys, capture, describing, settings
from slurmfun._workspace import same_map
from slurmfun._workspace.catalog import Catalog, new_id, prefix_for, register
from slurmfun._workspace.reference import RunRef, attach_hint
from slurmfun._workspace.stages.links import Links

_SAME_NAME_CHECKED = 10
_CHECK_CANCELLED_EVERY = 0.2


class AboutCalls(NamedTuple):
    """These go into the manifest, which explains them."""

    calls_per_pickle: int = 1
    function: str = ""
    parameters: Sequence[str] = ()
    inputs: Sequence[str] = ()
    cache: CacheKey | None = None
    columns: dict[str, str] | None = None
    digests: dict[str, str] | None = None


_NOTHING_KNOWN = AboutCalls()


def start_map(
    catalog: Catalog, sender: Sender, rows: capture.Rows, options: Layer, calls_per_pickle: int, links: Links
) -> tuple[RunRef, object]:
    """Also gives what must stay alive for results to find their classes."""
    site = catalog.site
    environment, policy = settings.for_new_run(options, remote=bool(site.host))
    resources, per_call = resources_of(options), options.get("per_call")
    if per_call is None:
        settings.check(policy, resources, 0, local=site.is_local)
    if_exists = options.get("if_exists", "error") if "name" in options else "new"

    if not site.host and not policy.cache:  # If every result is reused, Slurm is not needed at all.
        soon(site.warm_up)
    groups = settings.PerCall(resources)
    if callable(per_call):
        rows = groups.add_each(rows, lambda row: per_call(*links.with_handles(row), **getattr(row, "kwargs", {})))
    may_change = sender.copies_globals or callable(per_call)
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
    function = capture.store_function(sender, files, 0, count)
    links.add_function(0, sender.function_inputs)
    same_python = "python" not in options
    modules, environment, requirements = capture.store_code(
        sender.code, sender.imported, options, environment, files, 0, shared_disk=not site.host, same_python=same_python
    )
    needed = Prerequisites(requirements, sender.files_to_upload())
    first = Settings(Program(function, modules), environment, policy)
    about = AboutCalls(
        calls_per_pickle,
        short_name(sender.function),
        describing.parameters_of(sender.function),
        [f"{zlib.crc32(files[RELATIVE.descriptions]):08x}"],
        cache_keys.store(fingerprinter, sender, first, [each for each, _ in batches], files) if policy.cache else None,
        links.columns,
        digests.digests(sender) if digests else None,
    )
    ref = start_run(
        catalog, options.get("name", about.function), first, batches, files, links, about, if_exists, needed
    )
    if policy.cache and if_exists != "attach":  # Otherwise its calls may turn out to be those of another run.
        ref.fingerprints = bytes(fingerprinter.calls)
    return ref, sender.table


def start_run(
    catalog: Catalog,
    name: str,
    first: Settings,
    batches: list[tuple[Resources, Ranges]],
    files: Files,
    links: Links,
    about: AboutCalls = _NOTHING_KNOWN,
    if_exists: str = "new",
    needed: Prerequisites = NOTHING,
    *,
    awaits_workers: bool = False,
) -> RunRef:
    """A map's run is closed at once. An executor's stays open for more calls."""
    manifest = Manifest(
        format=FORMAT,
        id=new_id(name.strip()),
        name=name.strip(),
        created=time.time(),
        calls=sum(len(calls) for _, calls in batches),
        calls_per_pickle=about.calls_per_pickle,
        scheduler=catalog.site.scheduler.name,
        executor=first.program.function.named_by_calls,
        function=about.function,
        parameters=list(about.parameters),
        inputs=list(about.inputs),
        digests=about.digests or {},
        cache=about.cache,
        columns=about.columns or {},
    )
    if first.policy.unattended and catalog.site.is_local:
        words = (
            "run %s: unattended= has no effect on local jobs. They end with this process, and attach runs what is left."
        )
        logger.warning(words, manifest["id"])
    entry = [events.Configured(first), events.Added(manifest["calls"]), *links.needs()]
    held = events.Held.INPUTS if links else events.Held.CACHE if about.cache else None
    entry += [events.Requested(calls, 0, resources, held=held) for resources, calls in batches]
    entry += [] if manifest["executor"] else [events.Closed()]
    root = f"{catalog.site.known_path(catalog.workdir)}/{manifest['id']}"
    ref = RunRef(supervisor := catalog.new_supervisor(root, manifest, Phase.CREATING))
    supervisor.awaits_workers = awaits_workers
    files[RELATIVE.manifest] = json.dumps(manifest).encode()
    files[f"{RELATIVE.archives}/"] = b""
    files |= supervisor.replica.start_new_run(entry)
    links.protect_for(supervisor)
    report = functools.partial(_log_failure, contextvars.copy_context(), manifest["id"])
    if if_exists == "error" and (other := _unfinished_here(catalog, manifest["name"])):
        supervisor.refuse(error := _name_is_taken(other))
        report(error)
    else:
        supervisor.create(lambda: _store(ref, catalog, files, links, if_exists, needed), report)
    return ref


def _log_failure(context: contextvars.Context, id: str, error: Exception) -> None:
    """A notebook shows what is logged in the cell that the context belongs to."""
    trace = None if isinstance(error, SlurmfunError) else error
    context.run(logger.error, "run %s was not started: %s", id, error, exc_info=trace)


def _unfinished_here(catalog: Catalog, name: str) -> Supervisor | None:
    """A run of that name which this process follows. It takes no I/O, so a cell that is run again is told at once."""
    workdir = catalog.site.known_path(catalog.workdir)
    for other in list(busy):
        is_cancelled = any(isinstance(request, Cancel) for request in list(other.requests))
        is_here = other.site is catalog.site and other.storage.directory.root.startswith(
            f"{workdir}/{prefix_for(name)}"
        )
        is_going = other.following and not is_cancelled and not other.snapshot.done
        if is_here and is_going and other.snapshot.manifest["name"] == name:
            return other
    return None


def _name_is_taken(other: Supervisor) -> RunExistsError:
    return RunExistsError(
        f"the run {other.snapshot.id}, also named {other.snapshot.manifest['name']!r}, has not finished. Get it with "
        f'{attach_hint(other)}, or give if_exists="attach" to do so here. To start another, give if_exists="new".'
    )


async def _store(
    ref: RunRef, catalog: Catalog, files: Files, links: Links, if_exists: str, needed: Prerequisites
) -> bool:
    """The run is built under a hidden name and then renamed, so that it exists whole or not at all."""
    supervisor, link = ref.supervisor, catalog.site.link
    id, name, workdir = ref.snapshot.id, ref.snapshot.manifest["name"], await catalog.site.full_path(catalog.workdir)
    supervisor.storage.directory.move_to(root := f"{workdir}/{id}")
    register(supervisor)
    draft, prefix = RunDirectory(link, f"{workdir}/.draft-{id}"), None if if_exists == "new" else prefix_for(name)

    async def publish() -> bool:
        while True:
            ids = await catalog.ids_like(name) if prefix else []
            if id not in ids and await _gives_way(ref, catalog, ids, attach=if_exists == "attach"):
                return False
            if files and (needed.packages or needed.files):
                await _prepare(supervisor, draft, needed)
            if links and supervisor.replica.entries == 1:
                files.update(supervisor.replica.start_new_run([await links.link_to(root)]))
            if files:
                await upload.add_files(catalog.site, draft, supervisor.snapshot.settings[0], files)
                files.clear()
            if key := ref.snapshot.manifest["cache"]:
                await _offer_results(supervisor, key, draft)
            # This fails if a run of the name has appeared meanwhile, as when a service's processes all start at once.
            if await link.call(file_operations.publish, draft.root, root, prefix, len(ids)):
                return True
            await asyncio.sleep(0.05)

    published = False
    try:
        await link.connect()
        return (published := await despite_outages(publish))
    except OSError as error:
        raise SubmitError(f"cannot store the run in {workdir}: {error}") from None
    finally:
        files.clear()
        if not published and link.connected:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(link.call(file_operations.remove, draft.root), 5)


async def _prepare(supervisor: Supervisor, draft: RunDirectory, needed: Prerequisites) -> None:
    """This may take an hour, so cancelling the run stops it."""
    await draft.link.call(file_operations.make_draft, draft.root)
    work = asyncio.ensure_future(
        supervisor.preparer.prepare(draft, [supervisor.snapshot.settings[0].environment], needed)
    )
    try:
        while not (await asyncio.wait([work], timeout=_CHECK_CANCELLED_EVERY))[0]:
            if supervisor.is_being_cancelled:
                raise JobCancelledError("the run was cancelled while its environment or its files were being prepared")
        work.result()
    finally:
        work.cancel()


async def _offer_results(supervisor: Supervisor, key: CacheKey, draft: RunDirectory) -> None:
    """From the moment that the run appears, another can find it, and can see that it has a driver."""
    id = supervisor.snapshot.id
    await draft.link.call(file_operations.hold_lease, draft.root, draft.layout.lease, supervisor.replica.name)
    try:
        await draft.link.call(cache.add_to_index, draft.layout.cache_index(key["family"]), key["key"], id)
    except OSError as error:
        logger.warning("later runs will not find the results of run %s, as the cache's index is damaged: %s", id, error)


async def _gives_way(ref: RunRef, catalog: Catalog, ids: list[str], *, attach: bool) -> bool:
    """Whether the handles now point to an earlier run of the same name. Raises if one is in the way."""
    others = []
    async for other in catalog.named(ref.snapshot.manifest["name"], ids):
        others.append(other)
        if attach or len(others) == _SAME_NAME_CHECKED:
            break
    if others and attach:
        if difference := same_map.difference(others[0].snapshot.manifest, ref.snapshot.manifest):
            raise RunExistsError(
                f'if_exists="attach" has found the run {others[0].snapshot.id}, which has {difference}. To get it all '
                f"the same, call {attach_hint(others[0])}. To run what is new and reuse the rest, give "
                'cache=True and if_exists="new".'
            )
        await catalog.attach(others[0])
        ref.point_to(others[0])
        return True
    for other in await inspection.inspect(others):
        await RunRef(other).settle()  # It may have been cancelled a moment ago.
        if not other.snapshot.done:
            raise _name_is_taken(other)
    return False
