"""What data consists of, for its fingerprint.

As a rule that is what pickle would store. The exceptions are here: types whose pickles differ from one process to the
next, or with the layout of their memory.
"""

import dis
import functools
import hashlib
import itertools
import pickle
import sys
import typing
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle

from slurmfun._fingerprints.graph import Node
from slurmfun._modules.checksums import storage_bytes
from slurmfun._program.local_files import File, list_files
from slurmfun._program.pickling import reductions, sharing
from slurmfun._provision import file_digests

_ITEMS_AT_ONCE = 1 << 16


class Importable(NamedTuple):
    """An object that a job gets from a module."""

    module: str
    name: str


def take_apart(obj: Any) -> Node | Importable:
    cls = type(obj)
    if special := _BY_CLASS.get(cls) or _BY_NAME.get((str(cls.__module__).partition(".")[0], cls.__name__)):
        return special(obj)
    if cls in sharing.WEAK_CONTAINERS:
        return _node_of(obj, sharing.reduce_weak(obj))
    if reductions.is_member(obj):  # Pickle has only its name.
        attributes = {name: value for name, value in vars(obj).items() if not name.startswith("_")}
        return Node("member", (cls, obj._name_, obj._value_, attributes))
    if isinstance(obj, set | frozenset) and not reductions.pickles_itself(cls):
        return Node("set", (cls, Node("items", list(obj), is_ordered=False), obj.__getstate__()))
    return _reduced(obj)


def of_file(file: File) -> Node:
    listing = list_files(str(file.path))
    digests = file_digests.digests(listing)
    content = repr([(path, digests.get(path)) for path in listing.entries])
    return Node("file", (listing.name, hashlib.sha256(content.encode()).hexdigest()))


def _reduced(obj: Any) -> Node | Importable:
    reducer = cloudpickle.CloudPickler.dispatch_table.get(type(obj))
    reduced = reductions.reduce(obj) or (reducer(obj) if reducer else obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL))
    if isinstance(reduced, str):
        return Importable(pickle.whichmodule(obj, reduced), reduced)  # type: ignore[attr-defined]
    return _node_of(obj, reduced)


def _node_of(obj: Any, reduced: tuple[Any, ...]) -> Node:
    make, arguments, state, items, pairs, set_state = (*reduced, None, None, None, None)[:6]
    if str(type(obj).__module__).partition(".")[0] == "pandas":
        state = tuple(map(_without_cache, state)) if type(state) is tuple else _without_cache(state)
    return Node("object", (make, arguments, state, items and list(items), pairs and list(pairs), set_state))


def _without_cache(state: object) -> object:
    """pandas keeps what it has worked out about an object among the object's attributes."""
    if type(state) is not dict:
        return state
    return {name: each for name, each in state.items() if name not in ("_cache", "_readonly")}


def keywords(given: dict[str, Any]) -> Node:
    return Node("keywords", [part for name in sorted(given) for part in (name, given[name])])


def _partial(partial: functools.partial[Any]) -> Node:
    return Node("partial", (partial.func, partial.args, keywords(partial.keywords), vars(partial)))


def _buffer(buffer: Any) -> Node:
    view = memoryview(buffer)
    content = view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()
    return Node(type(buffer).__name__, (view.format, *(view.shape or ())), content=[content])


def _code(code: CodeType) -> Node:
    """Its file and its line numbers are left out. From Python 3.13 on, a class body stores one of those."""
    instructions = list(dis.get_instructions(code))
    steps = [
        (each.opname, each.argval if each.opcode in dis.hasconst else each.arg)
        for each, following in itertools.zip_longest(instructions, instructions[1:])
        if not (following and (following.opname, following.argval) == ("STORE_NAME", "__firstlineno__"))
    ]
    texts = [each for each in code.co_consts if type(each) is str]  # No instruction loads a docstring.
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    shape = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags, code.co_exceptiontable
    return Node("code", (*itertools.chain.from_iterable(steps), texts, names, shape))


def _array(array: Any) -> Node:
    """A view counts by what it shows. Padding, between fields or in a long double, may hold anything."""
    numpy, dtype = sys.modules["numpy"], array.dtype
    about = dtype, array.shape
    if dtype.names:
        return Node("array", (*about, *(array[name] for name in dtype.names)))
    if dtype.hasobject:
        return Node("array", (*about, array.ravel().tolist()))
    if dtype.char in "gG":
        return Node("array", (*about, *map(numpy.format_float_scientific, [*array.real.flat, *array.imag.flat])))
    return Node("array", about, content=_bytes_in_order(array) if array.nbytes else ())


def _bytes_in_order(array: Any) -> Iterator[Any]:
    if array.flags.c_contiguous:
        yield array.reshape(-1).view("u1")
    else:
        pieces = sys.modules["numpy"].nditer(array, ["external_loop", "buffered"], order="C", buffersize=_ITEMS_AT_ONCE)
        yield from (piece.tobytes() for piece in pieces)


def _long_double(number: Any) -> Node:
    return Node("scalar", (sys.modules["numpy"].asarray(number),))


def _frame(frame: Any) -> Node:
    """Pickle would store the blocks that pandas happens to keep the columns in."""
    columns = [_values(column) for _, column in frame.items()]
    return Node("frame", (type(frame), frame.columns, frame.index, frame.attrs, *columns))


def _series(series: Any) -> Node:
    return Node("series", (type(series), series.name, series.index, series.attrs, _values(series)))


def _values(series: Any) -> object:
    return series.to_numpy() if isinstance(series.dtype, sys.modules["numpy"].dtype) else series.array


def _arrow_array(array: Any) -> Node:
    """A slice of it has the buffers of the whole."""
    return Node("arrow", (type(array), array.dtype, array.tolist()))


def _torch_storage(storage: Any) -> Node:
    """Its pickle has its address in it."""
    return Node("storage", (getattr(storage, "dtype", None), str(storage.device)), content=[storage_bytes(storage)])


def _numba_state(pickled: Any) -> Node:
    """That of a compiled function has a random id in it."""
    return Node("numba", (pickled.ctor, keywords({k: v for k, v in pickled.states.items() if k != "uuid"})))


_BY_CLASS: dict[type, Callable[[Any], Node]] = {
    Node: lambda node: node,
    tuple: lambda items: Node("tuple", items),
    list: lambda items: Node("list", items.copy()),
    dict: lambda items: Node("dict", [*items, *items.values()]),  # A function can see the order, so it counts.
    set: lambda items: Node("set", list(items), is_ordered=False),
    frozenset: lambda items: Node("frozenset", list(items), is_ordered=False),
    bytes: _buffer,
    bytearray: _buffer,
    memoryview: _buffer,
    pickle.PickleBuffer: _buffer,
    functools.partial: _partial,
    CodeType: _code,
    # cloudpickle gives each of these a random id.
    typing.TypeVar: lambda each: Node("variable", (repr(each), each.__bound__, each.__constraints__)),
}
# These are known by their package and name, so that the package need not be imported.
_BY_NAME: dict[tuple[str, str], Callable[[Any], Node]] = {
    ("numpy", "ndarray"): _array,
    ("numpy", "longdouble"): _long_double,
    ("numpy", "clongdouble"): _long_double,
    ("pandas", "DataFrame"): _frame,
    ("pandas", "Series"): _series,
    ("pandas", "ArrowStringArray"): _arrow_array,
    ("torch", "TypedStorage"): _torch_storage,
    ("torch", "UntypedStorage"): _torch_storage,
    ("numba", "_CustomPickled"): _numba_state,
    # It also has the address of its class.
    ("pydantic", "Decorator"): lambda each: Node("validator", (each.cls_var_name, each.func, each.info)),
}
