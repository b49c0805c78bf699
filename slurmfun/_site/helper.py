"""The helper process: it does every command and file access that the driver asks for.

It runs from source that the link sends, so the far side needs nothing installed. That source
(MODULES) keeps to the standard library and to what Python 3.8 can run, since a login node's own
`python3` is often older than the one that the jobs use.

A frame is a length and a marshalled tuple. A request, `(number, module, function, calls)`, applies
one function to each tuple of arguments. The reply is `(number, error, results)`.
"""

from __future__ import annotations

import contextlib
import marshal
import struct
import sys
import threading
import traceback
from typing import Any

from slurmfun._site import processes

MODULES = (
    "slurmfun._format.nfs",
    "slurmfun._format.archive",
    "slurmfun._format.claims",
    "slurmfun._format.fingerprints",
    "slurmfun._format.inventory",
    "slurmfun._format.journal",
    "slurmfun._format.logs",
    "slurmfun._format.dependencies.path_states",
    "slurmfun._format.dependencies.imports",
    "slurmfun._format.dependencies.records",
    "slurmfun._format.dependencies.variables",
    "slurmfun._site.files",
    "slurmfun._site.cache.index",
    "slurmfun._site.cache.stored",
    "slurmfun._site.cache.checking",
    "slurmfun._site.cache.relocation",
    "slurmfun._site.cache.copying",
    "slurmfun._site.folding",
    "slurmfun._site.shared.publishing",
    "slurmfun._site.shared.uploads",
    "slurmfun._site.shared.environments",
    "slurmfun._site.shared.unused",
    "slurmfun._site.processes",
    "slurmfun._site.helper",
)
LENGTH = struct.Struct("<Q")

_replying = threading.Lock()


def encode(message: tuple[Any, ...]) -> tuple[bytes, bytes]:
    body = marshal.dumps(message, 4)  # Every Python 3 reads this version.
    return LENGTH.pack(len(body)), body


def serve() -> None:
    """Answer until the driver is gone. Requests under way, an sbatch above all, are finished."""
    requests = sys.stdin.buffer
    with contextlib.suppress(OSError, EOFError, struct.error):
        while True:
            (size,) = LENGTH.unpack(requests.read(LENGTH.size))
            request = marshal.loads(requests.read(size))
            try:
                threading.Thread(target=_answer, args=request).start()
            except RuntimeError:  # Login nodes limit a user's threads, so do without one.
                _answer(*request)
    processes.kill_jobs()


def _answer(number: int, module: str, name: str, calls: list[tuple[Any, ...]]) -> None:
    try:
        function = getattr(sys.modules[module], name)
        reply = encode((number, None, [function(*arguments) for arguments in calls]))
    except OSError as error:
        reply = encode((number, (error.errno, error.strerror or str(error), error.filename), None))
    except Exception:
        reply = encode((number, traceback.format_exc(), None))
    with _replying, contextlib.suppress(OSError):
        sys.stdout.buffer.writelines(reply)
        sys.stdout.buffer.flush()
