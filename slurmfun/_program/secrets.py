"""Guessing whether something is a secret. This is only for what is sent or shown without being asked for."""

import os
import re

HIDDEN = "<hidden>"

_SURE_NAME = re.compile(
    r"(?i)passw|secret|credential|authorization|(api|access|private)[-_]?key|(auth|access|api)[-_]?token|^id_[a-z]*sa"
)
_POSSIBLE_NAME = re.compile(r"(?i)(token|key|auth|pass|pwd)s?$")
_SURE_TEXT = re.compile(r"://[^/\s:]+:[^/\s]+@|PRIVATE KEY")
_SHORTEST_PASSWORD, _SHORTEST_TOKEN = 4, 12


def is_secret_name(name: str) -> bool:
    """It may be that of a variable, a key, a flag or a file."""
    return bool(_SURE_NAME.search(name)) or name.endswith((".pem", ".key"))


def is_secret_value(name: str, value: object) -> bool:
    """A name such as `sort_key` or `PAD_TOKEN` counts only if its value is long enough to be a token."""
    is_long = isinstance(value, str | bytes) and len(value) >= _SHORTEST_TOKEN
    return is_secret_name(name) or (is_long and bool(_POSSIBLE_NAME.search(name)))


def in_environment() -> list[str]:
    """The values of the variables that may be secrets."""
    return [
        value
        for name, value in os.environ.items()
        if len(value) >= (_SHORTEST_PASSWORD if is_secret_name(name) else _SHORTEST_TOKEN) and value[0] != "/"
    ]


def holds_secret(text: str, known: list[str]) -> bool:
    return bool(_SURE_TEXT.search(text)) or any(secret in text for secret in known)


def hide_in_arguments(arguments: list[str]) -> list[str]:
    """A command line, without the values of flags such as `--password`."""

    def is_secret_flag(word: str) -> bool:
        return not word.startswith("--no-") and (is_secret_name(word) or word.lstrip("-") == "token")

    hidden = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        flag, equals, _ = word.partition("=")
        follows_flag = before[:1] == "-" and "=" not in before and word[:1] != "-" and is_secret_flag(before)
        if equals and is_secret_flag(flag):
            word = f"{flag}={HIDDEN}"
        hidden.append(HIDDEN if follows_flag or _SURE_TEXT.search(word) else word)
    return hidden
