"""What cloudpickle would lose or get wrong, and how it is pickled instead. `rebuilding.py` has the other half."""

import copyreg
import enum
import functools
import importlib
import marshal
import operator
import pickle
import sys
import weakref
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from slurmfun._modules import checksums, ownership, places
from slurmfun._modules.ownership import CACHED_FUNCTION
from slurmfun._program import rebuilding, values, variables
from slurmfun._program.pickling import definitions, lazy_annotations, library_objects

# A job has its own of each of these. They are found by class name. A copy of a global generator would give every job
# the same numbers, however seeded, and a copy of the environment would put the driver's secrets on the disk.
_ONE_TO_A_PROCESS = {
    "Random": [("random", "_inst")],
    "RandomState": [("numpy.random.mtrand", "_rand")],
    "_Environ": [("os", "environ"), ("os", "environb")],
    "Generator": [("torch", "default_generator")],
    "RcParams": [("matplotlib", "rcParams")],
    "DictWrapper": [("pandas", "options")],
    "Config": [("jax", "config")],
    "FlagValues": [("absl.flags", "FLAGS")],
    "_MISSING_TYPE": [("dataclasses", "MISSING")],
    "_KW_ONLY_TYPE": [("dataclasses", "KW_ONLY")],
    "_HAS_DEFAULT_FACTORY_CLASS": [("dataclasses", "_HAS_DEFAULT_FACTORY")],
}

# By id, objects that cannot be pickled and that a job can get in another way, each with its reduction.
substitutes: dict[int, tuple[object, tuple[Any, ...]]] = {}

_by_names: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
_forwarding: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def can_have_key(obj: object) -> bool:
    return type(obj) in (FunctionType, CACHED_FUNCTION) or isinstance(obj, type)


def is_member(obj: object) -> bool:
    return issubclass(type(obj), enum.Enum)


def is_cached_by_value(obj: Any) -> bool:
    return type(obj) is CACHED_FUNCTION and (obj.__module__ == "__main__" or not values.name_of(obj)[1])


def is_importable(module: ModuleType) -> bool:
    return sys.modules.get(module.__name__) is module and not definitions.is_sent_by_value(module.__name__)


def reduce(obj: Any) -> Any:
    """Gives None where cloudpickle does the right thing itself."""
    cls = type(obj)
    if id(obj) in substitutes:
        return substitutes[id(obj)][1]
    if cls is CodeType:  # cloudpickle would drop the file name, which tracebacks need.
        return marshal.loads, (marshal.dumps(obj),)
    if cls is CellType:  # Its value is a part of the functions that share it.
        return rebuilding.cell, ()
    if issubclass(cls, ModuleType) and is_importable(obj):
        return importlib.import_module, (obj.__name__,)
    if cls.__name__ in ("PosixPath", "PurePosixPath") and cls.__module__.startswith("pathlib"):
        return cls, (str(obj),)  # In one piece, a path into a call's folder can be changed when its result is reused.
    if cls is object:
        return _reduce_sentinel(obj)
    if is_cached_by_value(obj):
        return reduce_cached(obj)
    if cls is memoryview:  # cloudpickle would make bytes of it.
        return _reduce_memory(obj)
    if cls is functools.cached_property:  # In Python 3.11 it holds a lock.
        return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
    if cls is functools.partialmethod:  # From Python 3.14 on it cannot be made empty.
        return functools.partial(functools.partialmethod, **obj.keywords), (obj.func, *obj.args)
    if home := home_of(obj):
        return rebuilding.imported, home
    if special := library_objects.reduce(obj):
        return special
    if issubclass(cls, dict) and cls.__dictoffset__ and vars(obj) is obj and not pickles_itself(cls):
        return rebuilding.attribute_dict, (cls,), None, None, iter(dict.items(obj))
    if isinstance(obj, BaseException):
        return Rebuilt(obj).__reduce__() if _has_own_constructor(cls) and _rebuilds(obj) else None
    if cls.__module__ == "annotationlib" and cls.__name__ == "ForwardRef":
        return lazy_annotations.reduce_forward_reference(obj)
    if cls.__module__ == "typing":
        return _reduce_alias(obj)
    if cls is not FunctionType and _goes_by_names(cls):
        return _reduce_by_names(obj)
    if callable(obj) and "__wrapped__" in places.namespace_of(obj) and _needs_arguments(cls):
        return rebuilding.empty, (cls,), vars(obj), None, None, rebuilding.set_state
    return _reduce_wrapper(obj) if _forwards_attributes(cls) else None


def home_of(obj: object) -> tuple[str, str] | None:
    """The module and name of an object of which each process has its own."""
    homes = _ONE_TO_A_PROCESS.get(type(obj).__name__, ())
    return next((each for each in homes if getattr(sys.modules.get(each[0]), each[1], None) is obj), None)


def _reduce_memory(view: memoryview) -> Any:
    """One that shows the whole of its object stays a view of that."""
    is_whole = view.c_contiguous and memoryview(view.obj).c_contiguous and memoryview(view.obj).nbytes == view.nbytes
    memory = view.obj if is_whole and type(view.obj).__name__ != "mmap" else bytearray(view)
    return rebuilding.memory_view, (memory, view.format, view.shape, view.readonly)


def _reduce_sentinel(sentinel: object) -> Any:
    """A bare `object()` is there to be compared with `is`, so a copy of it would be of no use."""
    module, name = _sentinels(len(sys.modules)).get(id(sentinel), ("", ""))
    if getattr(sys.modules.get(module), name, None) is sentinel:
        return rebuilding.sentinel, (module, name)
    names = [name for name, value in vars(sys.modules["__main__"]).copy().items() if value is sentinel]
    return (rebuilding.sentinel, ("__main__", names[0])) if names else None


@functools.lru_cache(maxsize=1)
def _sentinels(module_count: int) -> dict[int, tuple[str, str]]:
    modules = {name: each for name, each in sys.modules.copy().items() if type(each) is ModuleType and name[:2] != "__"}
    return {
        id(value): (module, name)
        for module in modules
        for name, value in vars(modules[module]).copy().items()
        if type(value) is object
    }


def reduce_cached(cached: Any, *, with_results: bool = True) -> Any:
    own = {name: value for name, value in vars(cached).items() if name[:2] != "__" and name != "cache_parameters"}
    arguments = cached.__wrapped__, cached.cache_parameters()
    if not (results := cached_results(cached) if with_results else []):
        return rebuilding.cached, arguments, own or None
    return rebuilding.cached_for_results, arguments, (own, results), None, None, rebuilding.fill_cache


def cached_results(cached: Any) -> list[rebuilding.CachedResult]:
    """What a function under `functools.cache` remembers.

    A resource, such as a connection, is left for the job to work out again. So is the value of an environment variable.
    """
    if not ownership.is_users(cached.__module__):
        return []
    results = []
    for key, result in checksums.cache_entries(cached):
        if checksums.checksum((key, result)) is None or variables.with_value(result):
            continue
        parts = key if type(key) is tuple else (key,)
        count = next((at for at, each in enumerate(parts) if each is _keyword_mark()), len(parts))
        keywords = parts[count + 1 :]
        if cached.cache_parameters()["typed"]:  # The key ends with the type of each argument.
            count, keywords = (count, keywords[: (len(keywords) - count) // 3 * 2]) if keywords else (count // 2, ())
        results.append((parts[:count], dict(zip(keywords[::2], keywords[1::2], strict=True)), result))
    return results


@functools.cache
def _keyword_mark() -> object:
    """In the key of a cached result, this stands between the positional arguments and the keywords."""
    sample = functools.cache(lambda keyword: None)
    sample(keyword=1)
    return checksums.cache_entries(sample)[0][0][0]


def _reduce_alias(obj: Any) -> Any:
    cls: Any = type(obj)
    if cls.__name__ == "NewType" and obj.__module__ == "__main__":
        return cls, (obj.__name__, obj.__supertype__)
    if cls.__name__ == "TypeAliasType" and obj.__module__ == "__main__":
        return functools.partial(cls, type_params=obj.__type_params__), (obj.__name__, obj.__value__)
    return None


def _goes_by_names(cls: type) -> bool:
    """Pickle stores these by position or by number, which would change their meaning if the user edited the class."""
    if (known := _by_names.get(cls)) is None:
        is_positional = getattr(getattr(cls, "__getstate__", None), "__name__", "") == "_dataclass_getstate"
        is_simple = issubclass(cls, enum.Enum) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
        is_own = ownership.is_users(cls.__module__) or definitions.is_definition(cls)
        known = _by_names[cls] = (is_positional or is_simple) and is_own and not pickles_itself(cls)
    return known


def _reduce_by_names(obj: Any) -> Any:
    cls: Any = type(obj)
    if isinstance(obj, tuple) and not isinstance(obj, enum.Enum):
        return rebuilding.named_tuple, (cls, cls._fields, tuple(obj)), getattr(obj, "__dict__", None) or None
    if not isinstance(obj, enum.Enum):
        fields = sys.modules["dataclasses"].fields(obj)
        state = {field.name: getattr(obj, field.name) for field in fields}
        return copyreg.__newobj__, (cls,), state, None, None, rebuilding.set_fields  # type: ignore[attr-defined]
    if obj._name_ in cls.__members__:
        return operator.getitem, (cls, obj._name_)
    if isinstance(obj, enum.Flag) and sum(flag._value_ for flag in obj) == obj._value_:
        return rebuilding.flags, (cls, tuple(flag._name_ for flag in obj))
    return None


def _needs_arguments(cls: type) -> bool:
    """Whether pickle would call a `__new__` that expects the arguments of the constructor, as `jax.custom_vjp` has."""
    knows_them = pickles_itself(cls) or hasattr(cls, "__getnewargs__") or hasattr(cls, "__getnewargs_ex__")
    return isinstance(cls.__new__, FunctionType) and cls.__new__.__code__.co_argcount > 1 and not knows_them


def _forwards_attributes(cls: type) -> bool:
    if (known := _forwarding.get(cls)) is None:
        names = {name for base in cls.__mro__ for name in vars(base)}
        is_plain = not issubclass(cls, type | ModuleType | enum.Enum) and "__setstate__" not in names
        known = _forwarding[cls] = "__getattr__" in names and is_plain and not pickles_itself(cls)
    return known and cls not in copyreg.dispatch_table  # It may have been registered since.


def _reduce_wrapper(obj: Any) -> Any:
    """Pickle would look for `__setstate__` on the empty object, whose `__getattr__` may then call itself for ever."""
    make, arguments, state, items, pairs = (*obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL), None, None, None)[:5]
    return make, arguments, state, items, pairs, rebuilding.set_state


class Rebuilt:
    """Pickles as the exception, made without its own constructor."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        builtin: Any = type(self.error)
        while builtin.__module__ != "builtins":
            builtin = builtin.__base__
        _, args, *state = builtin.__reduce__(self.error)
        with_slots = object.__getstate__(self.error)
        attributes = dict(*state) | (with_slots[1] if isinstance(with_slots, tuple) else {})
        return rebuilding.exception, (type(self.error), builtin, args), attributes, None, None, rebuilding.fill


def _has_own_constructor(cls: type) -> bool:
    """Pickle would call it with the exception's `args`, which it may not expect."""
    constructs = any(isinstance(getattr(cls, name), FunctionType) for name in ("__init__", "__new__"))
    return constructs and not pickles_itself(cls)


def pickles_itself(cls: type) -> bool:
    own = [vars(base) for base in cls.__mro__ if base.__module__ not in ("builtins", "enum")]
    hooks = (names.get(hook) for names in own for hook in ("__reduce__", "__reduce_ex__", "__setstate__"))
    return cls in copyreg.dispatch_table or any(
        hook and getattr(hook, "__module__", "") not in ("enum", "dataclasses") for hook in hooks
    )


def _rebuilds(error: BaseException) -> bool:
    try:
        make, arguments, attributes, *_ = Rebuilt(error).__reduce__()
        rebuilding.fill(copy := make(*arguments), attributes)
        return str(copy) == str(error)
    except Exception:
        return False
