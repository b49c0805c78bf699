"""Objects and classes that their libraries do not pickle as a job needs them."""

import re
import sys
from types import FunctionType
from typing import Any

from slurmfun._modules import ownership
from slurmfun._program import rebuilding

_HYDRAS_RESOLVER = re.compile(r"(?<!\\)\$\{\s*(hydra|now|python_version)\s*:[^${}]*\}")
_CONSOLE_OPTIONS = ("stderr", "quiet", "record", "soft_wrap", "tab_size", "style", "no_color", "_width", "_height")
_CONSOLE_OPTIONS += ("_markup", "_emoji", "_highlight", "_force_terminal")  # type: ignore[assignment]


def reduce(obj: Any) -> Any:
    """Gives None for any other object."""
    cls = type(obj)
    if cls.__module__ == "omegaconf.nodes" and type(obj._val) is str and _HYDRAS_RESOLVER.search(obj._val):
        return _reduce_config_node(obj)
    if cls.__module__ == "rich.console" and cls.__name__ == "Console" and obj._file in (None, sys.stdout, sys.stderr):  # noqa: SLF001
        return cls, (), {name: vars(obj)[name] for name in _CONSOLE_OPTIONS}  # The job's log is its terminal.
    if cls.__module__ == "loguru._logger" and obj is sys.modules["loguru"].logger._core:  # noqa: SLF001
        return rebuilding.imported, ("loguru", "logger._core")
    return None


def _reduce_config_node(node: Any) -> Any:
    """Hydra's own resolvers describe the driver's process, so they are resolved here.

    A config that still has its `hydra` part is that of a launcher's task, for which Hydra itself runs in the job.
    """
    if (parent := node._get_parent()) is None or "hydra" in (parent._get_root().__dict__["_content"] or ()):
        return None

    def resolve(match: re.Match[str]) -> Any:
        resolved = sys.modules["omegaconf"].AnyNode(match[0], parent=parent)._maybe_dereference_node()
        # One that fails here fails in the job too.
        return match[0] if resolved is None else resolved._value()  # noqa: SLF001

    whole = _HYDRAS_RESOLVER.fullmatch(node._val)
    value = resolve(whole) if whole and type(node).__name__ == "AnyNode" else None
    if type(value) not in (int, float, bool):  # Through this detour the node still converts it to its own type.
        value = _HYDRAS_RESOLVER.sub(lambda match: str(resolve(match)), node._val)
    make, arguments, state, *_ = node.__reduce_ex__(5)
    return make, arguments, state | {"_val": value}


def tree_entry(cls: type) -> Any:
    """How JAX takes the class apart, if it is registered as a tree."""
    return getattr(sys.modules.get("jax._src.tree_util"), "_registry", {}).get(cls)


def fields_for_shell(cls: Any) -> dict[str, Any]:
    """The base classes of Equinox and Flax read a class's fields as it is made, so its shell must have them."""
    homes = {base.__module__.partition(".")[0] for base in cls.__mro__} - sys.stdlib_module_names
    if not (tree_entry(cls) and hasattr(cls, "__dataclass_fields__")) or all(map(ownership.is_users, homes)):
        return {}
    dataclasses, body = sys.modules["dataclasses"], {}
    for field in dataclasses.fields(cls):
        default = {} if field.default is dataclasses.MISSING else {"default": None}  # The parts have the real ones.
        default |= {} if field.default_factory is dataclasses.MISSING else {"default_factory": list}  # type: ignore[dict-item]
        body[field.name] = dataclasses.field(init=field.init, kw_only=field.kw_only, metadata=field.metadata, **default)
    own_init = vars(cls).get("__init__")
    is_written = isinstance(own_init, FunctionType) and own_init.__code__.co_filename != "<string>"
    return (
        body | {"__annotations__": dict.fromkeys(body, object)} | ({"__init__": rebuilding.first} if is_written else {})
    )
