"""Copying the user's files to the cluster."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slurmfun._errors import SubmitError
from slurmfun._format.events import Location
from slurmfun._format.layout import Layout
from slurmfun._options import format_size
from slurmfun._program.local_files import FileTree
from slurmfun._provision import file_digests
from slurmfun._run.directory import RunDirectory
from slurmfun._site import files, store, transfer
from slurmfun._site.link import Link

_ATTEMPTS = 3

Tell = Callable[[str], None]

# Runs that start together with the same file take turns. So the first uploads it, and the others find it.
_turns: weakref.WeakValueDictionary[tuple[Link, str], asyncio.Lock] = weakref.WeakValueDictionary()


class Content(NamedTuple):
    listing: FileTree
    path: str
    size: int


async def upload(run: RunDirectory, listings: Sequence[FileTree], tell: Tell, *, remember: bool = True) -> list[str]:
    """Gives the path of each copy. Only content that the cluster lacks is sent."""
    copies = [f"{run.layout.copies}/{each.key()}" for each in listings]
    await run.note_use(os.urandom(8).hex(), copies)
    async with contextlib.AsyncExitStack() as turns:
        for copy in sorted(set(copies)):
            await turns.enter_async_context(_turns.setdefault((run.link, copy), asyncio.Lock()))
        await _make_copies(run, listings, copies, tell, remember)
    return [f"{copy}/{listing.name}" for copy, listing in zip(copies, listings, strict=True)]


async def _make_copies(
    run: RunDirectory, listings: Sequence[FileTree], copies: list[str], tell: Tell, remember: bool
) -> None:
    link, layout = run.link, run.layout
    tell("reading the files")
    trees, contents = await asyncio.to_thread(_describe, listings, remember)
    sizes = {name: content.size for name, content in contents.items()}
    for _ in range(_ATTEMPTS):
        if lacking := await link.call(store.lacking, layout.contents, sizes):
            await _send(link, layout, contents, lacking, tell)
            await link.each(store.finish, [(layout.contents, name) for name in lacking])
        if all(await link.each(store.assemble, [(layout.contents, *each) for each in zip(copies, trees, strict=True)])):
            return
    raise SubmitError(f"the files that were uploaded to {layout.contents} were damaged there, {_ATTEMPTS} times over")


def _describe(listings: Sequence[FileTree], remember: bool) -> tuple[list[dict[str, str | None]], dict[str, Content]]:
    """For each listing, the name of each path's content; and for each such name, a file that has that content."""
    trees, contents = [], {}
    for listing in listings:
        tree: dict[str, str | None] = {}
        digests = file_digests.digests(listing, remember=remember)
        for path, entry in listing.entries.items():
            tree[f"/{listing.name}{path}"] = name = entry and digests[path] + ".x" * entry.is_executable
            if entry and name:
                contents[name] = Content(listing, path, entry.size)
        trees.append(tree)
    return trees, contents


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
