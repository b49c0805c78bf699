"""The user's own modules travel with the run, frozen."""

import importlib
import pydoc
import subprocess
import sys

import pytest
from support import on_login_node, over_ssh

import slurmfun


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files in a directory that is added to sys.path at run time."""
    root = tmp_path / "project"
    root.mkdir()
    monkeypatch.syspath_prepend(root)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(**files):
        for name, text in files.items():
            path = root / (name.replace("__", "/").replace("init", "__init__") + ("" if "." in name else ".py"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        importlib.invalidate_caches()
        return root

    yield write
    for name, module in list(sys.modules.items()):
        if str(root) in str(getattr(module, "__spec__", "")):
            del sys.modules[name]


def test_modules_are_frozen_when_map_returns(cluster, project, stage):
    root = project(
        lab__init="",
        lab__model="def fit(x):\n    from . import tools\n    return tools.version()\n",
        lab__tools="def version():\n    import os, lazy as z\n    return z.VERSION\n",
        lazy="VERSION = 1",
        inner="VERSION = 1",
        spaced__part="VERSION = 1",
    )
    fit = importlib.import_module("lab.model").fit

    def call(x):
        stage.hold(x)
        import inner
        from spaced.part import VERSION

        return fit(x), inner.VERSION, VERSION

    run = cluster.map(call, [0])
    project(lazy="VERSION = 2", lab__model="half edited(", spaced__part="VERSION = 2")
    (root / "inner.py").unlink()
    stage.open()
    assert run.result() == [(1, 1, 1)]


def test_an_editable_install_travels_and_an_installed_distribution_does_not(place, project, tmp_path, monkeypatch):
    """An editable install is a finder or a path entry that leads outside site-packages."""
    (source := tmp_path / "checkout").mkdir()
    (source / "edited.py").write_text("VALUE = 1")

    class EditableFinder:
        @staticmethod
        def find_spec(name, path=None, target=None):
            return importlib.util.spec_from_file_location(name, source / "edited.py") if name == "edited" else None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, EditableFinder])
    project(targeted="", **{"targeted-1.dist-info/RECORD": "targeted.py,,\n"})

    def call():
        import edited

        if not edited.VALUE:
            import rich  # noqa: F401
            import targeted  # noqa: F401
        return edited.VALUE

    done = place.cluster.submit(call)
    assert done.result() == 1
    shipped = {path.name for path in (place.workdir / done.run.id / "editions/0/code").iterdir()}
    assert shipped & {"edited.py", "targeted.py", "rich", "pytest", "slurmfun"} == {"edited.py"}


@over_ssh
def test_a_real_editable_install_travels_with_its_version(place, scripts, tmp_path):
    (package := tmp_path / "my checkout/src/mylab").mkdir(parents=True)
    (package / "__init__.py").write_text(
        "import importlib.metadata\ndef version(): return importlib.metadata.version('mylab')"
    )
    (tmp_path / "my checkout/pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "hatchling.build"\n[project]\nname = "mylab"\nversion = "1.2"\n'
    )
    install = [
        "install",
        "--no-index",
        "--no-build-isolation",
        "--no-deps",
        "--target=site-packages",
        "-e",
        "./my checkout",
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    code = "import site; site.addsitedir('site-packages'); import mylab; print(cluster.submit(mylab.version).result())"
    assert scripts.run(code, place=place).stdout == "1.2\n"


def test_a_module_with_the_name_of_a_standard_one_travels(place, scripts, tmp_path):
    (tmp_path / "statistics.py").write_text("def mean(xs): return 'mine'")
    code = "import statistics; print(cluster.submit(statistics.mean, [1, 3]).result())"
    assert scripts.run(code, place=place).stdout == "mine\n"


READER = """
import importlib.resources, pathlib, pkgutil
HERE = pathlib.Path(__file__).parent
def read(name):
    resource = importlib.resources.files(__package__).joinpath(name).read_text()
    return {(HERE / name).read_text(), resource, pkgutil.get_data(__package__, name).decode()}
"""


def test_a_call_reads_a_data_file_as_it_was_or_fails_with_its_name(place, project, stage):
    names = ["kept.txt", "table.txt", "my-data/gone.txt"]
    root = project(lab__init="", lab__reader=READER, **{f"lab__{name}": name for name in names})
    read = importlib.import_module("lab.reader").read
    run = place.cluster.map(lambda name: read(stage.hold(name)), names, workers=1)
    project(**{"lab__kept.txt": "kept.txt", "lab__table.txt": "edited"})
    (root / "lab/my-data/gone.txt").unlink()
    stage.open()
    results = run.result(return_exceptions=True)
    if place.kind == "ssh":
        assert results == [{name} for name in names]
    else:
        assert results[0] == {"kept.txt"}
        assert [str(error).partition(" has changed")[0] for error in results[1:]] == [
            f"{root}/lab/{n}" for n in names[1:]
        ]


def test_a_large_data_file_is_not_silently_absent(place, project):
    root = project(lab__init="", lab__reader=READER, **{"lab__large.txt": "x" * (2 << 20)})
    reader = importlib.import_module("lab.reader")
    looks = [lambda: len(*reader.read("large.txt")), lambda: len(list(reader.HERE.glob("*.txt")))]
    results = place.cluster.map(lambda look: look(), looks, workers=1).result(return_exceptions=True)
    if place.kind == "ssh":
        assert ["name it in ship=" in f"{error}{error.__notes__}" for error in results] == [True, True]
        results = place.cluster.map(lambda look: look(), looks, workers=1, ship=[root / "lab/large.txt"]).result()
    assert results == [2 << 20, 1]


@on_login_node
def test_on_a_shared_disk_what_a_call_writes_beside_a_module_lands_there(cluster, project):
    root = project(lab__init="", lab__reader=READER, **{"lab__count.txt": "0", "lab__tool.txt": "old"})
    reader = importlib.import_module("lab.reader")

    def count(_):
        (reader.HERE / "new.txt").write_text(str(int(*reader.read("count.txt")) + 1))
        (reader.HERE / "new.txt").replace(reader.HERE / "count.txt")
        subprocess.run("printf new > tool.txt", shell=True, cwd=reader.HERE, check=True)
        return reader.read("count.txt") | reader.read("tool.txt")

    assert cluster.map(count, range(2), max_running=1).result() == [{"1", "new"}, {"2", "new"}]
    assert (root / "lab/count.txt").read_text() == "2"


@on_login_node
def test_a_data_file_may_be_deleted_by_the_call_or_written_by_a_job_that_it_depends_on(cluster, project, stage):
    project(lab__init="", lab__reader=READER, **{"lab__old.txt": "old"})
    reader = importlib.import_module("lab.reader")
    first = cluster.submit(lambda: (reader.HERE / "old.txt").write_text(stage.wait("new"))).run.submitted()
    second = cluster.options(dependency=f"afterok:{first.jobs[0].id}").submit(reader.read, "old.txt")
    stage.open()
    assert second.result() == {"new"}
    deleting = cluster.submit(lambda: (reader.HERE / "old.txt").unlink() or reader.read("old.txt"))
    assert type(deleting.exception()) is FileNotFoundError


@pytest.mark.parametrize("how", ["a name in the arguments", "a name that is worked out"])
def test_a_module_that_is_imported_by_name_is_frozen(cluster, project, stage, how):
    project(plugin_a="import plugin_helper\nVALUE = plugin_helper.VALUE", plugin_helper="VALUE = 1")
    if how == "a name in the arguments":
        call = cluster.submit(lambda config: pydoc.locate(stage.hold(config["target"])), {"target": "plugin_a.VALUE"})
    else:
        call = cluster.submit(lambda letter: importlib.import_module("plugin_" + stage.hold(letter)).VALUE, "a")
    project(plugin_a="VALUE = 2", plugin_helper="VALUE = 3")
    stage.open()
    assert call.result() == 1


def test_a_resubmission_takes_a_corrected_data_file(place, cluster, project):
    project(lab__init="", lab__reader=READER, **{"lab__rate.txt": "0"})
    read = importlib.import_module("lab.reader").read
    run = cluster.map(lambda name: 1 / int(*read(name)), ["rate.txt"]).wait()
    project(**{"lab__rate.txt": "2"})
    error = run.resubmit(code="original").calls[0].exception()
    assert ("division by zero" if place.kind == "ssh" else "rate.txt has changed") in str(error)
    assert run.resubmit().result() == [0.5]


def test_ship_false_sends_nothing(place, project):
    project(mine="def one():\n    return 1\n")
    call = place.cluster.options(ship=False).submit(importlib.import_module("mine").one)
    if place.kind == "ssh":
        assert "No module named 'mine'" in str(call.exception())
    else:
        assert call.result() == 1
    assert not (place.workdir / call.run.id / "editions/0/code").exists()


def test_a_fix_is_never_silently_ignored(place, project):
    def call(x):
        import fixable

        return 1 / fixable.DIVISOR

    project(fixable="DIVISOR = 0")
    place.cluster.map(call, range(3), name="fix").wait()
    project(fixable="DIVISOR = 2")
    run = place.new_cluster().attach("fix")
    with pytest.raises(slurmfun.OptionError, match=r'fixable\.py changed.*code="current".*code="original"'):
        run.resubmit()
    assert isinstance(run.resubmit([0], code="original").calls[0].exception(), ZeroDivisionError)
    assert run.resubmit([0], code="current").calls[0].result() == 0.5
    assert run.resubmit([1]).calls[1].result() == 0.5
    project(fixable="DIVISOR = 4")
    assert run.resubmit(fn=call).result() == [0.5, 0.5, 0.25]
