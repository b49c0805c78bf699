"""Bringing a call's own directory to this machine. Nothing that is in it can make this write outside the target."""

import asyncio
import functools
import os
from pathlib import Path, PurePosixPath

from slurmfun._errors import SlurmfunError
from slurmfun._format.events import Location
from slurmfun._log import logger, printable
from slurmfun._run.open_run import OpenRun
from slurmfun._site import files, transfer
from slurmfun._site.link import Link

_FILES_AT_ONCE = 4


async def download(run: OpenRun, index: int, to: Path | None) -> Path:
    storage = run.storage
    directory, source = storage.directory, storage.directory.layout.call_dir(index)
    if not await directory.exists(directory.layout.manifest):
        raise directory.deleted()
    target = to or Path(storage.local.layout.call_dir(index))
    await asyncio.to_thread(_make_folder, target)
    if not run.site.host and target.resolve() == Path(source).resolve():
        return target
    tree, turns = await directory.link.call(files.list_tree, source), asyncio.Semaphore(_FILES_AT_ONCE)

    async def copy(name: str, size: int, is_executable: bool) -> None:
        async with turns:
            await _copy(directory.link, f"{source}/{name}", size, _place(target, name), is_executable)

    await asyncio.to_thread(_make_folders, target, [name for name, kind, _ in tree if kind is None])
    copies = (copy(name, size, is_executable) for name, size, is_executable in tree if isinstance(size, int))
    for error in filter(None, await asyncio.gather(*copies, return_exceptions=True)):
        raise error
    await asyncio.to_thread(_make_links, target, {name: to for name, to, _ in tree if isinstance(to, str)})
    return target


def _is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in PurePosixPath(name).parts


def _place(target: Path, name: str) -> Path:
    if not _is_inside(name):
        raise SlurmfunError(f"the cluster has named a file outside the call's directory: {printable(name)}")
    return target / name


def _make_folders(target: Path, names: list[str]) -> None:
    """Each comes before those inside it. None may be a link, so no later write can be led elsewhere."""
    for folder in (_place(target, name) for name in names):
        if folder.is_symlink():
            raise SlurmfunError(f"{folder} is a link, where the call has a folder. Remove it, or give another target.")
        _make_folder(folder)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        file = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
        raise SlurmfunError(f"{file} is a file, where a folder must go. Remove it, or give another target.") from None


async def _copy(link: Link, source: str, size: int, path: Path, is_executable: bool) -> None:
    """The file takes its place only when it is whole, and so replaces a link instead of following it."""
    if path.is_dir() and not path.is_symlink():
        raise SlurmfunError(f"{path} is a folder, where the call has a file. Remove it, or give another target.")
    draft = path.with_name(f".{os.urandom(8).hex()}")

    async def write(_: list[Location], contents: list[bytes | None]) -> None:
        for data in contents:
            if data is None:
                raise SlurmfunError(f"{printable(source)} was removed while it was being downloaded")
            await asyncio.to_thread(file.write, data)

    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if is_executable else 0o666)
        with open(descriptor, "wb") as file:
            await transfer.move([Location(source, 0, size)], functools.partial(transfer.read, link, ""), write)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _make_links(target: Path, links: dict[str, str]) -> None:
    for name, leads_to in links.items():
        path = _place(target, name)
        if not _is_inside(leads_to):
            logger.warning(
                "%s is not downloaded, since it is a link that leads out of the call's directory", printable(name)
            )
            continue
        path.unlink(missing_ok=True)
        path.symlink_to(os.path.relpath(target / leads_to, path.parent))
