"""Hearing which environment variables are read. Python has no audit event for that, so `os.environ` gets a subclass."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any


def untraced(note: Callable[..., None]) -> Callable[..., None]:
    """`torch.compile` cannot trace a hook. It simply calls one that has the mark of `assume_constant_result`."""

    def call(*arguments: object) -> None:
        note(*arguments)

    vars(call)["_dynamo_marked_constant"] = True
    return call


def install(on_read: Callable[[str, str | None], None], on_listing: Callable[[], None]) -> None:
    """`on_read` gets the name and the value of each variable that is asked for by name, whether or not it is set."""
    # To look up the very text that a listing has given is part of going through them all.
    listed: dict[int, object] = {}
    real_class, note_read = type(os.environ), untraced(on_read)

    class Variables(real_class):  # type: ignore[misc, valid-type]
        def __getitem__(self, name: Any) -> Any:
            if isinstance(name, str | bytes) and listed.pop(id(name), None) is not name:
                value = self._data.get(os.fsencode(name))
                note_read(os.fsdecode(name), None if value is None else os.fsdecode(value))
            return super().__getitem__(name)

        def __iter__(self) -> Iterator[Any]:
            on_listing()
            names = list(super().__iter__())
            listed.clear()
            # Python has only one object for each text of one letter.
            listed.update({id(name): name for name in names if len(name) > 1 or name == "_"})
            return iter(names)

        def __reduce__(self) -> tuple[object, ...]:
            on_listing()  # Nobody hears what is read from a copy.
            return object.__new__, (real_class,), vars(self)

    Variables.__name__ = Variables.__qualname__ = real_class.__name__
    os.environ.__class__ = os.environb.__class__ = Variables
