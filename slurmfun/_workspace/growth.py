"""An executor's run, which starts empty and grows by groups of calls."""

import dataclasses
import time
import weakref
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

from slurmfun._core.run.requests import AddCalls, Close
from slurmfun._format.layout import Files
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Environment, Modules, Program, Settings
from slurmfun._jobs.external import JobSource
from slurmfun._modules.module_watch import ModuleWatch
from slurmfun._options import Layer, resources_of
from slurmfun._program.inputs import Handle
from slurmfun._provision.prerequisites import Prerequisites
from slurmfun._submit import capture, settings
from slurmfun._submit.executor_payloads import Payload, PayloadWriter
from slurmfun._workspace import creation
from slurmfun._workspace.catalog import Catalog
from slurmfun._workspace.reference import RunRef
from slurmfun._workspace.stages.links import Links

if TYPE_CHECKING:
    from slurmfun._provision.requirements import Requirements


class GrowingRun:
    ref: RunRef

    def __init__(self, name: str, options: Layer, earlier: Modules | None, *, awaits_workers: bool) -> None:
        """`earlier` are the modules of the executor's run before this one, which its workers have."""
        self.size = 0
        self.modules = earlier
        self._name = name
        self._options = options
        self._awaits_workers = awaits_workers
        self._writer = PayloadWriter()
        self.definitions = self._writer.table
        self._program: Program | None = None
        self._watch: ModuleWatch | None = None
        self._imported: set[str] = set()
        self._requirements: Requirements | None = None
        self._with_packages: dict[str, Any] = {}
        self._variables: Mapping[str, str] | None = None

    @property
    def stored_bytes(self) -> int:
        return self._writer.growth

    def add(
        self, catalog: Catalog, payloads: list[Payload], cancelled: list[int], after: Sequence[Handle | JobSource]
    ) -> AddCalls:
        """The calls get the modules, the directory and the variables that the process has now, as a map would."""
        site, options, resources = catalog.site, self._options, resources_of(self._options)
        environment, policy = settings.for_new_run(options, remote=bool(site.host))
        settings.check(policy, resources, len(payloads), local=site.is_local)
        links, calls = Links(site), range(self.size, self.size + len(payloads))
        links.add_after(after, calls)
        for index, payload in zip(calls, payloads, strict=True):
            if payload.inputs:
                links.add_call(index, payload.inputs)
        folder, earlier = capture.new_folder() if self._program else 0, self._program
        files, offsets, code = self._writer.add(payloads)
        function = capture.store_definitions(self._writer.new_definitions(), files, folder, named_by_calls=True)
        imported = payloads[0].start.imported.union(*(each.imported for each in payloads))
        self.modules, environment = self._store_code(
            code, imported, environment, files, folder, shared_disk=not site.host
        )
        needed = Prerequisites(self._requirements, {key: file for each in payloads for key, file in each.files.items()})
        self._program = Program(earlier.function if earlier and not function.classes else function, self.modules)
        latest = Settings(self._program, environment, policy)
        if not earlier:
            self._start(
                catalog,
                latest,
                payloads[0].start.digest(),
                {path: files.pop(path) for path in files.keys() - offsets.keys()},
            )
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

    def _store_code(
        self,
        code: set[CodeType],
        imported: set[str],
        environment: Environment,
        files: Files,
        folder: int,
        *,
        shared_disk: bool,
    ) -> tuple[Modules, Environment]:
        """Other modules or packages mean new workers, so the earlier ones are kept for as long as they will do."""
        stored = self._program.modules if self._program else None
        has_imports = "packages" not in self._options or imported <= self._imported
        self._imported |= imported
        if stored and has_imports and self._watch and self._watch.is_current(code, capture.searched_pickles(files)):
            return stored, dataclasses.replace(environment, **self._with_packages)
        began, with_modules, same_python = time.time(), files.copy(), "python" not in self._options
        modules, environment, self._requirements = capture.store_code(
            self._writer.code,
            self._imported,
            self._options,
            environment,
            with_modules,
            folder,
            self.modules,
            shared_disk=shared_disk,
            same_python=same_python,
        )
        self._with_packages = {"packages": environment.packages, "ship": environment.ship}
        self._watch = ModuleWatch(modules.sources, self._writer.code, began)
        if stored and modules._replace(folder=None) == stored._replace(folder=None):
            return stored, environment
        files |= with_modules
        return modules, environment

    def _start(self, catalog: Catalog, first: Settings, initializer: str, files: Files) -> None:
        about = creation.AboutCalls(inputs=[initializer])
        self.ref = creation.start_run(
            catalog, creation.NewRun(self._name, first, [], files, Links(catalog.site), about)
        )
        if self._awaits_workers:
            catalog.workspace.coordinator(catalog.site).awaiting_workers.add(self.ref.run)
        # An executor that is dropped without a shutdown must not keep its run open.
        self._closer = weakref.finalize(self, catalog.site.loop.call_soon_threadsafe, self.ref.ask, Close())
        self._closer.atexit = False

    def close(self) -> None:
        self._closer.detach()
        self.ref.ask(Close())
