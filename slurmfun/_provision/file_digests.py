"""The SHA-256 of the user's files. They are remembered on this machine, so a file is read again only if it changes."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

from slurmfun._errors import SubmitError
from slurmfun._program.local_files import Entry, FileTree


def own_cache(name: str) -> Path:
    """A private folder on this machine, for what can be worked out again."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "slurmfun", name)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder


def digests(listing: FileTree, *, remember: bool = True) -> dict[str, str]:
    """For each file in the listing, by its path there."""
    name, known = hashlib.sha256(os.fsencode(listing.origin)).hexdigest()[:32], {}
    with contextlib.suppress(OSError, ValueError):
        known = json.loads((own_cache("digests") / name).read_bytes())
    found: dict[str, list[Any]] = {
        path: known[path] if known.get(path, [])[1:] == list(entry) else [_read_digest(listing, path), *entry]
        for path, entry in listing.entries.items()
        if entry
    }
    if remember and found != known:
        with contextlib.suppress(OSError):  # Without it, the files are only read again the next time.
            (own_cache("digests") / name).write_text(json.dumps(found))
    return {path: digest for path, (digest, *_) in found.items()}


def read(listing: FileTree, path: str, start: int, size: int) -> bytes:
    """A piece of a file, which is sure to be as it was when the listing was made."""
    with _opened(listing, path) as file:
        file.seek(start)
        return file.read(size)


def _read_digest(listing: FileTree, path: str) -> str:
    with _opened(listing, path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _opened(listing: FileTree, path: str) -> Iterator[BufferedReader]:
    try:
        with open(listing.origin + path, "rb") as file:
            yield file
            is_same = Entry.of(os.fstat(file.fileno())) == listing.entries[path]
    except OSError as error:
        raise SubmitError(f"cannot read {listing.origin + path}: {error.strerror}") from None
    if not is_same:
        raise SubmitError(
            f"{listing.origin + path} has changed while it was being sent. Submit the calls again once it is complete."
        )
