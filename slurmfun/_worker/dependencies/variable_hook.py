"""Hearing which environment variables are read. Python has no audit event for that, so `os.environ` gets a subclass."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any


def install(on_read: Callable[[str, str | None], None], on_listing: Callable[[], None]) -> None:
    """`on_read` gets the name and the value of each variable that is asked for by name, whether or not it is set."""
    # To look up the very text that a listing has given is part of going through them all.
    listed: dict[int, object] = {}

    class Variables(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: Any) -> Any:
            if isinstance(name, str | bytes) and listed.pop(id(name), None) is not name:
                value = self._data.get(os.fsencode(name))
                on_read(os.fsdecode(name), None if value is None else os.fsdecode(value))
            return super().__getitem__(name)

        def __iter__(self) -> Iterator[Any]:
            on_listing()
            names = list(super().__iter__())
            listed.clear()
            # Python has only one object for each text of one letter.
            listed.update({id(name): name for name in names if len(name) > 1 or name == "_"})
            return iter(names)

    Variables.__name__ = Variables.__qualname__ = type(os.environ).__name__
    os.environ.__class__ = os.environb.__class__ = Variables
