"""The library's logger, and text that is safe to show on a terminal."""

import logging
import re
import textwrap

logger = logging.getLogger("slurmfun")

FAILURES_IN_FULL = 10  # This many failures are logged, and then one line for all the others.

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a log or a name, with what a terminal would obey spelt out instead."""
    text = _COLOURS.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


logger.addFilter(_make_printable)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quote_log(path: str, tail: str, kind: str = "log") -> str:
    lines = f", which ends:\n{textwrap.indent(tail.rstrip(), '  | ', lambda _: True)}" if tail.strip() else ""
    return f"Its {kind} is {path}{lines}"


class Outage:
    """Tells the user once that something is down, and once that it is back."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self.ongoing = False

    def began(self, error: BaseException) -> None:
        if not self.ongoing:
            self.ongoing = True
            logger.warning("%s (%s)", self._consequence, error)

    def ended(self) -> None:
        if self.ongoing:
            self.ongoing = False
            logger.info("back to normal after: %s", self._consequence)
