"""Importing the user's modules as they were at submission."""

from __future__ import annotations

import json
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any

from slurmfun._format.layout import Assignment, Layout


def set_up_imports(layout: Layout, assignment: Assignment) -> None:
    package, folder = sys.path[0], assignment["code"]
    frozen = [] if folder is None else [layout.code(folder)]
    spares = f"{package}/spares"  # What a nested map needs, unless the environment has its own.
    sys.path[:] = dict.fromkeys([package, *frozen, *assignment["path"], *filter(None, sys.path), spares])
    if folder is not None and assignment["shared_disk"]:
        with open(layout.origins(folder), "rb") as file:
            origins: dict[str, str] = json.load(file)
        sys.meta_path.insert(0, _FinderInPlace(layout.code(folder), origins))
        data = {relative: origin for relative, origin in origins.items() if not relative.endswith(".py")}
        if data and not assignment["has_dependency"]:  # The jobs that it has waited for may have written its input.
            from slurmfun._worker.frozen_data import FrozenData

            FrozenData(layout.code(folder), data, layout.written(folder)).install()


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

    def get_data(self, path: str) -> bytes:
        with open(path, "rb") as file:  # So `pkgutil.get_data` too reads a data file as it was.
            return file.read()

    def get_resource_reader(self, name: str | None = None) -> Any:
        return SourceFileLoader(self.name, self._origin).get_resource_reader(name)
