"""What the calls of a pipeline's stage need from other runs, and the files that tell its jobs where to find it."""

from typing import NamedTuple, TypedDict


class Need(NamedTuple):
    """The calls from `start` up to `stop` need something of another run."""

    start: int
    stop: int
    run: str
    first: int | None  # The call that the first of them needs. None means that each needs the whole run.
    step: int = 0  # 1 if each needs the next call, and 0 if all need the same.
    orders_only: bool = False  # It comes from `after=`, so no value is passed.
    function: int | None = None  # If it is the function that holds the handle, the folder of that function.

    def call_for(self, index: int) -> int | None:
        return None if self.first is None else self.first + self.step * (index - self.start)


class Stretch(NamedTuple):
    """The results of the calls from `start` up to `stop` are among the records in some bytes of a file."""

    start: int
    stop: int
    skipped: int  # How many records come before that of the first call.
    numbers: tuple[int, int]  # The range of the calls that the records name.
    path: str
    offsets: tuple[int, int]
    python_version: str


class InputFile(TypedDict):
    """Where the results of one run lie, as far as the calls of a batch need them."""

    run: str  # Its id or, if it is in another work directory, its path.
    size: int
    stretches: list[Stretch]
    class_files: list[str]  # These are copies, in the run that has this file.
    classes: dict[str, list[str]]  # For the key of each class in a reused result, its module and qualified name.
