"""An executor's run, which is started by its first calls and grows by those that follow."""

import weakref
from collections.abc import Mapping, Sequence

from slurmfun._core.requests import AddCalls, Close
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Program, Settings
from slurmfun._jobs.external import JobSource
from slurmfun._options import Layer, resources_of
from slurmfun._program import capture
from slurmfun._program.executor_payloads import Payload, PayloadWriter
from slurmfun._program.inputs import Handle
from slurmfun._runs import creation, settings
from slurmfun._runs.catalog import Catalog
from slurmfun._runs.links import Links
from slurmfun._runs.reference import RunRef


class GrowingRun:
    ref: RunRef

    def __init__(self, name: str, options: Layer) -> None:
        self.size = 0
        self._name = name
        self._options = options
        self._writer = PayloadWriter()
        self.definitions = self._writer.table
        self._program: Program | None = None
        self._variables: Mapping[str, str] | None = None

    def add(self, catalog: Catalog, payloads: list[Payload], after: Sequence[Handle | JobSource]) -> None:
        """The calls get the modules, the directory and the variables that the process has now, as a map would."""
        site, options, resources = catalog.site, self._options, resources_of(self._options)
        environment, policy = settings.for_new_run(options, remote=bool(site.host))
        settings.check(policy, resources, len(payloads), local=site.is_local)
        links, calls = Links(site), range(self.size, self.size + len(payloads))
        links.add_after(after, calls)
        for index, payload in zip(calls, payloads, strict=True):
            links.add_call(index, payload.inputs)
        folder, earlier = capture.new_folder() if self._program else 0, self._program
        files, offsets = self._writer.add(payloads)
        function = capture.store_definitions(self._writer.new_definitions(), files, folder, named_by_calls=True)
        with_modules = files.copy()
        modules = capture.store_modules(
            self._writer.code,
            environment,
            with_modules,
            folder,
            earlier.modules if earlier else None,
            shared_disk=not site.host,
            same_python="python" not in options,
        )
        # New settings mean new workers, so the earlier ones are kept for as long as they will do.
        if earlier and modules._replace(folder=None) == earlier.modules._replace(folder=None):
            modules, with_modules = earlier.modules, files
        self._program = Program(earlier.function if earlier and not function.classes else function, modules)
        latest = Settings(self._program, environment, policy)
        if earlier:
            request = AddCalls(
                calls,
                resources,
                has_new_environment=catalog.environment != self._variables,
                have_needs=bool(links),
                link=links.events_for if links else None,
                change=lambda _: latest,
                files=with_modules,
                offsets=offsets,
                environment=catalog.environment,
            )
            links.protect_for(self.ref.supervisor)
            self.ref.ask(request)
        else:
            batches = [(resources, Ranges([0, len(payloads)]))]
            self.ref = creation.start_run(catalog, self._name, latest, batches, with_modules, links)
            # An executor that is dropped without a shutdown must not keep its run open.
            self._closer = weakref.finalize(self, site.loop.call_soon_threadsafe, self.ref.ask, Close())
            self._closer.atexit = False
        self.size += len(payloads)
        self._variables = catalog.environment

    def close(self) -> None:
        self._closer.detach()
        self.ref.ask(Close())
