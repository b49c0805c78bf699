"""Getting past the caches of a network file system.

For up to a minute, NFS remembers the size of a file, the names in a folder, and that a file was not found. So whoever
waits for another machine to write something must make it look again.
"""

import contextlib
import os


def refresh(path: str) -> None:
    """Make it forget what it has cached about a file or a folder, even if that is only that there is none.

    A change of mode must go to the server, even if it changes nothing, and the reply brings the true state.
    """
    try:
        os.chmod(path, os.stat(path).st_mode)
    except FileNotFoundError:
        forget_missing(path)
    except OSError:
        pass


def forget_missing(path: str) -> None:
    """Make it forget that a file was not found. This takes two system calls, and writes nothing.

    Opening the file's folder makes it ask the server whether the folder has changed.
    """
    folder = os.path.dirname(path)
    with contextlib.suppress(OSError):
        try:
            os.close(os.open(folder, os.O_RDONLY))
        except FileNotFoundError:
            if folder != path:
                forget_missing(folder)
