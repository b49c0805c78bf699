"""Objects that cannot be pickled: getting one in another way in the job, or else saying which it is."""

import _thread
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from slurmfun._errors import SerializationError
from slurmfun._modules import history, ownership, places
from slurmfun._modules.ownership import script
from slurmfun._program import rebuilding
from slurmfun._program.pickling import definitions, reductions
from slurmfun._program.pickling.packing import can_pickle

_LOCKS = {_thread.LockType: threading.Lock, type(threading.RLock()): threading.RLock}
_CONTAINERS = (dict, list, tuple, set, frozenset)
_MOVE_TO_A_MODULE = (
    ". A class or function that a library has decorated or registered may not travel from a script. Define it in a "
    "module of its own, and import it from there."
)


def find_substitutes(roots: Iterable[object]) -> bool:
    """Have the job import again those that came from a module, such as a logger. This gives whether there were any."""
    count = len(reductions.substitutes)
    candidates = {id(obj): obj for obj in _reached_from(roots) if type(obj) not in (*places.ATOMS, *_CONTAINERS)}
    for key, home in _homes(candidates).items():
        if key not in reductions.substitutes and not can_pickle(candidates[key]):
            reductions.substitutes[key] = candidates[key], home
    return len(reductions.substitutes) > count


def renew_locks(value: object) -> None:
    """Have the job make locks of its own for those that this holds."""
    for obj in ownership.held_by_user([value]).values():
        if type(obj) in _LOCKS:
            reductions.substitutes.setdefault(id(obj), (obj, (_LOCKS[type(obj)], ())))


def _homes(objects: dict[int, object]) -> dict[int, tuple[Any, ...]]:
    """For those that a module has made on import, how a job gets them. A library's shortest name for one wins."""
    homes: dict[int, tuple[Any, ...]] = {}
    for key in objects.keys() & history.by_id.keys():
        homes[key] = history.find, (history.by_id[key].path,)
    for name in sorted(sys.modules, key=len, reverse=True):
        is_library = name not in ("sys", "builtins", "__mp_main__") and not ownership.is_users(name)
        if is_library and isinstance(module := sys.modules[name], ModuleType):
            for attribute, value in vars(module).copy().items():
                if id(value) in objects:
                    homes[id(value)] = rebuilding.imported, (name, attribute)
    return homes


def _reached_from(roots: Iterable[object]) -> Iterator[object]:
    seen, waiting = set(), list(roots)
    for root in waiting:
        for key, obj in ownership.held_by_user([root]).items():
            if key not in seen:
                seen.add(key)
                yield obj
                waiting += _named_parts(obj).values()


def _named_parts(obj: Any) -> dict[Any, object]:
    """What a definition or a partial holds, or what a library's object wraps."""
    if type(obj).__name__ in ("partial", "Constant"):
        return {"its function": obj.func, **dict(enumerate(obj.args)), **obj.keywords}
    if not definitions.is_definition(obj):
        wrapped = places.namespace_of(obj).get("__wrapped__") if callable(obj) else None
        return {"its function": wrapped} if wrapped else {}
    return dict(vars(obj)) if isinstance(obj, type) else definitions.variables_of(obj) | vars(obj)


def argument_in(row: tuple[Any, ...], of_call: str = "") -> str | None:
    """Words for the first of a call's arguments that cannot be pickled."""
    for name, value in {**dict(enumerate(row)), **getattr(row, "kwargs", {})}.items():
        if not can_pickle(value, takes_inputs=True):
            return f"argument {name!r}{of_call}, a {type(value).__name__},"
    return None


def refusal(function: object, error: Exception) -> SerializationError:
    """The error for a function that cannot be pickled. It names the user's last variable on the way to the cause."""
    what, culprit, seen = "the function, or something that it uses,", function, {id(function)}
    takes_inputs = not can_pickle(function, takes_inputs=True)  # A handle is to blame only if nothing else is.
    while _is_users_code(culprit):
        parts = _named_parts(culprit).items()
        inner = [
            (name, each)
            for name, each in parts
            if id(each) not in seen and not can_pickle(each, takes_inputs=takes_inputs)
        ]
        if not inner:
            break
        name, culprit = min(inner, key=lambda each: _is_users_code(each[1]))
        seen.add(id(culprit))
        if name != "its function":
            what = f"the function uses {name!r}, a {type(culprit).__name__}, which"
    advice = _MOVE_TO_A_MODULE if callable(culprit) and not _is_users_code(culprit) else ""
    return SerializationError(f"{what} cannot be pickled: {error}{advice}")


def _is_users_code(obj: Any) -> bool:
    if type(obj) is FunctionType:
        return obj.__globals__ is script() or ownership.is_users(obj.__globals__.get("__name__"))
    return type(obj).__name__ in ("partial", "Constant")
