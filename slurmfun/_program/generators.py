"""Refusing a random generator from which two calls would draw the same numbers.

Each job gets a copy of a global, so its generator starts from the same state in all of them. One in an argument or a
`partial` is left alone, since there the user has asked for a copy. So is one that the code replaces or seeds itself.
"""

import dis
import functools
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from slurmfun._errors import SerializationError
from slurmfun._modules import fresh_import, history, ownership, places
from slurmfun._modules.bytecode import names_in
from slurmfun._modules.reach import Reach
from slurmfun._program import definitions, reductions

_CLASSES = {
    *(("random", "Random"), ("torch", "Generator")),
    *(("numpy", name) for name in ("Generator", "RandomState", "BitGenerator", "SeedSequence")),
}
_SETS_THE_STATE = {"seed", "manual_seed", "setstate", "set_state", "bit_generator"}

_sent: dict[int, tuple[object, int | None]] = {}  # By id, those that a single call has drawn from, with their states.


def is_generator(cls: type) -> bool:
    names = {(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__}
    return not names.isdisjoint(_CLASSES) and ("random", "SystemRandom") not in names


def is_jobs_own(obj: object) -> bool:
    """Whether this is a generator that a module seeds in another way on each import."""
    place = history.by_id.get(id(obj))
    return place is not None and is_generator(type(obj)) and not fresh_import.is_same_in_every_process(place)


def check(function: Any, sent: list[Any], reach: Reach, named: set[str], initializer: Any, *, several: bool) -> bool:
    """This gives whether the function draws from one. A single call may, once for each state of the generator.

    `sent` are the definitions that travel, and `named` the functions of modules that pickles name.
    """
    records = reach.records()
    while isinstance(function, functools.partial):
        function = function.func
    in_modules = [place.obj for record in records for place in record.open if type(place.obj) is FunctionType]
    by_value = [each for each in sent if type(each) is FunctionType and each is not initializer]
    in_use = _in_use({getattr(function, "__name__", ""), "forward", *named}, by_value, in_modules)
    words = {word for each in in_use for word in _words_of(each.__code__)}
    replaced = {name for each in in_use if each.__name__ != "__init__" for name in _replaced_by(each.__code__)}
    if initializer:
        own = definitions.closure_of(initializer)["function"]
        replaced.update(_words_of(own.__code__) if hasattr(own, "__code__") else ())
    roots = [
        ("the function", function),
        *(variable for each in in_use for variable in definitions.variables_of(each).items()),
    ]
    roots += [variable for each in sent if isinstance(each, type) for variable in _attributes(each, words)]
    roots += [variable for record in records for variable in _attributes(record.module, words)]
    found = _generators_in(roots, words).values()
    copied = [
        (name, each) for name, each in found if not (name in replaced or reductions.home_of(each) or is_jobs_own(each))
    ]
    for name, generator in copied:
        state = generator, places.checksum_of(generator)
        if several or _sent.get(id(generator), (None, None))[1] == state[1]:
            raise SerializationError(
                f"{name} is a random generator, and each job would get a copy of it, so the calls would all draw the "
                "same numbers. Pass each call a seed, and make a generator from that inside the call."
            )
        _sent[id(generator)] = state
    return bool(copied)


def _in_use(words: set[str], by_value: list[FunctionType], in_modules: list[FunctionType]) -> list[FunctionType]:
    """A method, or a module's function, counts once code that is in use mentions it."""
    waiting = [each for each in (*by_value, *in_modules) if each.__name__ != "<lambda>" and _is_method(each)]
    found = [each for each in by_value if each not in waiting]
    waiting += [each for each in in_modules if each not in waiting]
    done = 0
    while True:
        words.update(word for each in found[done:] for word in _words_of(each.__code__))
        done = len(found)
        found += (new := [each for each in waiting if _is_mentioned(each, words)])
        if not new:
            return found
        waiting = [each for each in waiting if each not in new]


def _is_method(function: FunctionType) -> bool:
    return "." in function.__qualname__ and function.__qualname__.split(".")[-2] != "<locals>"


def _is_mentioned(function: FunctionType, words: set[str]) -> bool:
    *owners, name = function.__qualname__.split(".")
    if name in ("__init__", "__post_init__"):
        return not words.isdisjoint(owners[-1:])
    return name in words or name.startswith("__") or "<locals>" in owners[-1:]


def _words_of(code: CodeType) -> tuple[str, ...]:
    return *names_in(code).all, *names_in(code).texts, *code.co_freevars


def _replaced_by(code: CodeType) -> Iterator[str]:
    """The names that the code assigns to, or whose generator it seeds or copies."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "PUSH_NULL"]
    for before, each, after in zip(instructions[:1] + instructions, instructions, instructions[1:], strict=False):
        is_stored = each.opname in ("STORE_GLOBAL", "STORE_ATTR") or (
            each.opname == "STORE_DEREF" and each.argval in code.co_freevars
        )
        if isinstance(each.argval, CodeType):
            yield from _replaced_by(each.argval)
        elif type(each.argval) is str and (
            is_stored
            or before.argval == "deepcopy"
            or (after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in _SETS_THE_STATE)
        ):
            yield each.argval


def _attributes(owner: object, words: set[str]) -> list[tuple[str, object]]:
    return [
        (key[1], value)
        for key, value in places.entries_of(owner).items()
        if key[0] == places.ATTRIBUTE and key[1] in words
    ]


def _generators_in(roots: Iterable[tuple[str, object]], words: set[str]) -> dict[int, tuple[str, object]]:
    """Each with the last name on the way to it. What a library's object holds is that library's business."""
    found, seen, waiting = {}, set(), list(roots)
    for name, obj in waiting:
        cls = type(obj)
        if cls in places.ATOMS or cls in (FunctionType, CellType) or id(obj) in seen:
            continue
        seen.add(id(obj))
        if is_generator(cls):
            found[id(obj)] = name, obj
        elif cls is functools.partial:
            waiting += [(name, each) for each in (obj.func, obj.args, obj.keywords)]  # type: ignore[attr-defined]
        elif cls is MethodType or cls is type(len):
            waiting.append((name, obj.__self__))  # type: ignore[attr-defined]
        elif issubclass(cls, dict | list | tuple):
            waiting += [(name, each) for each in (obj.values() if isinstance(obj, dict) else obj)]  # type: ignore[attr-defined]
        elif places.is_open(obj) and (not isinstance(obj, type) or ownership.is_users(obj.__module__)):
            waiting += _attributes(obj, words)
    return found
