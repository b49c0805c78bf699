"""Command-line syntax as people paste it, read into (keyword, value) pairs. Dialects give it meaning."""

import io
import re
import shlex
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from slurmfun._errors import OptionError
from slurmfun._options import values
from slurmfun._options.keywords import CONVERTERS

Pair = tuple[str, str | bool]

_VALUE_IS_OPTIONAL = (values.flag_or_text, values.exclusive, values.requeue)


def read_flags(source: object, option: str, keyword_for: Callable[[str], str]) -> Iterator[Pair]:
    """`keyword_for` turns "-p" or "--partition" into a keyword. A flag without a value gives True."""
    if isinstance(source, str):
        unwrapped = re.sub(r"\\[ \t]*\r?\n", " ", values.verbatim(source, option).removeprefix("\ufeff"))
        commands = [_split(line, option) for line in unwrapped.splitlines()]
    elif isinstance(source, Sequence):
        commands = [[values.verbatim(word, option) for word in source]]
    else:
        raise OptionError(f'{option} takes flags in a string or a list, such as "--mem=4G", not {source!r}.')

    for command in commands:
        words = deque(command)
        while words:
            word = words.popleft().lstrip()
            if re.match(r"#|-[\w-]+\s|$", word):  # A list's item may be a whole line: "-p gpu".
                words.extendleft(reversed(_split(word, option)))
            elif re.match(r"--\w", word):
                spelling, equals, attached = word.partition("=")
                yield _pair(spelling, keyword_for(spelling), attached if equals else None, words)
            elif re.match(r"-\w", word):
                yield _short_pair(word, keyword_for(word[:2]), words)
            else:
                raise OptionError(
                    f"{option} has {word!r} where a flag should be. Quote a value that has spaces, attach an "
                    "optional value with '=', and put shell commands in setup."
                )


def _split(line: str, option: str) -> list[str]:
    line = line.strip()
    if not line.startswith("#SBATCH") and re.match(r"#SBATCH\s+-", line, re.IGNORECASE):
        raise OptionError(f"sbatch would skip {line!r}. Write #SBATCH in capitals, or ## to comment it out.")
    flags = re.sub(r"^(#SBATCH|sbatch)(?![\w=])", "", line)
    stream = io.StringIO(flags)
    lexer = shlex.shlex(stream, posix=True)
    lexer.whitespace_split = True
    # In a directive any bare # starts a comment; in a shell, only one that starts a word.
    lexer.commenters = "#" if line.startswith("#") else ""
    words = []
    try:
        while not flags[stream.tell() :].lstrip().startswith("#") and (word := lexer.get_token()) is not None:
            words.append(word)
    except ValueError as error:
        raise OptionError(f"{option} cannot be split at {line!r}: {str(error).lower()}.") from None
    return words


def _short_pair(word: str, keyword: str, words: deque[str]) -> Pair:
    spelling, rest = word[:2], word[2:]
    if rest.startswith("="):
        raise OptionError(f"{word}: a short flag takes no '='. Put a space before its value instead.")
    if rest and CONVERTERS[keyword] is values.flag:  # Several in one word: -Hs.
        words.appendleft(f"-{rest}")
        rest = ""
    return _pair(spelling, keyword, rest or None, words)


def _pair(spelling: str, keyword: str, attached: str | None, words: deque[str]) -> Pair:
    converter = CONVERTERS.get(keyword)
    if attached is not None:
        if converter is values.flag:
            raise OptionError(f"{spelling} takes no value. Remove '={attached}'.")
        return keyword, attached
    if converter is values.flag or converter in _VALUE_IS_OPTIONAL:
        return keyword, True
    if words and not re.match(r"-[-A-Za-z]|#SBATCH", words[0]):
        return keyword, words.popleft()
    if converter is None:  # A site's own flag, which may well need no value.
        return keyword, True
    raise OptionError(f"{spelling} needs a value after it.")
