"""What stands in a job for data of the script that has stayed at home."""

from typing import NoReturn

from slurmfun._errors import SerializationError

_OPERATORS = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_USES = (
    *("str", "repr", "format", "bytes", "fspath", "bool", "int", "float", "index", "hash"),
    *("neg", "abs", "enter", "exit"),
    *("eq", "ne", "lt", "le", "gt", "ge", "len", "iter", "contains", "getitem", "setitem", "delitem", "reduce_ex"),
    *_OPERATORS,
    *(f"r{name}" for name in _OPERATORS),
)


class Missing:
    """Any use of it is an error that says what is missing."""

    def __init__(self, words: str) -> None:
        self.__words = words

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") and not name.startswith("__array"):  # Python and libraries look for such names.
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        raise SerializationError(self.__words)


for _use in _USES:
    setattr(Missing, f"__{_use}__", Missing._refuse)  # noqa: SLF001 (A public name would not be refused.)
