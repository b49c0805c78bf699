"""Fingerprints, by which the cache knows that two calls are the same.

A run has a *key*, which stands for its function, and each call has a fingerprint of its arguments. Equal things may now
and then get different fingerprints, which costs time. Different things must never get the same one.
"""

import functools
import hashlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterable
from types import FunctionType
from typing import Any, NamedTuple

from slurmfun._errors import OptionError, SerializationError, SubmitError
from slurmfun._fingerprints import contents, graph
from slurmfun._fingerprints.facts import Fact, FactList, is_code, qualified_name
from slurmfun._fingerprints.graph import Hasher, Node
from slurmfun._fingerprints.sources import ModuleDigests
from slurmfun._format.fingerprints import FINGERPRINT_BYTES
from slurmfun._format.settings import Environment, Policy
from slurmfun._modules import modules, statements
from slurmfun._modules.ownership import script
from slurmfun._modules.uses import Uses
from slurmfun._program import process_settings, values
from slurmfun._program.inputs import Handle, target_of
from slurmfun._program.local_files import File
from slurmfun._program.pickling.definitions import closure_of, short_name

_MOST_FACTS_EXPLAINED = 2000


class Identity(NamedTuple):
    """What the cache knows a run's function by."""

    family: str  # It stands for the function's name, and so leads to earlier versions of it.
    key: str
    facts: dict[str, str]  # Short digests by name, code first. They serve only to explain a miss.


def _key_of(digests: dict[str, str]) -> str:
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()[:32]


class Fingerprinter:
    """Takes the fingerprints of one map. With `inputs_may_change`, reading a call may change the one before it."""

    def __init__(
        self,
        *,
        counts_code: bool,
        inputs_may_change: bool = False,
        name_input: Callable[[Handle | File], object] | None = None,
    ) -> None:
        """`name_input` says what a handle or a File counts as, if that is not what the cache knows it by."""
        self._name_input = name_input
        self.calls = bytearray()
        self.files: dict[str, int] = {}  # For the path of each `File`, how many equal ones have come before it.
        self._counts_code = counts_code
        self._sources = ModuleDigests()
        self._inputs_may_change = inputs_may_change
        self._hasher = Hasher(self._take_apart)
        self._occurrences: dict[bytes, int] = {}
        self._seen_in_calls: dict[str, object] = {}
        self._files: dict[File, Node] = {}
        self._equal_files = Counter[tuple[Any, ...]]()
        self._in_progress: set[int] = set()
        self._listing: set[str] = set()

    def add_call(self, row: tuple[Any, ...]) -> None:
        kwargs = getattr(row, "kwargs", {})
        if values.NUMBERS.issuperset(map(type, (*row, *kwargs.values()))):  # They can name nothing, and never fail.
            digest = graph.digest_of_atoms((tuple(row), sorted(kwargs.items())))
        else:
            digest = self._digest_of_row(row)
        if earlier := self._occurrences.get(digest, 0):  # The k-th of equal calls matches only the k-th.
            self.calls += hashlib.sha256(b"%s%d" % (digest, earlier)).digest()[:FINGERPRINT_BYTES]
        else:
            self.calls += digest[:FINGERPRINT_BYTES]
        self._occurrences[digest] = earlier + 1
        if self._inputs_may_change:
            self._hasher.forget()

    def _digest_of_row(self, row: tuple[Any, ...]) -> bytes:
        try:
            return self._digest_of_call(tuple(row), getattr(row, "kwargs", {}), is_plain=values.is_plain(row))
        except Exception as error:
            call, named = len(self.calls) // FINGERPRINT_BYTES, {**dict(enumerate(row)), **getattr(row, "kwargs", {})}
            if isinstance(error, OptionError | SubmitError):
                raise  # A File is missing, or cannot be read.
            raise self._error({f"argument {name!r} of call {call}": each for name, each in named.items()}) from error

    def _digest_of_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_plain: bool) -> bytes:
        given = (*args, *kwargs.values())
        if is_plain and not self._named_in_script(given) and not (self._counts_code and self._sources.named_by(given)):
            return graph.digest_of_atoms((args, sorted(kwargs.items())))
        return self._hasher.digest(Node("call", (args, contents.keywords(kwargs))))

    def identify(
        self,
        function: Any,
        initializer: FunctionType | None,
        environment: Environment,
        policy: Policy,
        ranks: object = None,
    ) -> Identity:
        """This comes after the calls, as the pickling of the function does. `ranks` is what decides their number."""
        inner = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        name, found = qualified_name(inner), self._facts_of(function, initializer)
        found.add_data("the name of the function", repr(name))
        found.add_data("cache=", policy.cache)
        found.add_data("the number of ranks", ranks)
        self._add_surroundings(found, environment)
        facts = self._counted(found.facts(with_surroundings=True))
        digests = self._digests({name: fact.value for name, fact in facts.items()})
        explained = self._digests(self._seen_in_calls.copy()) | digests
        order = sorted(explained, key=lambda name: name in facts and not facts[name].is_code)
        family = hashlib.sha256(ascii(name).encode()).hexdigest()[:16]
        return Identity(family, _key_of(digests), {name: explained[name][:8] for name in order[:_MOST_FACTS_EXPLAINED]})

    def digest_of_function(self, function: Any, initializer: FunctionType | None) -> str:
        """A digest of its code and data alone, whatever the options are."""
        facts = self._facts_of(function, initializer).facts(with_surroundings=True)
        return _key_of(self._digests({name: fact.value for name, fact in facts.items()}))

    def _facts_of(self, function: Any, initializer: FunctionType | None) -> FactList:
        found = self._new_list()
        found.follow(short_name(function), function)
        if initializer:
            held = closure_of(initializer)
            found.follow("the initializer", held["function"])
            if arguments := held["arguments"]:
                found.add_data("initargs", arguments)
        return found

    def digest_of_module(self, path: str) -> str | None:
        """That of its syntax tree, if the function or an argument has led to it. To parse any other is not worth it."""
        return self._sources.summary(path, "").digest if path in self._sources.read else None

    def has_seen_other_code(self, stored: Iterable[tuple[str, bytes | bytearray]]) -> bool:
        """Whether one of these files was edited between being fingerprinted and being stored for the jobs."""
        return self._counts_code and any(self._sources.read.get(path, content) != content for path, content in stored)

    def _add_surroundings(self, found: FactList, environment: Environment) -> None:
        found.add_imports(statements.read().imports_for_effect)
        found.add_code("the version of Python", sys.version_info[:2])
        found.add_code("python=", environment.python)
        found.add_code("packages=", bool(environment.packages))  # Each call's record has the libraries that it used.
        found.add_code("setup=", environment.setup)
        found.add_code("env=", contents.keywords(environment.env))
        if context := process_settings.capture().get("decimal"):
            found.add_data("the decimal context", context)
        for relative, origin in (file for path in environment.ship or () for file in modules.shipped_files(path)):
            if origin != self._sources.script:
                found.add_code(f"{relative} in ship=", self._sources.summary(relative, origin).digest_as_program)
        # Classes travel with the function, so jobs get them as they are now, whatever they were at each call.
        if self._inputs_may_change:
            earlier, self._hasher = self._hasher, Hasher(self._take_apart)
            classes = [known.obj for known in earlier.classes.values()]
            if any(self._hasher.digest(cls) != earlier.digest(cls) for cls in classes):
                found.add_data("a class that changed while the input was read", os.urandom(16))

    def _digests(self, named: dict[str, object]) -> dict[str, str]:
        try:
            return {name: self._hasher.digest(value).hex() for name, value in named.items()}
        except Exception as error:
            raise self._error(named) from error

    def _error(self, named: dict[str, object]) -> SerializationError:
        advice = "Pass something that it can be made from, or leave out cache=."
        for name, value in named.items():
            try:
                Hasher(self._take_apart).digest(value)
            except Exception as error:
                what = f"{name}, a {type(value).__name__},"
                return SerializationError(f"{what} cannot be fingerprinted for the cache: {error}. {advice}")
        return SerializationError(f"{' or '.join(named)} cannot be fingerprinted for the cache. {advice}")

    def _new_list(self) -> FactList:
        return FactList(self._sources, self._digest_if_possible, self._listing)

    def _digest_if_possible(self, value: object) -> object:
        if id(value) in self._in_progress:
            return None
        self._in_progress.add(id(value))
        try:
            return Hasher(self._take_apart).digest(value)
        except Exception:
            return qualified_name(value)
        finally:
            self._in_progress.remove(id(value))

    def _take_apart(self, obj: Any) -> Node:
        if self._name_input and issubclass(type(obj), Handle | File):
            return Node("input", (self._name_input(obj),))
        if issubclass(type(obj), Handle):
            run, call, _ = target_of(obj)
            return Node("input", (run.fingerprint(call),))
        if type(obj) is File:
            return self._file(obj)
        node = obj if is_code(obj) else contents.take_apart(obj)
        if type(node) is not Node:
            return self._definition(node)
        # A library may import what a string names, as Hydra does with "models.Big".
        if in_script := self._named_in_script(node.children):
            node = node._replace(children=[*node.children, Node("named", in_script)])
        if self._counts_code and (texts := self._sources.named_by(node.children)):
            (uses := Uses()).add_texts(texts)
            self._seen_in_calls |= (files := self._sources.digests(uses))
            node = node._replace(kind=f"{node.kind} with {sorted(files.items())}")
        return node

    def _file(self, file: File) -> Node:
        """It is read once, as the pickler lists it once. Its name counts too, since the function can see that.

        Equal files in several folders are told apart by their order, since a call may use what lies beside its own.
        """
        if file not in self._files:
            node = contents.of_file(file)
            self.files[os.path.normpath(file.path)] = earlier = self._equal_files[tuple(node.children)]
            self._equal_files[tuple(node.children)] += 1
            self._files[file] = node = Node("equal file", (node, earlier)) if earlier else node
            self._seen_in_calls[os.path.relpath(file.path)] = node
        return self._files[file]

    def _definition(self, obj: Any) -> Node:
        """One that is made inside a function has no name of its own, so its code counts even under a label."""
        name, found = qualified_name(obj), self._new_list()
        found.follow(name.rpartition(".")[2], obj)
        facts = self._counted(found.facts(), also=found.local_code if "<locals>" in name else ())
        self._seen_in_calls |= {name: fact.value for name, fact in facts.items() if fact.is_code}
        return Node(
            f"definition of {name}", (contents.keywords({repr(name): fact.value for name, fact in facts.items()}),)
        )

    def _counted(self, facts: dict[str, Fact], also: Container[str] = ()) -> dict[str, Fact]:
        return {name: fact for name, fact in facts.items() if self._counts_code or not fact.is_code or name in also}

    def _named_in_script(self, values: Iterable[object]) -> list[object]:
        texts = (each for each in values if type(each) is str and each.startswith(("__main__.", "__main__:")))
        return [script().get(text[len("__main__.") :].partition(".")[0]) for text in texts]
