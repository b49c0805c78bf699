"""Telling cheaply that the user's modules are as they were when they were last collected.

An executor asks that for each group of calls, and collecting the modules takes longer than a call to a warm worker.
"""

import os
import sys
from collections.abc import Collection, Iterable
from types import CodeType

from slurmfun._modules import modules

_CLOCK_TICK_SECONDS = 2  # A file that is changed twice within this time may keep its time of change.


class ModuleWatch:
    def __init__(self, sources: modules.Sources, code: Collection[CodeType], began: float) -> None:
        """`began` is when the collecting began."""
        self._code = frozenset(code)
        self._imports = _imports()
        self._files = [origin for origin, _ in sources.values()]
        roots = modules.import_path(same_interpreter=False)
        self._folders = [*{*roots, *map(os.path.dirname, self._files)}]
        self._stamps = _stamps(self._files), _stamps(self._folders)
        recent = (began - _CLOCK_TICK_SECONDS) * 1e9
        # The content of these must be compared.
        self._recent = {
            path: sources[path] for path, stamp in zip(sources, self._stamps[0], strict=True) if stamp[0] > recent
        }
        entries = (entry for root in roots if os.access(root, os.R_OK) for entry in os.listdir(root))
        self._others = {entry.removesuffix(".py") for entry in entries} - modules.roots(sources).keys()

    def is_current(self, code: Collection[CodeType], pickles: bytes) -> bool:
        """Whether collecting for this code, and these new pickles, would give the same modules."""
        return (
            self._code.issuperset(code)
            and self._imports == _imports()
            and self._stamps == (_stamps(self._files), _stamps(self._folders))
            and not modules.has_other_content(self._recent)
            and not modules.names_any(pickles, self._others)
        )


def _imports() -> tuple[object, ...]:
    return len(sys.modules), sys.path.copy(), os.getcwd()


def _stamps(paths: Iterable[str]) -> list[tuple[int, ...]]:
    stamps: list[tuple[int, ...]] = []
    for path in paths:
        try:
            status = os.stat(path)
            stamps.append((status.st_ctime_ns, status.st_size, status.st_ino))
        except OSError:
            stamps.append((0,))
    return stamps
