"""Refusing a random generator from which two calls would draw the same numbers.

Each job gets a copy of a global, so its generator starts from the same state in all of them. One in an argument or a
`partial` is left alone, since there the user has asked for a copy. So is one that the code seeds itself.

The code does not always show whether a call will draw, as in `rng = rng or FALLBACK`. So only a generator that every
call draws from is refused by `map`. The job watches any other, and fails a call that has drawn from it.
"""

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from slurmfun._errors import SerializationError
from slurmfun._modules import fresh_import, history, places
from slurmfun._modules.reach import Reach
from slurmfun._program.pickling import definitions, reductions
from slurmfun._program.script_loader import SAME_NUMBERS
from slurmfun._program.usage import PICKED, Found, Usage

_CLASSES = {
    *(("random", "Random"), ("torch", "Generator"), ("scipy", "QMCEngine"), ("flax", "Rngs")),
    *(("numpy", name) for name in ("Generator", "RandomState", "BitGenerator", "SeedSequence")),
}
_SEEDS = re.compile(r"(.+)\.(seed|manual_seed|seed_instance|reseed|setstate|set_state|bit_generator|fast_forward)")
_MAY_SEED_ANY = {"?.seed", "?.manual_seed", "?.setstate", "?.set_state", ".reseed"}
_MAKE_COPIES = {"deepcopy", ".deepcopy", "copy.copy", ".jumped"}
# For each global generator, how a module seeds it as it is imported, and how code draws from it.
_GLOBAL = {
    rb"(?m)^(np|numpy)\.random\.seed\((?!\)|None)": r"(np|numpy)\.random\.(?!default_rng)[a-z]\w*",
    rb"(?m)^random\.seed\((?!\)|None)": r"random\.[a-z]\w*",
    rb"(?m)^torch\.manual_seed\(": r"torch\.(rand\w*|normal|bernoulli|multinomial)",
}
_ANY_GLOBAL = rb"(?m)^[\w.]+seed\("

_sent: dict[int, tuple[object, int | None]] = {}  # By id, those that a single call has been sent, with their states.


class Copied(NamedTuple):
    """A generator that a job gets a copy of. If it `is_watched`, another call has had it in the same state."""

    name: str
    generator: object
    state: int | None  # Its checksum.
    is_watched: bool


def is_generator(cls: type) -> bool:
    names = {(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__}
    return not names.isdisjoint(_CLASSES) and ("random", "SystemRandom") not in names


def is_jobs_own(obj: object) -> bool:
    """Whether this is a generator that a module seeds in another way on each import."""
    place = history.by_id.get(id(obj))
    return place is not None and is_generator(type(obj)) and not fresh_import.is_same_in_every_process(place)


def are_near(classes: Iterable[type], reach: Reach) -> bool:
    """Whether `check` may find anything, given the classes of all that was pickled. This is far quicker."""
    sealed = (type(place.obj) for record in reach.records() for place in record.sealed)
    return any(map(is_generator, {*classes, *sealed})) or reach.mentions(_ANY_GLOBAL)


def check(
    function: Any, others: list[Any], reach: Reach, named: set[str], initializer: Any, *, several: bool
) -> list[Copied]:
    """Refuse the generators that calls would share, and give those that they may. A single call may draw once.

    `others` are the classes and functions that travel, and `named` the functions of modules that pickles name.
    """
    while isinstance(function, functools.partial):
        function = function.func
    setting_up = [definitions.closure_of(initializer)["function"]] if initializer else []
    modules = [record.module for record in reach.records()]
    roots = [function, *setting_up, *(each for each in others if each is not initializer), *modules]
    possible, certain = Usage(roots, is_generator, named), Usage([function], is_generator, is_certain=True)
    seeded = {name for word in possible.words if (call := _SEEDS.fullmatch(word)) for name in call[1].split(".")}
    if several and not any(re.search(r"\..*(seed|set_?(rng_)?state)", word) for word in possible.words):
        _refuse_global(reach, certain.words)
    copied: list[Copied] = []
    if not _MAY_SEED_ANY.isdisjoint(possible.words):
        return copied
    for key, (generator, names) in possible.found.items():
        if reductions.home_of(generator) or any(PICKED in name or _last_word(name) in seeded for name in names):
            continue
        state = places.checksum_of(generator)
        is_repeated = several or _sent.get(key, (None, None))[1] == state
        if is_repeated and key in certain.found and _is_drawn_from(certain.found[key], certain.words, possible.words):
            raise SerializationError(SAME_NUMBERS.format(certain.found[key].names[0]))
        copied.append(Copied(names[0], generator, state, is_repeated))
    _sent.update({id(each.generator): (each.generator, each.state) for each in copied})
    return copied


def _is_drawn_from(used: Found, certain: set[str], possible: set[str]) -> bool:
    """Whether a call that uses it draws from it. It may be only passed on or copied, or be replaced first.

    One of PyTorch is passed to the function that draws.
    """
    names, cls = {_last_word(name) for name in used.names}, type(used.obj)
    methods = {word.rpartition(".")[2] for word in certain if _last_word(word.rpartition(".")[0]) in names}
    draws = "spawn" in methods if cls.__name__ == "SeedSequence" else methods or cls.__module__.startswith("torch")
    is_spared = not possible.isdisjoint({*_MAKE_COPIES, *(f"{name}=" for name in names)})
    return bool(draws) and not is_spared and not is_jobs_own(used.obj)


def _refuse_global(reach: Reach, words: set[str]) -> None:
    for seeding, drawing in _GLOBAL.items():
        if reach.mentions(seeding) and (drawn := sorted(word for word in words if re.fullmatch(drawing, word))):
            module = next(name for name, source in reach.sources.items() if re.search(seeding, source))
            raise SerializationError(
                f"{module} seeds the generator of {drawn[0]} as it is imported, which each job does, so the calls "
                "would all draw the same numbers. Pass each call a seed, and seed the generator inside the call."
            )


def _last_word(name: str) -> str:
    return name.partition("[")[0].rpartition(".")[2]
