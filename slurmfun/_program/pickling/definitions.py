"""Taking apart a class or function that is pickled by value. `loader.py` puts it together again.

A *definition* is such a class or function. It is stored as an empty shell and a list of *parts*: the attributes of a
class, and the defaults, closure variables and globals of a function.
"""

from __future__ import annotations

import abc
import enum
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from slurmfun._modules.bytecode import names_in
from slurmfun._modules.places import HEAP_TYPE
from slurmfun._program import loader, values
from slurmfun._program.loader import Loader
from slurmfun._program.pickling import lazy_annotations, library_objects

_MADE_WITH_THE_SHELL = {"__dict__", "__weakref__", "__module__", "_abc_impl", "__annotate_func__"}


class Step:
    """Pickles as a call, which is made when the pickle is loaded."""

    __slots__ = ("arguments", "function")

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


LOADER = Step(loader.current)


class Part(NamedTuple):
    """A call of a method of `Loader`, whose last argument is the part's value."""

    method: Callable[..., None]
    place: tuple[Any, ...]  # The other arguments, of which the first is the owner.
    value: object

    @property
    def id(self) -> tuple[object, ...]:
        """Functions can share a global or a closure variable, and then it is one part."""
        return id(self.place[0]), *self.place[1:], self.method is Loader.register_subclass and id(self.value)

    def step(self) -> Step:
        return Step(self.method, LOADER, *self.place, self.value)


def is_definition(obj: Any) -> bool:
    """Whether this is a class or function that a job could not import."""
    if type(obj) is not FunctionType and not (issubclass(type(obj), type) and obj.__flags__ & HEAP_TYPE):
        return False
    module, name = values.name_of(obj)
    return not name or module == "__main__" or is_sent_by_value(module)


def short_name(fn: object) -> str:
    """What a run of this function is called."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return " ".join(str(getattr(fn, "__name__", type(fn).__name__)).strip("<>").split()) or "run"


def is_sent_by_value(module: str) -> bool:
    registered = cloudpickle.list_registry_pickle_by_value()
    return bool(registered) and any(f"{module}.".startswith(f"{each}.") for each in registered)


def module_of(namespace: dict[str, Any]) -> str | None:
    """The name of the module whose globals these are, if they are a module's."""
    name = str(namespace.get("__name__"))
    return name if getattr(sys.modules.get(name), "__dict__", None) is namespace else None


def class_shell(cls: Any) -> tuple[Any, ...]:
    own = vars(cls)
    body = {name: own[name] for name in ("__module__", "__slots__") if name in own} | {"__qualname__": cls.__qualname__}
    if isinstance(own.get("__dict__"), property):
        body["__dict__"] = own["__dict__"]
    bases = own.get("__orig_bases__", cls.__bases__)
    if any(base is NamedTuple for base in bases):  # Its metaclass makes the slots, and refuses to be given them.
        del body["__slots__"]
    if type(cls).__name__ == "_TypedDictMeta":  # It has its bases' keys itself, and `dict` for its only real base.
        bases = tuple(base for base in bases if base is not dict)
    body |= library_objects.fields_for_shell(cls)
    identity = values.key_for(cls), *values.name_of(cls)
    return Loader.new_class, (LOADER, identity, type(cls), cls.__name__, bases, body)


def function_shell(function: FunctionType, namespace: object, key: str | None) -> tuple[Any, ...]:
    # A method is not looked up by its name, which in an edited class might lead to one that is inherited.
    identity = (key, *values.name_of(function)) if key and "." not in function.__qualname__ else (key, "", "")
    names = function.__module__, function.__name__, function.__qualname__, function.__doc__
    return Loader.new_function, (LOADER, identity, function.__code__, namespace, function.__closure__, names)


def member_shell(member: enum.Enum) -> tuple[Any, ...]:
    cls: Any = type(member)
    base = next(base for base in cls.__mro__ if type(vars(base).get("__new__")) is type(len))
    if base in (dict, list, set, bytearray):
        arguments: tuple[Any, ...] = (base(member),)
    elif hasattr(base, "__getnewargs__"):
        arguments = base.__getnewargs__(member)
    else:
        arguments = () if base is object else base.__reduce__(member)[1]
    number = None if cls.__members__.get(member._name_) is member else member._value_
    return Loader.new_member, (LOADER, cls, member._name_, number, base, arguments)


def class_parts(cls: Any) -> Iterator[Part]:
    for name, value in vars(cls).items():
        is_slot = type(value) in (MemberDescriptorType, GetSetDescriptorType) and value.__objclass__ is cls
        if name not in _MADE_WITH_THE_SHELL and not is_slot:
            yield Part(Loader.set_class_attribute, (cls, name), value)
    if lazy_annotations.ARE_LAZY and vars(cls).get("__annotate_func__"):
        yield Part(Loader.set_class_attribute, (cls, "__annotations__"), lazy_annotations.of(cls))
    if isinstance(cls, abc.ABCMeta):
        registered = (reference() for reference in abc._get_dump(cls)[0])  # type: ignore[attr-defined]
        yield from (Part(Loader.register_subclass, (cls,), each) for each in registered if each)


def class_finishing(cls: Any) -> Iterator[Step]:
    """What is left to do once all definitions have their parts."""
    names = tuple(part.place[1] for part in class_parts(cls) if part.method is Loader.set_class_attribute)
    yield Step(Loader.order_attributes, LOADER, cls, tuple(name for name in names if not name.startswith("__")))
    if vars(cls).get("__pydantic_generic_metadata__", {}).get("origin"):
        yield Step(Loader.finish_pydantic_generic, LOADER, cls)


def function_parts(function: FunctionType) -> Iterator[Part]:
    """All but its globals."""
    for name in ("__defaults__", "__kwdefaults__", "__type_params__"):
        if value := getattr(function, name, None):
            yield Part(Loader.set_attribute, (function, name), value)
    if annotations := lazy_annotations.of(function):
        yield Part(Loader.set_attribute, (function, "__annotations__"), annotations)
    if vars(function):
        yield Part(Loader.update_attributes, (function,), vars(function))
    for cell in function.__closure__ or ():
        try:
            yield Part(Loader.set_attribute, (cell, "cell_contents"), cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue


def globals_of(function: FunctionType) -> dict[str, Any]:
    """The globals that it uses."""
    namespace = function.__globals__
    return {name: namespace[name] for name in names_in(function.__code__).globals if name in namespace}


def defaults_of(function: FunctionType) -> dict[str, Any]:
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
    by_position = zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False)
    return dict(by_position) | (function.__kwdefaults__ or {})


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Its closure variables that have values."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: value for name, cell in cells for value in gc.get_referents(cell)}


def variables_of(function: FunctionType) -> dict[str, Any]:
    return globals_of(function) | defaults_of(function) | closure_of(function)


def submodules(function: FunctionType) -> Iterator[ModuleType]:
    """A function that says `xml.etree` needs that to be imported, although its globals have only `xml`."""
    used = [*globals_of(function).values(), *(part.value for part in function_parts(function))]
    modules = [value for value in used if isinstance(value, ModuleType)]
    for module in modules:
        for name in names_in(function.__code__).all if "__path__" in vars(module) else ():
            if (found := sys.modules.get(f"{module.__name__}.{name}")) is not None:
                modules.append(found)
                yield found
