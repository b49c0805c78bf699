"""The names that a function's code uses."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

_GLOBAL_OPERATIONS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}


class Names(NamedTuple):
    globals: tuple[str, ...]
    all: tuple[str, ...]  # These include attributes and imported modules.
    texts: tuple[str, ...]  # The strings among its constants.


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """The names that some code uses, with the functions and classes that are defined inside it."""
    used = [each.argval for each in dis.get_instructions(code) if each.opname in _GLOBAL_OPERATIONS]
    own = Names(tuple(used), code.co_names, tuple(each for each in code.co_consts if type(each) is str))
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return Names(
        *(tuple(dict.fromkeys(name for names in kind for name in names)) for kind in zip(own, *inner, strict=True))
    )
