"""Publishing an environment that uv has built, and telling whether one is whole."""

from __future__ import annotations

import csv
import errno
import glob
import os

from slurmfun._format import inventory
from slurmfun._site import files
from slurmfun._site.shared import publishing


def descriptions_in(prefix: str) -> list[str]:
    """The folders that describe the installed packages. Some systems keep compiled ones in lib64."""
    return sorted(set(map(os.path.realpath, glob.glob(f"{glob.escape(prefix)}/lib*/*/site-packages/*.dist-info"))))


def has_listed_files(prefix: str) -> bool:
    """Whether each installed package has the files that it lists."""
    for description in descriptions_in(prefix):
        rows = csv.reader(os.fsdecode(files.read(f"{description}/RECORD") or b"RECORD").splitlines())
        if not all(os.path.exists(f"{description}/../{row[0]}") for row in rows if row and "__pycache__" not in row[0]):
            return False
    return True


def publish(built: str, link: str, count: int) -> None:
    """It must have `count` packages. The address that one came from is removed, since it may have a token."""
    if os.path.realpath(link) == os.path.realpath(built):  # This is being repeated after a dropped link.
        return
    with publishing.removed_on_error(built):
        if len(descriptions := descriptions_in(built)) != count:
            raise OSError(errno.EIO, f"uv has installed {len(descriptions)} of {count} packages", built)
        for path in (f"{each}/direct_url.json" for each in descriptions):
            if b"archive_info" in (files.read(path) or b""):
                os.unlink(path)
        inventory.write(built, skipped="__pycache__")
        publishing.publish(built, link, lambda: is_whole(link))


def is_whole(link: str) -> bool:
    """Whether it is whole, and its base interpreter is still there. In format 2 it has a lock, and no inventory."""
    files.make_private(os.path.dirname(link))
    if not (os.path.exists(f"{link}/bin/python") and os.path.exists(f"{link}/pyvenv.cfg")):
        return False
    return has_listed_files(link) if os.path.exists(f"{link}/lock.txt") else inventory.is_whole(link)
