"""What cloudpickle would lose or get wrong, and how it is pickled instead. `rebuilding.py` has the other half."""

import copyreg
import enum
import functools
import marshal
import operator
import pickle
import sys
from types import CodeType, FunctionType
from typing import Any

from slurmfun._program import lazy_annotations, rebuilding

_CACHED_FUNCTION = type(functools.cache(abs))
# These are found by class name. A copy of a global generator would give every job the same numbers, however seeded.
_ONE_TO_A_PROCESS = {
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "_MISSING_TYPE": ("dataclasses", "MISSING"),
}


def reduce(obj: Any) -> Any:
    """Gives None where cloudpickle does the right thing itself."""
    cls = type(obj)
    if cls is CodeType:  # cloudpickle would drop the file name, which tracebacks need.
        return marshal.loads, (marshal.dumps(obj),)
    if cls is _CACHED_FUNCTION and (obj.__module__ == "__main__" or "<locals>" in obj.__qualname__):
        return rebuilding.cached, (obj.__wrapped__, obj.cache_parameters())
    if cls is functools.cached_property:  # In Python 3.11 it holds a lock.
        return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
    if (place := _ONE_TO_A_PROCESS.get(cls.__name__)) and getattr(sys.modules.get(place[0]), place[1], None) is obj:
        return rebuilding.imported, place
    if isinstance(obj, BaseException):
        return Rebuilt(obj).__reduce__() if _has_own_constructor(cls) and _rebuilds(obj) else None
    if cls.__module__ == "annotationlib" and cls.__name__ == "ForwardRef":
        return lazy_annotations.reduce_forward_reference(obj)
    if cls.__module__ == "typing":
        return _reduce_alias(obj)
    return _reduce_script_value(obj) if cls.__module__ == "__main__" and isinstance(obj, enum.Enum | tuple) else None


def _reduce_alias(obj: Any) -> Any:
    cls: Any = type(obj)
    if cls.__name__ == "NewType" and obj.__module__ == "__main__":
        return cls, (obj.__name__, obj.__supertype__)
    if cls.__name__ == "TypeAliasType" and obj.__module__ == "__main__":
        return functools.partial(cls, type_params=obj.__type_params__), (obj.__name__, obj.__value__)
    return None


def _reduce_script_value(obj: Any) -> Any:
    """These go by name, as a member's value may not equal its copy, and an edited class may reorder its fields."""
    if _pickles_itself(cls := type(obj)):
        return None
    if isinstance(obj, enum.Enum) and obj._name_ in cls.__members__:
        return operator.getitem, (cls, obj._name_)
    if isinstance(obj, tuple) and hasattr(cls, "_fields"):
        return rebuilding.named_tuple, (cls, cls._fields, tuple(obj)), getattr(obj, "__dict__", None) or None
    return None


def complete_class(cls: type, reduced: Any) -> Any:
    """Add what cloudpickle leaves out of a class that it sends by value."""
    if lazy_annotations.ARE_LAZY and vars(cls).get("__annotate_func__"):
        reduced[2][0]["__annotations__"] = lazy_annotations.of(cls)
    if reduced[0].__name__ == "_make_skeleton_class" and "__slots__" in vars(cls) and not issubclass(cls, tuple):
        # Rebuilt without them, its instances would come back with a __dict__ that the real class lacks.
        reduced[1][3]["__slots__"] = vars(cls)["__slots__"]
    if reduced[0].__name__ != "_make_skeleton_enum":
        return reduced
    make, arguments, state, *_, set_state = reduced
    fields, mixed_in = {}, vars(cls)["_member_type_"]
    arguments[3].clear()
    for name, member in vars(cls)["_member_map_"].items():  # This includes aliases.
        # It is made again from its value alone.
        if mixed_in in (int, float, str, bytes) and not (
            isinstance(member._value_, mixed_in) and member == member._value_
        ):
            raise pickle.PicklingError(f"the members of {cls.__name__} differ from their values; define it in a module")
        arguments[3][name] = enum.member(member._value_)
        state[0].pop(name, None)
        fields[name] = {key: value for key, value in vars(member).items() if not key[0] == key[-1] == "_"}
    return make, arguments, (set_state, state, fields), None, None, rebuilding.complete_enum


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
    return constructs and not _pickles_itself(cls)


def _pickles_itself(cls: type) -> bool:
    own = [vars(base) for base in cls.__mro__ if base.__module__ not in ("builtins", "enum")]
    hooks = (names.get(hook) for names in own for hook in ("__reduce__", "__reduce_ex__", "__setstate__"))
    return cls in copyreg.dispatch_table or any(hook and getattr(hook, "__module__", "") != "enum" for hook in hooks)


def _rebuilds(error: BaseException) -> bool:
    try:
        make, arguments, attributes, *_ = Rebuilt(error).__reduce__()
        rebuilding.fill(copy := make(*arguments), attributes)
        return str(copy) == str(error)
    except Exception:
        return False
