"""Whether a module still offers what a line of public_api.txt or public_api_0.2.0.txt promises.

A line is one of `name (parameters)`, `name async (parameters)`, `Class.attribute`, `Error < bases` and
`Enum = members`. A name with parameters is a function, a method, or a class of plain fields.
"""

import builtins
import inspect
import re
from inspect import Parameter
from typing import is_typeddict

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def breaches(line, module):
    """What a program that was written against this line would miss."""
    name, member, rest = re.fullmatch(r"(\w+)(?:\.(\w+))? ?(.*)", line).groups()
    if name not in module.__all__ or not hasattr(module, name):
        return ["it is gone"]
    value = getattr(module, name)
    if member and not has_member(value, member):
        return ["it is gone"]
    if not rest:
        return list(of_attribute(value, member))
    if rest.startswith("< "):
        return list(of_bases(value, rest[2:].split(", "), module))
    if rest.startswith("= "):
        return list(of_members(value, rest[2:].split(", ")))
    return list(of_callable(getattr(value, member, None) if member else value, rest))


def has_member(cls, name):
    if is_typeddict(cls):
        return name in cls.__annotations__
    return any(name in vars(base) or name in inspect.get_annotations(base) for base in cls.__mro__)


def of_attribute(cls, name):
    if is_typeddict(cls):
        if name in cls.__required_keys__:
            yield "it is now required"
    elif callable(getattr(cls, name, None)):
        yield "it is now a method"


def of_bases(error, names, module):
    for name in names:
        base = getattr(module, name, None) or getattr(builtins, name, ())
        if not issubclass(error, base):
            yield f"it is no longer a {name}"


def of_members(enum, names):
    if [name for name in enum.__members__ if name in names] != names:
        yield "its members have gone or moved"
    yield from (f"{name} no longer equals its name" for name in names if enum.__members__.get(name, name) != name)


def of_callable(function, text):
    if not callable(function):
        yield "it cannot be called"
        return
    if inspect.iscoroutinefunction(function) != text.startswith("async "):
        yield "it is no longer async" if text.startswith("async ") else "it is now async"
    released = inspect.signature(eval(f"lambda {text.removeprefix('async ')[1:-1]}: None")).parameters
    yield from of_parameters(released, inspect.signature(function).parameters)
    if isinstance(function, type):
        yield from (f"{name} is no longer a field" for name in released if not has_member(function, name))


def of_parameters(released, today):
    if gone := [name for name in released if name not in today]:
        yield from (f"{name} is gone" for name in gone)
        return
    kinds = {parameter.kind: name for name, parameter in released.items()}
    before, now = ([name for name, each in side.items() if each.kind in POSITIONAL] for side in (released, today))
    # Before *args, a new positional parameter would take the first of them.
    positions = now if Parameter.VAR_POSITIONAL in kinds else now[: len(before)]
    if positions != before or [name for name in today if name in released] != list(released):
        yield "the positions have changed"

    # Beside **keywords, the name of a positional-only parameter is free for the caller to use.
    may_widen = {Parameter.KEYWORD_ONLY} | (set() if Parameter.VAR_KEYWORD in kinds else {Parameter.POSITIONAL_ONLY})
    for name, new in today.items():
        if (old := released.get(name)) is None:
            if new.kind not in VARIADIC and new.default is new.empty:
                yield f"{name} is new and required"
            if kinds.get(Parameter.VAR_KEYWORD) == "kwargs":  # These are the user's function's, whatever their names.
                yield f"{name} takes a keyword from the user's function"
            continue
        if new.kind != old.kind and not (new.kind == Parameter.POSITIONAL_OR_KEYWORD and old.kind in may_widen):
            yield f"{name} is now {new.kind.description}"
        if old.default is not old.empty and repr(new.default) != repr(old.default):
            yield f"{name} is now required" if new.default is new.empty else f"{name} has another default"
