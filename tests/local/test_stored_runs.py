"""Coming back to a stored run, to open it or to resubmit it."""

import json

import pytest
import work
from support import eventually, locally

import slurmfun


@locally
def test_a_run_that_is_missing_damaged_or_newer_is_refused_clearly(place, caplog):
    with pytest.raises(slurmfun.RunNotFoundError, match="'nothing'"):
        place.cluster.attach("nothing")
    good, newer = (place.cluster.map(abs, [1], name=name).wait() for name in ("good", "newer"))
    manifest = newer.path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 4}))
    with pytest.raises(slurmfun.SlurmfunError, match=r"format 4.*upgrade slurmfun"):
        place.cluster.attach("newer")
    assert [run.id for run in place.cluster.runs()] == [good.id]
    assert "format 4" in caplog.text
    manifest.write_text("{")
    with pytest.raises(slurmfun.SlurmfunError, match="damaged"):
        place.cluster.attach(newer.id)


@locally
def test_after_an_upgrade_a_run_keeps_the_slurmfun_that_it_carried(place, stage, monkeypatch):
    run = place.cluster.map(lambda x: (1 / (stage.enter() - 1), slurmfun.__file__), range(2)).wait()
    [carried] = (place.workdir / ".packages").iterdir()
    monkeypatch.setattr("slurmfun._provision.bundle.name", lambda: "upgraded.zip")
    assert run.resubmit([0]).calls[0].result()[1].startswith(str(carried))
    carried.unlink()
    with pytest.raises(slurmfun.SubmitError, match="is gone; resubmit with fn="):
        run.resubmit().wait()
    assert "upgraded.zip" in run.resubmit(fn=lambda x: slurmfun.__file__).result()[1]


@locally
@pytest.mark.quick
def test_a_resubmission_builds_on_what_was_asked_a_moment_before(cluster, stage):
    run = cluster.map(work.fail_on_odd, [1, 3]).wait()
    assert run.resubmit([0], fn=str).resubmit([1]).result() == ["1", "3"]
    run = cluster.map(stage.hold, [1]).submitted()
    run.cancel()
    with pytest.raises(slurmfun.OptionError, match="needs Slurm"):
        run.resubmit(begin="now+1hour")


@locally
def test_a_resubmission_that_failed_is_forgotten_once_it_is_made_again(cluster, caplog):
    run = cluster.map(work.fail_on_odd, [1]).wait()
    (run.path / "editions").rename(run.path / "hidden")
    (run.path / "editions").touch()
    run.resubmit(fn=abs)
    eventually(lambda: "cannot write to the run" in caplog.text)
    (run.path / "editions").unlink()
    (run.path / "hidden").rename(run.path / "editions")
    assert run.resubmit(fn=abs).result() == [1]


@locally
def test_resubmit_refuses_the_options_that_map_does(cluster):
    run = cluster.map(work.fail_on_odd, [1], workers=1).wait()
    for options, words in (
        ({"checkpoint": "1m"}, "cannot go with workers="),
        ({"per_call": [{}]}, "cannot change per_call"),
    ):
        with pytest.raises(slurmfun.OptionError, match=words):
            run.resubmit(**options)
    assert run.resubmit(fn=abs, workers=None, checkpoint="1m").result() == [1]
