"""The process that a call runs in: its `__main__`, its settings, its variables and its initializer."""

import os
import resource
import subprocess
import sys
import venv

import pytest
from support import locally, on_login_node

import slurmfun

THREADS = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]


def test_the_scripts_names_are_found_under_main(place, scripts, tmp_path):
    code = f"""
        import dataclasses, multiprocessing, pickle, pydoc, typing
        RATE, LARGE = 3, bytes(2 << 20)
        class Layer:
            def size(self): return RATE * Layer.width
            width = 2
        class Model:
            class Head(Layer): pass
        @dataclasses.dataclass
        class Config:
            layers: "list[Layer]"
        def by_name(name): return pydoc.locate(name)
        def triple(x): return 3 * x
        def look(path):
            with open(path, "rb") as file:
                head = pickle.load(file)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                tripled = pool.map(by_name("__MAIN__.triple".lower()), [1, 2])
            hint = typing.get_type_hints(Config)["layers"].__args__[0]
            copy = pickle.loads(pickle.dumps(head))
            return head.size(), isinstance(head, hint), type(copy), tripled, __file__
        with open(path := {str(tmp_path / "saved")!r}, "wb") as file:
            pickle.dump(Model.Head(), file)
        expected = 6, True, Model.Head, [3, 6], __file__
        assert cluster.submit(look, path).result() == expected
        with cluster.executor(workers=1) as executor:
            assert executor.submit(abs, 1).result() and executor.submit(look, path).result() == expected
        print(cluster.submit(by_name, "__main__.LARGE").exception())
    """
    assert "LARGE is defined in the script, but the job does not have it" in scripts.run(code, place=place).stdout


def test_a_name_that_the_job_cannot_load_does_not_stop_the_others(place, scripts):
    code = """
        import types
        sys.modules["only_here"] = only_here = types.ModuleType("only_here")
        def plot(): return only_here
        def scale(): return 2
        print(cluster.submit(lambda: eval("scale()")).result())
        print(cluster.submit(lambda: eval("plot().show()")).exception())
    """
    done = scripts.run(code, place=place)
    assert done.stdout.startswith("2\n")
    assert "only_here is defined in the script, but the job does not have it, because loading" in done.stdout


def test_the_scripts_settings_apply(place, scripts):
    code = """
        import decimal, logging
        logging.basicConfig(level=logging.INFO, format="%(levelname)s|%(name)s|%(message)s", filename="driver.log")
        logging.getLogger("chatty").setLevel(logging.ERROR)
        sys.argv += ["--rate", "2"]
        sys.setrecursionlimit(3000)
        def call():
            logging.info("shown"), logging.debug("hidden"), logging.getLogger("chatty").warning("hidden")
            return str(decimal.Decimal(2) / 3), sys.argv[1:], sys.getrecursionlimit()
        with cluster.executor(workers=1, keep=True) as executor:
            with decimal.localcontext(prec=3, rounding=decimal.ROUND_DOWN):
                mapped, futures = cluster.submit(call), [executor.submit(call)]
                short = call()
            futures.append(executor.submit(call))
        assert [mapped.result(), *(future.result() for future in futures)] == [short, short, call()]
        print(mapped.job.wait().log(), end="")
    """
    assert scripts.run(code, place=place).stdout == "INFO|root|shown\n"


def test_threads_default_to_the_jobs_cpus(place, monkeypatch):
    for name in THREADS:
        monkeypatch.delenv(name, raising=False)
    cases = [({}, "1"), ({"cpus": 2}, "2"), ({"env": {"OMP_NUM_THREADS": 5}}, "5")]
    cases += [({"setup": "export OMP_NUM_THREADS=3"}, "3")]
    runs = [place.cluster.map(os.getenv, THREADS, workers=1, **options) for options, _ in cases]
    assert [run.result() for run in runs] == [[count] * 3 for _, count in cases]


@locally
def test_a_nested_map_does_not_inherit_the_default_threads(cluster, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert cluster.submit(lambda: cluster.map(os.getenv, THREADS[:1], cpus=2).result()).result() == ["2"]


def test_no_file_in_the_starting_directory_is_imported(cluster, tmp_path):
    (start := tmp_path / "start").mkdir()
    for name in ("json", "pickle", "signal", "threading", "traceback", "typing"):
        (start / f"{name}.py").write_text("raise SystemExit('shadowed')")
    run = cluster.map(lambda x: 1 / x, [1, 0], chdir=start, checkpoint="10s")
    assert (run.calls[0].result(), type(run.calls[1].exception())) == (1, ZeroDivisionError)


@on_login_node
@pytest.mark.parametrize("options", [{}, {"checkpoint": "10s"}, {"ntasks": 2, "launch": "srun", "mem": "200M"}])
def test_env_gives_each_value_as_it_is(cluster, options):
    env = {"PATH": "/nowhere", "LINES_": "a\r\nb'\r", "UID": "7", "SECONDS": "many", "RANDOM": "no", "IFS": "/"}

    def read():
        if options.get("checkpoint") and slurmfun.current().attempt == 1:
            raise slurmfun.Continue
        return {name: os.environ[name] for name in env}

    assert cluster.options(env=env, **options).submit(read).result() == env


def test_names_need_not_fit_the_locale(place, scripts):
    code = r"print(cluster.map(abs, [-1], name='r\xe9sum\xe9', comment='\u4e2d').result())"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert scripts.run(code, place=place, env=ascii_only).stdout == "[1]\n"


INITIALIZED = """
import dataclasses
MODEL, LOADS, SCALE = None, [], 1
@dataclasses.dataclass
class Model:
    weight: int
def load(weight):
    global MODEL
    MODEL = Model(weight * SCALE)
    LOADS.append(os.getpid())
def predict(x): return MODEL.weight * x * SCALE, len(LOADS), isinstance(MODEL, Model)
options = {"initializer": load, "initargs": (3,), "workers": 1}
"""


def test_an_initializer_runs_once_in_each_job_and_shares_the_globals(place, scripts):
    code = """
print(cluster.map(predict, [1, 2], **options).result())
with cluster.executor(**options) as executor:
    futures = [executor.submit(predict, 1), executor.submit(lambda: MODEL)]
    SCALE = 10
    futures.append(executor.submit(predict, 1))
    SCALE = 1
    futures.append(executor.submit(predict, 1))
print([future.result() for future in futures], type(futures[1].result()) is Model)
"""
    assert scripts.run(INITIALIZED + code, place=place).stdout.splitlines() == [
        "[(3, 1, True), (6, 1, True)]",
        "[(3, 1, True), Model(weight=3), (30, 1, True), (3, 1, True)] True",
    ]


@locally
def test_an_initializer_shares_closures_and_may_be_async(cluster):
    state, count = {}, 0

    async def start():
        nonlocal count
        state["ready"], count = True, count + 1

    assert cluster.options(initializer=start).submit(lambda: (state, count)).result() == ({"ready": True}, 1)
    with cluster.executor(initializer=start, workers=1) as executor:
        futures = [executor.submit(lambda: count), executor.submit(lambda: (state, count))]
    assert [future.result() for future in futures] == [1, ({"ready": True}, 1)]


@locally
def test_an_executors_calls_see_new_values_of_what_the_initializer_uses(cluster):
    class Settings:
        rate = 1

    scale, futures = 1, []
    with cluster.executor(initializer=lambda: (Settings, scale), workers=1) as executor:
        for scale in (1, 2, 1):
            Settings.rate = scale
            futures.append(executor.submit(lambda: (Settings.rate, scale)))  # noqa: B023
    assert [future.result() for future in futures] == [(1, 1), (2, 2), (1, 1)]


@locally
def test_a_resubmission_keeps_the_initializer(place, scripts):
    first = """
cluster.map(lambda x: 1 / 0, [1, 2, 3], name="failed", **options).wait()
cluster.executor(name="served", **options).submit(lambda x: 1 / 0, 5).exception()
"""
    second = """
run = cluster.attach("failed")
print(run.resubmit([0], fn=predict).calls[0].result())
print(run.resubmit([1], fn=predict, initializer=load, initargs=[7]).calls[1].result())
print(run.resubmit(fn=lambda x: MODEL, initializer=None).calls[2].result())
print(cluster.attach("served").resubmit(fn=predict).result())
print(run.calls[0].run_here(predict))
"""
    scripts.run(INITIALIZED + first, place=place)
    lines = scripts.run(INITIALIZED + second, place=place).stdout.splitlines()
    assert lines == ["(3, 1, True)", "(14, 1, True)", "None", "[(15, 1, True)]", "(3, 1, True)"]


def test_an_initializer_that_raises_is_a_setup_error(cluster):
    options = {"initializer": int, "initargs": ("x",)}
    with cluster.executor(workers=1, **options) as executor:
        errors = [executor.submit(abs, 1).exception(), cluster.options(**options).submit(abs, 1).exception()]
    for error in errors:
        assert (type(error), "failed in the initializer: ValueError" in str(error)) == (slurmfun.SetupError, True)


@locally
@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"initargs": (1,)}, "without initializer"),
        ({"initializer": 3}, "must be a function"),
        ({"initializer": print, "initargs": "model.pt"}, r"write \(value,\)"),
        ({"initializer": print, "initargs": [(x for x in ())]}, "initargs, cannot be pickled"),
    ],
)
def test_a_wrong_initializer_is_refused(cluster, options, words):
    with pytest.raises(slurmfun.SlurmfunError, match=words):
        cluster.map(abs, [1], **options)


def test_a_call_that_starts_its_script_again_is_told_about_srun(cluster):
    def relaunch():
        subprocess.run([sys.executable, "-m", sys.modules["__main__"].__spec__.name], check=True)

    assert 'launch="srun"' in cluster.submit(relaunch).exception().__notes__[-1]


@locally
def test_a_script_that_is_run_again_in_its_own_job_submits_nothing(place, scripts):
    code = """
        import subprocess
        again = lambda: subprocess.run([sys.executable, *sys.argv], capture_output=True, text=True).stderr
        print(cluster.submit(again).result())
    """
    assert 'launch="srun"' in scripts.run(code, place=place).stdout
    assert len(place.cluster.runs()) == 1


@locally
def test_a_registration_that_is_not_repeated_is_given_as_the_cause(place, scripts):
    code = """
        import codecs
        def set_up():
            codecs.register_error("skip", lambda error: ("", error.end))
        set_up()
        for call in (lambda: chr(200).encode("ascii", "skip")), (lambda: {}["own"]):
            print("top-level registrations" in str(cluster.submit(call).exception().__notes__))
    """
    assert scripts.run(code, place=place).stdout == "True\nFalse\n"


@locally
def test_a_library_that_differs_is_named_with_both_versions(place, scripts, tmp_path):
    venv.create(tmp_path / "far", symlinks=True)
    [far] = (tmp_path / "far").glob("lib/*/site-packages")
    here = tmp_path / "site-packages"
    for root, name, version, source in [
        (here, "fit", "2.0", "class New: pass"),
        (far, "fit", "1.0", ""),
        (here, "plot", "3.1", ""),
    ]:
        (root / f"{name}-{version}.dist-info").mkdir(parents=True)
        (root / f"{name}.py").write_text(source)
    code = f"""
        sys.path.append({str(here)!r})
        import fit, plot
        from fit import New
        cluster = cluster.options(python={str(tmp_path / "far/bin/python")!r})
        calls = [cluster.submit(New), cluster.submit(id, New())]
        calls += [cluster.submit(lambda: fit.New()), cluster.submit(lambda: plot)]
        for error in [*(call.exception() for call in calls), cluster.executor().submit(New).exception()]:
            print(error, error.__notes__)
    """
    *older, missing, served = scripts.run(code, place=place).stdout.splitlines()
    assert ["fit 1.0" in line and "fit 2.0" in line for line in [*older, served]] == [True] * 4
    assert ("plot is not installed" in missing, "plot 3.1" in missing) == (True, True)


@locally
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_lack_of_memory_is_not_blamed_on_the_result(cluster):
    def large():
        text = "\xe9" * (100 << 20)
        with open("/proc/self/statm") as file:
            limit = int(file.read().split()[0]) * resource.getpagesize() + (40 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        return text

    assert "ran out of memory while it pickled the result" in str(cluster.submit(large).exception())
