"""Recognising the values of environment variables, which are never stored unless the function plainly reaches them."""

import os
import sys
from collections.abc import Iterable

_SHORTEST = 8  # Shorter values, such as "1" and "bash", turn up anywhere by chance.


def with_value(value: object) -> str | None:
    """The name of a variable that has just this value."""
    is_long = type(value) is str and len(value) >= _SHORTEST
    return next((name for name, each in os.environ.items() if each == value), None) if is_long else None


def are_in(objects: Iterable[object]) -> bool:
    """Whether a text among these has a variable's value in it. Paths and modules' names are in every traceback too."""
    texts = [each for each in objects if type(each) is str and len(each) >= _SHORTEST and each[0] != "/"]
    values = (each for each in os.environ.values() if len(each) >= _SHORTEST and each[0] != "/")
    return bool(texts) and any(value in text for value in values if value not in sys.modules for text in texts)
