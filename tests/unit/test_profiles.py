import pytest

from slurmfun._errors import OptionError
from slurmfun._options import Profile, Retry, load_profile

CONFIG = """\
default = "big"

[profiles.big]
host = "me@login.example.org"
ssh = { port = 2222 }
sbatch = "-p gpu --mem=1G"
mem = "4G"
time = 02:00:00
workdir = "/scratch/me"
retries = { times = 2, mem = 2, max_mem = "16G", on = ["IOError", "lab.Flaky"] }

[profiles.laptop]
local = true
retries = 1
"""


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / ".config"))
    monkeypatch.delenv("SLURMFUN_PROFILE", raising=False)
    monkeypatch.delenv("SLURMFUN_WORKDIR", raising=False)
    path = tmp_path / ".config/slurmfun/config.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def test_no_file_is_an_empty_profile():
    assert load_profile() == Profile(name=None, host=None, local=False, ssh=None, options={})


@pytest.mark.parametrize("text", [CONFIG, "\ufeff" + CONFIG.replace("\n", " \r\n")], ids=["unix", "windows"])
def test_the_default_profile(config, text):
    config.write_bytes(text.encode())
    retries = Retry(2, mem=2, max_mem="16G").policy() | {"on": ["builtins.OSError", "lab.Flaky"]}
    assert load_profile() == Profile(
        name="big",
        host="me@login.example.org",
        ssh={"port": 2222},
        options={"partition": "gpu", "mem": 4096, "time": 7200, "workdir": "/scratch/me", "retries": retries},
    )


def test_code_beats_the_environment_which_beats_the_file(config, monkeypatch):
    config.write_text(CONFIG)
    monkeypatch.setenv("SLURMFUN_PROFILE", "laptop")
    assert load_profile() == Profile("laptop", local=True, options={"retries": Retry(1).policy()})
    assert load_profile("big").name == "big"


def test_the_environment_sets_the_workdir(config, monkeypatch):
    monkeypatch.setenv("SLURMFUN_WORKDIR", "/elsewhere")
    assert load_profile().options == {"workdir": "/elsewhere"}
    config.write_text(CONFIG)
    assert load_profile().options["workdir"] == "/elsewhere"


def test_the_file_is_under_home_by_default(config, tmp_path, monkeypatch):
    config.write_text(CONFIG)
    monkeypatch.setenv("XDG_CONFIG_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_profile().name == "big"


def test_a_missing_profile_says_who_asked_for_it(config, monkeypatch):
    config.write_text(CONFIG)
    monkeypatch.setenv("SLURMFUN_PROFILE", "Big")
    with pytest.raises(OptionError, match=r"no profile 'Big', which SLURMFUN_PROFILE names.*'big', 'laptop'"):
        load_profile()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no profile 'x'"),
        ("mem = '1G'", "unknown key 'mem'"),
        ("default = 1", "default must be"),
        ("[profile.x]", "unknown key 'profile'"),
        ("[profiles]\nmem = '1G'", "profiles.mem is in no profile"),
        ("[profiles.x]\nmem = 4G", "not valid TOML.*line 2"),
        ("[profiles.x]\nmem = 4", "profiles.x.mem: .*no unit"),
        ("[profiles.x]\nmem-per-cpu = '1G'", "profiles.x.mem-per-cpu: .*Did you mean 'mem_per_cpu'"),
        ("[profiles.x]\nmem = '1G'\nmem_per_cpu = '1G'", "profiles.x: mem and mem_per_cpu"),
        ("[profiles.x]\nlocal = 'yes'", "profiles.x.local"),
        ("[profiles.x]\nlocal = true\nhost = 'h'", "local = true and host"),
        ("[profiles.x]\nssh = 'ssh'", "profiles.x.ssh: there is no host"),
        ("[profiles.x]\nretries = { mem = 2 }", "profiles.x.retries: say how often"),
        ("[profiles.x]\nretries = { times = 1, memory = 2 }", "profiles.x.retries: unknown key 'memory'"),
        ("[profiles.x]\nretries = { times = 1, on = 'Flaky' }", "profiles.x.retries: 'Flaky'"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(config, text, message):
    config.write_text(text)
    with pytest.raises(OptionError, match=message) as caught:
        load_profile("x")
    assert str(config) in str(caught.value)
