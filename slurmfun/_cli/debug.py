"""slurmfun debug"""

import bdb
import contextlib
import pdb
import reprlib
import traceback
from types import TracebackType
from typing import Annotated

from typer import Argument

from slurmfun._api.inspection import Inspector
from slurmfun._cli.arguments import RunName, check_call
from slurmfun._cli.output import Exit, say, tell
from slurmfun._errors import SlurmfunError


def debug(
    inspector: Inspector,
    name: RunName,
    index: Annotated[int, Argument(metavar="INDEX", help="The call to run.")],
) -> Exit:
    """Run one call here, and open pdb where it fails. Nothing is stored."""
    inspected = inspector.open(name)
    run = inspected.run
    check_call(run, index)
    with contextlib.chdir(inspected.starting_directory(index) or "."):
        try:
            value = run.calls[index].run_here()
        except bdb.BdbQuit:  # The user has quit at a breakpoint.
            return Exit.FAILED
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            trace = _users_part(error.__traceback__)
            if trace is None and isinstance(error, SlurmfunError | OSError):
                raise
            traceback.print_exception(type(error), error, trace)
            tell(f"call {index} has failed, and pdb is at the place. Type help for its commands, and q to quit.")
            pdb.post_mortem(trace or error.__traceback__)
            return Exit.FAILED
    say(f"Call {index} did not fail here. It returned {reprlib.Repr().repr(value)}")
    return Exit.OK


def _users_part(trace: TracebackType | None) -> TracebackType | None:
    while trace and str(trace.tb_frame.f_globals.get("__name__")).startswith("slurmfun."):
        trace = trace.tb_next
    return trace
