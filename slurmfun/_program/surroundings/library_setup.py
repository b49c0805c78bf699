"""What the script has registered with libraries, or assigned in them, as actions that a job repeats.

Unlike a library's options, these may hold the script's classes and data. So they travel with the function, and only if
that reaches the library.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from types import FunctionType
from typing import Any

from slurmfun._modules import ownership, statements
from slurmfun._modules.bytecode import names_in
from slurmfun._modules.ownership import script
from slurmfun._program import setting_up, variables
from slurmfun._program.pickling import library_objects
from slurmfun._program.pickling.definitions import closure_of
from slurmfun._program.pickling.packing import can_pickle

Actions = dict[str, Callable[[], object]]  # By a description.


def actions(libraries: Collection[str], definitions: Collection[Any]) -> Actions:
    """Those for a function that reaches these top-level modules, and these classes and functions of the script."""
    found, written, names = {}, statements.read(), script()
    sent = {id(each) for each in definitions if isinstance(each, type)}
    for text, library, code, _, line in written.made_so_far():
        used = [name for name in names_in(code).globals if name in names or not hasattr(sys.modules["builtins"], name)]
        has_run = all(name in names for name in used)
        if has_run and (library in (*libraries, "codecs") or any(id(names[name]) in sent for name in used)):
            found[text] = _function_of(code) if line else functools.partial(setting_up.attempt, _function_of(code))
    for path in (tuple(name.split(".")) for name in written.assignments):
        with contextlib.suppress(AttributeError, KeyError):
            if path[0] in libraries and not ownership.is_users(path[0]):
                found |= _assignment(path)
    for cls in (each for each in definitions if isinstance(each, type)):
        found |= _tree(cls)
    if "omegaconf" in libraries:
        found |= dict(_resolvers())
    if "absl" in libraries and "absl.flags" in sys.modules:
        found |= _flags()
    return found


@functools.lru_cache(maxsize=256)
def _function_of(code: Any) -> Callable[[], object]:
    return FunctionType(code, script())


def _assignment(path: tuple[str, ...]) -> Actions:
    """A resource is the job's own. The value of a variable, such as a key, is taken from the job's variable."""
    value: Any = functools.reduce(getattr, path[1:], sys.modules[path[0]])
    if variable := variables.with_value(value):
        return {".".join(path): functools.partial(setting_up.assign_variable, path, variable)}
    return {".".join(path): functools.partial(setting_up.assign, path, value)} if can_pickle(value) else {}


def _tree(cls: type) -> Actions:
    """This is for a class that JAX knows, if neither its base nor a registration tells the job's JAX of it."""
    if not (entry := library_objects.tree_entry(cls)):
        return {}
    how: tuple[Any, ...]
    held = closure_of(entry.to_iter) if isinstance(entry.to_iter, FunctionType) else {}
    if {"data_fields", "meta_fields"} <= held.keys():
        how = "register_dataclass", held["data_fields"], held["meta_fields"]
    elif hasattr(cls, "tree_flatten_with_keys"):
        how = ("register_pytree_with_keys_class",)
    elif all(ownership.is_users(getattr(each, "__module__", None) or "__main__") for each in entry) or hasattr(
        cls, "tree_flatten"
    ):
        how = "register_pytree_node", entry.to_iter, entry.from_iter
    else:
        return {}
    return {f"the tree {cls.__qualname__}": functools.partial(setting_up.register_tree, cls, *how)}


def _resolvers() -> Iterator[tuple[str, Callable[[], object]]]:
    """A resolver from a module is probably registered by importing that, which OmegaConf allows only once."""
    container = getattr(sys.modules.get("omegaconf.basecontainer"), "BaseContainer", None)
    for name, wrapper in container._resolvers.items() if container else ():
        home = str(getattr(closure_of(wrapper).get("resolver"), "__module__", "__main__"))
        if home.partition(".")[0] not in ("omegaconf", "hydra"):
            module = None if home == "__main__" else sys.modules.get(home)
            yield f"the resolver {name}", functools.partial(setting_up.register_resolver, name, wrapper, module)


def _flags() -> Actions:
    """A job defines the flags of modules when it imports those, but has to be told of the script's."""
    flags = sys.modules["absl.flags"].FLAGS
    in_script = flags.flags_by_module_id_dict().get(id(sys.modules["__main__"]), ())
    chosen = (flags[name] for name in flags)
    found = {
        flag.name: (flag.value, flag.present)
        for flag in chosen
        if not flag.using_default_value or any(flag is each for each in in_script) or flag.value != flag.default
    }
    return {"absl's flags": functools.partial(setting_up.set_flags, found, flags.is_parsed())}
