"""A job has what pip or uv installs from the same file, whether the cluster fetches the wheels or is sent them."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from package_index import Index, sha256
from support import locally, over_ssh
from uv import find_uv_bin

import slurmfun

pytestmark = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the test cluster's own Python is 3.11")

# It prints the version and the origin of each package in a folder, apart from the local projects.
LIST = """
import importlib, importlib.metadata, json, sys
sys.path.insert(0, sys.argv[1])
names = sorted({each.name for each in importlib.metadata.distributions(path=sys.argv[1:])} - {"study"})
print(json.dumps({name: [(module := importlib.import_module(name)).VERSION, module.ORIGIN] for name in names}))
"""

PROJECT = """
    [project]
    name = "study"
    version = "1"
    requires-python = ">=3.11"
"""

# A project whose private index also has its own build of a public package.
WITH_SOURCES = f"""{PROJECT}
    dependencies = ["alpha", "inhouse", "both"]
    optional-dependencies = {{{{ more = ["early"] }}}}
    [dependency-groups]
    dev = ["gamma"]
    other = ["early"]
    [tool.uv]
    no-binary-package = ["both"]
    config-settings-package = {{{{ both = {{{{ flavour = "tuned" }}}} }}}}
    sources = {{{{ inhouse = {{{{ index = "private" }}}} }}}}
    index = [{{{{ name = "private", url = "{{private}}", explicit = true }}}}]
"""

LOCK = 'lock-version = "1.0"\ncreated-by = "hand"\n'
LOCKED_BETA = """
    [[packages]]
    name = "beta"
    version = "1.0"
    wheels = [{{ url = "{public}/beta/beta-1.0-py3-none-any.whl", hashes = {{ sha256 = "{beta}" }} }}]
"""

CASES = {
    "includes and markers": {
        "requirements.txt": "-r sub/base.txt\nAlp\\\nha \\\n >=1 # why\ngamma ; sys_platform == 'darwin'",
        "sub/base.txt": "--constraint=limits.txt",
        "sub/limits.txt": "beta<2\nunused==1",
    },
    "hashes": {"requirements.txt": "beta==1.0 \\\n --hash=sha256:{beta}\nboth==1.0 --hash=sha256:{both_source}"},
    "no binary and pre": {"requirements.txt": "--no-binary both\n--pre --trusted-host 127.0.0.1\nboth\nearly"},
    "own index": {"requirements.txt": "-i {private}\ninhouse\nbeta"},
    "extra index": {"requirements.txt": "--extra-index-url {private}\ninhouse\nalpha"},
    "folder and address": {
        "requirements.txt": "--no-index\n-f wheels\nbeta\ninhouse @ {private}/inhouse/inhouse-1.0-py3-none-any.whl"
    },
    "project": {"pyproject.toml": WITH_SOURCES},
    "project with its lock": {"pyproject.toml": WITH_SOURCES, "uv.lock": None},
    "uv.lock": {"uv.lock": None, "pyproject.toml": WITH_SOURCES},
    "workspace without a project": {
        "pyproject.toml": '[dependency-groups]\ndev = ["gamma"]\n[tool.uv.workspace]\nmembers = ["parts/*"]',
        "parts/study/pyproject.toml": f'{PROJECT}dependencies = ["alpha"]',
    },
    "own index beside one of uv": {
        "requirements.txt": "-i {private}\ninhouse\nbeta",
        "uv.toml": 'index = [{{ url = "{public}" }}]',
    },
    "pylock with groups": {
        "pylock.toml": f"""{LOCK}default-groups = ["default"]{LOCKED_BETA}
            marker = '"default" in dependency_groups'
            [[packages]]
            name = "gamma"
            marker = '"other" in dependency_groups'
            archive = {{{{ path = "missing.whl", hashes = {{{{ sha256 = "{{beta}}" }}}} }}}}
            [[packages]]
            name = "nested"
            [packages.archive]
            url = "{{public}}/all.zip"
            subdirectory = "nested-1.0"
            hashes.sha256 = "{{nested}}"
        """
    },
}


@pytest.fixture
def write(index, tmp_path, monkeypatch):
    """Writes a project and goes there. Its files may name the indexes' addresses, and the hashes of some files."""
    private = Index(tmp_path / "private")
    for name, version in ("inhouse", "1.0"), ("beta", "2.0"):
        private.add(name, version)
    for name, version in ("inhouse", "0.5"), ("early", "1.0"), ("early", "2.0rc1"), ("both", "1.0"):
        index.add(name, version)
    (project := tmp_path / "my project").mkdir()
    monkeypatch.chdir(project)
    Path("wheels").mkdir()
    shutil.copy(beta := index.directory / "simple/beta/beta-1.0-py3-none-any.whl", "wheels")
    shutil.unpack_archive(index.add_source("nested", "1.0"), tmp_path / "all/top")
    (tmp_path / "all/top/README").touch()
    values = {"public": index.url, "private": private.url, "beta": sha256(beta)}
    values["nested"] = sha256(Path(shutil.make_archive(index.directory / "simple/all", "zip", tmp_path / "all")))
    values["both_source"] = sha256(index.add_source("both", "1.0"))

    def write(files):
        for name, text in files.items():
            if text is not None:
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                Path(name).write_bytes(textwrap.dedent(text).format(**values).replace("\n", "\r\n").encode())
        if "uv.lock" in files:
            subprocess.run([find_uv_bin(), "lock", "--quiet", "--python", sys.executable], check=True)
            index.add("beta", "3.0")
        return next(iter(files))

    yield write
    private.close()


def install_at_home(name, index, folder):
    """Gives the folder with the packages."""
    own = os.environ | {"UV_PROJECT_ENVIRONMENT": str(folder), "UV_NO_CACHE": "1", "PIP_INDEX_URL": index.url}
    if name == "requirements.txt":
        command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "-r", name, "--target", folder]
    elif name == "pylock.toml":
        command = [find_uv_bin(), "pip", "install", "--python", sys.executable, "-r", name, "--target", folder]
    else:
        command = [find_uv_bin(), "sync", "--python", sys.executable]
        folder /= "lib/python3.11/site-packages"
    subprocess.run([*command, "--quiet"], env=own, check=True)
    return folder


def listed(folder=None):
    folder = folder or f"{sys.prefix}/lib/python3.11/site-packages"
    return json.loads(subprocess.check_output([sys.executable, "-c", LIST, folder]))


@over_ssh
@pytest.mark.parametrize("files", CASES.values(), ids=CASES)
def test_a_job_has_what_pip_or_uv_installs(place, index, far_side, write, tmp_path, files):
    name, before = write(files), sorted(Path().rglob("*"))
    by_value = type(listed)(listed.__code__, {"json": json, "subprocess": subprocess, "sys": sys, "LIST": LIST})
    runs = []
    for offline in "01":
        variables = far_side | {"UV_OFFLINE": offline, "UV_CACHE_DIR": str(tmp_path / f"cache-{offline}")}
        runs += [place.cluster.map(by_value, [None], packages=name, env=variables, workdir=str(tmp_path / offline))]
    found = [run.result()[0] for run in runs]
    assert sorted(Path().rglob("*")) == before
    expected = listed(install_at_home(name, index, tmp_path / "reference"))
    assert (found, len(expected) >= 2) == ([expected] * 2, True)
    sent = [
        {path.name.partition("-")[0] for path in (tmp_path / each).rglob("copies/*/files/wheels/*")} for each in "01"
    ]
    assert (sent[0] < sent[1], sent[1]) == (True, set(expected))


REFUSED = {
    "another hash": (
        {"requirements.txt": "\n# Reviewed.\nbeta==2.0 --hash=sha256:{beta}"},
        r"no file of beta 2\.0 .* \(.*my project/requirements\.txt, line 3\)",
    ),
    "another hash in an address": (
        {"requirements.txt": "{public}/beta/beta-2.0-py3-none-any.whl#sha256={beta}"},
        r"(no file of beta 2\.0|Hash mismatch).*requirements\.txt, line 1",
    ),
    "a hash that is required": ({"requirements.txt": "--require-hashes\nbeta"}, r"beta has no --hash.*line 1"),
    "a hash for only some": ({"requirements.txt": "gamma\nbeta==1.0 --hash=sha256:{beta}"}, r"gamma has no --hash"),
    "another hash for an odd path": (
        {"requirements.txt": "./run=1/../wheels/beta-1.0-py3-none-any.whl --hash=sha256:{nested}", "run=1/a": ""},
        r"no file of beta 1\.0",
    ),
    "an unknown package of a project": (
        {"pyproject.toml": f'{PROJECT}dependencies = ["beta", "nonesuch>1"]'},
        r"pyproject\.toml, line 6: nonesuch>1",
    ),
    "prefer binary": ({"requirements.txt": "nested\n--prefer-binary"}, r"nested 1\.0 has no wheel.*line 2"),
    "an unknown package": ({"requirements.txt": "-r b.txt", "b.txt": "beta\nNo_Such"}, r"b\.txt, line 2: No_Such"),
    "an option after a package": ({"requirements.txt": "\n\nbeta --only-binary=:all:"}, r"requirements\.txt, line 3"),
    "conda's form": ({"requirements.txt": "beta=1.0=py_0"}, r"requirements\.txt, line 1: beta=1\.0"),
    "another Python": ({"pylock.toml": f'{LOCK}requires-python = ">=3.13"{LOCKED_BETA}'}, r"pylock\.toml has requires"),
    "another system": (
        {"pylock.toml": f"""{LOCK}environments = ["sys_platform == 'darwin'"]{LOCKED_BETA}"""},
        r"pylock\.toml has environments",
    ),
    "a later format": ({"pylock.toml": 'lock-version = "2.0"'}, "its lock-version is 2.0"),
    "a project for another Python": (
        {"pyproject.toml": PROJECT.replace("3.11", "3.13")},
        r"pyproject\.toml has requires-python",
    ),
    "a package that uv leaves out": (
        {"requirements.txt": "alpha", "uv.toml": 'pip.no-emit-package = ["beta"]'},
        "no-emit-package leaves out beta",
    ),
}


@locally
@pytest.mark.parametrize(("files", "words"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_installed_as_it_is_written_is_refused_with_the_users_own_file(cluster, write, files, words):
    with pytest.raises(slurmfun.SetupError, match=f"(?s){words}") as caught:
        cluster.map(abs, [1], packages=write(files)).result()
    assert "/slurmfun-" not in str(caught.value)


@locally
def test_a_lock_that_is_behind_its_project_is_refused_and_is_left_as_it_is(cluster, write, monkeypatch):
    name, lock = write({"uv.lock": None, "pyproject.toml": PROJECT}), Path("uv.lock").read_bytes()
    write({"pyproject.toml": f'{PROJECT}dependencies = ["beta"]'})
    monkeypatch.setenv("UV_FROZEN", "0")
    with pytest.raises(slurmfun.SetupError, match=r"(?s)uv\.lock cannot be resolved.*uv lock"):
        cluster.map(abs, [1], packages=name).result()
    monkeypatch.setenv("UV_FROZEN", "1")
    assert (cluster.map(abs, [1], packages=name).result(), Path("uv.lock").read_bytes()) == ([1], lock)


@locally
def test_an_editable_from_git_is_installed(cluster, index, tmp_path):
    shutil.unpack_archive(index.add_source("cloned", "1.0"), tmp_path)
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@example.org commit -qm first"
    subprocess.run(git, shell=True, cwd=(folder := tmp_path / "cloned-1.0"), check=True)
    its = cluster.options(packages=[f"-e git+{folder.as_uri()}#egg=cloned"])
    assert its.submit(lambda: __import__("cloned").ORIGIN).result() == "source"
