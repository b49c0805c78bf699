"""Getting past the caches of a network file system."""

import contextlib
import os


def refresh(path: str) -> None:
    """Make it forget the size of a file, or the names in a folder, that it has cached. They may be a minute old.

    A change of mode must go to the server, even if it changes nothing, and the reply brings the true state.
    """
    with contextlib.suppress(OSError):
        os.chmod(path, os.stat(path).st_mode)
