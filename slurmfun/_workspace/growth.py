"""An executor's run, which starts empty and grows by groups of calls."""

import weakref
from collections.abc import Mapping, Sequence

from slurmfun._core.run.requests import AddCalls, Close
from slurmfun._format.layout import Files
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Modules, Program, Settings
from slurmfun._jobs.external import JobSource
from slurmfun._options import Layer, resources_of
from slurmfun._program.inputs import Handle
from slurmfun._submit import capture, settings
from slurmfun._submit.executor_code import ExecutorCode
from slurmfun._submit.executor_payloads import Payload, PayloadWriter
from slurmfun._workspace import creation
from slurmfun._workspace.catalog import Catalog
from slurmfun._workspace.reference import RunRef
from slurmfun._workspace.stages.links import Links


class GrowingRun:
    ref: RunRef

    def __init__(self, name: str, options: Layer, earlier: Modules | None, *, awaits_workers: bool) -> None:
        """`earlier` are the modules of the executor's run before this one, which its workers have."""
        self.size = 0
        self._code = ExecutorCode(options, earlier)
        self._name = name
        self._options = options
        self._awaits_workers = awaits_workers
        self._writer = PayloadWriter()
        self.definitions = self._writer.table
        self._program: Program | None = None
        self._variables: Mapping[str, str] | None = None

    @property
    def modules(self) -> Modules | None:
        return self._code.modules

    @property
    def stored_bytes(self) -> int:
        return self._writer.growth

    def add(
        self, catalog: Catalog, payloads: list[Payload], cancelled: list[int], after: Sequence[Handle | JobSource]
    ) -> AddCalls:
        """The calls get the modules, the directory and the variables that the process has now, as a map would."""
        site, options, resources = catalog.site, self._options, resources_of(self._options)
        environment, policy = settings.for_new_run(options, catalog.variables, remote=bool(site.host))
        settings.check(policy, resources, len(payloads), local=site.is_local)
        links, calls = Links(site), range(self.size, self.size + len(payloads))
        links.add_after(after, calls)
        for index, payload in zip(calls, payloads, strict=True):
            if payload.inputs:
                links.add_call(index, payload.inputs)
        folder, earlier = capture.new_folder() if self._program else 0, self._program
        files, offsets, new_code, searched = self._writer.add(payloads)
        function, classes = capture.pack_definitions(self._writer.new_definitions(), folder, named_by_calls=True)
        imported = payloads[0].start.imported.union(*(each.imported for each in payloads))
        pickled = capture.pickled_code(files, new_code, imported, searched)
        code = self._code.capture(pickled, environment, folder, remote=bool(site.host))
        needed = code.needed._replace(files={key: file for each in payloads for key, file in each.files.items()})
        self._program = Program(earlier.function if earlier and not function.classes else function, code.modules)
        latest = Settings(self._program, code.environment, policy)
        if earlier:
            files |= classes | code.files
        else:
            self._start(catalog, latest, payloads[0].start.digest(), classes | code.files)
        request = AddCalls(
            calls,
            resources,
            Ranges.of(cancelled),
            has_new_variables=bool(earlier) and catalog.variables != self._variables,
            have_needs=bool(links),
            link=links.events_for if links else None,
            change=lambda _: latest,
            files=files,
            offsets=offsets,
            prerequisites=needed,
            variables=catalog.variables,
        )
        links.protect_for(self.ref.run)
        self.ref.run.ask(request)
        self.size += len(payloads)
        self._variables = catalog.variables
        return request

    def _start(self, catalog: Catalog, first: Settings, initializer: str, files: Files) -> None:
        manifest = creation.new_manifest(catalog, self._name)
        manifest.update({"executor": True, "inputs": [initializer]})
        self.ref = creation.start_run(catalog, creation.NewRun(manifest, first, [], files, Links(catalog.site)))
        if self._awaits_workers:
            catalog.workspace.coordinator(catalog.site).awaiting_workers.add(self.ref.run)
        # An executor that is dropped without a shutdown must not keep its run open.
        self._closer = weakref.finalize(self, catalog.site.loop.call_soon_threadsafe, self.ref.ask, Close())
        self._closer.atexit = False

    def close(self) -> None:
        self._closer.detach()
        self.ref.ask(Close())
