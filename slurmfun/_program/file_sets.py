"""The files that a pickler meets, and which of them must share a folder in the job.

Programs find one file by the name of another, as with `reads.bam` and `reads.bam.bai`. So the files of one call that
share a folder at home are uploaded as one copy. Any other file is a copy of its own, which more runs can share.
"""

import collections
import os
from collections.abc import Iterable
from typing import Any

from slurmfun._errors import OptionError
from slurmfun._program.local_files import File, FileTree, Route, digest_of, list_files, path_of

Upload = dict[str, FileTree]  # The files of one copy, each by the mark that it has in the pickles.


class FileSet:
    marker = File

    def __init__(self, route: Route, scope: str = "") -> None:
        """Within one run, a file needs another `scope` for each copy that it is in."""
        self.error: OptionError | None = None  # It is raised later, so that it does not pass for one of pickling.
        self.listings: Upload = {}
        self._route, self._scope = route, scope
        self._marks: dict[str, tuple[str, str]] = {}  # By origin.
        self._calls: list[set[str]] = []  # The marks of each call that has several.
        self._in_call: set[str] = set()

    def reduce(self, file: File) -> tuple[Any, ...]:
        if (origin := str(file.path)) not in self._marks:
            try:
                self._marks[origin] = self._mark(origin)
            except OptionError as error:
                self._marks[origin], self.error = ("", ""), self.error or error
        if mark := self._marks[origin][0]:
            self._in_call.add(mark)
        return path_of, (origin, *self._marks[origin])

    def begin_call(self) -> None:
        if len(self._in_call) > 1:
            self._calls.append(self._in_call)
        self._in_call = set()

    def _mark(self, origin: str) -> tuple[str, str]:
        if not os.path.exists(origin):
            raise OptionError(
                f"File({origin!r}) does not exist on this machine. For a file on the cluster, pass its path."
            )
        if self._route == "as it is":
            return "", ""
        listing = list_files(origin)
        if self._route == "unchanged":
            return "", listing.stamp()
        self.listings[mark := digest_of((self._scope, os.uname().nodename, listing))] = listing
        return mark, ""

    def stems(self) -> set[tuple[str, str]]:
        return {(home_of(each.origin), each.name.partition(".")[0]) for each in self.listings.values()}

    def uploads_with(self, function: "FileSet") -> dict[str, Upload]:
        """The copies for these arguments and for the function's files, which belong to every call. Each has a name."""
        if error := self.error or function.error:
            raise error
        if not (listings := function.listings | self.listings):
            return {}
        homes = {mark: home_of(listing.origin) for mark, listing in listings.items()}
        beside_function = {homes[mark] for mark in function.listings}
        groups = {mark: {mark} for mark in listings}
        for marks in [*self._calls, self._in_call, {mark for mark in listings if homes[mark] in beside_function}]:
            by_home = collections.defaultdict(list)
            for mark in marks:
                by_home[homes[mark]].append(mark)
            for together in by_home.values():
                _join(groups, together)
        distinct = (sorted(group) for group in {id(each): each for each in groups.values()}.values())
        return {digest_of(marks): {mark: listings[mark] for mark in marks} for marks in distinct}


def home_of(origin: str) -> str:
    folder, name = os.path.split(origin)
    return origin if name == ".." else os.path.realpath(folder)


def _join(groups: dict[str, set[str]], marks: Iterable[str]) -> None:
    """Give these marks, and all that are in a group with one of them, the same group."""
    distinct = {id(groups[mark]): groups[mark] for mark in marks}.values()
    *smaller, largest = sorted(distinct, key=len)
    for group in smaller:
        largest |= group
        groups.update(dict.fromkeys(group, largest))
