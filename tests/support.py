"""The real things that tests run against: clusters, places to run, scripts, and wrappers around commands."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import slurmfun

ROOT = Path(__file__).parent.parent
PACKAGE = f"{Path(slurmfun.__file__).parent}/"
SYSTEM_PATH = os.environ["PATH"]
COMMAND = Path(sys.executable).with_name("slurmfun")

# For a test that takes `place` or `cluster`, and runs in only some of the places.
on_slurm = pytest.mark.parametrize("place", ["slurm", "ssh"], indirect=True)
on_login_node = pytest.mark.parametrize("place", ["slurm"], indirect=True)
over_ssh = pytest.mark.parametrize("place", ["ssh"], indirect=True)
locally = pytest.mark.parametrize("place", ["local"], indirect=True)


# The end of a script that has defined `call`.
SAME_BY_EVERY_ROUTE = """
stored, expected = cluster.submit(call), call()
with cluster.executor(workers=1) as executor:
    futures = [executor.submit(call), executor.submit(lambda: call())]
results = [stored.result(), *(future.result() for future in futures), stored.run_here(), call()]
print("same" if results == [expected] * 5 else (expected, results))
"""


def eventually(condition, seconds=90):
    """Wait for a condition to hold, and give its value. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came about"
        time.sleep(0.05)
    return value


class RealSlurm:
    """A cluster that scripts/test-cluster has started."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.facts = json.loads((self.directory / "cluster.json").read_text())
        self.environment = {"PATH": SYSTEM_PATH, "SLURM_CONF": self.facts["slurm_conf"]}

    def __call__(self, *argv, check=True):
        """Run one of Slurm's commands, past any wrapper."""
        done = subprocess.run(list(map(str, argv)), env=self.environment, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def daemon(self, action, name):
        control(action, name, self.directory)

    def show(self, job):
        """`scontrol show job` as a dict."""
        words = self("scontrol", "show", "job", "--oneliner", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def queued(self, run):
        """The jobs of a run that are pending or running, whether or not slurmfun knows of them."""
        rows = self("squeue", "--noheader", "--array", "--states=PD,R", "--format=%i %o").splitlines()
        return [row.split()[0] for row in rows if f"/{getattr(run, 'id', run)}/" in row]

    @property
    def host(self):
        return f"{self.facts['ssh_user']}@127.0.0.1"

    @property
    def ssh(self):
        facts = self.facts
        keys = {"client_keys": [facts["ssh_key"]], "known_hosts": facts["known_hosts"], "agent_path": None}
        return {"port": facts["ssh_port"], **keys}


def control(*words):
    command = [sys.executable, ROOT / "scripts/test-cluster", *words]
    done = subprocess.run(command, env={"PATH": SYSTEM_PATH}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@dataclass
class Place:
    """Local processes, Slurm, or Slurm over SSH."""

    kind: str
    code: str  # An expression that makes the Cluster, for scripts.
    workdir: Path
    slurm: RealSlurm | None = None

    def __post_init__(self):
        self.cluster = self.new_cluster()

    def new_cluster(self):
        return eval(self.code, {"slurmfun": slurmfun})


class Scripts:
    """Runs Python programs as users do: in a process of their own, as `__main__`."""

    def __init__(self, directory):
        self.directory = directory
        self.started = []

    def start(self, code, *, place=None, prefix=(), env=None):
        head = "import os, sys, time, slurmfun, work\n" + (f"cluster = {place.code}\n" if place else "")
        path = self.directory / f"script{len(self.started)}.py"
        path.write_text(head + textwrap.dedent(code))
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "PYTHONUNBUFFERED": "1"} | (env or {})
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*prefix, sys.executable, path]
        self.started.append(subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes))
        return self.started[-1]

    def run(self, code, **keywords):
        process = self.start(code, **keywords)
        out, err = process.communicate(timeout=240)
        assert process.returncode == 0, f"{err}The script has ended with {process.returncode}."
        return subprocess.CompletedProcess(process.args, 0, out, err)

    def stop_all(self):
        for process in self.started:
            process.kill()
            process.wait()
            process.stdout.close()
            process.stderr.close()
        self.started.clear()  # The next script has the path of the first, as a program that is restarted does.


class Shell:
    """Runs the real `slurmfun` command."""

    def __init__(self):
        self.started = []

    def start(self, *words, stdin=subprocess.DEVNULL):
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        environment = os.environ | {"FORCE_COLOR": "1"}
        self.started.append(subprocess.Popen([COMMAND, *map(str, words)], env=environment, text=True, **pipes))
        return self.started[-1]

    def finish(self, process, code=0):
        out, err = process.communicate(timeout=200)
        assert process.returncode == code, out + err
        assert "\x1b" not in out + err
        return subprocess.CompletedProcess(process.args, code, out, err)

    def __call__(self, *words, code=0):
        return self.finish(self.start(*words), code).stdout

    def json(self, *words, code=0):
        return json.loads(self(*words, "--json", code=code))

    def error(self, *words):
        done = self.finish(self.start(*words), 2)
        assert (done.stdout, done.stderr.count("\n")) == ("", 1), done.stderr
        return done.stderr


class Wrappers:
    """Shell scripts in front of Slurm's real commands, which count calls or inject a fault."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()

    def __call__(self, command, body=""):
        """`body` has the real command in $real, and the number of this call in $call. Then the real one runs."""
        real, log = shutil.which(command, path=SYSTEM_PATH), self.directory / f"{command}.calls"
        draft = self.directory / "draft"
        draft.write_text(
            f'#!/bin/bash\nreal={real}\nPATH="$PATH:/usr/bin:/bin"\necho "$*" >> {log}\ncall=$(wc -l < {log})\n'
            f'{textwrap.dedent(body)}\nexec $real "$@"\n'
        )
        draft.chmod(0o755)
        draft.rename(self.directory / command)

    def calls(self, command):
        log = self.directory / f"{command}.calls"
        return log.read_text().splitlines() if log.exists() else []
