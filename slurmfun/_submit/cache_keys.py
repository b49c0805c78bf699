"""What a run stores so that later runs can find its results, and when a resubmission stops offering them."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from slurmfun._errors import SerializationError
from slurmfun._fingerprints import Fingerprinter
from slurmfun._format import fingerprints
from slurmfun._format.layout import RELATIVE, CacheFile, CacheKey, Files, Manifest
from slurmfun._format.settings import Settings
from slurmfun._options import Layer, Resources
from slurmfun._program.sending import Sender

DECIDE_RANKS = {"nodes", "ntasks", *(f"ntasks_per_{each}" for each in ("node", "core", "socket", "gpu", "tres"))}

Row = tuple[Any, ...]


def add_each(fingerprinter: Fingerprinter, rows: Iterable[Row], with_handles: Callable[[Row], Row]) -> Iterator[Row]:
    """A call is fingerprinted after it has been pickled, since pickling has more to say about a bad value."""
    for row in rows:
        yield row
        fingerprinter.add_call(with_handles(row))


def store(
    fingerprinter: Fingerprinter, sender: Sender, settings: Settings, resources: list[Resources], files: Files
) -> CacheKey:
    """Add the cache's files to those of a new run, and give what goes in its manifest."""
    identity = fingerprinter.identify(
        sender.function, sender.initializer, settings.environment, settings.policy, _ranks(settings, resources)
    )
    folder = f"{RELATIVE.code(0)}/"
    if fingerprinter.has_seen_other_code((path.removeprefix(folder), data) for path, data in files.items()):
        raise SerializationError("a module was edited while the calls were being pickled. Start the map again.")
    classes = {key: [str(each.__module__), each.__qualname__] for key, each in sender.table.items()}
    sources = settings.program.modules.sources
    modules = {
        path: fingerprinter.digest_of_module(path) or sources[path][1] for path in sources if path.endswith(".py")
    }
    stored = CacheFile(facts=identity.facts, classes=classes, modules=modules, files=fingerprinter.files)
    files[RELATIVE.cache] = json.dumps(stored).encode()
    files[RELATIVE.fingerprints] = fingerprints.encode(fingerprinter.calls)
    return CacheKey(family=identity.family, key=identity.key)


def _ranks(settings: Settings, resources: list[Resources]) -> object:
    """Resources do not count, apart from those that decide how many ranks run a call, and so how many values it has."""
    if settings.policy.launch != "srun":
        return None
    return [sorted((name, each[name]) for name in each.keys() & DECIDE_RANKS) for each in resources]


def has_same_key(manifest: Manifest, sender: Sender, settings: Settings) -> bool:
    """Whether the function of a resubmission is, under the run's label, the same as the first."""
    with contextlib.suppress(SerializationError):
        # Classes in the arguments are replaced by today's too, and those are not part of the key.
        has_classes = manifest["calls_per_pickle"] == 1 and any(
            isinstance(each, type) for each in sender.table.values()
        )
        if isinstance(settings.policy.cache, str) and manifest["cache"] and not has_classes:
            arguments = sender.function, sender.initializer, settings.environment, settings.policy
            return Fingerprinter(counts_code=False).identify(*arguments).key == manifest["cache"]["key"]
    return False


def after_change(old: Settings, new: Settings, resources: Layer, *, has_same_key: bool) -> Settings:
    """The settings of a resubmission. If it computes something else, its results are not offered to later runs."""
    is_same = new.program.function == old.program.function or has_same_key
    if "srun" in (old.policy.launch, new.policy.launch):
        is_same &= new.policy.launch == old.policy.launch and resources.keys().isdisjoint(DECIDE_RANKS)
    if old.policy.cache is True:
        is_same &= (new.program.modules.sources, new.environment) == (old.program.modules.sources, old.environment)
    return new if is_same else new._replace(policy=dataclasses.replace(new.policy, cache=False))
