"""Copying the user's files to the cluster."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import NamedTuple

from slurmfun._errors import SetupError, SubmitError
from slurmfun._format.events import Location
from slurmfun._format.layout import COPY_FILES, Layout
from slurmfun._options import format_size
from slurmfun._program.local_files import FileTree, digest_of
from slurmfun._provision import file_digests
from slurmfun._run.directory import RunDirectory
from slurmfun._site import files, transfer
from slurmfun._site.link import Link
from slurmfun._site.shared import unused, uploads

_ATTEMPTS = 3

Tell = Callable[[str], None]

# Runs that start together with the same file take turns. So the first uploads it, and the others find it.
_turns: weakref.WeakValueDictionary[tuple[Link, str], asyncio.Lock] = weakref.WeakValueDictionary()


class Content(NamedTuple):
    listing: FileTree
    path: str
    size: int


class Copy:
    """What one folder on the cluster is to hold. Making this reads the files, unless their digests are remembered."""

    def __init__(self, listings: Iterable[FileTree], *, remember: bool = True) -> None:
        self.tree: uploads.Tree = {COPY_FILES: None}
        self.contents: dict[str, Content] = {}  # For each content's name, a file that has it.
        self.versions: dict[str, str] = {}  # For each origin, a digest of all that is in it.
        for listing in listings:
            digests = file_digests.digests(listing, remember=remember)
            own: uploads.Tree = {}
            for path, entry in listing.entries.items():
                own[f"{COPY_FILES}/{listing.name}{path}"] = None
                if entry:
                    name = digests[path] + ".x" * entry.is_executable
                    own[f"{COPY_FILES}/{listing.name}{path}"] = name, entry.size
                    self.contents[name] = Content(listing, path, entry.size)
            self.versions[listing.origin] = digest_of(own)
            self.tree |= own
        # The wheels of a build lie in another temporary folder each time.
        self.name = digest_of(sorted(self.versions.items()) if remember else list(self.versions.values()))


@contextlib.asynccontextmanager
async def uploaded(run: RunDirectory, copies: Sequence[Copy], tell: Tell) -> AsyncIterator[None]:
    """See to it that these copies are whole. If that fails, or what they are for does, their room is given back."""
    note, layout = digest_of([copy.name for copy in copies]), run.layout
    paths = [f"{layout.copies}/{copy.name}" for copy in copies]
    await run.note_use(note, paths)
    try:
        async with contextlib.AsyncExitStack() as turns:
            for path in sorted(set(paths)):
                await turns.enter_async_context(_turns.setdefault((run.link, path), asyncio.Lock()))
            await _make(run.link, layout, dict(zip(paths, copies, strict=True)), tell)
        yield
    except (OSError, SetupError, SubmitError):
        contents = [f"{layout.contents}/{name}" for copy in copies for name in copy.contents]
        await run.link.call(unused.give_up, layout.workdir, layout.uses(note), paths, contents)
        raise


async def _make(link: Link, layout: Layout, copies: dict[str, Copy], tell: Tell) -> None:
    are_whole = await link.each(uploads.refresh_copy, [(path, copy.tree) for path, copy in copies.items()])
    wanted = {path: copy for (path, copy), is_whole in zip(copies.items(), are_whole, strict=True) if not is_whole}
    contents = {name: content for copy in wanted.values() for name, content in copy.contents.items()}
    sizes = {name: content.size for name, content in contents.items()}
    for _ in range(_ATTEMPTS):
        try:
            if sizes and (lacking := await link.call(uploads.lacking, layout.contents, sizes)):
                await _send(link, layout, contents, lacking, tell)
                await link.each(uploads.finish, [(layout.contents, name) for name in lacking])
            if all(
                await link.each(uploads.assemble, [(layout.contents, path, it.tree) for path, it in wanted.items()])
            ):
                return
        except OSError as error:
            size = format_size(sum(sizes.values()))
            origins = [origin for copy in wanted.values() for origin in copy.versions]
            what = f"{origins[0]} and other files" if origins[1:] else origins[0]
            raise SubmitError(f"cannot upload {what} ({size}) to {layout.workdir}: {error.strerror}") from None
    raise SubmitError(f"the files that were uploaded to {layout.contents} were damaged there, {_ATTEMPTS} times over")


async def _send(link: Link, layout: Layout, contents: dict[str, Content], lacking: dict[str, int], tell: Tell) -> None:
    starts = {name: max(0, size - transfer.BYTES_UNDER_WAY) for name, size in lacking.items()}
    total, sent, reading = sum(contents[name].size for name in lacking), sum(starts.values()), asyncio.Lock()

    def read(piece: Location) -> tuple[str, str, bytes, int]:
        listing, path, _ = contents[piece.path]
        data = file_digests.read(listing, path, piece.start, piece.stop - piece.start)
        return layout.contents, f"{layout.contents}/{piece.path}.part", data, piece.start

    async def write(pieces: list[Location]) -> None:
        nonlocal sent
        async with reading:
            calls = await asyncio.to_thread(list, map(read, pieces))
        sent += sum(stop - start for _, start, stop in pieces)
        tell(f"uploading, {format_size(sent)} of {format_size(total)}")
        await link.each(files.write, calls)

    await transfer.move((Location(name, start, contents[name].size) for name, start in starts.items()), write)
