"""The state of a module, as a set of places.

A *place* is an object that a module leads to: the module itself, its containers, classes and functions, and instances
of the user's classes. A place has *entries*, which are its attributes and items, and they are compared by identity. Any
other object, such as an array, is a *sealed* place, which is compared by a checksum of its pickle.

A place is named by its *path*: the name of the module, and the keys of the entries that lead to it. The same path leads
to the same thing in every process that has imported the module.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import gc
import operator
from _thread import _local as ThreadLocal  # This is `threading.local`, without importing `threading`.
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)

from slurmfun._modules import ownership

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Key = tuple[str, Any]
    Path = tuple[Any, ...]
    Entries = dict[Key, Any]

ATTRIBUTE, ITEM = "attribute", "item"
ALL_ITEMS = ("all items", None)  # The key of a change that replaces a container's items at once.
ABSENT = object()
UNKNOWN = object()  # As the value that an entry had after the import, this makes it count as changed.

ATOMS = (str, int, float, bool, type(None), bytes, complex)  # This is no set, since a class may have no hash.
PER_THREAD = (ThreadLocal, contextvars.ContextVar)  # What the submitting thread sees in these is what counts.
_SEQUENCES = (list, set, collections.deque, tuple)
_MOST_ITEMS = 1000  # A larger container is sealed, since a checksum is quicker than a place for each item.
HEAP_TYPE = 1 << 9  # This bit of `__flags__` says that the class was made at run time.

_tokens: dict[object, Any] = {}  # For each context variable that `write` has set, the token that unsets it.


class Place:
    """`entries` are as the import has left them. A sealed place has a `checksum`, unless it is a resource."""

    __slots__ = ("checksum", "entries", "obj", "path")

    def __init__(self, obj: Any, path: Path, *, is_sealed: bool) -> None:
        self.obj, self.path = obj, path
        self.entries = {} if is_sealed else entries_of(obj)
        self.checksum = checksum_of(obj) if is_sealed else None

    def is_changed(self) -> bool:
        """Whether a sealed place has other content than after the import."""
        return self.checksum is not None and checksum_of(self.obj) != self.checksum

    def original(self, key: Key) -> Any:
        """The value that an entry had after the import."""
        if key != ALL_ITEMS:
            return self.entries.get(key, ABSENT)
        items = [(name, value) for (kind, name), value in self.entries.items() if kind == ITEM]
        flat = tuple(each for item in items for each in (item if isinstance(self.obj, dict) else item[1:]))
        return UNKNOWN if any(each is UNKNOWN for each in flat) else flat

    def differences(self) -> Entries:
        """The entries that have other values now. One that is gone has the value ABSENT."""
        old, new = self.entries, entries_of(self.obj)
        found = {key: new.get(key, ABSENT) for key in (*old, *new) if new.get(key, ABSENT) is not old.get(key, ABSENT)}
        if isinstance(self.obj, dict):
            is_whole = [key for key in old if key in new] != list(new)[: len(old.keys() & new.keys())]  # In new order.
        else:
            is_whole = any(kind == ITEM for kind, _ in found)
        if is_whole:
            found = {key: value for key, value in found.items() if key[0] != ITEM}
            found[ALL_ITEMS] = read(self.obj, ALL_ITEMS)
        return found


def is_open(obj: object) -> bool:
    """Whether all of its state is in its entries."""
    cls = type(obj)
    if cls in (FunctionType, CellType, SimpleNamespace, MappingProxyType) or issubclass(cls, (type, *PER_THREAD)):
        return True
    if issubclass(cls, (dict, *_SEQUENCES)):
        is_known = cls.__module__ in ("builtins", "collections") or ownership.is_users(cls.__module__)
        return is_known and len(obj) <= _MOST_ITEMS  # type: ignore[arg-type]
    is_plain = all(base.__flags__ & HEAP_TYPE for base in cls.__mro__[:-1])
    return is_plain and (ownership.is_users(cls.__module__) or cls.__module__ == "argparse")


def has_state(obj: Any) -> bool:
    """Whether it can be a place. Libraries' classes and functions cannot, and each module has places of its own."""
    cls = type(obj)
    if cls in ATOMS or cls is BuiltinFunctionType or issubclass(cls, ModuleType):
        return False
    if cls is FunctionType or issubclass(cls, type):
        return obj.__module__ != "__main__" and ownership.is_users(obj.__module__)
    return cls.__module__ != "typing" and (cls is ownership.CACHED_FUNCTION or not hasattr(cls, "__get__"))


def namespace_of(obj: Any) -> dict[Any, Any]:
    """The dict that holds its attributes, or an empty one."""
    if issubclass(type(obj), type):
        return gc.get_referents(vars(obj))[0]  # type: ignore[no-any-return]
    return object.__getattribute__(obj, "__dict__") if type(obj).__dictoffset__ else {}


def entries_of(obj: Any) -> Entries:
    cls = type(obj)
    attributes = namespace_of(obj).copy()
    items: Any = ()
    if issubclass(cls, type | ModuleType):
        attributes = {name: value for name, value in attributes.items() if _is_state(obj, name, value)}
    elif cls is FunctionType:
        attributes |= {"__defaults__": obj.__defaults__, "__kwdefaults__": obj.__kwdefaults__}
        items = enumerate(obj.__closure__ or ())
    elif cls is CellType:
        attributes = dict(zip(["cell_contents"], gc.get_referents(obj), strict=False))  # It may be empty.
    elif cls is MappingProxyType:
        attributes = {"mapping": gc.get_referents(obj)[0]}
    elif cls is contextvars.ContextVar:
        attributes = {"value": obj.get()} if obj in contextvars.copy_context() else {}
    elif issubclass(cls, ThreadLocal):
        attributes = vars(obj).copy()
    else:
        for base in cls.__mro__ if hasattr(cls, "__slots__") else ():
            for name, slot in vars(base).items():
                with contextlib.suppress(AttributeError):
                    attributes |= {name: slot.__get__(obj)} if type(slot) is MemberDescriptorType else {}
        if issubclass(cls, dict):
            items = list((collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict).items(obj))
        elif issubclass(cls, _SEQUENCES):
            items = enumerate(list(obj))
    return {(ATTRIBUTE, name): each for name, each in attributes.items()} | {(ITEM, key): each for key, each in items}


def _is_state(owner: Any, name: object, value: object) -> bool:
    """Python and libraries keep their own records in classes and modules, under names such as `__slotnames__`."""
    if type(name) is not str or (issubclass(type(value), ModuleType) and value.__name__ == f"{owner.__name__}.{name}"):  # type: ignore[attr-defined]
        return False
    return not (name.startswith("_") and name.endswith("_")) or (type(value) is FunctionType and "annotate" not in name)


def read(obj: Any, key: Key) -> Any:
    if key == ALL_ITEMS:
        return tuple(each for pair in obj.items() for each in pair) if isinstance(obj, dict) else tuple(obj)
    return entries_of(obj).get(key, ABSENT)


def is_same(key: Key, value: Any, other: Any) -> bool:
    """Whether these are the same value of an entry."""
    return len(value) == len(other) and all(map(operator.is_, value, other)) if key == ALL_ITEMS else value is other


def shallow_copy(value: Any) -> object:
    """A copy of a plain container or namespace, or else the value itself."""
    cls = type(value)
    if cls is SimpleNamespace or (cls.__module__, cls.__name__) == ("argparse", "Namespace"):
        vars(copy := cls()).update(vars(value))
        return copy
    return value.copy() if cls in (dict, list, set) else value


def write(obj: Any, key: Key, value: Any) -> None:
    """Set an entry, or with ABSENT remove it. Its class's own way of doing so has had its effect at home."""
    kind, name = key
    if type(obj) is contextvars.ContextVar:
        return _write_variable(obj, value)
    base: Any = next((each for each in (collections.OrderedDict, dict, *_SEQUENCES) if isinstance(obj, each)), None)
    if key == ALL_ITEMS:
        base.clear(obj)
        if issubclass(base, dict):
            for item in zip(value[::2], value[1::2], strict=True):
                base.__setitem__(obj, *item)
        else:
            (base.update if base is set else base.extend)(obj, value)
        return None
    setter: Any = base if kind == ITEM else next(each for each in (type, ThreadLocal, object) if isinstance(obj, each))
    if value is not ABSENT:
        (setter.__setitem__ if kind == ITEM else setter.__setattr__)(obj, name, value)
    else:
        with contextlib.suppress(KeyError, AttributeError):
            (setter.__delitem__ if kind == ITEM else setter.__delattr__)(obj, name)
    return None


def _write_variable(variable: contextvars.ContextVar[Any], value: object) -> None:
    if value is ABSENT:
        with contextlib.suppress(KeyError, ValueError):  # It can be unset only in the context that has set it.
            variable.reset(_tokens.pop(variable))
    elif (token := variable.set(value)).old_value is token.MISSING:
        _tokens[variable] = token


def checksum_of(obj: object) -> int | None:
    from slurmfun._modules.checksums import checksum

    return checksum(obj)


def label_of(path: Path) -> str:
    """A path as the user would write it, as in `lab.OPTIONS['rate']`."""
    steps = (f".{key}" if kind == ATTRIBUTE else f"[{key!r}]" if kind == ITEM else "" for kind, key in path[1:])
    return str(path[0]) + "".join(steps)
