"""The Hydra launcher: Hydra's own tests for launchers on the real Slurm, and what slurmfun adds to them."""

import logging
import os
import shutil
import subprocess
import sys
import textwrap

import hydra
import pytest
import work
from hydra.core.utils import JobStatus
from hydra.errors import CompactHydraException
from hydra.test_utils import launcher_common_tests as hydras_tests
from support import ROOT, locally, on_login_node, over_ssh

import slurmfun
from slurmfun._hydra.sweep import Sweep

needs_hydra_main = pytest.mark.skipif(
    sys.version_info >= (3, 14) and hydra.__version__.startswith("1.3."),
    reason="@hydra.main of Hydra 1.3 cannot make its argument parser on Python 3.14",
)


@pytest.fixture(autouse=True)
def restore_logging():
    """Hydra configures the root logger, which the tests of other files use too."""
    root = logging.getLogger()
    level, handlers = root.level, root.handlers[:]
    yield
    logging.getLogger("asyncssh").setLevel(logging.NOTSET)
    root.setLevel(level)
    root.handlers[:] = handlers


@pytest.fixture
def sweep(hydra_sweep_runner, hydra_restore_singletons, tmp_path, monkeypatch):
    """Runs a sweep in this process, and gives what each task has returned. The config is {foo: 10, bar: 100}.

    Hydra raises the first failure, so `sweep.ended` keeps every JobReturn that the launcher gave it.
    """

    def sweep(function, *overrides):
        runner = hydra_sweep_runner(
            calling_file=None,
            calling_module="hydra.test_utils.a_module",
            task_function=function,
            config_path="configs",
            config_name="compose",
            overrides=["hydra/launcher=slurmfun", *overrides],
            temp_dir=tmp_path / "multirun",
        )
        sweep.ended = []
        with runner:
            return [each.return_value for each in sweep.ended]

    def run_and_keep(*arguments):
        sweep.ended += (ended := run_batch(*arguments))
        return ended

    run_batch = Sweep.run_batch
    monkeypatch.setattr(Sweep, "run_batch", run_and_keep)
    return sweep


def launcher(**fields):
    return [f"hydra.launcher.{name}={value}" for name, value in fields.items()]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))


def python(*words, env=None):
    done = subprocess.run([sys.executable, *words], env=os.environ | (env or {}), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.usefixtures("slurm")
@pytest.mark.parametrize(("launcher_name", "overrides"), [("slurmfun", [])])
class TestHydrasLauncherSuite(hydras_tests.LauncherTestSuite):
    @pytest.fixture(autouse=True)
    def undo_additions(self, overrides):
        """One of Hydra's tests adds to this list, which all of them share."""
        yield
        overrides.clear()


@pytest.mark.usefixtures("slurm")
@pytest.mark.parametrize(
    ("launcher_name", "overrides"), [("slurmfun", ["hydra.sweeper.max_batch_size=2", "hydra.launcher.workers=1"])]
)
class TestHydrasBatchSuite(hydras_tests.BatchedSweeperTestSuite):
    pass


@needs_hydra_main
@pytest.mark.usefixtures("slurm")
@pytest.mark.parametrize(("task_launcher_cfg", "extra_flags"), [({}, ["--multirun", "hydra/launcher=slurmfun"])])
class TestHydrasIntegrationSuite(hydras_tests.IntegrationTestSuite):
    pass


@needs_hydra_main
def test_the_example(slurm, tmp_path):
    python(ROOT / "examples/hydra_sweep/train.py", "--multirun", "rate=0.001,0.1")
    logs = sorted(tmp_path.glob("multirun/*/*/*/train.log"))
    assert [log.read_text().split()[-1] for log in logs] == ["1.18", "3.00"]
    assert all((log.parent.parent / "multirun.yaml").exists() for log in logs)  # The jobs did not read the clock anew.
    [run] = slurmfun.Cluster().runs()
    assert (run.name, [call.arguments()[0] for call in run.calls]) == ("train", ["rate=0.001", "rate=0.1"])
    assert slurm.show(run.jobs[0].id)["MinMemoryNode"] == "300M"


def test_every_option_but_cache_is_a_field(hydra_restore_singletons):
    with hydra.initialize(version_base="1.3"):
        fields = hydra.compose(overrides=["hydra/launcher=slurmfun"], return_hydra_config=True).hydra.launcher
    options = slurmfun.Options.__annotations__.keys() - {"cache"}
    assert set(fields) == options | {"_target_", "profile", "host", "ssh", "local"}
    assert {fields[name] for name in options} == {None}


def test_options_reach_slurm_and_win_over_the_profile(slurm, sweep, home):
    profiles = '[profiles.lab]\nmem = "200M"\ntime = "7m"\nenv = { FIRST = "profile" }'
    write(home / ".config/slurmfun/config.toml", profiles)
    fields = launcher(profile="lab", mem="150M", workers=1, name="mine", **{"env.SECOND": "launcher"})
    seen = sweep(lambda config: (config.bar, os.environ["FIRST"], os.environ["SECOND"]), "bar=1,2,3", *fields)
    assert seen == [(bar, "profile", "launcher") for bar in (1, 2, 3)]
    [job] = slurmfun.attach("mine").jobs
    shown = slurm.show(job.id)
    assert (shown["MinMemoryNode"], shown["TimeLimit"]) == ("150M", "00:07:00")


@pytest.mark.parametrize("slots", ["2", "auto", "{cpus:1,mem:300M}"])
def test_tasks_run_at_once_in_the_slots_of_one_job(slurm, sweep, stage, slots):
    fields = launcher(slots=slots, cpus=2, mem="700M", time_per_call="1m")
    first, second = sweep(lambda config: stage.meet(2) or os.environ["SLURM_JOB_ID"], "bar=1,2", *fields)
    assert first == second


def test_an_interpolation_gives_each_task_its_own_resources(slurm, sweep):
    memory = sweep(lambda config: os.environ["SLURM_MEM_PER_NODE"], "bar=110,120", "hydra.launcher.mem=${bar}M")
    assert memory == ["110", "120"]


def test_an_option_of_the_whole_run_cannot_differ_between_tasks(sweep, capsys):
    fields = launcher(local=True, **{"env.BAR": "${bar}"})
    assert sweep(lambda config: os.environ["BAR"], "bar=1,2", *fields) == ["100", "100"]
    assert capsys.readouterr().out.count("hydra.launcher.env differs between tasks") == 1


@on_login_node
def test_a_failed_task_gives_its_own_exception_and_the_others_finish(place, sweep):
    def task(config):
        return work.die() if config.bar == 4 else work.fail_on_odd(config.bar)

    with pytest.raises(ValueError, match="odd: 1"):
        sweep(task, "bar=1,2,4")
    raised, returned, died = sweep.ended
    assert [each.status for each in sweep.ended] == [JobStatus.FAILED, JobStatus.COMPLETED, JobStatus.FAILED]
    assert (raised.overrides, raised.cfg, raised.hydra_cfg.hydra.job.num) == (["bar=1"], {"foo": 10, "bar": 1}, 0)
    assert returned.return_value == 2
    with pytest.raises(ValueError, match="odd: 1") as caught:
        _ = raised.return_value
    assert "in fail_on_odd" in str(caught.value.__cause__)
    with pytest.raises(slurmfun.CrashError):
        _ = died.return_value


def test_stop_on_error_raises_the_failure_and_not_a_cancellation(slurm, sweep, stage, capsys):
    def task(config):
        return stage.wait() if config.bar == 0 else work.fail_on_odd(config.bar)

    with pytest.raises(ValueError, match="odd: 1"):
        sweep(task, "bar=0,1", *launcher(stop_on_error=True))
    assert "overrides: ['bar=1']" in capsys.readouterr().err


@pytest.mark.parametrize(
    "retries",
    [["hydra.launcher.retries={times:1,on:[OSError]}"], launcher(**{"retries.times": 1, "retries.on": "OSError"})],
    ids=["whole", "by key"],
)
def test_a_task_that_raises_is_retried(sweep, stage, retries):
    def task(config):
        if stage.enter() == 1:
            raise OSError("the first attempt fails")
        return config.bar

    assert sweep(task, "hydra.launcher.local=true", *retries) == [100]
    assert stage.counts(1) == [2]


def test_a_task_whose_job_dies_is_retried(slurm, sweep, stage):
    assert sweep(lambda config: work.die() if stage.enter() == 1 else config.bar, *launcher(retries=1)) == [100]
    assert stage.counts(1) == [2]


def test_a_named_sweep_is_picked_up_again_batch_by_batch(sweep, stage):
    fields = ["hydra.sweeper.max_batch_size=1", *launcher(local=True, name="mine", if_exists="attach")]

    def task(config):
        return stage.enter(config.bar)

    assert sweep(task, "bar=1,2", *fields) == sweep(task, "bar=1,2", *fields) == [1, 1]
    with pytest.raises(CompactHydraException, match="has other tasks"):
        sweep(task, "bar=3", *fields)
    with pytest.raises(CompactHydraException, match="another function"):
        sweep(lambda config: 0, "bar=1,2", *fields)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("memory=1G", "Did you mean 'mem'"),
        ("mem=16", "mem=16"),
        ("cache=true", "cache cannot be used"),
        ("profile=missing", "has no profile 'missing'"),
        ("retries={tries:2}", "unknown key 'tries'"),
        ("initializer=work.missing", "must name a function"),
        ("per_call=[{mem:1G}]", "no entry for task 1"),
        ("partition=missing", "invalid partition"),
    ],
)
def test_a_mistake_is_named_and_nothing_runs(slurm, sweep, stage, override, message):
    with pytest.raises(CompactHydraException, match=message):
        sweep(stage.count, "bar=1,2", f"hydra.launcher.{override}")
    assert stage.counts(2) == [0, 0]


@needs_hydra_main
@over_ssh
def test_over_ssh_the_output_is_on_the_cluster(place, tmp_path):
    write(
        tmp_path / "train.py",
        """
        import logging, os
        import hydra

        @hydra.main(version_base="1.3")
        def train(config):
            logging.info("%s %s %s", config.x, os.environ["SLURM_JOB_NAME"], hydra.utils.get_original_cwd())

        train()
        """,
    )
    (start := tmp_path / "on-the-cluster").mkdir()
    ssh = {f"ssh.{name}": "null" if value is None else value for name, value in place.slurm.ssh.items()}
    fields = launcher(host=place.slurm.host, workdir=place.workdir, python=sys.executable, chdir=start, **ssh)
    done = python("train.py", "-m", "hydra/launcher=slurmfun", "hydra.sweep.dir=out", "+x=7", *fields)
    assert (start / "out/0/train.log").read_text().endswith(f"7 train {start}\n")
    assert os.listdir(tmp_path / "out") == ["multirun.yaml"]
    assert "SSH connection" not in done.stdout


@needs_hydra_main
@locally
def test_a_project_with_its_own_launcher_file_resolver_and_modules(place, tmp_path):
    """The job imports `project` only when a task asks for it, and the module then registers its resolver again."""
    write(
        tmp_path / "project.py",
        """
        import os
        from omegaconf import OmegaConf

        OmegaConf.register_new_resolver("double", lambda x: 2 * x)

        def prepare(word):
            os.environ["PREPARED"] = word
        """,
    )
    write(
        tmp_path / "model.py",
        """
        from omegaconf import OmegaConf

        OmegaConf.register_new_resolver("triple", lambda x: 3 * x)

        def build(size):
            return size
        """,
    )
    write(
        tmp_path / "conf/hydra/launcher/lab.yaml",
        """
        defaults: [slurmfun]
        local: true
        workers: 1
        retries: {times: 1, on: [OSError]}
        initializer: project.prepare
        initargs: [ready]
        """,
    )
    write(
        tmp_path / "conf/config.yaml",
        """
        size: 0
        model:
          _target_: model.build
          size: ${double:${triple:${size}}}
        """,
    )
    write(
        tmp_path / "train.py",
        """
        import logging, os
        import hydra, model, project

        @hydra.main(version_base="1.3", config_path="conf", config_name="config")
        def train(config):
            logging.info("%s %s", os.environ["PREPARED"], hydra.utils.instantiate(config.model))

        train()
        """,
    )
    python("train.py", "--multirun", "hydra/launcher=lab", "hydra.sweep.dir=out", "size=1,2")
    logs = [(tmp_path / f"out/{number}/train.log").read_text() for number in range(2)]
    assert [[line.partition(" - ")[2] for line in log.splitlines()] for log in logs] == [["ready 6"], ["ready 12"]]


@needs_hydra_main
@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["--multirun"]], ids=["run", "multirun"])
def test_it_costs_nothing_unless_it_is_chosen(tmp_path, words):
    """Other launchers pickle Hydra's state, as this task does, and may load it where slurmfun is not installed."""
    write(
        tmp_path / "train.py",
        """
        import pickle, sys
        import hydra
        from hydra.core.config_store import ConfigStore
        from hydra.core.singleton import Singleton

        @hydra.main(version_base="1.3")
        def train(config):
            with open("state.pickle", "wb") as file:
                pickle.dump(Singleton.get_state()["instances"][ConfigStore], file)

        train()
        print([name for name in sys.modules if "slurmfun" in name])
        """,
    )
    done = python("-Werror", "train.py", *words)
    printed = [line for line in done.stdout.splitlines() if "Launching 1 jobs" not in line and "#0 :" not in line]
    assert (printed, done.stderr) == (["['hydra_plugins.slurmfun_launcher']"], "")
    load = "import pickle, sys; pickle.load(open('state.pickle', 'rb')); print('slurmfun' in str(list(sys.modules)))"
    assert python("-c", load).stdout == "False\n"


@needs_hydra_main
@pytest.mark.slow
def test_the_wheel_has_the_launcher(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), packages := tmp_path / "site-packages", "zip")
    assert os.listdir(packages / "hydra_plugins") == ["slurmfun_launcher.py"]  # An __init__.py would hide others.
    words = [ROOT / "examples/hydra_sweep/train.py", "--multirun", "hydra.launcher.local=true", "rate=0.1"]
    imports = python("-v", *words, env={"PYTHONPATH": str(packages)}).stderr
    assert f"{packages}/hydra_plugins/slurmfun_launcher.py" in imports
    assert f"{packages}/slurmfun/_hydra/sweep.py" in imports
    [log] = tmp_path.glob("multirun/*/*/0/train.log")
    assert log.read_text().endswith("The slope is 3.00\n")
