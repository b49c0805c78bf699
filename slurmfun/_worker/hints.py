"""Notes for errors that a call has only because it runs in a job."""

from __future__ import annotations

import re
import traceback

from slurmfun._program import versions
from slurmfun._program.script_loader import ScriptLoader

_NOT_REGISTERED = re.compile(r"(?i)\b(unknown|unsupported|(not |un)registered|unrecogni[sz]ed)\b")
_TOP_LEVEL = (
    "A job does not run the script, and repeats only its top-level registrations. If another statement sets up what "
    "is missing here, move it into a module that the function imports, or into an initializer."
)


def for_loading(error: BaseException, loader: ScriptLoader) -> str | None:
    return versions.explain(error, loader.state["versions"])


def for_call(error: BaseException, loader: ScriptLoader) -> str | None:
    for name in re.findall(r"'(\w+)'", str(error))[:1] if isinstance(error, NameError) else ():
        if words := loader.why_missing(name):
            return words
    if isinstance(error, FileNotFoundError) and re.search(r"/editions/\d+/code/", str(error.filename)):
        return "That file has not travelled with your modules. To send it, name it in ship=."
    if isinstance(error, ImportError | AttributeError | TypeError) and (words := for_loading(error, loader)):
        return f"This may be because {words}"
    if type(error).__name__ == "BdbQuit":
        return "A debugger cannot stop in a job, which has no terminal."
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_in_script = bool(frames) and frames[-1].f_globals is vars(loader.module)
    is_lookup = type(error) is KeyError or _NOT_REGISTERED.search(" ".join(a for a in error.args if type(a) is str))
    has_script = loader.state["names"] or loader.state["left_behind"]
    return _TOP_LEVEL if has_script and (type(error) is LookupError or (is_lookup and not is_in_script)) else None
