"""The `slurmfun` command."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer

from slurmfun._cli import cancel, clean, doctor, estimate, logs, ls, resubmit, stats, status, wait
from slurmfun._cli.output import Exit, say, tell
from slurmfun._errors import SlurmfunError
from slurmfun._log import logger

_COMMANDS: list[Callable[..., Exit]] = [
    ls.ls,
    status.status,
    logs.logs,
    stats.stats,
    wait.wait,
    resubmit.resubmit,
    cancel.cancel,
    estimate.estimate,
    clean.clean,
    doctor.doctor,
]


class _Messages(logging.Handler):
    """The library's warnings and errors, on standard error."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._latest = ""

    def emit(self, record: logging.LogRecord) -> None:
        self._latest = record.getMessage()
        tell(self._latest)

    def fail(self, error: Exception) -> None:
        """The engine logs some errors as well as raising them, and once is enough."""
        if str(error) not in self._latest:
            tell(re.sub(r'\bcode="(current|original)"', r"--code \1", str(error)))


def _with_exit_code(command: Callable[..., Exit], messages: _Messages) -> Callable[..., Any]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            code = command(**arguments)
        except KeyboardInterrupt:  # Left to end the process, it would cancel the jobs that were submitted.
            code = Exit.INTERRUPTED
        except BrokenPipeError:
            raise  # As with `| head`; typer leaves quietly.
        except (SlurmfunError, OSError, ModuleNotFoundError) as error:
            messages.fail(error)
            code = Exit.ERROR
        raise typer.Exit(int(code))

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
    for command in _COMMANDS:
        app.command()(_with_exit_code(command, messages))
    app()
