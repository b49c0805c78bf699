"""Turning a call's exception into a record that can be read with or without the user's code."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import time
import traceback

from slurmfun._format import inventory
from slurmfun._program import versions
from slurmfun._program.pickling.packing import Packer
from slurmfun._program.script_loader import ScriptLoader
from slurmfun._worker.recorder import say

_OWN_DIRECTORY = ("slurmfun/_worker/", "slurmfun/_program/")  # These are the names that the package compiles in.
_NOT_REGISTERED = re.compile(r"(?i)\b(unknown|unsupported|(not |un)registered|unrecogni[sz]ed)\b")
_TOP_LEVEL = (
    "A job does not run the script, and repeats only its top-level registrations. If another statement sets up what "
    "is missing here, move it into a module that the function imports, or into an initializer."
)


def report(error: BaseException) -> str:
    """Write the traceback to the log, without the worker's own frames, and return it."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(_OWN_DIRECTORY):
        trace = trace.tb_next
    text = "".join(traceback.format_exception(type(error), error, trace))
    say(text)
    return text


def why_not_started(error: BaseException, doing: str, loader: ScriptLoader) -> str:
    """Words that follow the name of the job."""
    report(error)
    raised = _shortened(f"{type(error).__name__}: {_text(error)}".removesuffix(": "), 1500)
    if words := why_not_loaded(error, loader):
        return f"cannot run the function, because {words} ({raised})"
    return f"{doing}: {raised}" + (f". {hint}" if (hint := _hint(error, loader)) else "")


def describe(error: BaseException) -> dict[str, object]:
    """The record's note: short, since the driver keeps it in memory."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    frames = [frame for frame in frames if not frame[0].startswith(_OWN_DIRECTORY)]
    libraries = (os.path.dirname(os.__file__), "-packages/", "<frozen ")
    users = [frame for frame in frames if not any(part in frame[0] for part in libraries)] or frames
    return {
        "types": [f"{cls.__module__}.{cls.__qualname__}" for cls in type(error).__mro__[:-1]],
        "text": _shortened(_text(error), 300),
        "where": f"{os.path.basename(users[-1][0])}:{users[-1][1]}" if users else "",
        "time": time.time(),
    }


def details(error: BaseException, packer: Packer, loader: ScriptLoader, output: str) -> bytes:
    """The rest of the record: a second line of JSON, and the pickle if there can be one."""
    trace = report(error)
    # The traceback is shown as the error's cause, so the end of the log has only its last line.
    last_line = trace.rstrip().rpartition("\n")[2][:2000]
    tail = "\n".join(filter(None, [output.rstrip("\n"), output and "...", last_line])) + "\n"
    fields = {"text": _text(error), "traceback": trace, "log_tail": tail}
    with contextlib.suppress(Exception):
        fields["hint"] = _hint(error, loader) or ""
    # Raised in the caller, these would end its loop or its program as if all were well.
    raisable = isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration)
    return json.dumps(fields).encode() + b"\n" + (packer.pack_exception(error) if raisable else b"")


def why_not_loaded(error: BaseException, loader: ScriptLoader) -> str | None:
    is_built = os.path.exists(f"{sys.prefix}/{inventory.NAME}")
    if isinstance(error, ImportError) and is_built and not inventory.is_whole(sys.prefix):
        return "the job's environment has lost files, perhaps in a purge. A resubmission builds it again."
    return versions.explain(error, loader.state["versions"])


def _hint(error: BaseException, loader: ScriptLoader) -> str | None:
    """A note for an error that a call has only because it runs in a job."""
    for name in re.findall(r"'(\w+)'", str(error))[:1] if isinstance(error, NameError) else ():
        if words := loader.why_missing(name):
            return words
    if isinstance(error, FileNotFoundError) and re.search(r"/editions/\d+/code/", str(error.filename)):
        return "That file has not travelled with your modules. To send it, name it in ship=."
    if isinstance(error, ImportError | AttributeError | TypeError) and (words := why_not_loaded(error, loader)):
        return f"This may be because {words}"
    if type(error).__name__ == "BdbQuit":
        return "A debugger cannot stop in a job, which has no terminal."
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_in_script = bool(frames) and frames[-1].f_globals is vars(loader.module)
    is_lookup = type(error) is KeyError or _NOT_REGISTERED.search(" ".join(a for a in error.args if type(a) is str))
    has_script = loader.state["names"] or loader.state["left_behind"]
    return _TOP_LEVEL if has_script and (type(error) is LookupError or (is_lookup and not is_in_script)) else None


def _shortened(text: str, length: int) -> str:
    """The middle is left out, since a long message often ends with its cause."""
    half = (length - len(" ... ")) // 2
    return text if len(text) <= length else f"{text[:half]} ... {text[-half:]}"


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<str() of the exception failed>"
