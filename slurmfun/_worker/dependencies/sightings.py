"""What is noted while a call runs."""

from typing import NamedTuple

# How a path was used. Any other sighting has a kind of entry in that place, and goes into the record as it is.
READ = "read"
LOOKED_FOR = "looked for"  # The user's code has asked whether it exists, and may act on the answer.
MATCHED = "matched"  # It is a pattern that Python has matched, so the folders that it lists are seen.
WRITTEN = "written"
APPENDED = "appended"
TEMPORARY = "temporary"
TEMPORARY_FOLDER = "temporary folder"  # All that is in it is temporary too.
# These say only that a path was named, so that compiled code or another program may have read or written it.
PASSED_ON = "passed on"  # Some code has handled it as a path.
HANDED_OVER = "handed over"  # A library has been given this folder or pattern, or a program runs in it.
IN_COMMAND = "in command"
IN_ARGUMENTS = "in arguments"
IN_DATA = "in data"
IN_CODE = "in code"
IN_RESULT = "in result"
# These come at the end of the call, for a path that was named.
FIRST_READ = "first read"
FIRST_WRITTEN = "first written"

NAMINGS = frozenset({PASSED_ON, HANDED_OVER, IN_COMMAND, IN_ARGUMENTS, IN_DATA, IN_CODE, IN_RESULT})
CHANGES = frozenset({WRITTEN, APPENDED, TEMPORARY, TEMPORARY_FOLDER})
USES = NAMINGS | CHANGES | {READ, LOOKED_FOR, MATCHED}

CODE = "code"  # A file of code was loaded, which is not one of the run's own copies.
UNSEEN_CODE = "unseen code"  # Compiled code or another program is in use, which opens files without Python's knowing.
EXISTS = "exists"  # The state of a path that is about to be changed, which is not worth looking into.


class Sighting(NamedTuple):
    how: str
    name: str
    state: str = ""  # As it was before this use.
    is_lasting: bool = False  # Whether what was learned may serve the worker's later calls too.
