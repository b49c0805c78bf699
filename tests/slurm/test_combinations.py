"""Features meet. In each place and mode, every pair of them works or is refused by `map`."""

import itertools
import os
import time

import pytest

import slurmfun
from slurmfun import Continue, Retry, State, current

FEATURES = {
    "retries": {"retries": Retry(1, on=ConnectionError)},
    "stop_on_error": {"stop_on_error": True},
    "per_call": {"per_call": lambda x: {"mem": f"{200 + x}M"}},
    "checkpoint": {"checkpoint": "10s", "time": "5m"},
    "ranks": {"nodes": 2, "ntasks": 2, "launch": "srun", "mem": "200M"},
}


def refusals(kind, workers):
    """The features that cannot be had, each with the words of its refusal."""
    if workers:
        return dict.fromkeys(["per_call", "checkpoint", "ranks"], "cannot go with workers=")
    return {"ranks": "needs Slurm"} if kind == "local" else {}


@pytest.mark.parametrize("workers", [None, 2])
def test_all_that_can_go_together_does(place, scripts, stage, workers):
    """One run has every feature that the mode allows, and is attached to and resubmitted: so it has every pair."""
    features = FEATURES.keys() - refusals(place.kind, workers).keys()
    options = {name: value for feature in features for name, value in FEATURES[feature].items()}

    def step(x):
        now = current()
        if x == 2 and "checkpoint" in features and now.attempt == 1:
            raise Continue
        if x == 2 and now.rank == now.size - 1 and not (stage.path / "open").exists():
            while not (stage.path / "one stored").exists():
                time.sleep(0.05)
            raise ConnectionError if stage.enter() == 1 else ValueError(now.attempt)
        return stage.wait(x) if x == 1 else x, now.rank, os.environ.get("SLURM_MEM_PER_NODE")

    first = place.cluster.map(step, range(3), name="all", workers=workers, **options)
    first.calls[0].result()
    (stage.path / "one stored").touch()
    attempt = 2 + ("checkpoint" in features)
    with pytest.raises(ValueError, match=str(attempt)) as raised:
        first.result()
    assert raised.value.args == (attempt,)  # `match` also searches the note, which has ids full of digits.
    assert [call.state for call in first.calls] == [State.finished, State.cancelled, State.failed]

    stage.open()
    scripts.run("cluster.attach('all').resubmit().result()", place=place)
    run = place.new_cluster().attach("all")
    mem = [f"{200 + x}" if "per_call" in features and place.slurm else None for x in range(3)]
    ranks = range(2 if "ranks" in features else 1)
    assert [call.by_rank() for call in run.calls] == [[(x, rank, mem[x]) for rank in ranks] for x in range(3)]


@pytest.mark.parametrize(
    ("place", "workers", "refused"),
    [
        (kind, workers, feature)
        for kind, workers in itertools.product(["local", "slurm", "ssh"], [None, 2])
        for feature in refusals(kind, workers)
    ],
    indirect=["place"],
)
def test_the_rest_is_refused_by_map_alone_or_in_any_pair(place, workers, refused):
    for other in FEATURES.values():
        with pytest.raises(slurmfun.OptionError, match=refusals(place.kind, workers)[refused]):
            place.cluster.map(abs, [1], workers=workers, **FEATURES[refused] | other)
    assert place.cluster.runs() == []


def test_one_script_runs_wherever_the_profile_says(place, home, scripts, tmp_path):
    where = {"local": "local = true", "slurm": "", "ssh": ""}[place.kind]
    if place.kind == "ssh":
        facts = place.slurm.facts
        keys = f'client_keys = ["{facts["ssh_key"]}"], known_hosts = "{facts["known_hosts"]}"'
        where = f'host = "{place.slurm.host}"\nssh = {{ port = {facts["ssh_port"]}, {keys} }}'
    (config := home / ".config/slurmfun").mkdir(parents=True)
    (config / "config.toml").write_text(
        f'default = "none"\n[profiles.none]\nhost = "unused.invalid"\n[profiles.here]\n{where}\n'
        f'workdir = "{tmp_path}/unused"\nenv = {{ A = "profile", B = "profile" }}\n'
    )
    code = """
        look = lambda x: (os.environ["A"], os.environ["B"], "SLURM_JOB_ID" in os.environ)
        print(*slurmfun.map(look, [0], env={"B": "code"}))
    """
    done = scripts.run(code, env={"SLURMFUN_PROFILE": "here", "SLURMFUN_WORKDIR": str(place.workdir)})
    assert (done.stdout, done.stderr) == (f"('profile', 'code', {place.kind != 'local'})\n", "")
    assert (len(place.cluster.runs()), (tmp_path / "unused").exists()) == (1, False)
