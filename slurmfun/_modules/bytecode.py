"""The names that a function's code uses, and the modules that it imports."""

import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

ANY = "*"  # Code imports this if it works out the name of a module as it runs, so that any may be meant.
_GLOBAL_OPERATIONS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_FILLERS = ("PUSH_NULL", "EXTENDED_ARG")
_LOOPS = ("enumerate", "zip", "reversed")


class Names(NamedTuple):
    globals: tuple[str, ...]
    all: tuple[str, ...]  # These include attributes and imported modules.
    texts: tuple[str, ...]  # The strings among its constants.
    imports: tuple[tuple[str, tuple[str, ...]], ...]  # Each module as it is written, with the names taken from it.


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """The names that some code uses, with the functions and classes that are defined inside it."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    used = [each.argval for each in instructions if each.opname in _GLOBAL_OPERATIONS]
    texts = tuple(each for each in code.co_consts if type(each) is str)
    if "query" in code.co_names or "eval" in code.co_names:  # pandas looks a name up for `df.query("a > @LIMIT")`.
        used += re.findall(r"@(\w+)", " ".join(texts))
    own = Names(tuple(used), code.co_names, texts, tuple(_imports_in(instructions)))
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return Names(
        *(tuple(dict.fromkeys(name for names in kind for name in names)) for kind in zip(own, *inner, strict=True))
    )


def _imports_in(instructions: list[dis.Instruction]) -> Iterator[tuple[str, tuple[str, ...]]]:
    for at, each in enumerate(instructions):
        if each.opname == "IMPORT_NAME":
            level, names = instructions[at - 2 : at]
            yield "." * level.argval + each.argval, names.argval or ()
        elif each.opname.startswith("LOAD") and each.argval in ("import_module", "__import__"):
            following = [later.opname for later in instructions[at + 1 : at + 3]]
            if following not in (["LOAD_CONST", "PRECALL"], ["LOAD_CONST", "CALL"]):  # The name is not written out.
                yield ANY, ()


@functools.lru_cache(maxsize=4096)
def words_in(code: CodeType, *, is_certain: bool) -> frozenset[str]:
    """What some code says or, with `is_certain`, what it says outside its branches and inner functions.

    For `a.b.c` that is "a", "a.b", "a.b.c", ".b" and ".c". A method of a local variable is also there as "?.b". A text
    is there as its `repr`, a loop over something as "in a", and an assignment to a global or an attribute as "a=",
    unless it is in `__init__`.
    """
    words, chain, earlier = set(), "", ""
    for each in _outside_branches(code) if is_certain else dis.get_instructions(code):
        name = each.argval[-1] if each.opcode in dis.haslocal and type(each.argval) is tuple else each.argval
        if each.opname in _FILLERS:
            continue
        is_attribute = each.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
        if each.opname == "GET_ITER" or (name in ("values", "items") if is_attribute else earlier in _LOOPS):
            words.add(f"in {chain.rpartition('.')[2]}")
        if is_attribute:
            is_method = each.opname == "LOAD_METHOD" or "NULL" in each.argrepr
            words |= {f"?.{name}"} if is_method and chain in code.co_varnames else set()
            words |= {chain := f"{chain}.{name}", f".{name}"}
            continue
        if each.opname in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"):
            words |= {f"{name}="} if code.co_name != "__init__" and name not in code.co_cellvars else set()
        elif isinstance(name, CodeType) and (not is_certain or name.co_name.endswith(("comp>", "expr>"))):
            words |= words_in(name, is_certain=is_certain)
        is_variable = "LOAD" in each.opname and each.opcode not in dis.hasconst and type(name) is str
        earlier, chain = chain, name if is_variable else ""
        words.add(repr(name) if each.opcode in dis.hasconst and type(name) is str else chain)
    return frozenset(words)


def _outside_branches(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions that no jump passes over, as far as the first that may return. A loop's body is among them."""
    passed_until = 0
    for each in dis.get_instructions(code):
        if each.opname in ("RETURN_VALUE", "RETURN_CONST"):
            return
        if each.offset >= passed_until:
            yield each
        if "JUMP" in each.opname:
            passed_until = max(passed_until, each.argval)
