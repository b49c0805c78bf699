"""The real `slurmfun` command, where the place makes no difference."""

import os
import pty
import tomllib

import pytest
from support import ROOT, locally

pytestmark = pytest.mark.slow


@locally
def test_a_slip_is_one_line_and_exit_code_2(cli):
    assert "needs Slurm" in cli.error("cancel", 60000000)


@locally
def test_a_million_cancelled_calls_are_one_cause(cli, cluster):
    run = cluster.map(abs, range(1_000_000), workers=1, setup="sleep 200").submitted()
    assert cli("cancel", run.id) == f"{run.id}: cancelled 1,000,000 calls\n"
    assert "  1,000,000 x cancelled (calls 0, 1, 2, 3, 4, ...)" in cli("status", run.id)
    assert run.wait().state == "cancelled"


@locally
@pytest.mark.parametrize(("answer", "code", "left"), [(b"\n", 1, 1), (b"y\n", 0, 0)])
def test_clean_asks_on_a_terminal(cli, place, answer, code, left):
    place.cluster.map(abs, [1]).wait().stats()
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    assert "Delete 1 run" in cli.finish(cli.start("clean", "--older-than", "0s", stdin=terminal), code).stderr
    os.close(keyboard)
    os.close(terminal)
    assert len(list(place.workdir.glob("[!.]*"))) == left


def test_doctor_misses_slurm_on_a_laptop(shell, without_slurm):
    assert "failed   Slurm: there is no sbatch on PATH" in shell("doctor", code=1)


def test_version(shell):
    assert (
        shell("--version") == f"slurmfun {tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['version']}\n"
    )
