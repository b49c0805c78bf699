"""The failures that take a real process or a real batch script. The others are in `tests/model/behaviour`."""

import os
import re
import signal
import sys
import traceback

import pytest
import work
from support import locally, on_login_node

import slurmfun
from slurmfun import State

pytestmark = pytest.mark.quick


@locally
def test_a_traceback_has_only_the_users_frames(cluster):
    error = cluster.submit(work.fail_on_odd, 1).exception()
    assert "_worker" not in "".join(traceback.format_exception(error))
    assert re.findall(r'File ".*/(.*)", line', str(error.__cause__)) == ["work.py"]


def test_a_process_that_dies_is_a_crash_that_names_the_cause(cluster):
    def end(how):
        print("last words", end="", flush=True)
        return work.die(how) if how > 3 else os._exit(how)

    run = cluster.map(end, [signal.SIGKILL, signal.SIGSEGV, 3, 0], fs_timeout="2s")
    errors = run.result(return_exceptions=True)
    assert {type(error) for error in errors} == {slurmfun.CrashError}
    for error, words in zip(errors, ["SIGKILL", "SIGSEGV", "exited with code 3", "no result appeared"], strict=True):
        assert words in str(error)
        assert "last words" in error.log_tail
    assert [error.job for error in errors] == run.jobs
    assert [(job.stats.exit_code, job.stats.signal) for job in run.jobs] == [
        (None, 9),
        (None, 11),
        (3, None),
        (0, None),
    ]


@locally
def test_a_corrected_class_reaches_the_stored_arguments(place, scripts):
    program = """
        class Model:
            def fit(self):
                return {}
        def fit(model):
            return model.fit(), model
    """
    scripts.run(program.format("1 / 0") + "\n        cluster.map(fit, [Model()]).wait()", place=place)
    again = """
        [(score, model)] = cluster.attach("fit").resubmit(fn=fit).result()
        assert (score, type(model)) == (1, Model)
    """
    scripts.run(program.format("1") + again, place=place)
    assert place.cluster.attach("fit").result()[0][0] == 1


@locally
def test_a_result_that_cannot_be_loaded_here_stays_stored(cluster, tmp_path, monkeypatch):
    (there := tmp_path / "there").mkdir()
    (there / "only_there.py").write_text("class Thing:\n    pass\n")

    def make(x):
        sys.path.append(str(there))
        return __import__("only_there").Thing() if x else x

    run = cluster.map(make, [0, 1, 0], workers=1, chunksize=3)
    with pytest.raises(slurmfun.SerializationError, match=r"call 1 is stored.*only_there"):
        list(run)
    assert (run.state, run.result(return_exceptions=True)[::2]) == (State.finished, [0, 0])
    monkeypatch.syspath_prepend(there)
    assert type(run.result()[1]).__name__ == "Thing"
    del sys.modules["only_there"]


def test_a_batch_script_that_fails_before_python_is_a_setup_error(cluster):
    setup = cluster.options(setup=["echo no such module; false", "true"]).submit(abs, 1)
    astray = cluster.options(chdir="nowhere").submit(abs, 1)
    for call, words in ((setup, "no such module"), (astray, "/nowhere; ")):
        assert (type(call.exception()), words in str(call.exception())) == (slurmfun.SetupError, True)


@on_login_node
def test_another_python_in_the_job_names_both_versions(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 6, 0)")
    wrong = cluster.options(python=f"PYTHONPATH={tmp_path} {sys.executable}").submit(abs, 1)
    absent = cluster.options(python="/no/such/python").submit(abs, 1)
    with pytest.raises(slurmfun.SetupError, match=r"has Python 3\.6, but .* Python {}\.{}".format(*sys.version_info)):
        wrong.result()
    with pytest.raises(slurmfun.SetupError, match="/no/such/python"):
        absent.result()
