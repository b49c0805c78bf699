"""The copies that a run's calls get for each `File`.

A pickle has only a mark for the file. The run has a note for each mark, which names the copy and says what that was
made from. So a resubmission can repair the copy, or give the mark another one.
"""

import asyncio
import collections
import contextlib
import json
import os
from typing import NamedTuple

from slurmfun._errors import OptionError
from slurmfun._format.layout import COPY_NOTE
from slurmfun._log import logger
from slurmfun._program.file_sets import Upload, home_of
from slurmfun._program.local_files import list_files
from slurmfun._provision.prerequisites import Prerequisites
from slurmfun._run.directory import RunDirectory
from slurmfun._run.preparation.file_upload import Copy, Tell, uploaded
from slurmfun._site import files


class Note(NamedTuple):
    host: str
    origin: str
    version: str


class RunFiles:
    def __init__(self, tell: Tell) -> None:
        self._tell = tell
        self._copies: dict[str, Copy] = {}  # By the upload's name. Its files may have changed since they were read.

    async def provide(self, run: RunDirectory, uploads: dict[str, Upload]) -> None:
        """A mark that the run has already keeps its copy, in which it may have neighbours."""
        self._tell("reading the files")
        new = {name: each for name, each in uploads.items() if name not in self._copies}
        self._copies |= await asyncio.to_thread(lambda: {name: Copy(each.values()) for name, each in new.items()})
        await self._upload(run, [(self._copies[name], each) for name, each in uploads.items()], replaces=False)

    async def renew(self, run: RunDirectory, needed: Prerequisites, obstacle: str) -> None:
        """Repair the run's copies from the originals that this machine has.

        Unless old content is to be kept, a changed file is sent as it is now, or is refused for the `obstacle`.
        """
        copies, changed, keeps_old = [], [], needed.keeps_old_files
        for notes in (await _read_notes(run)).values():
            upload = await asyncio.to_thread(_list_again, notes)
            copy = await asyncio.to_thread(Copy, upload.values())
            others = [notes[mark] for mark in upload if copy.versions[notes[mark].origin] != notes[mark].version]
            if others and not keeps_old:
                _check_can_replace(others[0], obstacle, [note for mark, note in notes.items() if mark not in upload])
                changed += others
            # Without all of the originals, a call that lacks the copy says so.
            if len(upload) == len(notes) and not (others and keeps_old):
                copies.append((copy, upload))
        if changed:
            words = '%s changed after this run was submitted, and is sent as it is now; code="original" would keep it'
            logger.warning(words, changed[0].origin)
        for new in needed.files.values():  # The files of a new function belong to every call.
            copies = await asyncio.to_thread(_with_neighbours, new, copies)
        if copies:
            await self._upload(run, copies, replaces=bool(changed or needed.files))

    async def _upload(self, run: RunDirectory, copies: list[tuple[Copy, Upload]], *, replaces: bool) -> None:
        notes = []
        for copy, upload in copies:
            for mark, listing in upload.items():
                note = Note(os.uname().nodename, listing.origin, copy.versions[listing.origin])
                text = f"{copy.name}\n{json.dumps(note._asdict())}"
                notes.append((run.root, run.layout.copy_note(mark), text.encode()))
        async with uploaded(run, list({copy.name: copy for copy, _ in copies}.values()), self._tell):
            await run.link.each(files.replace if replaces else files.write_if_missing, notes)


def _list_again(notes: dict[str, Note]) -> Upload:
    """The originals that this machine still has."""
    found = {}
    for mark, note in notes.items():
        with contextlib.suppress(OptionError):
            found[mark] = list_files(note.origin)
    return found


def _with_neighbours(new: Upload, copies: list[tuple[Copy, Upload]]) -> list[tuple[Copy, Upload]]:
    """The copies, in which those from the same folder as the new files have become one with them."""
    home = home_of(next(iter(new.values())).origin)
    others, joined = [], dict(new)
    for copy, upload in copies:
        if home_of(next(iter(upload.values())).origin) == home:
            joined |= upload
        else:
            others.append((copy, upload))
    return [*others, (Copy(joined.values()), joined)] if len(others) < len(copies) else copies


def _check_can_replace(note: Note, obstacle: str, gone: list[Note]) -> None:
    if note.host != os.uname().nodename:
        obstacle = f"it was sent from {note.host}"
    elif gone:
        obstacle = f"{gone[0].origin} is gone, which was sent with it"
    if obstacle:
        raise OptionError(
            f"{note.origin} has changed after this run was submitted, and cannot be replaced, as {obstacle}. Say "
            'code="original" to run on what was sent, or start the map again to run on what is there now.'
        )


async def _read_notes(run: RunDirectory) -> dict[str, dict[str, Note]]:
    """For each copy, the notes that name it, by their marks."""
    names = await run.link.call(files.listing, run.layout.uses(""), -1, COPY_NOTE) or []
    texts = await run.link.each(files.read, [(run.layout.uses(name),) for name in names])
    found: dict[str, dict[str, Note]] = collections.defaultdict(dict)
    for name, text in zip(names, texts, strict=True):
        with contextlib.suppress(ValueError, TypeError):
            copy, fields = (text or b"").decode().splitlines()
            found[copy][name.removeprefix(COPY_NOTE)] = Note(**json.loads(fields))
    return found
