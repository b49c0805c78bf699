"""Rebuilding the classes and functions that were pickled by value.

Their pickles are lists of calls to the methods of `Loader`, so the names of those are part of the stored format. Each
definition is first made empty, and its parts are filled in afterwards, in the order that `ordering.py` has chosen.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import pickle
import sys
import types
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from slurmfun._program import other_python, values

Namespace = dict[str, Any]

_current: ContextVar[Loader | None] = ContextVar("loader", default=None)


def current() -> Loader:
    """A pickle asks for this first. A result gets a loader of its own, so it cannot change the caller's script."""
    return _current.get() or Loader()


class Loader:
    """This one uses the classes that are live in the process, and gives functions a copy of their globals."""

    imports_afresh = False  # Whether the modules know nothing yet of the classes that are loaded.

    def __init__(self) -> None:
        self.definitions: values.Table = {}
        self.namespaces: dict[str, Namespace] = {}  # The globals of functions, by the name of their module.
        self._untouched: dict[int, object] = {}  # What the pickle that is being loaded has found ready, by its id.

    def load(self, unpickler: pickle.Unpickler) -> Any:
        with self.loading():
            value = unpickler.load()
        if any(vars(each).get("__hash__") for each in self.definitions.values() if isinstance(each, type)):
            _rehash(unpickler.memo.copy().values())
        return value

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """One pickle may have to be loaded in the middle of another."""
        outer, self._untouched = self._untouched, {}
        try:
            with values.assigned(_current, self), values.preferring(self.definitions):
                yield
        finally:
            self._untouched = outer

    def _existing(self, key: str, module: str, name: str) -> Any:
        return values.find(key, module, name)

    def _register(self, key: str, definition: object) -> None:
        self.definitions[key] = values.by_key[key] = definition
        values.keys[definition] = key

    def _may_replace(self, namespace: Namespace, name: str) -> bool:
        return True

    def _reuse(self, key: str | None, module: str, name: str) -> Any:
        found = self._existing(key, module, name) if key else None
        if found is not None:
            self._untouched[id(found)] = found
        return found

    # Pickles call the methods below.

    def namespace(self, module: str | None, names: Namespace) -> Namespace:
        namespace = self.namespaces.setdefault(module, {}) if module else {}
        namespace.update({"__builtins__": vars(builtins)} | names | namespace)
        return namespace

    def new_function(self, identity: tuple[Any, ...], code: Any, namespace: Namespace, cells: Any, names: Any) -> Any:
        if (function := self._reuse(*identity)) is None:
            function = types.FunctionType(code, namespace, None, None, cells)
            function.__module__, function.__name__, function.__qualname__, function.__doc__ = names
            if identity[0]:
                self._register(identity[0], function)
        return function

    def new_class(self, identity: tuple[Any, ...], metaclass: type, name: str, bases: Any, body: Namespace) -> Any:
        if (cls := self._reuse(*identity)) is None:
            cls = _empty_class(metaclass, name, bases, body)
            self.set_class_attribute(cls, "__qualname__", body["__qualname__"])
            self._register(identity[0], cls)
        return cls

    def named_cell(self, name: str) -> types.CellType:
        """A closure variable that functions in different pickles may share."""
        if name in self.definitions:
            self._untouched[id(self.definitions[name])] = self.definitions[name]
        cell: types.CellType = self.definitions.setdefault(name, types.CellType())
        return cell

    def new_member(self, cls: Any, name: str, number: int | None, base: Any, arguments: tuple[Any, ...]) -> object:
        """A member of an enum, made without running the enum's own code. A combination of flags has a number."""
        if id(cls) in self._untouched:
            member = cls[name] if number is None else cls(number)
            self._untouched[id(member)] = member
        else:
            member = base.__new__(cls, *arguments)
            if base in (dict, list, set, bytearray):
                base.__init__(member, *arguments)
            vars(member)["_name_"] = name  # Its hash needs this.
        return member

    def update_attributes(self, owner: object, attributes: Namespace) -> None:
        if id(owner) not in self._untouched:
            vars(owner).update(attributes)

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        if id(owner) not in self._untouched:
            setattr(owner, name, value)

    def set_class_attribute(self, cls: type, name: str, value: object) -> None:
        if id(cls) not in self._untouched:
            try:
                type.__setattr__(cls, name, value)  # What the metaclass did about it at home is in the other parts.
            except TypeError:  # A metaclass that is written in C cannot be bypassed.
                setattr(cls, name, value)

    def order_attributes(self, cls: type, names: Iterable[str]) -> None:
        """Give `vars(cls)` the order that it had at home."""
        with contextlib.suppress(TypeError):
            for name in names if id(cls) not in self._untouched else ():
                value = vars(cls)[name]
                type.__delattr__(cls, name)
                type.__setattr__(cls, name, value)

    def register_subclass(self, cls: Any, subclass: type) -> None:
        if id(cls) not in self._untouched:
            cls.register(subclass)

    def set_global(self, namespace: Namespace, name: str, value: object) -> None:
        if self._may_replace(namespace, name):
            namespace[name] = value

    def set_global_if_missing(self, namespace: Namespace, name: str, value: object) -> None:
        namespace.setdefault(name, value)

    def run_subclass_hook(self, cls: Any) -> None:
        """Only the pickles of release 0.2.0 use this."""
        if self.imports_afresh and id(cls) not in self._untouched:
            with contextlib.suppress(TypeError):  # It needs keywords, which a class does not remember.
                super(cls, cls).__init_subclass__()

    def finish_pydantic_generic(self, cls: Any) -> None:
        """pydantic keeps `Model[int]` in a cache of its own, and without that entry would make a second such class."""
        if id(cls) not in self._untouched:
            generic = cls.__pydantic_generic_metadata__
            origin, arguments = generic["origin"], generic["args"]
            cache = sys.modules["pydantic._internal._generics"]
            cache.set_cached_generic_type(origin, arguments, cls, origin, arguments)


def load_table(data: bytes, pickled_by: str = other_python.THIS_VERSION) -> values.Table:
    """Make stored classes and functions known. They stay known for as long as the caller keeps them."""
    table: values.Table = Loader().load(other_python.Unpickler(io.BytesIO(data), pickled_by))
    for key, definition in table.items():
        values.by_key.setdefault(key, definition)
    return table


def _empty_class(metaclass: Any, name: str, bases: tuple[Any, ...], body: Namespace) -> type:
    """The script's own metaclasses and `__init_subclass__` must not see it. They have done their work at home."""
    real_bases = types.resolve_bases(bases)
    ancestors = {each for base in real_bases for each in base.__mro__ if _is_scripts(each)}
    hooks = {each: vars(each)["__init_subclass__"] for each in ancestors if "__init_subclass__" in vars(each)}
    for each in hooks:
        type.__delattr__(each, "__init_subclass__")
    try:
        maker = next(each for each in metaclass.__mro__ if not _is_scripts(each))
        if maker is metaclass:
            return types.new_class(name, bases, {"metaclass": metaclass}, lambda namespace: namespace.update(body))
        namespace = maker.__prepare__(name, real_bases)
        namespace.update(body | ({} if real_bases is bases else {"__orig_bases__": bases}))
        cls: type = maker.__new__(metaclass, name, real_bases, namespace)
        maker.__init__(cls, name, real_bases, namespace)
        return cls
    finally:
        for each, hook in hooks.items():
            type.__setattr__(each, "__init_subclass__", hook)


def _is_scripts(cls: type) -> bool:
    return cls.__module__ == "__main__" or cls in values.keys


def _rehash(loaded: Iterable[Any]) -> None:
    """In a cycle, an object can be put in a set or dict before it has the attributes that its hash is made from."""
    for container in loaded:
        # A set made from the container keeps its hashes; one made from an iterator works them out again.
        if type(container) in (set, frozenset, dict) and set(container) != set(iter(container)):
            if isinstance(container, frozenset):
                names = ", ".join(sorted({type(item).__name__ for item in container}))
                raise pickle.UnpicklingError(f"instances of {names} refer to a frozenset that holds them; use a set")
            items: Any = list(container.items() if isinstance(container, dict) else container)
            container.clear()
            container.update(dict(items) if isinstance(container, dict) else items)
