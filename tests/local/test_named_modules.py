"""A module that nothing imports is stored with a run only if the call names it. It may hold tokens."""

import subprocess
import sys

import pytest

NEIGHBOURS = "a config current data first fun ion last nets rs settings test train un versions"
SCRIPT = """
import pydoc, sys, slurmfun
cluster = slurmfun.Cluster.local(workdir="work", keep=True, progress=False)
config, data, TARGET = {{"file": "config.yaml"}}, [1], "nets.Small"
def train(settings):
    "Read the config. Then use the data"
    return config, data, settings, "results/test.x", {expression}
def run_map(): return cluster.map(train, [{argument}], cache=True)
def run_executor():
    with cluster.executor() as executor:
        return executor.submit(train, {argument}).call.run
run = run_{route}().wait()
print(*sorted(path.stem for path in run.path.glob("editions/*/code/*.py")))
"""


@pytest.mark.parametrize("route", ["map", "executor"])
@pytest.mark.parametrize(
    ("expression", "argument", "stored"),
    [
        ("0", "3", ""),
        ("TARGET", "3", "nets"),
        ("'nets'", "3", "nets"),
        ("0", "'nets'", "nets"),
        ("0", "'nets:' + 'x' * 92", "nets"),  # Its length is stored as the letter "a".
        ("sys.argv", "3", "nets"),
    ],
)
def test_only_a_module_that_is_named_is_stored(tmp_path, route, expression, argument, stored):
    for name in NEIGHBOURS.split():
        (tmp_path / f"{name}.py").write_text("TOKEN = 1")
    (tmp_path / "go.py").write_text(SCRIPT.format(route=route, expression=expression, argument=argument))
    command = [sys.executable, "go.py", "--model=nets.Small"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stdout.strip()) == (0, stored), done.stderr
