"""The `slurmfun` command."""

import importlib
import inspect
import logging
import re
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer

from slurmfun._cli.arguments import inspector_for
from slurmfun._cli.output import Exit, say, tell
from slurmfun._errors import SlurmfunError
from slurmfun._log import logger

# Each is a function in the module of the same name. The help lists them in this order.
_LOOKING = ("ls", "status", "calls", "logs", "download", "debug", "stats")
_ACTING = ("wait", "resubmit", "update", "cancel", "estimate", "rm", "clean", "doctor")


class _Messages(logging.Handler):
    """The library's warnings and errors, on standard error."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._latest = ""

    def emit(self, record: logging.LogRecord) -> None:
        self._latest = record.getMessage()
        tell(_with_flags(self._latest))

    def fail(self, error: Exception) -> None:
        """The library logs some errors as well as raising them, and once is enough."""
        if str(error) not in self._latest:
            tell(_with_flags(str(error)))


def _with_flags(message: str) -> str:
    return re.sub(r'\bcode="(current|original)"', r"--code \1", message)


def _as_command(command: Callable[..., Exit], messages: _Messages) -> Callable[..., Any]:
    """Its first parameter becomes the flags that choose a cluster, and its errors become an exit code."""

    def run(host: str | None, profile: str | None, workdir: str | None, **arguments: Any) -> None:
        try:
            code = command(inspector_for(host, profile, workdir), **arguments)
        except KeyboardInterrupt:  # Left to end the process, it would cancel the jobs that were submitted.
            code = Exit.INTERRUPTED
        except BrokenPipeError:
            raise  # As with `| head`; typer leaves quietly.
        except (SlurmfunError, OSError, ModuleNotFoundError) as error:
            messages.fail(error)
            code = Exit.ERROR
        raise typer.Exit(int(code))

    own, shared = (list(inspect.signature(each).parameters.values()) for each in (command, inspector_for))
    vars(run)["__signature__"] = inspect.Signature(own[1:] + shared)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in own[1:] + shared}
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    return run


def _print_version(asked: bool) -> None:
    if asked:
        say(f"slurmfun {metadata.version('slurmfun')}")
        raise typer.Exit


def _global_flags(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    app = typer.Typer(
        help="Look at, wait for, resubmit and clean up slurmfun's runs.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_global_flags)
    logger.addHandler(messages := _Messages())
    for name in (*_LOOKING, *_ACTING):
        command = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        app.command()(_as_command(command, messages))
    app()
