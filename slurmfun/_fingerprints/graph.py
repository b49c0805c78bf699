"""Hashing a graph of objects by its content, whichever of them are shared, and however deep or circular it is.

An object's digest is made from those of its children. Objects that lead to each other have no such order, so they are
found with Tarjan's algorithm for strongly connected components, and are hashed together.
"""

import hashlib
import marshal
from collections.abc import Callable, Iterable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

ATOMS = frozenset({int, float, complex, bool, type(None), str})

_MARSHAL_VERSION = 2  # Later versions note which objects are shared. Floats are written bit for bit.
_WORTH_KEEPING = 256  # The digest of an object with this many children or bytes, all told, is kept for later.
_MOST_REFINEMENTS = 12
_IN_THE_CYCLE, _DIGEST = b"\0", b"\1"  # No marshalled value starts with either.


class Node(NamedTuple):
    """What an object consists of. A child may be another Node."""

    kind: str
    children: Sequence[object] = ()
    is_ordered: bool = True
    content: Iterable[Any] = ()  # Buffers, which count as one string of bytes.


class _Known(NamedTuple):
    obj: object  # This keeps its id from being used again.
    digest: bytes
    size: int


class _Visit:
    __slots__ = ("head", "inner", "lowest", "node", "number", "obj", "remaining", "size")

    def __init__(self, obj: object, node: Node, number: int) -> None:
        self.obj, self.node, self.size = obj, node, len(node.children)
        self.number = self.lowest = number  # `lowest` is the earliest unfinished object that it leads back to.
        self.inner = [child for child in node.children if type(child) not in ATOMS]
        self.remaining = iter(self.inner)
        content = hashlib.sha256()
        for buffer in node.content:
            content.update(buffer)
            self.size += len(buffer)
        self.head = _atom((node.kind, node.is_ordered, content.digest()))


class Hasher:
    """Large objects, functions and classes are hashed once, so they must not change until `forget` is called."""

    def __init__(self, take_apart: Callable[[Any], Node]) -> None:
        self._take_apart = take_apart
        self._known: dict[int, _Known] = {}
        self.classes: dict[int, _Known] = {}

    def digest(self, obj: object) -> bytes:
        root, before = Node("value", (obj,)), len(self._known)
        self._walk(root)
        digest = self._known.pop(id(root)).digest
        for key, known in [self._known.popitem() for _ in range(len(self._known) - before)]:
            if isinstance(known.obj, type):
                self.classes[key] = self._known[key] = known
            elif known.size >= _WORTH_KEEPING or isinstance(known.obj, FunctionType | BuiltinFunctionType):
                self._known[key] = known
        return digest

    def forget(self) -> None:
        """Of what has been hashed so far, only the classes are still taken to be as they were."""
        self._known = self.classes.copy()

    def _walk(self, root: Node) -> None:
        path = [_Visit(root, self._take_apart(root), 0)]
        unfinished = {id(root): path[0]}
        while path:
            visit = path[-1]
            for child in visit.remaining:
                if earlier := unfinished.get(id(child)):
                    visit.lowest = min(visit.lowest, earlier.number)
                elif id(child) not in self._known:
                    path.append(_Visit(child, self._take_apart(child), len(unfinished)))
                    unfinished[id(child)] = path[-1]
                    break
            else:
                path.pop()
                if visit.lowest < visit.number:
                    path[-1].lowest = min(path[-1].lowest, visit.lowest)
                else:
                    self._finish([unfinished.popitem()[1] for _ in range(len(unfinished) - visit.number)][::-1])

    def _finish(self, component: list[_Visit]) -> None:
        known = self._known
        digests = {id(visit.obj): self._own_digest(visit) for visit in component}
        size = sum(visit.size for visit in component)
        size += sum(known[id(child)].size for visit in component for child in visit.inner if id(child) in known)
        if len(component) > 1:
            digests = _digests_in_cycle(component, digests)
        for visit in component:
            known[id(visit.obj)] = _Known(visit.obj, digests[id(visit.obj)], min(size, _WORTH_KEEPING))

    def _own_digest(self, visit: _Visit) -> bytes:
        """It leaves out the children that lead back to the object."""
        node = visit.node
        if node.is_ordered and not visit.inner:
            return _hash(visit.head, _atom(tuple(node.children)))
        parts = [_atom(child) if type(child) in ATOMS else self._reference(child) for child in node.children]
        return _hash(visit.head, b"".join(parts if node.is_ordered else sorted(parts)))

    def _reference(self, child: object) -> bytes:
        known = self._known.get(id(child))
        return _DIGEST + known.digest if known else _IN_THE_CYCLE


def _digests_in_cycle(component: list[_Visit], own: dict[int, bytes]) -> dict[int, bytes]:
    """The objects are numbered, and each digest is made from the whole numbered graph and one of those numbers.

    So unequal graphs never get the same digests. For equal graphs to get them, the numbering must follow from the
    content alone. Objects are therefore told apart by what they lead to, until that tells no more of them apart.
    """
    edges = {id(visit.obj): [id(child) for child in visit.inner if id(child) in own] for visit in component}
    unordered = [id(visit.obj) for visit in component if not visit.node.is_ordered]
    marks = own
    for _ in range(_MOST_REFINEMENTS):
        for key in unordered:
            edges[key].sort(key=marks.__getitem__)
        finer = {key: _hash(marks[key], *(marks[child] for child in edges[key])) for key in edges}
        if len(set(finer.values())) == len(set(marks.values())):
            break
        marks = finer
    order = [min(marks, key=marks.__getitem__)]
    numbers = {order[0]: 0}
    for key in order:
        for child in edges[key]:
            if child not in numbers:
                numbers[child] = len(order)
                order.append(child)
    whole = _hash(_atom([(own[key], [numbers[child] for child in edges[key]]) for key in order]))
    return {key: _hash(whole, _atom(number)) for key, number in numbers.items()}


def digest_of_atoms(value: tuple[Any, ...]) -> bytes:
    """This is far quicker than a Hasher, but only for tuples and lists that end in atoms."""
    return hashlib.sha256(b"atoms" + marshal.dumps(value, _MARSHAL_VERSION)).digest()


def _atom(value: Any) -> bytes:
    return marshal.dumps(value, _MARSHAL_VERSION)


def _hash(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()
