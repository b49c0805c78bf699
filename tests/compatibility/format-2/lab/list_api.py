"""It printed public_api_0.2.0.txt."""

import dataclasses
import enum
import inspect
import threading
import types
import typing

import slurmfun
import slurmfun.joblib

PROTOCOLS = "await aenter aexit aiter enter exit iter len getitem fspath".split()


def line_of(name, function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return f"{name} {'async ' * inspect.iscoroutinefunction(function)}{inspect.Signature(parameters)}"


def members(name, cls, chosen):
    for member in chosen:
        value = getattr(cls, member, None)
        is_method = isinstance(value, types.FunctionType | types.MethodType)
        yield line_of(f"{name}.{member}", value) if is_method else f"{name}.{member}"


def lines(name, value):
    if not isinstance(value, type):
        yield line_of(name, value)
    elif typing.is_typeddict(value):
        yield from (f"{name}.{key}" for key in value.__annotations__)
    elif issubclass(value, BaseException):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    elif issubclass(value, enum.Enum):
        yield f"{name} = {', '.join(value.__members__)}"
    elif dataclasses.is_dataclass(value) or issubclass(value, tuple):
        yield line_of(name, value)
    else:
        own = {each for base in value.__mro__[:-1] for each in (*vars(base), *inspect.get_annotations(base))}
        special = {f"__{each}__" for each in PROTOCOLS + ["init"] * (name in ("Cluster", "File"))}
        yield from members(name, value, [each for each in own if each in special or not each.startswith("_")])


found = [line for name in slurmfun.__all__ for line in lines(name, getattr(slurmfun, name))]

# The manual describes these too, although `slurmfun` has no name for them.
executor = slurmfun.Cluster.local().executor()
future = executor.submit(abs, threading.Lock())
found += members("Executor", type(executor), "submit map shutdown __enter__ __aenter__".split())
found += members(
    "Future", type(future), "call result exception cancel cancelled running done add_done_callback __await__".split()
)
found += members("SlurmfunBackend", slurmfun.joblib.SlurmfunBackend, ["__init__"])
print(*sorted(found), sep="\n")
