"""The programs of the README and the guide run as they stand, and print what the guide shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT


@pytest.fixture(autouse=True)
def _login(slurm, home):
    facts = slurm.facts
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text(
        f"Host login\n HostName 127.0.0.1\n Port {facts['ssh_port']}\n User {facts['ssh_user']}\n"
        f" IdentityFile {facts['ssh_key']}\n UserKnownHostsFile {facts['known_hosts']}\n"
    )


def test_the_readmes_code_runs(scripts):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    checks = "assert results == [simulate(seed) for seed in range(8)] and total == sum(range(100_000))"
    printed = scripts.run(f"{code}\n{checks}").stdout.splitlines()
    assert printed[0].startswith("0 ZeroDivisionError('division by zero') ZeroDivisionError")
    assert "[0.0, 1.0, 0.5]" in printed
    assert sorted(line.split()[0] for line in printed[-3:]) == ["0", "1", "2"]


def without_stamps(text):
    return re.sub(r"-\d{8}-\d{6}-[0-9a-f]{6}", "", text)


@pytest.mark.parametrize("page", sorted((ROOT / "docs/guide").glob("*.md")), ids=lambda page: page.stem)
def test_a_page_of_the_guide(page, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for code, name in re.findall(r"```python\n(# (\S+)\n.*?)```", page.read_text(), re.DOTALL):
        Path(name).write_text(code)
    sessions = "".join(re.findall(r"```console\n(.*?)```", page.read_text(), re.DOTALL))
    commands = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", sessions, re.MULTILINE)
    assert commands
    for command, shown in commands:
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        assert (done.returncode, without_stamps(done.stdout)) == (0, without_stamps(shown)), done.stderr
