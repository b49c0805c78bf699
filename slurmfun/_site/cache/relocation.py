"""Making the paths in a result lead to the new run's copy of the call's folder, with no need to unpickle it."""

from __future__ import annotations

import os
import pickle
import re
import struct

_TEXTS = ("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")


def relocate(payload: bytes, old: str, new: str) -> bytes:
    """Raises ValueError if the folder is named where it cannot be changed, as in the bytes of a compiled object."""
    import pickletools

    operations = list(pickletools.genops(payload))
    ends = [position for _, _, position in operations[1:]]
    parts = []
    for (operation, argument, start), end in zip(operations, [*ends, len(payload)]):  # noqa: B905
        if operation.name in _TEXTS and (text := relocate_text(str(argument), old, new)) != argument:
            data = text.encode(errors="surrogatepass")
            parts.append(pickle.BINUNICODE8 + struct.pack("<Q", len(data)) + data)
        elif operation.name != "FRAME":  # Frames have their sizes in them, and a pickle needs none.
            parts.append(payload[start:end])
    moved = b"".join(parts)
    if names(moved, old):
        raise ValueError("the result names the earlier run")
    return moved


def relocate_text(text: str, old: str, new: str) -> str:
    spellings = sorted({old, os.path.realpath(old)}, key=len, reverse=True) if _end_of(old) in text else []
    return re.sub(f"(?:{'|'.join(map(re.escape, spellings))})(?!\\d)", lambda _: new, text) if spellings else text


def sign_of(folder: str) -> bytes:
    """What any path into a call's folder has in it, however the work directory is spelt."""
    return os.fsencode(_end_of(folder))


def names(data: bytes, folder: str) -> bool:
    return re.search(re.escape(sign_of(folder)) + rb"(?!\d)", data) is not None


def _end_of(folder: str) -> str:
    return "/".join(folder.split("/")[-3:])
