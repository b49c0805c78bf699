"""What the jobs of a run's held calls would have, for the helper to compare with what earlier calls had."""

import os

from slurmfun._core.run.view import variables_for
from slurmfun._run import job_conditions
from slurmfun._run.open_run import OpenRun
from slurmfun._site import files
from slurmfun._site.cache.checking import Present
from slurmfun._workspace.cache.earlier_run import read_cache_file


class Presents:
    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self._known: dict[tuple[object, ...], Present] = {}

    async def of_batch(self, batch: int) -> Present:
        """Batches that differ only in their resources, as with `per_call`, cost no more round trips."""
        request = self._run.snapshot.batches[batch]
        key = request.settings, *(str(request.resources.get(name)) for name in ("chdir", "export", "dependency"))
        if key not in self._known:
            self._known[key] = await self._find(batch)
        return self._known[key]

    def forget(self) -> None:
        self._known.clear()

    async def _find(self, batch: int) -> Present:
        view, directory = self._run.view, self._run.storage.directory
        request = view.snapshot.batches[batch]
        settings, inherited = view.snapshot.settings[request.settings], variables_for(request.settings, view.variables)
        conditions = await job_conditions.of(self._run.site, settings, request.resources, inherited)
        function, modules = settings.program
        stored = await read_cache_file(directory)
        packages = []
        if settings.environment.packages:
            built = await directory.link.call(files.read, directory.layout.uses(settings.environment.name()))
            packages = [f"{os.fsdecode(built or b'').strip()}/lib/python{function.python_version}/site-packages"]
        return Present(
            directory=conditions.directory,
            variables=conditions.values,
            modules=stored["modules"] or {} if modules.sources else {},
            origins={path: origin for path, (origin, _) in modules.sources.items()},
            code=directory.layout.code(modules.folder or 0),
            path=modules.path,
            packages=packages,
            files=stored["files"],
            awaits_jobs="dependency" in request.resources,
        )
