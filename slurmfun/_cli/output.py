"""What commands give back: answers on standard output, remarks on standard error, and an exit code."""

from __future__ import annotations

import enum
import json
import math
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime

from rich.text import Text

from slurmfun._core.run.outcomes import State
from slurmfun._display.terminal import console_on
from slurmfun._log import printable


class Exit(enum.IntEnum):
    OK = 0
    FAILED = 1  # The command worked, and the news is bad.
    ERROR = 2  # The command could not be carried out.
    NOT_ENDED = 3
    INTERRUPTED = 130

    @classmethod
    def after(cls, states: Iterable[State]) -> Exit:
        present = set(states)
        if present & {State.queued, State.running}:
            return cls.NOT_ENDED
        return cls.OK if present <= {State.finished} else cls.FAILED


def say(text: str | Text) -> None:
    """Lines are never folded or cut, so an id can always be copied. A `Text` must be printable already."""
    console = console_on(sys.stdout)
    with console.capture() as capture:
        console.print(text if isinstance(text, Text) else Text(printable(text)), soft_wrap=True)
    write(capture.get())


def write(text: str) -> None:
    """A character that the terminal's encoding lacks is spelt out."""
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def say_json(value: object) -> None:
    write(json.dumps(value, indent=2, default=datetime.isoformat) + "\n")


def finite(values: Mapping[str, object]) -> dict[str, object]:
    """JSON has no words for infinity and NaN, so they become text."""
    return {name: str(v) if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}


def tell(text: str) -> None:
    sys.stderr.write(f"slurmfun: {printable(text)}\n")
