"""Making a shared folder appear in one step.

A copy or an environment is built in a folder of its own, and is then published by a symbolic link. It is never changed
after that. If it loses a file, a new one is built, and the link is replaced.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator


def publish(built: str, link: str, is_whole: Callable[[], bool]) -> None:
    """Of two whole builds, the first is kept. One that is replaced stays for the jobs that have its files open."""
    with contextlib.suppress(FileExistsError):
        return os.symlink(os.path.basename(built), link)
    if os.path.realpath(link) == os.path.realpath(built):
        return None
    if is_whole():
        return remove(built)
    with contextlib.suppress(FileNotFoundError):
        os.utime(link)
    draft = f"{os.path.dirname(link)}/.{os.urandom(8).hex()}"
    os.symlink(os.path.basename(built), draft)
    return os.replace(draft, link)


@contextlib.contextmanager
def removed_on_error(built: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        remove(built)
        raise


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if os.path.islink(path) or not os.path.isdir(path):
            return os.unlink(path)
        for folder, _, _ in os.walk(path):
            os.chmod(folder, 0o700)
    return shutil.rmtree(path, ignore_errors=True)
