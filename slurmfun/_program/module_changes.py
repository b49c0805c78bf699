"""Noticing that the script has changed a value in one of the user's modules, which a job would import afresh."""

import ast
import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Container, Iterator
from types import ModuleType

from slurmfun._program.script import users_names

_MOST_BYTES = 200_000  # Parsing a larger file would make `map` slow.
_READING_METHODS = {"get", "items", "keys", "values", "copy", "index", "count"}


def warnings(files: dict[str, bytes], used_names: Container[str]) -> Iterator[str]:
    """For the modules that the script has imported itself. `used_names` are the globals that travel anyway."""
    names = users_names()
    imported = {each.__name__ if type(each) is ModuleType else _module_of(each) for each in names.values()}
    travelling = {id(value) for name, value in names.items() if name in used_names and type(value) in (dict, list, set)}
    for path, source in files.items():
        name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        if not path.endswith(".py") or len(source) > _MOST_BYTES or imported.isdisjoint({name, name.partition(".")[0]}):
            continue
        live = getattr(sys.modules.get(name), "__dict__", {})
        for variable, value in _constants(source).items():
            if variable in live and id(live[variable]) not in travelling and _differs(live[variable], value):
                yield (
                    f"{name}.{variable} has another value here than the one that {path} gives it. A job imports the "
                    "module afresh, and gets the file's value. Pass yours as an argument, or set it in an initializer."
                )


def _module_of(value: object) -> object:
    return value.__module__ if isinstance(value, type) or type(value) is type(_module_of) else None


def _differs(live: object, literal: object) -> bool:
    with contextlib.suppress(Exception):
        return type(live) is not type(literal) or bool(live != literal)
    return True


@functools.lru_cache(maxsize=256)
def _constants(source: bytes) -> dict[str, object]:
    """The top-level names to which a module gives a literal value, and which it never seems to change."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    changes = Counter(name for node in ast.walk(tree) for name in _changed_by(node))
    passed = {each.id for node in ast.walk(tree) if isinstance(node, ast.Call) for each in _arguments(node)}
    constants = {}
    for node in tree.body if "*" not in changes else ():
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(target, ast.Name) and changes[target.id] == 1:
            with contextlib.suppress(ValueError, TypeError):
                value = ast.literal_eval(node.value)  # type: ignore[arg-type]
                # An empty container is there to be filled, in one of more ways than can be seen here.
                if not isinstance(value, dict | list | set) or (value and target.id not in passed):
                    constants[target.id] = value
    return constants


def _changed_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.alias | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield getattr(node, "asname", None) or node.name
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr not in _READING_METHODS:
        yield from _root_of(node.func)
    elif isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        yield from _root_of(node)


def _root_of(node: ast.AST) -> list[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return [node.id] if isinstance(node, ast.Name) else []


def _arguments(call: ast.Call) -> list[ast.Name]:
    return [each for each in (*call.args, *(keyword.value for keyword in call.keywords)) if isinstance(each, ast.Name)]
