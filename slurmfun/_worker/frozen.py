"""Importing the user's modules as they were at submission."""

from __future__ import annotations

import json
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any

from slurmfun._format.layout import Assignment, Layout
from slurmfun._modules import import_hook
from slurmfun._worker import data_files


def set_up_imports(layout: Layout, assignment: Assignment) -> None:
    package, folder = sys.path[0], assignment["code"]
    frozen = [] if folder is None else [layout.code(folder)]
    spares = f"{package}/spares"  # What a nested map needs, unless the environment has its own.
    sys.path[:] = dict.fromkeys([package, *frozen, *assignment["path"], *filter(None, sys.path), spares])
    if folder is not None and assignment["shared_disk"]:
        with open(layout.origins(folder), "rb") as file:
            origins: dict[str, str] = json.load(file)
        import_hook.add_finder(_FinderInPlace(layout.code(folder), origins))
        data = {relative: origin for relative, origin in origins.items() if not relative.endswith(".py")}
        if data and not assignment["has_dependency"]:  # The jobs that it has waited for may have written its input.
            data_files.refuse_changed(layout.code(folder), data, layout.written(folder))
    elif folder is not None and os.path.exists(layout.skipped(folder)):
        with open(layout.skipped(folder), "rb") as file:
            data_files.refuse_listing(layout.code(folder), json.load(file))


class _FinderInPlace:
    """Runs the frozen source under the original's name, so a module finds what lies beside it."""

    def __init__(self, directory: str, origins: dict[str, str]) -> None:
        self._directory, self._origins = directory, origins

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        for relative in (f"{stem}/__init__.py", f"{stem}.py"):
            origin = self._origins.get(relative)
            # A directory that only the login node has is of no use: the copy on sys.path serves.
            if origin and os.path.isdir(os.path.dirname(origin)):
                frozen = f"{self._directory}/{relative}"
                spec = ModuleSpec(name, _LoaderInPlace(name, frozen, origin), origin=origin)
                spec.has_location = True
                if relative.endswith("/__init__.py"):
                    spec.submodule_search_locations = [os.path.dirname(origin), os.path.dirname(frozen)]
                return spec
        return None


class _LoaderInPlace(SourceFileLoader):
    def __init__(self, name: str, frozen: str, origin: str) -> None:
        super().__init__(name, frozen)
        self._origin = origin

    def get_resource_reader(self, name: str | None = None) -> Any:
        return SourceFileLoader(self.name, self._origin).get_resource_reader(name)
