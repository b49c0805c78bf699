"""The code of an executor's run, which is captured again only if it may have changed.

Capturing takes longer than a call to a warm worker, and other modules or packages mean new workers.
"""

import dataclasses
import os
import sys
import time
from types import CodeType

from slurmfun._format.settings import Environment, Modules
from slurmfun._modules import modules
from slurmfun._modules.modules import PickledCode
from slurmfun._options import Layer
from slurmfun._submit.code import Code, capture_code

_CLOCK_TICK_SECONDS = 2  # A file that is changed twice within this time may keep its time of change.


class ExecutorCode:
    def __init__(self, options: Layer, earlier: Modules | None) -> None:
        self.modules, self._options = earlier, options
        self._code: set[CodeType] = set()
        self._imported: set[str] = set()
        self._named: set[str] = set()  # The libraries that the calls' data has named, for `packages="auto"`.
        self._latest: Code | None = None
        self._watch: _Watch | None = None

    def capture(self, new: PickledCode, environment: Environment, folder: int, *, remote: bool) -> Code:
        """The code for all the calls so far, given what the new ones mention. It has files only if it has changed."""
        named: set[str] = set()
        if "packages" in self._options and (
            not self._latest or "auto" in map(str.lower, self._latest.environment.asked)
        ):
            from slurmfun._provision.packages import distributions

            named = distributions.named_in(new.pickles)
        has_packages = "packages" not in self._options or (self._imported >= set(new.modules) and self._named >= named)
        is_known = has_packages and self._code.issuperset(new.code)
        self._code.update(new.code)
        self._imported.update(new.modules)
        self._named |= named
        if (latest := self._latest) and is_known and self._watch and self._watch.is_current(new.pickles):
            kept = latest.environment
            environment = dataclasses.replace(environment, packages=kept.packages, asked=kept.asked, ship=kept.ship)
            return latest._replace(environment=environment, files={})
        began, self._watch = time.time(), None
        pickled = PickledCode(self._code, self._imported, b"\n".join([new.pickles, *map(str.encode, self._named)]))
        code = capture_code(pickled, self._options, environment, folder, self.modules, remote=remote)
        if latest and code.modules._replace(folder=None) == latest.modules._replace(folder=None):
            code = code._replace(modules=latest.modules, files={})
        self._latest, self.modules, self._watch = code, code.modules, _Watch(code.modules.sources, began)
        return code


class _Watch:
    """Tells cheaply that the user's modules are as they were when collecting them `began`."""

    def __init__(self, sources: modules.Sources, began: float) -> None:
        files = [origin for origin, _ in sources.values()]
        self._paths = {*files, *map(os.path.dirname, files), *modules.import_path(same_interpreter=False)}
        self._imports, self._stamps = _imports(), self._read_stamps()
        recent = (began - _CLOCK_TICK_SECONDS) * 1e9  # The content of a newer file must be compared.
        self._recent = [entry for entry in sources.values() if self._stamps[entry[0]][0] > recent]
        self._others = {name for name, _ in modules.beside_script()} - modules.roots(sources).keys()

    def is_current(self, pickles: bytes) -> bool:
        """Whether collecting for the same code, and these new pickles, would give the same modules."""
        return (
            self._imports == _imports()
            and self._stamps == self._read_stamps()
            and not any(modules.has_other_content(*entry) for entry in self._recent)
            and not any(modules.is_named(name, pickles) for name in self._others)
        )

    def _read_stamps(self) -> dict[str, tuple[int, ...]]:
        stamps: dict[str, tuple[int, ...]] = {}
        for path in self._paths:
            try:
                status = os.stat(path)
                stamps[path] = status.st_ctime_ns, status.st_size, status.st_ino
            except OSError:
                stamps[path] = (0,)
        return stamps


def _imports() -> tuple[object, ...]:
    return len(sys.modules), sys.path.copy(), os.getcwd()
