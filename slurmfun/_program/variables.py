"""Recognising the values of environment variables, which are never stored unless the function plainly reaches them."""

import os
import re
import sys
from collections.abc import Iterable, Iterator

_SHORTEST = 8  # Shorter values, such as "1" and "bash", turn up anywhere by chance.
# These say who and where the user is, as the names of folders and runs often do too.
_PUBLIC = re.compile(r"USER|USERNAME|LOGNAME|HOSTNAME|LANG|TERM|(VIRTUAL_ENV|CONDA_DEFAULT|LC|XDG|SLURM_JOB)_\w+")


def with_value(value: object) -> str | None:
    """The name of a variable that has just this value."""
    return next((name for name, each in _private() if each == value), None) if type(value) is str else None


def are_in(objects: Iterable[object]) -> bool:
    """Whether a text among these has a variable's value in it. Paths and modules' names are in every traceback too."""
    texts = [each for each in objects if type(each) is str and len(each) >= _SHORTEST and each[0] != "/"]
    values = (value for _, value in _private() if value[0] != "/" and value not in sys.modules)
    return bool(texts) and any(value in text for value in values for text in texts)


def _private() -> Iterator[tuple[str, str]]:
    return (each for each in os.environ.items() if len(each[1]) >= _SHORTEST and not _PUBLIC.fullmatch(each[0]))
