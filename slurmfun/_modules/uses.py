"""Reading a module's source or a function's bytecode, to see what else it may use."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from slurmfun._modules import module_files, modules
from slurmfun._modules.bytecode import ANY, names_in

COMMAND_LINE_WORDS = {
    *("argv", "orig_argv", "parse_args", "parse_known_args", "parse_intermixed_args", "parse_known_intermixed_args"),
    *("from_cli", "parse_args_into_dataclasses", "cli_parse_args", "LightningCLI"),
}
COMMAND_LINE_LIBRARIES = {"click", "typer", "fire", "tyro", "docopt", "jsonargparse", "simple_parsing", "fileinput"}

_NAME = re.compile(r"\.*[^\W\d]\w*([.:]\w+)*[.:]?")  # One that ends in a dot may be the start of an f-string.
_LONGEST_NAME = 300
_UNPICKLERS = {"pickle", "cloudpickle", "dill", "joblib", "torch"}


def is_name(text: str) -> bool:
    return len(text) < _LONGEST_NAME and bool(_NAME.fullmatch(text))


@dataclass
class Uses:
    imported: set[str] = field(default_factory=set)  # Full names, which may go on to something inside the module.
    words: set[str] = field(default_factory=set)  # The variables and attributes that it mentions.
    texts: set[str] = field(default_factory=set)  # Strings that look like names, such as "models.Big".
    functions: dict[str, frozenset[str]] = field(default_factory=dict)  # Their words count once their name does.

    def add_texts(self, texts: Iterable[str]) -> None:
        self.texts.update(names := list(filter(is_name, texts)))
        self.words.update(re.split("[.:]", name)[-1] for name in names if "." in name or ":" in name)

    def update(self, other: Uses) -> None:
        self.imported |= other.imported
        self.words |= other.words
        self.texts |= other.texts
        self.functions |= {name: words.union(self.functions.get(name, ())) for name, words in other.functions.items()}
        while called := self.words & self.functions.keys():
            self.words.update(*(self.functions.pop(name) for name in called))

    @property
    def reads_command_line(self) -> bool:
        return bool(self.words & COMMAND_LINE_WORDS or module_files.top_level(self.imported) & COMMAND_LINE_LIBRARIES)

    @property
    def unpickles(self) -> bool:
        """A pickle may name any class."""
        has_unpickler = any(name.partition(".")[0] in _UNPICKLERS for name in self.imported)
        return "read_pickle" in self.words or (has_unpickler and not self.words.isdisjoint({"load", "loads"}))


class Summary(NamedTuple):
    digest: str
    digest_as_program: str  # This has the block below `if __name__ == "__main__":` in it too.
    uses: Uses
    has_classes: bool = False


def of_file(path: str, content: bytes) -> Summary:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        if path.endswith(".py"):
            return _of_module(path, content)
    uses, digest = Uses(), hashlib.sha256(content).hexdigest()  # A file of settings may name a class.
    uses.add_texts(name.decode() for name in re.findall(rb"\b\w+(?:[.:]\w+)+", content[: modules.MAX_DATA_FILE_BYTES]))
    return Summary(digest, digest, uses)


@functools.lru_cache(maxsize=1024)
def _of_module(path: str, source: bytes) -> Summary:
    tree, uses = ast.parse(source), Uses({ANY}.intersection(module_files.imported_in(source)))
    whole, package = _digest(tree), os.path.dirname(path).replace("/", ".")
    for node in tree.body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            node.body = []  # An import does not run this.
        if isinstance(node, ast.FunctionDef) and not node.decorator_list:
            uses.functions[node.name] = frozenset(_words_in(node))
            uses.words.update(_words_in(node.args))
        else:
            uses.words.update(_words_in(node))
    for inner in (nodes := list(ast.walk(tree))):
        match inner:
            case ast.Import() | ast.ImportFrom():
                uses.imported.update(module_files.imported_in(ast.unparse(inner).encode(), package))
            case ast.Subscript(ast.Attribute(attr="modules"), ast.Constant("__main__")):
                uses.imported.add("__main__")
            case ast.Constant(str(text)):
                uses.add_texts([text])
    # `import_module` takes relative names, and `from package import *` imports the modules that `__all__` names.
    for text in uses.texts:
        if text.startswith(".") or (path.endswith("/__init__.py") and "__all__" in uses.words):
            uses.imported.update(module_files.full_names(text if text.startswith(".") else f".{text}", (), package))
    return Summary(_digest(tree), whole, uses, any(isinstance(node, ast.ClassDef) for node in nodes))


def _words_in(node: ast.AST) -> Iterator[str]:
    for inner in ast.walk(node):
        match inner:
            case ast.alias(word) | ast.Attribute(attr=word) | ast.Name(word):
                yield word
            case ast.FunctionDef(word) | ast.ClassDef(word):
                yield word


def _digest(tree: ast.AST) -> str:
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()


@functools.lru_cache(maxsize=4096)
def of_code(code: CodeType, package: str) -> Uses:
    names = names_in(code)
    uses = Uses(set(module_files.imported_by(code, package)), set(names.all))
    uses.add_texts(names.texts)
    return uses


def chosen_names(source: bytes) -> set[str]:
    """The globals of a script whose values may be chosen as it runs: those that it assigns, or binds more than once."""
    bindings: Counter[str] = Counter()
    waiting: list[ast.AST] = [ast.parse(source)]
    for node in waiting:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                bindings[name] += 1
                bindings.update(
                    2 * [name for each in ast.walk(node) if isinstance(each, ast.Global) for name in each.names]
                )
                continue
            case ast.alias(name, alias):
                bindings[alias or name] += 1
            case ast.Name(name, ast.Store()):
                bindings[name] += 2
        waiting += ast.iter_child_nodes(node)
    return {name for name, count in bindings.items() if count > 1}
