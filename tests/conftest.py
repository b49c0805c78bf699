import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
from package_index import Index
from support import PACKAGE, Place, RealSlurm, Scripts, Shell, Wrappers, control
from terminal_support import Terminal, program
from work import Stage

from slurmfun import _loop as loop
from slurmfun._core.run.requests import Cancel
from slurmfun._jobs.site import sites
from slurmfun._workspace import workspace

# A shell starts background commands, these tests perhaps, with Ctrl-C ignored, and children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

collect_ignore = ["frameworks"]  # These need JAX and PyTorch, and run only when they are named.

_hidden = []


def _refuse_hidden_paths(event, arguments):
    """Over SSH the driver must get by without the cluster's disk, although here it is the same machine's."""
    looks = _hidden and event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(tuple(_hidden))
    if looks and sys._getframe(1).f_code.co_filename.startswith(PACKAGE):
        raise AssertionError(f"the driver touched {arguments[0]}")


sys.addaudithook(_refuse_hidden_paths)


def _place_of(item):
    return item.callspec.params.get("place") if hasattr(item, "callspec") else None


def pytest_collection_modifyitems(items):
    on_login_node = {item.function for item in items if _place_of(item) == "slurm"}
    for item in items:
        if _place_of(item) in ("local", "ssh") and item.function in on_login_node:
            item.add_marker("elsewhere")
        if {"shared_slurm", "own_slurm"} & set(item.fixturenames):
            item.add_marker("cluster")
        runs_jobs = "place" in item.fixturenames and item.path.parent.name != "unit"
        if (runs_jobs and not item.get_closest_marker("quick")) or "scripts" in item.fixturenames:
            item.add_marker("slow")
        if _place_of(item) in ("slurm", "ssh"):
            item.add_marker("cluster")
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def skip(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def _cluster_directory():
    return os.environ.get("SLURMFUN_TEST_CLUSTER") or skip("no test cluster; scripts/test starts one as root on Debian")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty home and working directory, and no run left going for the next test."""
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "SLURMFUN_PROFILE", "SLURMFUN_WORKDIR", "SSH_AUTH_SOCK"):
        monkeypatch.delenv(name, raising=False)
    yield home
    stop_all_runs()


def stop_all_runs():
    async def stop():
        runs = [run for coordinator in workspace.current().coordinators() for run in coordinator.busy]
        for run in runs:
            run.ask(Cancel())
        await asyncio.gather(*(run.settle() for run in runs))
        await asyncio.gather(*(run.stop() for run in runs))
        for site in list(sites):
            site.background_tasks.cancel()
            site.monitor._watches.clear()
            if site.host:
                site.link.close()

    if sites:
        loop.block(stop())


@pytest.fixture(scope="session")
def shared_slurm():
    return RealSlurm(_cluster_directory())


@pytest.fixture
def slurm(shared_slurm, monkeypatch):
    """The cluster that all tests share, as this machine's Slurm."""
    monkeypatch.setenv("SLURM_CONF", shared_slurm.facts["slurm_conf"])
    return shared_slurm


@pytest.fixture
def own_slurm(monkeypatch):
    """Starts a cluster for a test that fills it, breaks it, or needs other settings."""
    _cluster_directory()
    directory = Path(tempfile.gettempdir(), f"slurmfun-own-{uuid.uuid4().hex[:8]}")

    def start(*settings, accounting=True):
        flags = [word for setting in settings for word in ("--set", setting)] + ["--no-accounting"] * (not accounting)
        control("up", directory, *flags)
        cluster = RealSlurm(directory)
        monkeypatch.setenv("SLURM_CONF", cluster.facts["slurm_conf"])
        return cluster

    yield start
    for log in directory.glob("log/slurmctld.log"):  # pytest shows this if the test has failed.
        print(*log.read_text().splitlines()[-40:], sep="\n")
    stop_all_runs()
    control("down", directory)


@pytest.fixture
def without_slurm(tmp_path, monkeypatch):
    """A PATH like a laptop's."""
    (tools := tmp_path / "tools").mkdir()
    for tool in ("env", "mkdir", "sh", "ssh", "sleep"):
        if found := shutil.which(tool):
            (tools / tool).symlink_to(found)
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.delenv("SLURM_CONF", raising=False)


@pytest.fixture(params=["local", "slurm", "ssh"])
def place(request, tmp_path):
    """Each of the three places where work can run."""
    workdir = tmp_path / "runs"
    if request.param == "local":
        yield Place("local", f"slurmfun.Cluster.local(workdir={str(workdir)!r})", workdir)
    elif request.param == "slurm":
        slurm = request.getfixturevalue("slurm")
        yield Place("slurm", f"slurmfun.Cluster(workdir={str(workdir)!r}, poll_interval=1)", workdir, slurm)
    else:
        slurm = request.getfixturevalue("shared_slurm")
        request.getfixturevalue("without_slurm")
        code = f"slurmfun.Cluster({slurm.host!r}, ssh={slurm.ssh!r}, workdir={str(workdir)!r}, poll_interval=1)"
        _hidden.append(str(workdir))
        yield Place("ssh", code, workdir, slurm)
        _hidden.clear()


@pytest.fixture
def cluster(place):
    return place.cluster


@pytest.fixture
def stage(tmp_path):
    stage = Stage(tmp_path / "stage")
    yield stage
    stage.open()


@pytest.fixture
def one_wave(monkeypatch):
    """Submissions in a row form one run, even if a busy machine pauses the test between two of them."""
    monkeypatch.setattr("slurmfun._api.executor.cluster_executor._QUIET_SECONDS", 2)


@pytest.fixture
def scripts(tmp_path):
    scripts = Scripts(tmp_path)
    yield scripts
    scripts.stop_all()


@pytest.fixture
def shell():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # After `pytest &`, children would ignore Ctrl-C.
    yield (shell := Shell())
    for process in shell.started:
        process.kill()
        process.wait()


@pytest.fixture
def cli(shell, place, home):
    """The command, with a default profile for the place."""
    lines = ['default = "here"', "[profiles.here]", f'workdir = "{place.workdir}"']
    if place.kind == "local":
        lines.append("local = true")
    if place.kind == "ssh":
        lines += [f'host = "{place.slurm.host}"', "[profiles.here.ssh]"]
        lines += [f"{key} = {json.dumps(value or '')}" for key, value in place.slurm.ssh.items()]
    (home / ".config/slurmfun").mkdir(parents=True)
    (home / ".config/slurmfun/config.toml").write_text("\n".join(lines))
    return shell


@pytest.fixture
def terminal(place, stage):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # After `pytest &`, children would ignore Ctrl-C.
    opened = []

    def start(code, stdout=None):
        opened.append(Terminal(program(code, place, stage), stdout))
        return opened[-1]

    yield start
    for each in opened:
        each.close()


@pytest.fixture
def mount(tmp_path):
    """Mounts a file system on a new directory, for the length of the test."""
    mounted = []

    def mount(name, *command):
        if os.getuid():
            skip("mounting needs root")
        (point := tmp_path / name).mkdir()
        subprocess.run([*command, point], check=True)
        mounted.append(point)
        return point

    yield mount
    for point in mounted:
        subprocess.run(["/usr/bin/umount", "--lazy", point], check=True)


@pytest.fixture
def wrap(tmp_path, monkeypatch):
    wrappers = Wrappers(tmp_path / "wrappers")
    monkeypatch.setenv("PATH", f"{wrappers.directory}:{os.environ['PATH']}")
    return wrappers


@pytest.fixture
def far_side(tmp_path):
    """Variables that give the login node a cache of its own, and none of this machine's settings."""
    return {"UV_CACHE_DIR": str(tmp_path / "far"), "PIP_CONFIG_FILE": os.devnull, "UV_PYTHON_DOWNLOADS": "never"}


@pytest.fixture
def index(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_")) and "DOWNLOADS" not in name]:
        monkeypatch.delenv(name)
    index = Index(tmp_path / "index")
    index.add("alpha", "1.0", ["beta>=1", "gamma; sys_platform == 'darwin'"])
    for name, version in ("beta", "1.0"), ("beta", "2.0"), ("gamma", "1.0"):
        index.add(name, version)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
    yield index
    index.close()
