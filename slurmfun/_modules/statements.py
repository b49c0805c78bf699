"""What only the script's text can tell: which imports are there for their effect, and how it sets libraries up."""

import ast
import contextlib
import functools
import linecache
import re
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from slurmfun._modules import module_files, ownership
from slurmfun._modules.bytecode import names_in
from slurmfun._modules.import_hook import is_being_imported
from slurmfun._modules.ownership import is_users_script, script

_REGISTERS = re.compile(
    r"(^|[._])register(?!_at_fork)|^(copyreg\.pickle|mimetypes\.add_type|torch\.[\w.]*add_safe_globals)$|^yaml\.[\w.]*add_"
)
# What is registered with these belongs to the driver's process, or is sent as it is now.
_NOT_REPEATED = {"atexit", "faulthandler", "sys", "os", "builtins", "omegaconf", "slurmfun"}
_TOP_LEVEL = "<module>"


class Registration(NamedTuple):
    """A statement such as `gym.register(...)`, or a decorator such as `@register_dataclass`."""

    text: str
    library: str
    code: CodeType  # That of a function which repeats it.
    scope: str  # The name of the function that it is in, or "<module>".
    line: int  # This is 0 in a notebook's earlier cells.


class Statements(NamedTuple):
    imports_for_effect: list[str]
    registrations: list[Registration]
    assignments: list[str]  # The attributes of modules that it assigns to, by their full names, as in "mpmath.mp.dps".
    variables: set[str]  # The environment variables that it sets.

    def made_so_far(self) -> Iterator[Registration]:
        """The registrations that the script has passed, and that use nothing but its globals."""
        frames = _scripts_frames() if self.registrations else {}
        for each in self.registrations:
            if frame := frames.get(each.scope):
                is_local = not {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}.isdisjoint(each.code.co_names)
                yield from [each] if each.line < frame.f_lineno and not is_local else []
            elif each.scope == _TOP_LEVEL:  # The script has come to its end.
                yield each


class _ImportStatement(NamedTuple):
    name: str  # What it binds.
    target: str  # The full name of that.
    imported: str


def _scripts_frames() -> dict[str, FrameType]:
    """By name, the script's functions that its main thread is in."""
    frames, frame = {}, sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        if frame.f_globals is script():
            frames[frame.f_code.co_qualname] = frame
        frame = frame.f_back
    return frames


def read() -> Statements:
    """The statements of the script or notebook. Only imports that have really been made count."""
    names = script() if is_users_script() else {}
    if "get_ipython" in names:
        return _read(tuple(names.get("In", ())), len(sys.modules))
    return _read(_source_of(names.get("__file__")), len(sys.modules))


@functools.cache
def _source_of(file: str | None) -> tuple[str, ...]:
    return ("".join(linecache.getlines(file)),) if file else ()


@functools.lru_cache(maxsize=1)
def _read(sources: tuple[str, ...], module_count: int) -> Statements:
    trees = [each for each in map(_parse, sources) if each]
    nodes = [node for _, walked in trees for node in walked]
    imports = list(_imports_in(nodes))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    unused = [
        _module_in(each.imported)
        for each in imports
        if each.name not in used
        or (each.target != each.imported and each.imported.rpartition(".")[2] not in attributes)
    ]
    targets = _targets(imports)
    libraries = {name: target for name, target in targets.items() if not ownership.is_users(target)}
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    assigned = (_full_name(node, targets) for node in stored if isinstance(node, ast.Attribute))
    return Statements(
        [name for name in dict.fromkeys(unused) if name and name.partition(".")[0] not in ("slurmfun", "__future__")],
        _standing_registrations([tree for tree, _ in trees], libraries),
        [name for name in dict.fromkeys(assigned) if name],
        set(_variables_in(nodes)),
    )


@functools.lru_cache(maxsize=4096)
def _parse(source: str) -> tuple[ast.Module, list[ast.AST]] | None:
    with contextlib.suppress(SyntaxError, ValueError):
        tree = ast.parse(source)
        kinds = (ast.Import, ast.ImportFrom, ast.Name, ast.Attribute, ast.Subscript, ast.Call)
        return tree, [node for node in ast.walk(tree) if isinstance(node, kinds)]
    return None


def _imports_in(nodes: list[ast.AST]) -> Iterator[_ImportStatement]:
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                module = "." * node.level + (node.module or "")
                for full in module_files.full_names(module, [alias.name], script().get("__package__") or "")[1:]:
                    yield _ImportStatement(alias.asname or alias.name, full, full)
            else:
                top = alias.name.partition(".")[0]
                yield _ImportStatement(alias.asname or top, alias.name if alias.asname else top, alias.name)


def _targets(imports: list[_ImportStatement]) -> dict[str, str]:
    """The full name of what each imported name stands for."""
    found: dict[str, str] = {}
    for each in imports:
        module = each.target.removesuffix(".*")
        starred = getattr(sys.modules.get(module), "__dict__", {}).copy() if each.name == "*" else {}
        found |= {name: f"{module}.{name}" for name, value in starred.items() if script().get(name) is value}
        found[each.name] = each.target
    return found


def _module_in(imported: str) -> str | None:
    """The module that an import has loaded. None if it has not been run to its end."""
    module, _, name = imported.rpartition(".")
    if is_being_imported(sys.modules.get(imported) or sys.modules.get(module)):  # It is what submits the calls.
        return None
    if sys.modules.get(imported):
        return imported
    return module if name in getattr(sys.modules.get(module), "__dict__", ()) or name == "*" else None


def _full_name(node: ast.AST, libraries: dict[str, str]) -> str:
    """As in `jax.config.update`, for an expression that leads into a library. It is empty for any other."""
    if isinstance(node, ast.Attribute):
        return (owner := _full_name(node.value, libraries)) and f"{owner}.{node.attr}"
    full = libraries.get(node.id, "") if isinstance(node, ast.Name) else ""
    return "" if full.partition(".")[0] in _NOT_REPEATED else full


def _standing_registrations(trees: list[ast.Module], libraries: dict[str, str]) -> list[Registration]:
    """One that uses a name which is later given another value cannot be repeated, and is left out."""
    found: dict[str, Registration] = {}
    for tree in trees:
        for scope, node in _statements_in(tree.body, _TOP_LEVEL):
            if scope == _TOP_LEVEL and not isinstance(node, ast.ClassDef | ast.FunctionDef):
                stored = {
                    each.id for each in ast.walk(node) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store
                }
                found = {
                    text: each
                    for text, each in found.items()
                    if each.scope != scope or stored.isdisjoint(names_in(each.code).globals)
                }
            for text, library in _registering(node, libraries):
                line = node.lineno if tree is trees[-1] else 0
                found.pop(text, None)  # A notebook's cell may be run again, after others.
                found[text] = Registration(text, library, _function_code(text), scope, line)
    return list(found.values())


def _statements_in(body: list[ast.stmt], scope: str) -> Iterator[tuple[str, ast.stmt]]:
    """Those at the top level of the script, and at the top level of its functions."""
    for node in body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            yield from _statements_in(node.body, scope)
            continue
        yield scope, node
        if isinstance(node, ast.FunctionDef) and scope == _TOP_LEVEL:
            yield from _statements_in(node.body, node.name)


def _registering(node: ast.stmt, libraries: dict[str, str]) -> Iterator[tuple[str, str]]:
    """The text of each registration that a statement makes, with its library."""
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        for decorator in node.decorator_list:
            if library := _registers_with(list(ast.walk(decorator)), libraries):
                yield f"({ast.unparse(decorator)})({node.name})", library
    elif library := _only_registers(node, libraries):
        yield ast.unparse(node), library


def _only_registers(node: ast.AST, libraries: dict[str, str]) -> str | None:
    """The library, if the statement is a registration, or a loop or condition that has nothing else in it."""
    if isinstance(node, ast.For | ast.If):
        found = [_only_registers(each, libraries) for each in (*node.body, *node.orelse)]
        return found[0] if all(found) else None
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    return _registers_with([node.value.func], libraries) if is_call else None  # type: ignore[attr-defined]


def _registers_with(nodes: list[ast.AST], libraries: dict[str, str]) -> str | None:
    names = (_full_name(node, libraries) for node in nodes)
    return next((name.partition(".")[0] for name in names if _REGISTERS.search(name)), None)


def _function_code(text: str) -> CodeType:
    function: Any = ast.parse("def register(): pass")
    [statement] = ast.parse(text).body
    if isinstance(statement, ast.Expr):  # What it gives may serve to take the registration back.
        statement = ast.copy_location(ast.Return(statement.value), statement)
    function.body[0].body = [statement]
    return next(each for each in compile(function, f"<{text}>", "exec").co_consts if isinstance(each, CodeType))


def _variables_in(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Subscript(owner, ast.Constant(str(name)), ast.Store()) if "environ" in ast.unparse(owner):
                yield name
            case ast.Call(ast.Attribute(owner, "setdefault"), [ast.Constant(str(name)), *_]):
                yield from [name] if "environ" in ast.unparse(owner) else []
