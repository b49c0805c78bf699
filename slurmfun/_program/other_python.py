"""Loading values that may have been pickled by another minor version of Python, for example before an upgrade.

Data loads on any version. But a function or class that was sent by value holds bytecode, and the bytecode of another
version can crash the interpreter. So it is refused.
"""

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

THIS_VERSION = "{}.{}".format(*sys.version_info)


class OtherPythonError(pickle.UnpicklingError):
    """A value holds the bytecode of another version of Python."""


class Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, pickled_by: str) -> None:
        super().__init__(file)
        self._pickled_by = pickled_by

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("marshal", "loads") and self._pickled_by != THIS_VERSION:
            raise OtherPythonError(
                f"it needs a function or class that was stored by Python {self._pickled_by}, and this is Python "
                f"{THIS_VERSION}. Load it with Python {self._pickled_by}."
            )
        return super().find_class(module, name)


def loads_for(pickled_by: str) -> Callable[[bytes | memoryview], Any]:
    """A function like `pickle.loads`, for the pickles of that version."""
    if pickled_by == THIS_VERSION:
        return pickle.loads
    return lambda data: Unpickler(io.BytesIO(data), pickled_by).load()


def load_at(path: str, offset: int, pickled_by: str) -> Any:
    """A large value is read straight from its file, so that it is in memory once and not twice."""
    with open(path, "rb") as file:
        file.seek(offset)
        return Unpickler(file, pickled_by).load()
