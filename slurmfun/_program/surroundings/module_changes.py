"""Which of the script's changes to the user's modules travel, and the steps by which a job makes them."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator
from types import FunctionType, GeneratorType, ModuleType
from typing import TYPE_CHECKING, Any

from slurmfun._errors import SerializationError
from slurmfun._modules import history, places
from slurmfun._modules.bytecode import words_in
from slurmfun._modules.ownership import script
from slurmfun._modules.places import ABSENT, ALL_ITEMS, Place
from slurmfun._modules.reach import Reach
from slurmfun._program.missing import Missing
from slurmfun._program.pickling import reductions, unpicklable
from slurmfun._program.pickling.definitions import LOADER, Step, is_definition
from slurmfun._program.pickling.function_packing import FunctionPacker
from slurmfun._program.pickling.packing import Pass, can_pickle
from slurmfun._program.script_loader import ScriptLoader

if TYPE_CHECKING:
    from slurmfun._modules.history import Changes
    from slurmfun._modules.places import Key

_BEAR_ON_NO_VALUE = {"concurrent", "multiprocessing", "threading", "queue", "logging", "tqdm"}
_SHARED_BY_CHANCE = (str, bytes, tuple, Step)  # It means nothing if two pickles have the same one of these.


def travelling(changes: Changes) -> Changes:
    """The values to send. One that cannot be pickled is left to the job, made an error to use, or refused."""
    found = {}
    for (place, key), value in changes.items():
        if type(value) in places.ATOMS or value is ABSENT or can_pickle(value):
            found[place, key] = value
            continue
        unpicklable.renew_locks(value)
        if can_pickle(value) or (unpicklable.find_substitutes([value]) and can_pickle(value)):
            found[place, key] = value
            continue
        words = (
            f"{places.label_of((*place.path, key))} has been given another value, of the type {type(value).__name__}, "
            "which cannot be pickled. Set it in an initializer instead."
        )
        if not _is_for_a_resource(place.original(key), key, value):
            raise SerializationError(words)
        if not _is_jobs_own(place, key, value):
            found[place, key] = _missing(words)
    return found


def _is_empty(original: object) -> bool:
    """Whether the import has left nothing in an entry, as far as that is known."""
    return original is None or original is ABSENT or original is places.UNKNOWN


def _is_for_a_resource(original: object, key: Key, value: object) -> bool:
    """Whether the module has left the entry empty, or has put a resource, such as a connection, there itself."""
    if _is_empty(original) or original is value:
        return True
    if key == ALL_ITEMS or type(original) in (dict, list):
        return not original or places.checksum_of(original) is None
    return not places.is_open(original) and places.checksum_of(original) is None


def _is_jobs_own(place: Place, key: Key, value: Any) -> bool:
    """Whether a job may do without this resource, or with the one that its own import of the module gives.

    It may not if the script has exchanged one database for another, or if the resource is only a part of the value.
    """
    original = place.original(key)
    was_empty = _is_empty(original)
    if not isinstance(place.obj, ModuleType) or original is value or _sets_itself(place, key[1], was_empty=was_empty):
        return True
    if type(value) is GeneratorType or places.is_open(value):
        return False
    is_output = isinstance(value, io.IOBase) and (value.closed or not value.readable())
    return was_empty or is_output or type(value).__module__.partition(".")[0] in _BEAR_ON_NO_VALUE


def _sets_itself(place: Place, name: str, *, was_empty: bool) -> bool:
    """Whether a function of the module sets this name without being given anything, or fills it when it is needed."""
    record = history.records[place.path[0]]
    for code in (each.obj.__code__ for each in record.open if type(each.obj) is FunctionType):
        if f"{name}=" in words_in(code, is_certain=False):
            parameters = code.co_argcount + code.co_kwonlyargcount
            certain = words_in(code, is_certain=True)
            looks_first = f"{name}=" not in certain or not certain.isdisjoint((name, f".{name}"))
            if not parameters or (was_empty and looks_first):
                return True
    return False


@functools.cache  # An executor tells by identity that a change is still the same.
def _missing(words: str) -> object:
    return Step(Missing, words)


def steps(changes: list[tuple[Any, ...]], reach: Reach, pickled: Pass) -> Iterator[Step]:
    """The steps that make these changes, which go with the function that has been `pickled`.

    A module that may or may not be imported is changed only once it is, as the job may lack its libraries.
    """
    by_module: dict[str, list[tuple[Any, ...]]] = {}
    for change in changes:
        by_module.setdefault(change[0][0], []).append(change)
    for module, its_changes in by_module.items():
        if module not in reach.named and (data := _pack_apart(its_changes, reach, pickled)):
            yield Step(ScriptLoader.change_when_imported, LOADER, module, data)
        else:
            yield from (Step(ScriptLoader.change, LOADER, *each) for each in its_changes)


def _pack_apart(changes: list[tuple[Any, ...]], reach: Reach, pickled: Pass) -> bytes | None:
    """A pickle of their own, unless they share an object or a definition with the script."""
    packer = FunctionPacker()
    held = packer.pickle(changes).memo_copy().keys() & history.by_id.keys()
    packer.paths = {key: history.by_id[key].path for key in held if goes_by_path(history.by_id[key], reach)}
    own = packer.pickle(changes)
    data = {id(each) for each in own.objects() if type(each) not in _SHARED_BY_CHANCE and not callable(each)}
    has_scripts = any(isinstance(each, type) or each.__globals__ is script() for each in own.definitions.values())
    return None if has_scripts or data & pickled.memo_copy().keys() else b"".join(packer.finish(own))


def goes_by_path(place: Place, reach: Reach) -> bool:
    """Whether the job is to use the module's own object. Classes and functions that have a name go by that."""
    obj = place.obj
    if not reach.has(place) or id(obj) in reach.replaced or reductions.is_member(obj):
        return False
    return is_definition(obj) if isinstance(obj, type | FunctionType) else not isinstance(obj, tuple | ModuleType)
