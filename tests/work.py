"""Functions for jobs to run. The far side's Python has no packages, so this uses only the standard library."""

import importlib.util
import os
import pkgutil
import signal
import subprocess
import time
from pathlib import Path

import slurmfun


def square(x):
    return x * x


def fail_on_odd(x):
    print(f"working on {x}")
    if x % 2:
        raise ValueError(f"odd: {x}")
    return x


def job_id():
    return slurmfun.current().job_id


def spoil(data, position):
    before, data[position] = sum(data[:32]), 100
    return before


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)
    time.sleep(60)


def hog(megabytes, seconds=4):
    """Long enough for Slurm's once-a-second sampling to notice."""
    ballast = b"x" * (megabytes << 20)
    time.sleep(seconds)
    return len(ballast) >> 20


class Stage:
    """A directory through which a test watches its calls, and holds them until it lets them go."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(exist_ok=True)

    def enter(self, label=None):
        """Note that the current call has begun, and say how often it now has."""
        label = slurmfun.current().index if label is None else label
        with open(self.path / f"ran-{label}", "a") as file:
            file.write("x")
        return self.runs(label)

    def runs(self, label):
        path = self.path / f"ran-{label}"
        return path.stat().st_size if path.exists() else 0

    def counts(self, calls):
        return [self.runs(index) for index in range(calls)]

    def count(self, x):
        self.enter()
        return x

    def hold(self, x):
        self.enter()
        return self.wait(x)

    def wait(self, x=None):
        deadline = time.monotonic() + 240
        while not (self.path / "open").exists() and self.path.exists():
            if time.monotonic() > deadline:  # To go on would pass a test that needs this call to be stopped.
                raise RuntimeError("the stage was never opened")
            time.sleep(0.05)
        return x

    def meet(self, count):
        """Returns only once so many calls are running at once."""
        self.enter("met")
        while self.runs("met") < count:
            time.sleep(0.02)

    def leave_processes(self):
        """Starts a child, and a daemon that has left its session, its parent and its variables. Notes their ids."""
        child = subprocess.Popen(["sleep", "600"])
        daemon = subprocess.check_output("setsid env -i sleep 600 >/dev/null 2>&1 & echo $!", shell=True, text=True)
        (self.path / "draft").write_text(f"{os.getppid()} {os.getpid()} {child.pid} {daemon}")
        (self.path / "draft").rename(self.path / "pids")

    def open(self):
        (self.path / "open").touch()


def versions(*names):
    """Those of the packages of `package_index`, or None where one is missing."""
    return [importlib.util.find_spec(name) and pkgutil.resolve_name(name).VERSION for name in names]


def contents(path):
    """What a job sees of a file or a folder."""
    found = [path, *path.rglob("*")] if path.is_dir() else [path]
    return {str(each.relative_to(path.parent)): each.read_bytes() if each.is_file() else None for each in found}


def stumble(stage, errors, x):
    """Each time that it is started, it raises the next of these errors. After the last, it returns."""
    if (starts := stage.enter(x)) <= len(errors):
        raise errors[starts - 1]
    return [x, *versions("beta")]


def names_in(folder):
    return sorted(path.name for path in folder.rglob("*"))


def beside(data, index):
    return data.with_suffix(".idx").read_text(), data.parent == index.parent
