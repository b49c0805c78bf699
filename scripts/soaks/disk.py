"""The small disk that holds one map's work directory, and the harm that can be done to it."""

import contextlib
import random
import shutil
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path

FS_TIMEOUT_SECONDS = 20
_LONGEST_FAULT_SECONDS = 8


class Disk:
    """Each fault says whether it found something to hit."""

    def __init__(self, directory: Path) -> None:
        self.workdir, self._evidence = directory / "runs", directory / "evidence"
        self.harmed_jobs: set[str] = set()  # Those that have had a journal lost or damaged.
        self.faults = 0
        self.hidden_jobs: set[str] = set()
        self._mirrors = directory / ".slurmfun/.mirrors"
        self._in_use = threading.Lock()  # A fault holds this for as long as it lasts.
        self.workdir.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m,mode=700", "soak", self.workdir], check=True)

    def calm_down(self) -> None:
        """Wait for the fault that is going on, and allow no more."""
        self._in_use.acquire()

    def unmount(self) -> None:
        shutil.copytree(self.workdir, self._evidence, symlinks=True, ignore=shutil.ignore_patterns(".packages"))
        subprocess.run(["umount", "--lazy", self.workdir], check=True)

    def fill(self, chance: random.Random) -> bool:
        def begin() -> Callable[[], None]:
            filler = self.workdir / ".filler"
            with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
                while file.write(bytes(1 << 20)):
                    pass
            return filler.unlink

        return self._harm(begin, chance.uniform(1, _LONGEST_FAULT_SECONDS))

    def hide_journal(self, chance: random.Random) -> bool:
        """It is late, as on NFS. Unlike there, its own job cannot see it either if it is requeued just then."""

        def begin() -> Callable[[], object]:
            path = self._a_journal(chance)
            hidden = path.rename(self.workdir / ".hidden")
            self.hidden_jobs.add(path.name.partition(".")[0])
            return lambda: hidden.rename(path)

        return self._harm(begin, chance.uniform(1, _LONGEST_FAULT_SECONDS))

    def lose_journal(self, chance: random.Random) -> bool:
        return self._harm(lambda: self._about_to_destroy(self._a_journal(chance)).unlink())

    def damage_journal(self, chance: random.Random) -> bool:
        return self._harm(lambda: _flip_a_byte(self._about_to_destroy(self._a_journal(chance)), chance))

    def damage_mirror(self, chance: random.Random) -> bool:
        return self._harm(lambda: _flip_a_byte(chance.choice(sorted(self._mirrors.glob("*/*/journals/*/*"))), chance))

    def _a_journal(self, chance: random.Random) -> Path:
        return chance.choice(sorted(self.workdir.glob("[!.]*/journals/*/*")))

    def _about_to_destroy(self, path: Path) -> Path:
        self.harmed_jobs.add(path.name.partition(".")[0])
        return path

    def _harm(self, begin: Callable[[], Callable[[], object] | None], seconds: float = 0) -> bool:
        """`begin` may give a function that ends the fault after so many seconds."""

        def finish() -> None:
            try:
                if end:
                    end()
            finally:
                self._in_use.release()

        if not self._in_use.acquire(blocking=False):
            return False
        try:
            end = begin()
        except (IndexError, FileNotFoundError):  # There is no such file yet, or it has just been folded.
            self._in_use.release()
            return False
        self.faults += 1
        threading.Timer(seconds, finish).start()
        return True


def _flip_a_byte(path: Path, chance: random.Random) -> None:
    with path.open("r+b") as file:
        data = file.read()
        file.seek(position := chance.choice(range(len(data))))
        file.write(bytes([data[position] ^ 0x55]))
