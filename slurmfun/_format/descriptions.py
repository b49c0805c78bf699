"""Short descriptions of a run's arguments, by which a call can be named without unpickling anything.

They are stored in blocks, with an index like that of the arguments. A block is a list in version 2 of Python's marshal
format, which is ten times as fast to write as JSON. A call's entry is the tuple of its positional arguments or, if it
has keywords, a list of that tuple and their dict. A number, a string and None stand for themselves. Any other value is
a tuple of one text, such as `("array(100x3 float64)",)`.
"""

import marshal
from typing import Any, NamedTuple

CALLS_PER_BLOCK = 256

_MARSHAL_VERSION = 2  # Later versions also record which objects are shared, so equal blocks could differ.


class Description(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def encode(block: list[Any]) -> bytes:
    return marshal.dumps(block, _MARSHAL_VERSION)


def decode(data: bytes) -> list[Description]:
    """Raises EOFError, ValueError or TypeError if the block is damaged."""
    return [Description(entry, {}) if type(entry) is tuple else Description(*entry) for entry in marshal.loads(data)]


def by_parameter(parameters: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Each argument under its parameter's name. Those that `*args` takes are `args[0]`, `args[1]` and so on."""
    named = [name for name in parameters if not name.startswith("*")]
    rest = "".join(parameters[len(named) :]).removeprefix("*") or "args"
    others = {f"{rest}[{position}]": value for position, value in enumerate(args[len(named) :])}
    return dict(zip(named, args, strict=False)) | others | kwargs
