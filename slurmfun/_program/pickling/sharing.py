"""Objects that show or hold something else without owning it: array views, dict views and weak containers.

Pickle makes a separate copy of a view. That is right if the view travels alone. If what it shows travels too, a change
to one must be seen in the other. And the members of a weak container would die in the job if nothing else held them.
Which is the case is known only once the whole value has been pickled, so it may have to be pickled a second time.
"""

import gc
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from types import MappingProxyType, SimpleNamespace
from typing import Any

from slurmfun._modules import ownership
from slurmfun._program import rebuilding

WEAK_CONTAINERS = (weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_DICT_VIEWS = {"dict_keys", "dict_values", "dict_items", "odict_keys", "odict_values", "odict_items"}
_NAMES = {"ndarray", "mappingproxy", *_DICT_VIEWS, *(cls.__name__ for cls in WEAK_CONTAINERS)}
_MOST_COMPARED = 100  # Of more interleaved arrays than this, such as the columns of a table, only the first count.
_NEGLIGIBLE_BYTES = 1 << 16

Links = dict[int, tuple[Any, ...]]  # For the id of each view, how it is to be pickled.


def is_view(cls: type) -> bool:
    return cls.__name__ in _NAMES and cls.__module__ in ("builtins", "numpy", "weakref", "_weakrefset")


def reduce_weak(container: Any, held: Container[int] = ()) -> tuple[Any, ...]:
    """Members that are not `held` by anything else that travels are kept alive by the container."""
    is_set = isinstance(container, weakref.WeakSet)
    contents = list(container if is_set else container.items())
    weak = contents if is_set else [item[isinstance(container, weakref.WeakValueDictionary)] for item in contents]
    kept = [member for member in weak if id(member) not in held]
    return type(container), (), (contents, kept), None, None, rebuilding.fill_weak


def shown_by(view: Any) -> object:
    if type(view).__name__ == "ndarray":
        return view.base
    return None if isinstance(view, WEAK_CONTAINERS) else gc.get_referents(view)[0]


def find_links(
    views: list[Any],
    pickled: Container[int],
    is_there: Callable[[object], bool],
    roots: Iterable[object],
    *,
    always: bool,
) -> Links:
    """`pickled` has the ids of all that was pickled with these views, and `roots` lead to them.

    `is_there` says whether the other side has an object from before. Unless `always`, arrays stay separate copies if
    they show only a small part of the memory that they span. That is for arguments and results, which are copies.
    """
    links: Links = {}
    arrays, weak = [], []
    for view in views:
        if type(view).__name__ == "ndarray":
            arrays.append(view)
        elif isinstance(view, WEAK_CONTAINERS):
            weak += [view] if len(view) else []
        elif id(shown := shown_by(view)) in pickled or is_there(shown):
            method = type(view).__name__.partition("_")[2]
            links[id(view)] = (operator.methodcaller(method) if method else MappingProxyType), (shown,)
    overlapping = [array for group in _overlapping(arrays) for array in group]
    if weak or overlapping:
        held = ownership.held_by_user(roots)
        links |= {id(container): reduce_weak(container, held) for container in weak}
        for group in _overlapping([array for array in overlapping if id(array) in held]):
            links |= _link_arrays(group, always=always)
    return links


def _bounds(array: Any) -> tuple[int, int]:
    start = array.__array_interface__["data"][0]
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    return start + sum(min(0, each) for each in reaches), start + sum(max(0, each) for each in reaches) + array.itemsize


def _overlapping(arrays: list[Any]) -> Iterator[list[Any]]:
    """Groups of arrays that lie in the same stretch of memory."""
    if all(array.base is None for array in arrays):
        return
    groups: list[list[Any]] = []
    end = 0
    for (start, stop), array in sorted(((_bounds(a), a) for a in arrays if a.nbytes), key=operator.itemgetter(0)):
        if start >= end:
            groups.append([])
        groups[-1].append(array)
        end = max(end, stop)
    yield from (group for group in groups if len(group) > 1)


def _link_arrays(group: list[Any], *, always: bool) -> Links:
    """Their stretch of memory is pickled once, and each array becomes a view of it."""
    numpy = sys.modules["numpy"]
    start, stop = min(_bounds(array)[0] for array in group), max(_bounds(array)[1] for array in group)
    copies = sum(array.nbytes for array in group)
    pairs = itertools.combinations(group[:_MOST_COMPARED], 2)
    if stop - start > copies and not any(numpy.shares_memory(*pair) for pair in pairs):
        return {}
    if stop - start > 2 * copies + _NEGLIGIBLE_BYTES and not always:
        return {}
    interface = {"version": 3, "data": (start, False), "shape": (stop - start,), "typestr": "|u1"}
    if any(array.dtype.hasobject for array in group):
        owner = group[0] if group[0].base is None else group[0].base
        if getattr(owner, "dtype", None) != object:  # noqa: E721 - Records with objects in them cannot be laid out anew.
            return {}
        interface |= {"shape": ((stop - start) // owner.itemsize,), "typestr": "|O"}
    memory = numpy.asarray(SimpleNamespace(__array_interface__=interface, owners=group))
    return {
        id(array): (
            rebuilding.array_view,
            (memory, array.ctypes.data - start, array.shape, array.dtype, array.strides, array.flags.writeable),
        )
        for array in group
    }
