"""Prints what the installed `slurmfun` command accepts, as its own help tells it. Run it as a program.

A line is one of `command --flag`, `command --flag VALUE` and `command with N arguments`, where N goes up to three. Each
says that something is accepted, so a later release keeps the promise if it prints at least the same lines.
"""

import contextlib
import io
import re
import sys
from importlib import metadata

MOST_ARGUMENTS = 3


def help_of(*words):
    """All of the commands run in this one process, since a process for each would take seconds."""
    [entry] = metadata.entry_points(group="console_scripts", name="slurmfun")
    sys.argv = ["slurmfun", *words, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        entry.load()()
    return text.getvalue()


def flags_in(text):
    for names, value in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)( \S)?", text, re.MULTILINE):
        yield from (f"{name} VALUE" if value else name for name in names.split(", "))


def counts_of_arguments_in(text):
    arguments = text.partition("\n\n")[0].partition("[OPTIONS]")[2].split()
    fewest = sum(not each.lstrip("{").startswith("[") for each in arguments)
    most = MOST_ARGUMENTS if any("..." in each for each in arguments) else len(arguments)
    return range(fewest, most + 1)


def accepted():
    overview = help_of()
    yield from (f"slurmfun {flag}" for flag in flags_in(overview))
    for command in re.findall(r"^  (\w[\w-]*)", overview.partition("Commands:")[2], re.MULTILINE):
        text = help_of(command)
        yield from (f"{command} with {count} arguments" for count in counts_of_arguments_in(text))
        yield from (f"{command} {flag}" for flag in flags_in(text))


if __name__ == "__main__":
    print(*sorted(accepted()), sep="\n")
