"""`packages=` builds the jobs' environment. The packages come from an index of the test's own, apart from one test."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import by_name
import pytest
import work
from package_index import PASSWORD, Index, sha256
from support import eventually, locally, on_login_node, over_ssh
from uv import find_uv_bin

import slurmfun

pytestmark = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the test cluster's own Python is 3.11")


@pytest.fixture
def cluster(place, index, far_side):
    return place.cluster.options(env=far_side)


def versions(cluster, packages):
    return cluster.options(packages=packages).submit(work.versions, "alpha", "beta", "gamma").result()


def environments(place):
    return sorted(path for path in place.workdir.glob(".environments/[!.]*") if not path.is_symlink())


def uv(*words, **keywords):
    subprocess.run([find_uv_bin(), "--quiet", *map(str, words)], check=True, **keywords)


def has_password(place):
    files = (path for path in place.workdir.rglob("*") if path.is_file() and path.stat().st_size < 1 << 20)
    return any(PASSWORD.encode() in path.read_bytes() for path in files)


def test_an_environment_is_built_once_for_what_was_resolved_and_holds_no_credentials(place, cluster, index):
    first, second = (cluster.map(work.versions, ["alpha", "numpy"], packages=["alpha"]) for _ in range(2))
    assert first.result() == second.result() == [["1.0"], [None]]
    assert versions(cluster, [" Beta ", "", "ALPHA==1.0"]) == ["1.0", "2.0", None]
    index.close()
    assert versions(place.new_cluster().options(**cluster._defaults), ["alpha"]) == ["1.0", "2.0", None]
    assert (len(environments(place)), has_password(place)) == (1, False)


@over_ssh
def test_a_cluster_without_an_index_is_sent_the_wheels_for_its_own_platform(place, cluster, index):
    machine = os.uname().machine
    for platform in "macosx_11_0_arm64", f"manylinux_2_17_{machine}", f"manylinux_2_28_{machine}":
        index.add("native", "1.0", ["alpha"], tag=f"py3-none-{platform}")
    old = cluster.options(packages=["native"], env={"UV_OFFLINE": "1"}, setup="getconf() { echo glibc 2.17; }")
    commands = (lambda name: subprocess.check_output([name], text=True).strip(), ["alpha", "beta-script"])
    assert old.submit(lambda: __import__("native").TAG).result() == f"py3-none-manylinux_2_17_{machine}"
    assert (old.map(*commands).result(), has_password(place)) == (["1.0", "2.0"], False)
    uploaded = len(list(place.workdir.glob(".uploads/contents/*")))
    assert versions(old, ["native", "gamma"]) == ["1.0", "2.0", "1.0"]
    assert len(list(place.workdir.glob(".uploads/contents/*"))) == uploaded + 1


@pytest.mark.long
@over_ssh
def test_a_script_with_numpy_and_scikit_learn_runs_on_a_bare_python(place, scripts, far_side):
    """These come from the index that the tests' own packages came from."""
    code = f"""
        import numpy
        from sklearn.linear_model import LinearRegression
        def slope(factor):
            import sklearn
            x = numpy.arange(5.0)[:, None]
            return round(LinearRegression().fit(x, factor * x[:, 0]).coef_[0], 6), sklearn.__version__, sys.prefix
        [(value, version, prefix)] = cluster.map(slope, [3], packages="auto", env={far_side | {"UV_OFFLINE": "1"}})
        print(value, version == sys.modules["sklearn"].__version__, ".environments" in prefix)
    """
    assert scripts.run(code, place=place).stdout == "3.0 True True\n"


@locally
def test_auto_takes_the_drivers_versions_and_local_projects_travel_as_code(place, scripts, index, tmp_path):
    uv("pip", "install", "--python", sys.executable, "--target", site := tmp_path / "site-packages", "alpha", "beta==1")
    for name in "mine", "special":
        shutil.unpack_archive(index.add(name, "1.0+own", ["beta"]), site, "zip")
        shutil.rmtree(index.directory / "simple" / name)
    (site / "mine-1.0+own.dist-info/direct_url.json").write_text('{"url": "file:///gone", "dir_info": {}}')
    (site / "mine/__init__.py").write_text("import importlib.metadata\nVERSION = importlib.metadata.version('mine')")
    start = f"sys.path.append({str(site)!r})\nimport alpha, mine\n"
    submit = "cluster.options(packages='auto').submit(work.versions, 'alpha', 'beta', 'gamma', 'mine')"
    assert scripts.run(f"{start}print({submit}.result())", place=place).stdout == "['1.0', '1.0', None, '1.0+own']\n"
    failed = scripts.start(f"{start}import special\n{submit}.result()", place=place).communicate()[1]
    assert "special==1.0+own is a special build" in failed
    (site / "special-1.0+own.dist-info/INSTALLER").write_text("conda")
    failed = scripts.start(f"{start}import special\n{submit}.result()", place=place).communicate()[1]
    assert "special==1.0+own was installed here by conda" in failed


@locally
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_requirements_file_works_as_people_save_it(cluster, tmp_path, encoding):
    (folder := tmp_path / "with space").mkdir()
    (folder / "base.txt").write_bytes("# première\r\n\r\n  Alpha \\\r\n  >=1  # why\r\n-r all.txt\r\n".encode(encoding))
    (folder / "limits.txt").write_text("beta<2\nunused==1")
    (folder / "all.txt").write_bytes("-r base.txt\r\n-c limits.txt\r\n".encode(encoding))
    assert versions(cluster, folder / "all.txt") == ["1.0", "1.0", None]
    (folder / "limits.txt").write_text("beta>1")
    assert versions(cluster, "with space/all.txt") == ["1.0", "2.0", None]


def write_project(folder, name, text=""):
    (folder / "src" / name).mkdir(parents=True)
    (folder / "src" / name / "__init__.py").write_text(f"VERSION = {name!r}")
    head = f'[project]\nname = "{name}"\nversion = "1"\nrequires-python = ">=3.11"\n'
    (folder / "pyproject.toml").write_text(head + text)


@over_ssh
def test_a_project_brings_its_local_projects_and_its_explicit_index(place, scripts, index, far_side, tmp_path):
    special = Index(tmp_path / "special")
    special.add("gamma", "9.0+cpu")
    write_project(tmp_path / "libs/inner", "inner")
    text = f"""dependencies = ["inner", "gamma"]
        [tool.uv]
        sources = {{ inner = {{ path = "libs/inner" }}, gamma = {{ index = "special" }} }}
        index = [{{ name = "special", url = "{special.url}", explicit = true }}]
    """
    write_project(tmp_path, "outer", text)
    code = f"""
        for packages in "pyproject.toml", ["-e libs/inner"]:
            its = cluster.options(packages=packages, env={far_side})
            print(*its.submit(work.versions, "outer", "inner", "gamma").result())
    """
    assert scripts.run(code, place=place).stdout == "outer inner 9.0+cpu\nNone inner None\n"
    special.close()


@locally
def test_a_change_to_anything_that_the_requirements_stand_for_is_noticed(cluster, index, tmp_path, monkeypatch):
    (tmp_path / "dist").mkdir()
    for needs in "beta<2", "beta>1":
        shutil.copy(index.add("own", "1.0", [needs]), "dist")
        assert versions(cluster, ["dist/own-1.0-py3-none-any.whl"])[1] == ("1.0" if "<" in needs else "2.0")
    # This build backend needs nothing from an index.
    write_project(
        project := tmp_path / "project",
        "mine",
        'dynamic = ["dependencies"]\n[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
    )
    (project / "backend.py").write_text(
        "import pathlib\n"
        "def prepare_metadata_for_build_wheel(folder, config_settings=None):\n"
        "    (info := pathlib.Path(folder, 'mine-1.dist-info')).mkdir()\n"
        "    head = 'Metadata-Version: 2.1\\nName: mine\\nVersion: 1\\nRequires-Dist: '\n"
        "    (info / 'METADATA').write_text(head + open('requirements.txt').read())\n"
        "    return info.name\n"
        "prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel\n"
    )
    for version in "1.0", "2.0":
        (project / "requirements.txt").write_text(f"beta=={version}")
        assert versions(cluster, project / "pyproject.toml")[1] == version
    uv("lock", "--python", sys.executable, "--no-cache", cwd=project)
    assert versions(cluster, project / "uv.lock")[1] == "2.0"
    (project / "requirements.txt").write_text("beta==2.0\nRequires-Dist: gamma")
    with pytest.raises(slurmfun.SetupError, match="uv lock"):
        versions(cluster, project / "uv.lock")
    (project / "requirements.txt").write_text("beta==2.0")
    assert versions(cluster, ["gamma", project / "requirements.txt"]) == [None, "2.0", "1.0"]
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    (other := Index(tmp_path / "other")).add("gamma", "9.0")
    for each, version in (index, "1.0"), (other, "9.0"):
        (tmp_path / "uv.toml").write_text(f'index = [{{ url = "{each.url}", default = true }}]')
        assert versions(cluster, ["gamma"])[2] == version
    other.close()


@locally
def test_a_change_to_uvs_variables_to_a_file_that_they_name_or_to_a_folder_of_wheels_is_noticed(
    cluster, index, monkeypatch
):
    assert versions(cluster, ["beta"])[1] == "2.0"
    with monkeypatch.context() as patch:
        patch.setenv("UV_RESOLUTION", "lowest")
        assert versions(cluster, ["beta"])[1] == "1.0"
    for name in "UV_CONSTRAINT", "PIP_CONSTRAINT":
        with monkeypatch.context() as patch:
            patch.setenv(name, "limits.txt")
            for version in "1.0", "2.0":
                Path("limits.txt").write_text(f"beta=={version}")
                assert versions(cluster, ["beta", "gamma"])[1] == version
    for version in "1.0", "2.0":
        monkeypatch.setenv("WANTED", version)
        assert versions(cluster, ["beta==${WANTED}"])[1] == version
    Path("wheels").mkdir()
    for version in "1.0", "2.0":
        shutil.copy(index.directory / f"simple/beta/beta-{version}-py3-none-any.whl", "wheels")
        assert versions(cluster, ["--no-index --find-links wheels", "beta"])[1] == version


@on_login_node
def test_what_is_compiled_is_built_once_for_each_setup(cluster, index):
    index.add_source("parallel", "1.0")
    for mpi in "open", "other":
        its = cluster.options(packages=["parallel"], setup=f"export MPI={mpi}")
        assert its.submit(lambda: __import__("parallel").MPI).result() == mpi


@locally
def test_nothing_is_written_into_the_project_whatever_its_settings_say(cluster, index, tmp_path, monkeypatch):
    settings = """dependencies = ["beta"]
        [tool.uv]
        cache-dir = "cache"
        pip = { output-file = "requirements.txt", target = "target", prefix = "prefix", universal = true }
    """
    write_project(project := tmp_path / "project", "mine", settings)
    (project / "requirements.txt").write_text("alpha")
    monkeypatch.chdir(project)
    before = work.contents(project)
    for packages, offline in ("pyproject.toml", "0"), ("requirements.txt", "1"):
        assert versions(cluster.options(env={"UV_OFFLINE": offline}), packages)[1] == "2.0"
    assert work.contents(project) == before


@over_ssh
def test_a_token_anywhere_in_an_address_is_not_stored_and_yet_the_environment_can_be_built_again(
    place, cluster, index, stage
):
    (index.directory / PASSWORD).symlink_to(".")
    secret = index.url.replace("/simple", f"/{PASSWORD}/simple")
    lines = [f"--index-url {secret}", "gamma", f"beta @ {secret}/beta/beta-1.0-py3-none-any.whl?token={PASSWORD}"]
    third_try = lambda _: 1 / (stage.enter("n") > 2) and work.versions("beta", "gamma")  # noqa: E731
    run = cluster.map(third_try, [0], packages=lines).wait()
    assert not has_password(place)
    shutil.rmtree(place.workdir / ".environments")
    assert isinstance(run.resubmit().wait().calls[0].exception(), ZeroDivisionError)
    # Another machine has no addresses, and finds the same files on its own index.
    shutil.rmtree(place.workdir / ".environments")
    shutil.rmtree(Path.home() / ".cache/slurmfun")
    index.add("gamma", "2.0")
    assert (run.resubmit().result(), has_password(place)) == ([["1.0", "1.0"]], False)


@locally
def test_an_environment_of_format_2_is_used_while_it_is_whole_and_is_built_again_after_that(place, cluster, index):
    run = cluster.map(lambda _: int("/".join(work.versions("beta"))), [0], packages=["beta"]).wait()
    [path], [built] = run.path.glob("locks/*.json"), environments(place)
    digest = sha256(index.directory / "simple/beta/beta-1.0-py3-none-any.whl")
    address = index.url.replace(f"me:{PASSWORD}@", "")
    lines = [f"--index-url {address}", f"beta==1.0 ; os_name == 'posix' --hash=sha256:{digest}"]
    record = json.loads(path.read_text())
    path.write_text(json.dumps({"name": record["name"], "key": record["key"], "lock": lines}))
    (built / ".slurmfun-inventory").rename(built / "lock.txt")
    shutil.rmtree(Path.home() / ".cache/slurmfun")
    assert "'2.0'" in str(run.resubmit().wait().calls[0].exception())
    next(built.rglob("rare.py")).unlink()
    assert "'1.0'" in str(run.resubmit().wait().calls[0].exception())


@over_ssh
def test_no_secret_of_the_settings_is_stored_and_no_token_is_shown(place, cluster, index):
    Path("uv.toml").write_text(f'extra-build-variables.beta.TOKEN = "{PASSWORD}"')
    assert (versions(cluster, ["beta"])[1], has_password(place)) == ("2.0", False)
    host = index.url.rpartition("@")[2].removesuffix("/simple")
    for line in f"beta @ http://{host}/{PASSWORD}/beta-1.0-py3-none-any.whl", f"-i http://me:a#b/{PASSWORD}@{host}":
        with pytest.raises(slurmfun.SetupError, match=host) as caught:
            versions(cluster, [line, "beta"])
        assert PASSWORD not in str(caught.value)


@locally
def test_a_wheel_of_the_same_name_in_another_directory_is_another_wheel(cluster, index, monkeypatch, tmp_path):
    for version in "1.0", "2.0":
        (tmp_path / version).mkdir()
        monkeypatch.chdir(tmp_path / version)
        shutil.copy(index.add("own", "1.0", [f"beta=={version}"]), ".")
        assert versions(cluster, ["own-1.0-py3-none-any.whl"])[1] == version


@locally
def test_a_project_that_is_edited_while_it_is_resolved_is_resolved_again(cluster, index, tmp_path, monkeypatch):
    write_project(project := tmp_path / "project", "mine", 'dependencies = ["beta==1.0"]')
    index.gate.clear()
    run = cluster.map(abs, [1], packages=["./project"])
    eventually(lambda: index.downloads)
    (project / "pyproject.toml").write_text((project / "pyproject.toml").read_text().replace("==1.0", "==2.0"))
    index.gate.set()
    assert (run.result(), versions(cluster, ["./project"])[1]) == ([1], "2.0")


@locally
def test_packages_can_be_added_to_a_file_with_hashes(cluster, index):
    Path("needs.txt").write_text(f"beta==1.0 --hash=sha256:{sha256(next(index.directory.rglob('beta-1*')))}")
    assert versions(cluster, ["-r needs.txt", "gamma"]) == [None, "1.0", "1.0"]


@locally
def test_an_error_says_what_to_add_to_the_packages_that_the_run_has(cluster):
    Path("needs.txt").write_text("beta")
    run = cluster.map(by_name.load, ["attrs"], packages="needs.txt")
    expected = f'packages=["-r needs.txt", "attrs=={metadata.version("attrs")}"]'
    assert expected in run.calls[0].exception().__notes__[-1]


@locally
def test_auto_has_what_data_names_and_the_optional_libraries_in_use_and_an_error_names_the_rest(
    place, scripts, index, tmp_path
):
    index.add("table", "1.0", ["beta; extra == 'fast'", "gamma; extra == 'plot'", "checker; extra == 'test'"])
    for name in "checker", "named", "configured", "unnamed":
        index.add(name, "1.0")
    names = ["table", "beta", "gamma", "checker", "named", "configured", "unnamed"]
    uv("pip", "install", "--python", sys.executable, "--target", site := tmp_path / "site-packages", *names)
    shutil.unpack_archive(index.add("word", "1.0"), site, "zip")
    shutil.rmtree(index.directory / "simple/word")
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/__init__.py").write_text("def load(text): return __import__(text[::-1]).VERSION")
    (tmp_path / "lab/model.yaml").write_text("_target_: configured.main")
    code = f"""
        sys.path.append({str(site)!r})
        import table, lab
        exec("import " + "ateb"[::-1] + ", " + "rekcehc"[::-1], {{}})
        def load(text, _):
            return lab.load(text)
        data = [["named.main", "word"]] * 7
        run = cluster.map(load, {[name[::-1] for name in names]}, data, packages="auto", workers=1)
        print(*(each if isinstance(each, str) else None for each in run.result(return_exceptions=True)))
        print(*run.calls[6].exception().__notes__)
        with cluster.executor(workers=1, packages="auto") as executor:
            print(*[executor.submit(load, *each).result() for each in [("elbat", ""), ("deman", "named.main")]])
    """
    said = scripts.run(code, place=place).stdout
    assert said.startswith("1.0 2.0 None None 1.0 1.0 None\n")
    assert ('packages=["auto", "unnamed==1.0"]' in said, said.endswith("1.0 1.0\n")) == (True, True)


@locally
def test_auto_follows_extras_and_passes_over_what_setuptools_leaves_in_a_project(place, scripts, index, tmp_path):
    index.add("top", "1.0", ["middle[Fast]"])
    index.add("middle", "1.0", ["beta; extra == 'fast'", "gamma; extra == 'other'"])
    uv("pip", "install", "--python", sys.executable, "--target", site := tmp_path / "site-packages", "top", "beta==1")
    (tmp_path / "mine.egg-info").mkdir()
    (tmp_path / "mine.egg-info/PKG-INFO").write_text("Name: mine\nVersion: 1")
    (tmp_path / "mine.egg-info/top_level.txt").write_text("mine")
    (tmp_path / "mine.py").write_text("VERSION = 'mine'")
    code = f"""
        sys.path.append({str(site)!r})
        import top, mine
        print(*cluster.options(packages="auto").submit(work.versions, "beta", "gamma", "mine").result())
    """
    assert scripts.run(code, place=place).stdout == "1.0 None mine\n"


@locally
def test_a_process_without_uv_can_resubmit_in_an_environment_that_is_whole(place, cluster, scripts, stage):
    """A follow-up job is such a process."""
    run = cluster.map(lambda _: 1 / (stage.enter("n") > 1) and work.versions("beta"), [0], packages=["beta"]).wait()
    code = f"""
        sys.modules.update(uv=None, packaging=None, tomli_w=None)
        print(cluster.attach({run.id!r}).resubmit().result())
    """
    assert scripts.run(code, place=place).stdout == "[['2.0']]\n"


@locally
def test_another_program_cannot_resubmit_with_auto(place, scripts, cli):
    scripts.run("cluster.map(work.fail_on_odd, [1], name='odd').wait()", place=place)
    assert "another one started this run" in cli.error("resubmit", "odd", "--packages", "auto")


@over_ssh
def test_cancelling_gives_up_the_build_of_a_resubmission_or_of_an_executor(cluster, index, stage, caplog):
    run = cluster.map(lambda x: stage.hold(x) if x else 1 / 0, range(3))
    run.calls[0].exception()
    index.gate.clear()
    run.resubmit(packages=["beta"])
    eventually(lambda: index.downloads)
    run.calls[1].cancel()
    eventually(lambda: run.calls[1].state == "cancelled")
    run.cancel()
    assert [call.state for call in run.wait().calls] == ["failed", "cancelled", "cancelled"]
    assert "outside" not in str(run.calls[2].exception())
    caplog.clear()
    with cluster.executor(packages=["gamma"]) as executor:
        future = executor.submit(abs, 1)
        eventually(lambda: any("gamma" in name for name in index.downloads))
        assert future.cancel()
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


@locally
def test_pips_settings_are_honoured(cluster, index, monkeypatch, home):
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    (home / "pip.conf").write_text(f"[global]\nindex-url = {index.url}\nextra-index-url =\nfind-links = /gone\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(home / "pip.conf"))
    assert versions(cluster, ["beta"]) == [None, "2.0", None]


@on_login_node
@pytest.mark.parametrize(
    ("packages", "words"), [(["nonesuch"], "nonesuch was not found"), (["alpha", "beta<1"], "unsatisfiable")]
)
def test_what_cannot_be_resolved_is_reported_in_uvs_words_and_nothing_is_queued(place, cluster, wrap, packages, words):
    wrap("sbatch")
    with pytest.raises(slurmfun.SetupError) as caught:
        versions(cluster, packages)
    assert words in " ".join(str(caught.value).split())
    assert (wrap.calls("sbatch"), list(place.workdir.glob("[!.]*")), PASSWORD in str(caught.value)) == ([], [], False)


@locally
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"packages": "numpy"}, "there is no file numpy"),
        ({"packages": 3}, "takes a list"),
        ({"packages": ["-r gone.txt"]}, "cannot read"),
        ({"packages": ["alpha"], "python": "apptainer exec my.sif python"}, "container"),
    ],
)
def test_bad_input_is_refused_at_once(cluster, options, words):
    with pytest.raises(slurmfun.OptionError, match=words):
        cluster.map(abs, [1], **options)


@over_ssh
def test_the_base_python_is_looked_for_and_what_was_found_is_listed(cluster, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    (tools / "python3").write_text("#!/bin/sh\necho slurmfun python 3.6.8 /old/python3")
    (tools / "python3").chmod(0o755)
    assert versions(cluster.options(setup=f"PATH={tools}:$PATH"), ["beta"]) == [None, "2.0", None]
    for name in "uname", "getconf":
        (tools / name).symlink_to(f"/usr/bin/{name}")
    with pytest.raises(slurmfun.SetupError, match=r"(?s)Found: 3\.6\.8 at /old/python3.*uv could not provide"):
        versions(cluster.options(setup=f"PATH={tools}", env={"UV_PYTHON_INSTALL_DIR": str(tools)}), ["beta"])
    # This is how uv keeps an interpreter that it has downloaded.
    (managed := tmp_path / f"managed/cpython-3.11.2-linux-{os.uname().machine}-gnu/bin").mkdir(parents=True)
    (managed / "python3.11").symlink_to("/usr/bin/python3.11")
    provided = cluster.options(setup=f"PATH={tools}", env={"UV_PYTHON_INSTALL_DIR": str(tmp_path / "managed")})
    assert versions(provided, ["gamma"]) == [None, None, "1.0"]


@on_login_node
def test_a_resubmission_keeps_its_versions_even_if_the_environment_is_gone(place, cluster, index, stage):
    run = cluster.map(lambda _: 1 / (stage.enter("n") > 1) and work.versions("beta"), [0], packages=["beta"]).wait()
    index.add("beta", "3.0")
    shutil.rmtree(place.workdir / ".environments")
    shutil.rmtree(Path.home() / ".cache/uv")
    assert place.new_cluster().attach(run.id).resubmit().result() == [["2.0"]]


@locally
def test_a_resubmission_can_bring_the_packages_that_a_run_lacked(cluster):
    run = cluster.map(lambda _: (__import__("gamma").VERSION, work.versions("numpy")), [0]).wait()
    with pytest.raises(slurmfun.SetupError, match="nonesuch"):
        run.resubmit(packages=["nonesuch"]).wait()
    assert run.resubmit(packages=["gamma"]).result() == [("1.0", [None])]


@over_ssh
def test_map_returns_during_the_build_which_shows_and_can_be_cancelled(place, cluster, index):
    index.gate.clear()
    run = cluster.map(work.versions, ["beta"], packages=["beta"])
    eventually(lambda: index.downloads)
    assert "waiting for the environment (" in repr(run)
    assert cluster.submit(work.square, 3).result() == 9
    run.cancel()
    with pytest.raises(slurmfun.JobCancelledError):
        run.result()


@on_login_node
def test_builds_that_run_at_once_or_are_killed_do_no_harm(place, scripts, index, cli):
    code = "print(*cluster.options(packages=['alpha']).submit(work.versions, 'alpha', 'beta').result())"
    killer = "[[ ${slurmfun_arguments[4]} = install ]] && kill -9 $DRIVER $PPID $$; :"
    killed = scripts.start(
        f"cluster = cluster.options(setup={killer!r}, env={{'DRIVER': os.getpid()}})\n{code}", place=place
    )
    assert (killed.wait(), len(environments(place))) == (-9, 2)
    racers = [scripts.start(code, place=place) for _ in range(3)]
    assert [racer.communicate()[0] for racer in racers] == ["1.0 2.0\n"] * 3
    assert len(environments(place)) == 3  # The killed one has left its scratch folder too.


@on_login_node
def test_a_driver_that_is_killed_during_a_build_leaves_no_password_behind(place, scripts, index):
    Path("uv.toml").write_text(f'index = [{{ url = "{index.url}" }}]')
    killer = "[[ ${slurmfun_arguments[4]} = install ]] && kill -9 $DRIVER; :"
    options = f"packages=['beta'], setup={killer!r}, env={{'DRIVER': os.getpid()}}"
    assert scripts.start(f"cluster.map(abs, [1], {options}).result()", place=place).wait() == -9
    eventually(lambda: not list(place.workdir.glob(".environments/*/pyproject.toml")))
    assert not has_password(place)


@on_login_node
def test_an_executor_and_an_unattended_pipeline_use_the_environment(place, cluster, scripts):
    with cluster.executor(workers=1, packages=["beta"]) as executor:
        assert executor.submit(work.versions, "beta", "numpy").result() == ["2.0", None]
        assert len({executor.submit(work.job_id).result() for _ in range(5)}) == 1
    code = """
        cluster = cluster.options(packages=["alpha"], unattended=True)
        print(cluster.map(tuple, cluster.map(work.versions, ["alpha"])).id)
    """
    id = scripts.run(code, place=place).stdout.strip()
    eventually(lambda: any(run.id == id and run.done() for run in place.new_cluster().runs()), 200)
    assert cluster.attach(id).result() == [("1.0",)]


@locally
def test_packages_count_for_the_cache(cluster):
    runs = [cluster.map(work.versions, ["beta"], packages=[f"beta=={n}"], cache=True).wait() for n in (1, 2, 1)]
    assert [(*run.result(), run.calls[0].cached) for run in runs] == [
        (["1.0"], False),
        (["2.0"], False),
        (["1.0"], True),
    ]


@locally
def test_clean_removes_the_environments_that_no_run_uses_and_doctor_tries_a_build(place, cluster, cli):
    assert "nonesuch" in cli("doctor", "--packages", "nonesuch", code=1)
    assert "the environment is built" in cli("doctor", "--packages", "gamma")
    run = cluster.map(work.versions, ["beta"], packages=["beta"]).wait()
    assert "Would delete 0 runs and 1 environment" in cli("clean", "--older-than", "1d", "--dry-run")
    cli("clean", "--older-than", "1d", "--yes")
    assert (len(environments(place)), versions(cluster, ["beta"]), run.result()) == (1, [None, "2.0", None], [["2.0"]])
    eventually(lambda: cli("clean", "--older-than", "0", "--yes") and not environments(place))
    assert versions(cluster, ["beta"]) == [None, "2.0", None]
