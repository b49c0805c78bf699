"""What programs are written against: the names, their signatures and types, and the installed package."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
from api_floor import breaches
from support import ROOT

import slurmfun

HERE = Path(__file__).parent

# Commit 484044d gave the first list. Commit 1faad8b gave the others, with format-2/lab/list_api.py and
# command_floor.py.
DIGESTS = {
    "public_api.txt": "a205776ab8fe4565a785af32e28f5e87a14265e911ba5347bfb20e69dd02d2b5",
    "public_api_0.2.0.txt": "6c00a0e539f8973ac6579dbae8e00c642e1f36e6554a3f30baf6de002a01b1db",
    "commands_0.2.0.txt": "1ba67a34ff7538c2860a771fe34bde91bc19b922fa9073e0ff210e46261e4ef7",
}


def released(name):
    return (HERE / name).read_text().splitlines()


@pytest.mark.parametrize("name", DIGESTS)
def test_the_list_of_released_names_is_as_it_was_released(name):
    """It is a floor, so it is never edited: not even to add a name."""
    assert hashlib.sha256((HERE / name).read_text().encode()).hexdigest() == DIGESTS[name]


def offered():
    """The names of `slurmfun`, and the three classes that the manual describes although they are not among those."""
    from slurmfun.joblib import SlurmfunBackend

    with slurmfun.Cluster.local().executor() as executor:
        future = executor.submit(abs, threading.Lock())  # It cannot be pickled, so it starts no job.
    names = {name: getattr(slurmfun, name) for name in slurmfun.__all__}
    names |= {"Executor": type(executor), "Future": type(future), "SlurmfunBackend": SlurmfunBackend}
    return types.SimpleNamespace(__all__=list(names), **names)


@pytest.mark.parametrize(("name", "count"), [("public_api.txt", 267), ("public_api_0.2.0.txt", 306)])
def test_every_released_name_and_signature_still_works(name, count):
    """Names and optional parameters may be added. Nothing may go, move, or change its default."""
    today = offered()
    found = {line: breaches(line, today) for line in released(name)}
    assert len(found) == count
    assert {line: complaints for line, complaints in found.items() if complaints} == {}
    with pytest.raises(AttributeError):
        slurmfun.mapp  # noqa: B018


def test_every_released_command_still_takes_its_flags_and_arguments():
    today = subprocess.check_output([sys.executable, HERE / "command_floor.py"], text=True).splitlines()
    assert [line for line in released("commands_0.2.0.txt") if line not in today] == []


def test_the_hydra_launcher_still_has_every_released_field(scripts):
    """The release had a field for each option but `cache`, and three more that say where the jobs go."""
    code = """
        import hydra
        with hydra.initialize(version_base=None):
            print(*hydra.compose(overrides=["hydra/launcher=slurmfun"], return_hydra_config=True).hydra.launcher)
    """
    options = {
        line.removeprefix("Options.") for line in released("public_api_0.2.0.txt") if line.startswith("Options.")
    }
    assert {*options, "host", "ssh", "local"} - {"cache", *scripts.run(code).stdout.split()} == set()


def test_importing_loads_nothing_until_it_is_used(scripts):
    code = """
        loaded = lambda: {name.partition(".")[0] for name in sys.modules}
        assert not loaded() & {"asyncio", "cloudpickle"}
        slurmfun.Cluster("login", mem="1G")
        assert len(os.listdir("/proc/self/task")) == 1
        assert work  # A job would repeat the import of a name that is never used.
        in_job = slurmfun.Cluster.local().submit(loaded).result()
        assert not loaded() & {"asyncssh", "rich", "typer", "matplotlib", "tenacity"}
        print(sorted(name for name in in_job - sys.stdlib_module_names if not name.startswith(("_", "sitecustomize"))))
        assert "asyncio" not in in_job
    """
    assert scripts.run(code).stdout == "['slurmfun']\n"


SAMPLE = """
import slurmfun
def half(x: int) -> int: return x // 2
async def name(x: int) -> str: return str(x)
reveal_type(slurmfun.map(half, [1]).result())
reveal_type(slurmfun.map(half, [1], mem="4G", retries=slurmfun.Retry(2, mem=2)).result(return_exceptions=True))
reveal_type(list(slurmfun.Cluster("login", time="1h").starmap(name, [(1,)])))
reveal_type(slurmfun.options(cpus=2).submit(half, 1).result())
async def main() -> None:
    reveal_type(await slurmfun.map(half, [1]))
    async for call in slurmfun.map(name, [1]).as_completed():
        reveal_type(await call)
slurmfun.map(half, [1], memm="4G")
slurmfun.Cluster(partiton="gpu")
slurmfun.mapp(half, [1])
slurmfun.submit(half, "one")
"""


@pytest.mark.slow
def test_a_type_checker_infers_results_and_rejects_slips(tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLE)
    command = [sys.executable, "-m", "mypy", tmp_path / "sample.py"]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout  # There, mypy has its cache.
    lines = said.replace("builtins.", "").splitlines()
    revealed = [line.partition("Revealed type is ")[2].strip('"') for line in lines if "Revealed" in line]
    assert revealed == ["list[int]", "list[int | BaseException]", "list[str]", "int", "list[int]", "str"]
    assert {int(line.split(":")[1]) for line in lines if ": error:" in line} == {13, 14, 15, 16}


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site-packages", "zip")
    assert (tmp_path / "site-packages/slurmfun/py.typed").exists()
    code = "import slurmfun; print(slurmfun.Cluster.local().map(abs, [-1]).result(), slurmfun.__file__)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site-packages")}
    said = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert said == f"[1] {tmp_path}/site-packages/slurmfun/__init__.py\n"


def test_any_name_can_be_the_first_that_a_program_imports():
    code = """
import os, slurmfun
for name in slurmfun.__all__:
    if not os.fork():
        getattr(slurmfun, name)
        os._exit(0)
    assert os.wait()[1] == 0, name
"""
    subprocess.run([sys.executable, "-c", code], check=True)
