"""What a call can know about itself."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING, Any

from slurmfun._errors import SlurmfunError
from slurmfun._format.layout import Layout
from slurmfun._worker import reporter

if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path

# Files in a start's signal directory. The batch script makes and reads them too.
WARNED, TERMINATED, CONTINUING = "warned", "terminated", "continue"

_CHECK_EVERY = 0.2
SIGNAL_SPREADS_SECONDS = 0.5  # Slurm signals a job's processes one by one, and has reached all of them by then.


class Continue(BaseException):
    """Raise this in a call that has saved its state, to be run again. It needs `checkpoint=`."""

    __module__ = "slurmfun"


class StopSignals:
    """Files by which the batch shell and the ranks of one start tell each other to stop."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._seen: set[str] = set()
        self._next_check = 0.0

    def seen(self, *, fresh: bool = False) -> set[str]:
        if fresh or time.monotonic() >= self._next_check:
            # The folder is listed, because NFS remembers for a while that a file was missing.
            self._seen.update(os.listdir(self._directory))
            self._next_check = time.monotonic() + _CHECK_EVERY
        return self._seen

    def send(self, name: str) -> None:
        self._seen.add(name)
        os.makedirs(f"{self._directory}/{name}", exist_ok=True)


def listen(directory: str) -> StopSignals:
    """Survive SIGTERM, so that the call has KillWait to save in. Its own handler, set later, wins."""
    import signal

    signals, worker = StopSignals(directory), os.getpid()

    def on_sigterm(*_: object) -> None:
        if os.getpid() == worker:
            return signals.send(TERMINATED)
        # A forked child inherits this handler. It survives Slurm's signal too, but not one that is for it alone.
        time.sleep(SIGNAL_SPREADS_SECONDS)
        if TERMINATED not in signals.seen(fresh=True):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        return None

    signal.signal(signal.SIGTERM, on_sigterm)
    return signals


class Context:
    """The running call, as `slurmfun.current()` gives it."""

    __module__ = "slurmfun"

    attempt: int
    """1 on the first try; retries, requeues, continuations and resubmissions each add one."""
    job_id: str
    rank: int
    size: int
    """The number of ranks: 1, unless `launch="srun"`."""

    def __init__(
        self,
        layout: Layout,
        job_id: str,
        rank: int,
        size: int,
        signals: StopSignals | None,
        writer: reporter.Reporter | None,
        reported: dict[str, Any],
    ) -> None:
        self.position, self.attempt = -1, 0
        self.on_use: Callable[[str], None] | None = None  # With `cache=`, it hears of `index` and `dir`.
        self.job_id, self.rank, self.size = job_id, rank, size
        self._layout, self._signals, self._reporter = layout, signals, writer
        self._reported = reported  # What the running call has reported. The worker empties it when the call ends.

    @property
    def index(self) -> int:
        """The call's place in the input."""
        if self.on_use:
            self.on_use("index")
        return self.position

    @property
    def dir(self) -> Path:
        """The call's own directory, kept across attempts and shared by its ranks."""
        from pathlib import Path

        if self.on_use:
            self.on_use("dir")
        path = Path(self._layout.call_dir(self.position))
        path.mkdir(parents=True, exist_ok=True)
        return path

    @property
    def stopping(self) -> bool:
        """With `checkpoint=`: whether it is time to save and raise `Continue`."""
        return self._signals is not None and bool(self._signals.seen())

    def report(self, /, **values: float | str | None) -> None:
        """Publish numbers and short texts, such as `epoch=3, loss=0.2`. It is cheap enough for an inner loop."""
        reported = self._reported
        for name, value in values.items():
            if name in reported and type(value) in reporter.PLAIN:
                reported[name] = value
            else:
                return self._report_slowly(values)
        return None

    def _report_slowly(self, values: dict[str, Any]) -> None:
        """This is for a new name, or a value that must be converted."""
        values = {name: reporter.plain(name, value) for name, value in values.items()}
        reporter.check_names(self._reported | values)
        is_first = not self._reported
        self._reported.update(values)
        if is_first and self._reporter:
            self._reporter.begin(self.position, self.attempt, self._reported)

    def __repr__(self) -> str:
        return f"<Context of call {self.position}, attempt {self.attempt}, in job {self.job_id}>"


active: Context | None = None


def current() -> Context:
    """The call that this code is running in."""
    if active is None or active.position < 0:
        raise SlurmfunError(
            "slurmfun.current() works only inside a function that slurmfun is running. "
            "To try one on this machine, use Cluster.local() or call.run_here()."
        )
    return active
